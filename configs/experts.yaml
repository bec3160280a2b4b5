# For a mixture of experts, whose tokens are most of its traffic. See docs/activations.md.
codec: int8
activations:
  experts: int8  # the all-to-all, in both directions and both passes
  # pipeline: int8
  # tensor: auto  # only where it measures a gain, which it seldom does inside a host
  # context: auto
