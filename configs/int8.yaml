# The defaults, written out. `--qcomm int8` does the same.
codec: int8
# bucket_mb: 25  # MiB of fp32 gradients that travel together; unset, devices take more
warmup_steps: 0  # optimizer steps with an exact sync before compression starts
