# DiLoCo from scratch. docs/diloco.md has the rest of the recipe.
codec: int8
warmup_steps: 240  # a tenth of the run, as exact data parallel
diloco:
  local_steps: 30
  outer_lr: 0.8
  outer_momentum: 0.75
  fragments: 5
  delay: 1  # raise it if qcomm/sync_ms shows waits
