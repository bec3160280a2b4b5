"""What the tests, the benchmarks and the demo run on: ranks, links, devices and small jobs.

It imports none of them, and is not installed with the package.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
