"""Takes over the calls in which a model sends its activations."""
