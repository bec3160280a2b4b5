"""Reads Paddle's private names, and holds all that differs by version. It replaces nothing."""
