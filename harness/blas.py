"""Paddle's MKL uses only SSE on AMD processors, which more than doubles a matrix product's time."""

from __future__ import annotations

import os
from pathlib import Path


def let_mkl_use_avx2() -> None:
    """For this process and those that it starts. Call it before the first product."""
    processor = Path("/proc/cpuinfo")
    words = set(processor.read_text().split()) if processor.exists() else set()
    if {"AuthenticAMD", "avx2"} <= words:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
