# DiLoCo for a run of a few dozen outer steps, in which a momentum of 0.9 never settles.
codec: int8
diloco:
  local_steps: 50
  outer_lr: 1.0
  outer_momentum: 0.7
  fragments: 5
