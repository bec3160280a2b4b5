"""The methods and attributes of a Trainer that qcomm replaces."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..paddle_compat.versions import require
from .swap import around, swapped, wrap_for_good, wrapped

Wrapper = Callable[..., Any]
"""A function that takes the stock method, and then that method's arguments."""


def around_training_step(trainer: Any, wrapper: Wrapper) -> AbstractContextManager[None]:
    return wrapped(trainer, "training_step", wrapper)


def around_saving(trainer: Any, wrapper: Wrapper) -> AbstractContextManager[None]:
    require(trainer, "_rotate_checkpoints", "_sorted_checkpoints")
    return wrapped(trainer, "_save_checkpoint", wrapper)


def around_step_end(callback: Any, wrapper: Wrapper) -> AbstractContextManager[None]:
    return wrapped(callback, "on_step_end", wrapper)


def around_listing_checkpoints(trainer: Any, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Wraps the listing of a Trainer's checkpoints, in the order in which it deletes them."""
    return wrapped(trainer, "_sorted_checkpoints", wrapper)


def around_reporting(trainer: Any, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Wraps the method in which a Trainer logs, evaluates and saves, as `trainer.control` says."""
    return wrapped(trainer, "_maybe_log_save_evaluate", wrapper)


def without_loss_scaler(trainer: Any) -> AbstractContextManager[None]:
    return swapped(trainer, "do_grad_scaling", False)


@contextmanager
def rotations_put_off(trainer: Any) -> Iterator[list[Callable[[], None]]]:
    """Yields the deletions of older checkpoints that the Trainer asks for inside the block."""
    rotations: list[Callable[[], None]] = []

    def later(stock: Any, *args: Any, **kwargs: Any) -> None:
        rotations.append(functools.partial(stock, *args, **kwargs))

    with wrapped(trainer, "_rotate_checkpoints", later):
        yield rotations


def wrap_train(trainer: Any, callback: object, wrapper: Wrapper) -> None:
    """Wraps `train` for the Trainer's life, and only once for each callback."""
    if getattr(trainer.train, "qcomm_callback", None) is not callback:
        trainer.train = around(trainer, "train", wrapper)
        trainer.train.qcomm_callback = callback


def wrap_next_train(trainer: Any, wrapper: Wrapper) -> None:
    """Wraps `train` for one call, unless it is wrapped already."""

    def once(*args: Any, **kwargs: Any) -> Any:
        if vars(trainer).get("train") is train:  # Else another wrapper has come on top.
            del trainer.train
        return wrapper(*args, **kwargs)

    if "train" not in vars(trainer):
        trainer.train = train = around(trainer, "train", once)


def wrap_methods(module: str, wrappers: dict[tuple[str, str], Wrapper]) -> None:
    """Wraps a module's methods, given by class and name, for the life of the process."""
    for (kind, name), wrapper in wrappers.items():
        # From sys.modules, since a lazy module puts another in its place.
        wrap_for_good(getattr(sys.modules[module], kind), name, wrapper)
