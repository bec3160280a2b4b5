# For runs of several hundred outer steps. 4 islands send a thousandth of fp32 gradients' bytes.
codec: int8
diloco:
  local_steps: 30
  density: 0.055
  error_decay: 0.85
  outer_lr: 3.0  # far above a dense step's, since each island sends only a part of its changes
  outer_momentum: 0
