# Links of about 100 Mbit, such as those between sites. See docs/diloco.md for what it costs.
codec: int8
diloco:
  local_steps: 50
  outer_lr: 0.7
  outer_momentum: 0.9
  fragments: 5  # a fifth of the model leaves every 10 steps, while training goes on
  # island: host  # ranks on one host then sync at every step
