"""`qcomm run`: turns compression on in a command that knows nothing of qcomm."""
