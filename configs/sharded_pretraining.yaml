# Pretraining under sharding stage 1 or 2, on a slow link. At such learning rates most weights change
# in each step, so their quantized changes are smaller than the lossless ones.
codec: int4
weights: int4
warmup_steps: 100  # exact while the first gradients are large and erratic
