"""The `qcomm` command: `run`, `check` and `bench`. It may use every other layer."""
