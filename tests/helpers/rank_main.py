"""The script of each rank.

It stops after `MAXFAIL` failures, by default the first, since the ranks may then be out of step.
"""

import gc
import os
import sys
import zlib  # noqa: F401  Paddle 2.6 breaks it unless it comes first.
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2]))
gc.set_threshold(100_000)  # Or a fifth of the imports' time goes to collections.
options = [
    f"--maxfail={os.environ.get('MAXFAIL', 1)}",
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
