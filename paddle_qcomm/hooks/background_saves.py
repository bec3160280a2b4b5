"""Tells when the processes of a Trainer's asynchronous save have written their files."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..paddle_compat.trainers import SAVED_SIGNALS
from ..paddle_compat.versions import require
from .swap import wrapped

Wait = Callable[[], None]
"""A function that returns once files are written, or raises if they never will be. Thread-safe."""

_PAUSE = 0.02
_UNIFIED_WRITERS = {
    "_process_model_weight": "_shared_save_model_flag",
    "_process_master_weight": "_shared_save_master_weight_flag",
    "_process_optimizer_weight": "_shared_save_optimizer_flag",
}
_UNIFIED_OF_PADDLENLP_2 = "paddlenlp.trainer.plugins.unified_checkpoint"


@contextmanager
def background_writes(trainer: Any) -> Iterator[list[Wait]]:
    """Yields a list that, after the save in the block, has a wait for each process left at work."""
    waits: list[Wait] = []
    saver = getattr(trainer, "_async_optimizer_saver", None)
    earlier = saver.result if saver else None
    with _queued_processes() as processes:
        yield waits
    waits += [partial(_wait_for_exit, process) for process in processes]
    if saver and saver.result is not earlier:
        waits.append(partial(_wait_for_optimizer, saver, list(saver.pool._pool)))
    if handler := getattr(trainer, "unified_checkpoint_handler", None):
        require(handler, "async_handler")
        require(writers := handler.async_handler, *_UNIFIED_WRITERS, *_UNIFIED_WRITERS.values())
        waits += [
            partial(_wait_for_flag, getattr(writers, flag), getattr(writers, process))
            for process, flag in _UNIFIED_WRITERS.items()
            if getattr(writers, process) is not None
        ]


def wait_for_zero_cost_save(trainer: Any, folder: Path, rank: int) -> None:
    """Waits for the signal that a worker of PaddleFormers' zero-cost checkpoint writes last."""
    manager = trainer.zcc_manager
    statuses = sys.modules["paddleformers.trainer.utils.zero_cost_checkpoint"].ZCCWorkerStatus

    def has_failed() -> bool:
        errors = (
            worker.status.get_obj().value == statuses.ERROR.value for worker in manager.workers
        )
        return any(errors) or any(process.exitcode for process in manager.processes)

    def has_stopped() -> bool:  # At the end of training, an idle worker exits before a busy one.
        return has_failed() or not any(process.is_alive() for process in manager.processes)

    signals = [folder / f"{signal}{rank}" for signal in SAVED_SIGNALS]
    _wait_until(lambda: any(signal.exists() for signal in signals), has_stopped)


@contextmanager
def _queued_processes() -> Iterator[list[Any]]:
    """Collects the process that PaddleNLP 2.8 starts for each file. It only logs their failures."""
    module = sys.modules.get(_UNIFIED_OF_PADDLENLP_2)
    if module is None:
        yield []
        return
    require(module, "async_save_queue")
    earlier, processes = list(module.async_save_queue), []

    def note(stock: Any, process: Any) -> Any:
        processes.append(process)
        return stock(process)

    with wrapped(module, "check_exitcode", note):
        yield processes
    processes[:] = [one for one in [*processes, *module.async_save_queue] if one not in earlier]


def _wait_for_exit(process: Any) -> None:
    _wait_until(lambda: process.exitcode == 0, lambda: process.exitcode is not None)


def _wait_for_flag(flag: Any, process: Any) -> None:
    """Waits for a unified checkpoint's `async_save`, without the lock: a killed writer keeps it."""
    _wait_until(lambda: flag.get_obj()[0] <= 0, lambda: not process.is_alive())


def _wait_for_optimizer(saver: Any, processes: list[Any]) -> None:
    """Waits for `use_async_save`, whose pool replaces a killed process and hides the lost task."""
    _wait_until(saver.result.ready, lambda: not all(process.is_alive() for process in processes))
    saver._wait_for_previous_result()  # It tries a failed write again, as it would later.


def _wait_until(is_written: Callable[[], bool], has_stopped: Callable[[], bool]) -> None:
    while not is_written():
        if has_stopped() and not is_written():
            raise OSError("the process that writes it in the background has failed")
        time.sleep(_PAUSE)
