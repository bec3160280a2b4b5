"""Measures each parameter's per-weight error, and gives a finer codec to those that need it."""
