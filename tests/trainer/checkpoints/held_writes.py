"""Holds up, or kills, the processes that write an asynchronous save."""

import importlib
import os
import time
from pathlib import Path

ORDER = Path("order-to-the-writers")
"""It holds `wait` or `die`, and then a pattern for the files that this is about."""


def obey(path):
    while True:
        try:
            order, pattern = ORDER.read_text().split()
        except FileNotFoundError:
            return
        if not Path(path).match(pattern):
            return
        if order == "die":
            os._exit(9)
        time.sleep(0.02)


class Held:
    """A trainer's function that writes a file, but first obeys. It works in a spawned process."""

    def __init__(self, module, name, path_at):
        self.path_at = path_at
        self.stock = getattr(importlib.import_module(module), name)

    def __reduce__(self):
        return Held, (self.stock.__module__, self.stock.__name__, self.path_at)

    def __call__(self, *args, **kwargs):
        obey(args[self.path_at])
        return self.stock(*args, **kwargs)
