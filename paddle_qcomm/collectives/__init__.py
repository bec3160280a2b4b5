"""Sums and gathers over a process group. It knows tensors, but no parameters or steps."""
