"""Drives a `Strategy` from a Trainer's loop. It imports no Trainer: the bindings supply them."""
