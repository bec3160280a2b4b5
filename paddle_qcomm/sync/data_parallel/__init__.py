"""Averages whole gradients once in a step, overlapped with the backward pass."""
