"""Sends the sums that Paddle's sharding asks for. Its adapters are in `hooks`."""
