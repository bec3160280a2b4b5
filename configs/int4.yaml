# A slow link, or bf16 gradients, which 8 bits would only halve. Parameters that 4 bits would harm
# get a finer codec by themselves.
codec: int4
rules:
  - {match: "*norm*", codec: none}  # few values, on which every activation depends
