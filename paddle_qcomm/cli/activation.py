"""Turns compression on in this process, for whatever kind of training it turns out to run."""

from __future__ import annotations

import atexit
import json
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from ..hooks.imports import after_import
from ..trainer.injection import Injection

VARIABLE = "QCOMM_RUN"
"""JSON with the config, the codec file, and the folder in which each process leaves a note."""
BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))


class Activation:
    def __init__(self, source: str | None, codec_file: str | None) -> None:
        self._source, self._codec_file = source, codec_file
        self._injection = Injection(source, _callback_class)
        self._loops: Any = None

    def install(self) -> None:
        self._injection.install()
        after_import("paddle", self._on_paddle)

    @property
    def why_not(self) -> str:
        """Empty if it has compressed, or was told not to by the script's own arguments."""
        is_on = self._injection.has_seen_trainer or (self._loops and self._loops.has_taken_over)
        transports = sys.modules.get("paddle_qcomm.collectives.transport")
        if not (is_on or (transports and transports.has_been_used())):  # By the script's own calls.
            return (
                "built no Trainer of PaddleNLP or PaddleFormers, and synced no gradients through "
                "DataParallel, fleet or sharding"
            )
        return "" if sys.modules["paddle"].distributed.get_world_size() > 1 else "ran on one rank"

    def _on_paddle(self) -> None:
        from ..hooks.distributed import require_qcomm_on_all_ranks
        from ..sync.takeover import Takeover
        from ..trainer.arguments import as_text

        if self._codec_file:
            runpy.run_path(self._codec_file)
        if source := as_text(self._source or True):
            require_qcomm_on_all_ranks()
            self._loops = Takeover(source, is_on=lambda: not self._injection.has_seen_trainer)


def activate_from_environment() -> None:
    if VARIABLE not in os.environ:
        return
    settings, process = json.loads(os.environ[VARIABLE]), os.getpid()
    activation = Activation(settings["source"], settings["codec_file"])
    activation.install()
    after_import("paddleformers.cli.cli", _put_bootstrap_first)
    rank = os.environ.get("PADDLE_TRAINER_ID")

    def leave_note(has_exited: bool) -> None:
        error = getattr(sys, "last_value", None)
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}" if error else ""
        note = {"rank": rank, "has_exited": has_exited, "failure": failure}
        note["why_not"] = activation.why_not
        # A forked worker has this function too, and `qcomm run` may have ended before us.
        if os.getpid() == process and Path(settings["notes"]).is_dir():
            Path(settings["notes"], f"{process}.json").write_text(json.dumps(note))

    leave_note(False)
    atexit.register(leave_note, True)


def _put_bootstrap_first() -> None:
    """PaddleFormers' command puts site-packages first, where a sitecustomize would hide ours."""
    paths = filter(None, [BOOTSTRAP, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def _callback_class(package: str) -> type:
    return import_module(f"..{package}", __package__).QCommCallback
