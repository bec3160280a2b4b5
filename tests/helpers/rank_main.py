"""The script of each rank. It stops at the first failure, since the ranks are then out of step."""

import gc
import sys
import zlib  # noqa: F401  Paddle 2.6 breaks it unless it comes first.

import pytest

gc.set_threshold(100_000)  # Or a fifth of the imports' time goes to collections.
options = [
    "-x",
    "-q",
    "-p",
    "no:cacheprovider",
    "-p",
    "rank_fixtures",
    "--tb=short",
    "--show-capture=no",
]
if __name__ == "__main__":  # A process of an asynchronous save imports this file again.
    sys.exit(pytest.main([*options, "--disable-warnings", "--durations=3", *sys.argv[1:]]))
