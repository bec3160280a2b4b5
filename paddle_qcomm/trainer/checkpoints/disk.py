"""File operations whose result outlasts a kill or a power cut."""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

from ...paddle_compat.trainers import writer_of
from .folders import our_files

_HAS_NO_FLUSH = errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP
"""How a file system answers that has nothing to flush, as some do for a folder."""
_NOT_OURS = errno.ENOENT, errno.ESTALE, errno.EACCES
"""How one answers for another rank's lock or temporary file that is gone, or another user's."""


def create_mark(file: Path) -> None:
    """Creates an empty file. A new folder appears with the file in it, never unmarked."""
    folder = file.parent
    if not folder.exists():
        staging = folder.with_name(f".{file.name.partition('.')[0]}")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        (staging / file.name).touch()
        flush(staging)
        try:
            staging.rename(folder)
        except OSError:  # Another rank was first, or this file system renames no folders.
            shutil.rmtree(staging)
            folder.mkdir(exist_ok=True)
    file.write_bytes(b"")
    flush(folder)
    for parent in folder.resolve().parents:  # The job may have made any that it can write to.
        if os.access(parent, os.R_OK | os.W_OK):
            flush(parent)


def flush(path: Path) -> None:
    """Waits until a file's bytes, or the names in a folder, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _HAS_NO_FLUSH:
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def flush_trainer_files(checkpoint: Path, rank: int) -> None:
    """Flushes each file that this rank's Trainer may have written, and each folder."""
    ours = our_files(checkpoint)
    for folder, _, names in os.walk(checkpoint, topdown=False):
        for file in (Path(folder, name) for name in names):
            if file not in ours and writer_of(file) in (None, rank):
                try:
                    flush(file)
                except OSError as error:
                    if error.errno not in _NOT_OURS:
                        raise
        flush(Path(folder))


def discard(folder: Path, rank: int) -> None:
    """Deletes a folder, and leaves no part of it under its name. Other ranks may do the same."""
    empty_trash(folder.parent, rank)
    with suppress(FileNotFoundError):
        folder.rename(_trash(folder.parent, rank))
        flush(folder.parent)
    empty_trash(folder.parent, rank)


def empty_trash(output: Path, rank: int) -> None:
    shutil.rmtree(_trash(output, rank), ignore_errors=True)


def _trash(output: Path, rank: int) -> Path:
    return output / f".qcomm_rank{rank}.trash"
