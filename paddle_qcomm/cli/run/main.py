"""`qcomm run`: checks its arguments, and runs a script as `python -u` would, or else a command."""

from __future__ import annotations

import builtins
import logging
import multiprocessing
import os
import sys
import tempfile
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from ...config import as_text, names_file, to_config
from ...log import say
from ...requirements import require_paddle
from .notes import Note, leave_note, own_rank, read_notes, why_not_compressed
from .programs import command_for, is_python_script
from .settings import VARIABLE, Settings, run_codec_file
from .turn_on import CompressionInstaller


def run(words: Sequence[str], is_command: bool, source: str | None, codec_file: str | None) -> int:
    """Runs the script or command in `words`. `is_command` says that `--` came before them."""
    if source is not None:
        source = as_text(source) or "off"
    leave_outer_run()
    require_paddle()  # Only now, since looking for Paddle would set off the outer run.
    codec_file = codec_file and os.path.abspath(codec_file)
    if not is_command and is_python_script(words[0]):
        _replace_process(words[0], words[1:], source, codec_file)
    command = command_for(words, prefers_path=is_command)
    # Its other hosts hear of a bad file only by this one's absence, but no rank has started yet.
    if not codec_file:
        _check(source, None)
    else:
        # Apart, since the file imports Paddle, whose threads would take the command's signals.
        checker = multiprocessing.get_context("fork").Process(
            target=_check, args=(source, codec_file)
        )
        checker.start()
        checker.join()
        if checker.exitcode:
            return 1
    from .command import run_command

    return run_command(words[0], command, _absolute(source), codec_file)


def leave_outer_run() -> None:
    """Takes the place of a `qcomm run` above this process, if there is one."""
    if outer := Settings.inherited():
        leave_note(outer.notes, Note(own_rank()))
        os.environ[VARIABLE] = ""


def _replace_process(
    script: str, words: Sequence[str], source: str | None, codec_file: str | None
) -> NoReturn:
    """Runs the script in a new interpreter in this process, so exits and signals need no relay."""
    start = f"__import__('{__name__}').cli.run.main.run_script({source!r}, {codec_file!r})"
    os.execv(sys.executable, [sys.executable, "-u", "-c", start, script, *words])


def run_script(source: str | None, codec_file: str | None) -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    # A bad file on one of many hosts is left to the start-up check, which all ranks hear.
    is_checked_later = names_file(source) and int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) > 1
    _check(None if is_checked_later else source, codec_file)
    installer, folder = CompressionInstaller(source, None), None
    installer.install()
    if own_rank() is None:  # It may start the ranks itself, as with `paddle.distributed.spawn`.
        folder = tempfile.TemporaryDirectory(prefix="qcomm-run-")
        os.environ.update(Settings(_absolute(source), codec_file, folder.name).variables())

    def say_if_unused() -> None:
        notes = read_notes(folder.name).values() if folder else []
        if reason := why_not_compressed([Note(own_rank(), installer.why_not), *notes]):
            say(f"nothing was compressed: {sys.argv[0]} {reason}.", logging.WARNING)

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    except SystemExit as stop:
        if not stop.code:
            say_if_unused()
        raise
    else:
        say_if_unused()
    finally:
        if folder:
            folder.cleanup()


def _check(source: str | None, codec_file: str | None) -> None:
    """Registers the user's codec, and exits if the config is bad."""
    if codec_file:
        run_codec_file(codec_file)
    if source not in (None, "off"):
        try:
            to_config(str(source))
        except ValueError as error:
            sys.exit(f"qcomm run: {error}")


def _absolute(source: str | None) -> str | None:
    is_file = source not in (None, "off") and names_file(source)
    return os.path.abspath(os.path.expanduser(str(source))) if is_file else source
