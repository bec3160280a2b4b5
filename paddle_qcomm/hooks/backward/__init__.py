"""Follows the backward pass, and keeps others off the gradients that travel during it."""
