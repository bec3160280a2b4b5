"""`pack`, `unpack`, and the schema of every saved state. It calls no other rank."""
