"""Copies a folder before each change that a rank makes to it: what a kill would leave there."""

import fcntl
import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import paddle.distributed as dist

_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_listeners, _this_thread = [], threading.local()


def _on_event(event, details):
    if _listeners and event in _CHANGES and not getattr(_this_thread, "is_copying", False):
        _this_thread.is_copying = True
        try:
            _listeners[0](event, details)
        finally:
            _this_thread.is_copying = False


sys.addaudithook(_on_event)


def contents(folder):
    """By relative path, the size of each file, and None for each folder."""
    while True:
        with suppress(FileNotFoundError):  # Another rank is at work there.
            return {
                str(path.relative_to(folder)): None if path.is_dir() else path.stat().st_size
                for path in folder.rglob("*")
            }


@contextmanager
def moments_of(folder):
    """Afterwards, the list has a copy of each state that the ranks have brought the folder into."""
    album = folder.with_name(f"{folder.name}-moments")
    for path in (folder, album):
        path.mkdir(exist_ok=True)

    def copy_if_new():
        # The other ranks stop here at their next change, so the folder soon holds still.
        with album.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            count = len(os.listdir(album))
            copy = album / str(count)
            while not count or contents(folder) != contents(album / str(count - 1)):
                with suppress(OSError):
                    shutil.copytree(folder, copy)
                    if contents(folder) == contents(copy):
                        return
                shutil.rmtree(copy, ignore_errors=True)

    def on_change(event, details):
        # Folders are emptied by descriptor, so those events have no full path.
        if event in ("os.remove", "os.rmdir") or folder.name in str(details[0]):
            copy_if_new()

    moments = []
    _listeners.append(on_change)
    try:
        yield moments
    finally:
        _listeners.clear()
    copy_if_new()
    dist.barrier()
    moments += sorted(album.iterdir(), key=lambda copy: int(Path(copy).name))
    dist.barrier()
