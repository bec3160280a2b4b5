"""What `qcomm run` hands down to the processes below it, through their environment."""

from __future__ import annotations

import json
import os
import runpy
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "QCOMM_RUN"
"""The variable that holds `Settings` as JSON. It is empty where qcomm is to stay off."""
BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))


@dataclass(frozen=True)
class Settings:
    """The options of one `qcomm run`. Paths are absolute, since a command may change its folder."""

    source: str | None
    codec_file: str | None
    notes: str
    """The folder in which each process leaves a note."""
    profile_steps: int | None = None
    """Under `qcomm profile`, the steps after which the job ends, or 0."""

    @classmethod
    def inherited(cls) -> Settings | None:
        """The settings of the `qcomm run` above this process, if there is one."""
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def variables(self) -> dict[str, str]:
        return {
            VARIABLE: json.dumps(asdict(self)),
            "QCOMM_RUN_BOOTSTRAP": BOOTSTRAP,  # For paddle_qcomm.pth.
            "PYTHONPATH": python_path(),
        }


def python_path() -> str:
    """This process's PYTHONPATH, with the bootstrap folder in front."""
    return os.pathsep.join(filter(None, [BOOTSTRAP, os.environ.get("PYTHONPATH")]))


def run_codec_file(path: str) -> None:
    """Runs the file outside of `qcomm run`, or each Python that it starts would run it again."""
    settings, os.environ[VARIABLE] = os.environ.get(VARIABLE, ""), ""
    try:
        runpy.run_path(path)
    finally:
        os.environ[VARIABLE] = settings
