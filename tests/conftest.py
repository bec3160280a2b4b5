import os
from pathlib import Path

from hypothesis import settings
from outcomes import pytest_configure  # noqa: F401  Pytest finds the hook here.
from rank_results import pytest_runtest_protocol  # noqa: F401

os.environ["QCOMM_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "cubins")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
