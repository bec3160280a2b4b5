"""Turns compression on in this process, for whatever kind of training it turns out to run."""

from __future__ import annotations

import atexit
import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

from ...config import as_text
from ...hooks.imports import after_import
from ...trainer.injection import CallbackInjector
from .notes import NO_STEP, NO_TRAINING, Note, leave_note, own_rank
from .settings import Settings, python_path, run_codec_file


class CompressionInstaller:
    def __init__(self, source: str | None, codec_file: str | None) -> None:
        self._codec_file = codec_file
        self._source = as_text(True if source is None else source)
        """The config for loops without a Trainer. None if `--qcomm` has turned qcomm off."""
        self._injector = CallbackInjector(source, _callback_class)
        self._loops: Any = None

    def install(self) -> None:
        self._injector.install()
        after_import("paddle", self._on_paddle)

    @property
    def why_not(self) -> str:
        """Why nothing was compressed. Empty if something was, or if qcomm was turned off."""
        if self._source is None:
            return ""
        is_on = self._injector.has_seen_trainer or (self._loops and self._loops.has_taken_over)
        transports = sys.modules.get("paddle_qcomm.comm.transport")
        if not (is_on or (transports and transports.has_been_used())):  # By the script's own calls.
            return NO_TRAINING
        return "" if sys.modules["paddle"].distributed.get_world_size() > 1 else "ran on one rank"

    def _on_paddle(self) -> None:
        from ...hooks.distributed import require_qcomm_on_all_ranks
        from ...sync.takeover import Takeover

        if self._codec_file:
            run_codec_file(self._codec_file)
        if self._source is not None:
            self._loops = Takeover(self._source, is_on=lambda: not self._injector.has_seen_trainer)
            require_qcomm_on_all_ranks(self._loops.take_over_activations)


class ProfileInstaller(CompressionInstaller):
    """Turns compression off, also where the script's own arguments ask for it, and profiles."""

    def __init__(self, folder: str, steps: int) -> None:
        super().__init__("off", None)
        self._settings = folder, steps
        self._profiler: Any = None

    @property
    def why_not(self) -> str:
        """Why there may be no profile."""
        if self._profiler is None or not (steps := self._profiler.turns.count):
            return NO_STEP
        if sys.modules["paddle"].distributed.get_world_size() == 1:
            return "ran on one rank, which sends nothing"
        if problem := self._profiler.problem:
            return f"could not be profiled. {problem.removesuffix('.')}"
        return f"took only {steps} of the 3 optimizer steps that one needs" if steps < 3 else ""

    def _on_paddle(self) -> None:
        from ..profile.profiler import Profiler

        self._profiler = Profiler(*self._settings)


@cache  # Nested runs from two installs have a bootstrap folder each.
def turn_on_from_environment() -> None:
    if (settings := Settings.inherited()) is None:
        return
    installer, process = CompressionInstaller(settings.source, settings.codec_file), os.getpid()
    if settings.profile_steps is not None:
        installer = ProfileInstaller(settings.notes, settings.profile_steps)
    installer.install()
    after_import("paddleformers.cli.cli", _put_bootstrap_first)

    def note(has_exited: bool) -> None:
        error = getattr(sys, "last_value", None)
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}" if error else ""
        why_not = installer.why_not if has_exited else ""
        if os.getpid() == process:  # A forked worker has this function too.
            leave_note(settings.notes, Note(own_rank(), why_not, failure, has_exited))

    note(False)
    atexit.register(note, True)


def _put_bootstrap_first() -> None:
    """Moves the bootstrap folder before site-packages, which PaddleFormers' command puts first."""
    os.environ["PYTHONPATH"] = python_path()


def _callback_class(package: str) -> type:
    return import_module(f"paddle_qcomm.{package}").QCommCallback
