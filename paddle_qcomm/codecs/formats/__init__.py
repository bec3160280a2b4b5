"""The built-in payload formats, each defined in Paddle ops."""
