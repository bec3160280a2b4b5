"""The `qcomm` command: `run`, `profile`, `check` and `bench`. It may use every other layer."""
