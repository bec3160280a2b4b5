# Links of about 100 Mbit, such as those between sites. See docs/diloco.md for what it costs.
codec: int8
# warmup_steps: 240  # from scratch: a tenth of the run, as exact data parallel
diloco:
  fragments: 5  # a fifth of the model leaves every 6 steps, while training goes on
  # island: host  # ranks on one host then sync at every step
