"""Compresses activations, beside a strategy or in a loop that has none."""
