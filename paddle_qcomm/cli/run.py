"""`qcomm run SCRIPT`: runs a training script as `python -u` would, with compression on."""

from __future__ import annotations

import builtins
import logging
import os
import runpy
import shutil
import sys
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from ..config import names_file, to_config
from ..log import say
from .activation import VARIABLE, Activation
from .run_command import run_command


def run(words: Sequence[str], is_command: bool, source: str | None, codec_file: str | None) -> int:
    """`is_command` says that `--` came before the words."""
    first, is_script = words[0], words[0].endswith(".py")
    if os.path.isfile(first) and not (is_command or first.endswith(".sh")):
        _replace_process(first, words[1:], source, codec_file)
    if os.path.isfile(first) and is_script:
        words = [sys.executable, "-u", *words]
    elif not shutil.which(first):
        problem = "is not executable" if os.path.isfile(first) else "no such command"
        raise ValueError(f"{first}: {'no such script' if is_script else problem}")
    if codec_file:
        runpy.run_path(codec_file)
    # Its other hosts hear of a bad file only by this one's absence, but no rank has started yet.
    if source is not None and source.strip().lower() != "off":
        to_config(source)
    return run_command(words, source, codec_file)


def _replace_process(
    script: str, words: Sequence[str], source: str | None, codec_file: str | None
) -> NoReturn:
    """A new interpreter takes this process's place, so exit codes and signals need no relay."""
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
    os.environ.pop(VARIABLE, None)  # Of an outer `qcomm run`, whose config this one replaces.
    activation = Activation(source, None)
    activation.install()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    except SystemExit as stop:
        if not stop.code:
            _say_if_unused(activation)
        raise
    _say_if_unused(activation)


def _check_early(source: str | None) -> None:
    """A bad file on one of many hosts is left to the start-up check, which all ranks hear."""
    if source is None or source.strip().lower() == "off":
        return
    if not names_file(source) or int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) == 1:
        try:
            to_config(source)
        except ValueError as error:
            sys.exit(f"qcomm run: {error}")


def _say_if_unused(activation: Activation) -> None:
    if reason := activation.why_not:
        say(f"nothing was compressed: {sys.argv[0]} {reason}.", logging.WARNING)
