"""The script of each rank. It starts in a folder that `rank_journal.prepare` has made."""

import gc
import sys
import zlib  # noqa: F401  Paddle 2.6 breaks it unless it comes first.
from pathlib import Path

import pytest
from rank_journal import Writer

sys.path.append(str(Path(__file__).parents[2]))
gc.set_threshold(100_000)  # Or a fifth of the imports' time goes to collections.
options = ["-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
options += ["--tb=short", "--show-capture=no", "--disable-warnings", "--durations=3"]
if __name__ == "__main__":  # A process of an asynchronous save imports this file again.
    sys.exit(pytest.main([*options, *sys.argv[1:]], plugins=[Writer(Path.cwd())]))
