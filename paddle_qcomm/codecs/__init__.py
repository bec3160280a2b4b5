"""Payload formats, and the passes into and out of them. It calls kernels, and no other rank."""
