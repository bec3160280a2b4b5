"""`qcomm run`: runs a training script as `python -u` would, with compression in its Trainers."""

from __future__ import annotations

import builtins
import logging
import os
import runpy
import sys
import types
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from ..config import names_file, to_config
from ..log import say
from ..trainer.injection import Injection


def replace_process(
    script: str, words: Sequence[str], source: str | None, codec_file: str | None
) -> NoReturn:
    """A new interpreter takes this process's place, so exit codes and signals need no relay."""
    if not os.path.isfile(script):
        raise ValueError(f"{script}: no such script")
    start = f"__import__('{__name__}').cli.run.run_script({source!r}, {codec_file!r})"
    os.execv(sys.executable, [sys.executable, "-u", "-c", start, script, *words])


def run_script(source: str | None, codec_file: str | None) -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if codec_file:
        runpy.run_path(codec_file)
    _check_early(source)
    injection = Injection(source, _callback_class)
    injection.install()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    except SystemExit as stop:
        if not stop.code:
            _say_if_unused(injection)
        raise
    _say_if_unused(injection)


def _callback_class(package: str) -> type:
    return import_module(f"..{package}", __package__).QCommCallback


def _check_early(source: str | None) -> None:
    """A bad file on one of many hosts is left to the start-up check, which all ranks hear."""
    if source is None or source.strip().lower() == "off":
        return
    if not names_file(source) or int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) == 1:
        try:
            to_config(source)
        except ValueError as error:
            sys.exit(f"qcomm run: {error}")


def _say_if_unused(injection: Injection) -> None:
    if not injection.has_seen_trainer:
        say(
            f"nothing was compressed: {sys.argv[0]} built no Trainer of PaddleNLP or "
            "PaddleFormers in this process. For a loop of your own, use paddle_qcomm.GradSync.",
            logging.WARNING,
        )
