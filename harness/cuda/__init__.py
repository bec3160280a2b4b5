"""Checks of the CUDA kernels, and ways to run them without Paddle or without a GPU."""
