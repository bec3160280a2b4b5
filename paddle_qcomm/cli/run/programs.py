"""Works out how to start what `qcomm run` was given: a Python script, or any other program."""

from __future__ import annotations

import ast
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress

from .notes import own_rank

_MOST_BYTES = 1 << 20


def is_python_script(path: str) -> bool:
    """Whether this is a file that our own Python should run."""
    if not os.path.isfile(path) or path.endswith(".sh"):
        return False
    if path.endswith(".py"):
        return True
    if (text := _text_of(path)) is None:
        return False
    is_executable = os.access(path, os.X_OK)
    if interpreter := _interpreter_in(text):
        # A launcher such as fleetrun is Python too, but has to run in the Python that it names.
        return "python" in " ".join(interpreter) and bool(own_rank() or not is_executable)
    return not is_executable or _reads_as_python(text)


def command_for(words: Sequence[str], prefers_path: bool) -> list[str]:
    """The words to execute. `prefers_path` puts a command on PATH before a file in this folder."""
    name, *arguments = words
    is_file = os.path.isfile(name)
    if is_file and name.endswith(".py"):
        return [sys.executable, "-u", *words]
    on_path = shutil.which(name)
    path = os.path.join(os.curdir, name) if is_file and not os.path.dirname(name) else name
    if on_path and (prefers_path or not is_file):
        path = on_path
    elif not is_file:
        raise ValueError(f"{name}: no such {'script' if name.endswith('.py') else 'command'}")
    text, is_executable = _text_of(path), os.access(path, os.X_OK)
    interpreter = _interpreter_in(text) if text else []
    if interpreter and not shutil.which(interpreter[0]):
        raise ValueError(f"{name}: its first line names {interpreter[0]}, which is missing")
    if is_executable and (text is None or interpreter):
        return [name if path == on_path else path, *arguments]
    if text is None or not (is_executable or interpreter or name.endswith(".sh")):
        raise ValueError(f"{name}: is not executable")
    # Like a shell, we take a script without a shebang for the shell's own.
    shell = [shutil.which("bash") or "/bin/sh"]
    interpreter = interpreter or ([sys.executable, "-u"] if _reads_as_python(text) else shell)
    return [*interpreter, path, *arguments]


def _text_of(path: str) -> bytes | None:
    """The start of a script. None for a binary, which need not even be readable."""
    with suppress(PermissionError), open(path, "rb") as file:
        text = file.read(_MOST_BYTES)
        return None if b"\0" in text.partition(b"\n")[0] else text
    return None


def _interpreter_in(text: bytes) -> list[str]:
    """The program that a shebang names, and its one argument."""
    line = os.fsdecode(text.partition(b"\n")[0])
    return line[2:].strip().split(maxsplit=1) if line.startswith("#!") else []


def _reads_as_python(text: bytes) -> bool:
    """Whether the text parses, and imports something. Parsing alone would let `make -j` pass."""
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return False
    return any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in nodes)
