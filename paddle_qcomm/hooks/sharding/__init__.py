"""Takes over the calls by which Paddle's sharding sends gradients and weights."""
