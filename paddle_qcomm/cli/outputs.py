"""Checks the files that a command is to write, before it measures anything."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path


def check_outputs(json: str | None, plot: str | None) -> None:
    for path in map(Path, filter(None, [json, plot])):
        is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not path.parent.is_dir() or not is_writable:
            raise ValueError(f"{path} cannot be written")
    if plot and find_spec("matplotlib") is None:
        raise ValueError(
            '--plot needs matplotlib: run `pip install ".[plot]"` in a clone of paddle_qcomm'
        )
    if plot and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, not {plot}")
