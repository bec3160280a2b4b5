"""The `qcomm` trainer argument."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, field
from typing import Any, Optional

import paddle.distributed as dist

from ..config import ConfigLike, as_text, names_file, to_config
from ..paddle_compat.frames import trainer_in_train


@dataclass
class QCommArguments:
    """Adds the `qcomm` field to an arguments dataclass. List it before the other base.

    Args:
        qcomm: A codec's name, a path or inline JSON. None or `off` leaves the sync as it is.

    Raises:
        ValueError: If the config is bad.

    Example:
        >>> @dataclass
        ... class Arguments(QCommArguments, SFTConfig): ...
    """

    qcomm: Optional[str] = field(
        default=None,
        metadata={
            "help": "Gradient compression: a codec name such as int8, the path of a YAML file, or "
            "inline JSON. Unset or `off` leaves the stock Trainer as it is."
        },
    )

    def __post_init__(self) -> None:
        # A plain string, since the arguments are pickled into each checkpoint.
        self.qcomm = as_text(self.qcomm)
        if self.qcomm is not None:
            check_early(self.qcomm)
        if hasattr(super(), "__post_init__"):
            super().__post_init__()  # type: ignore[misc]

    @property
    def train_batch_size(self) -> int:
        # Every Trainer reads this as it starts, which is the one chance to notice a stock one.
        trainer = trainer_in_train() if self.qcomm else None
        callbacks = trainer.callback_handler.callbacks if trainer else []
        if trainer and not any(hasattr(callback, "is_qcomm_callback") for callback in callbacks):
            warnings.warn(
                f"qcomm is off: {type(trainer).__name__} ignores `--qcomm {self.qcomm}`. Use "
                "QCommTrainer, add QCommMixin to your class, or pass callbacks=[QCommCallback()].",
                stacklevel=2,
            )
        return super().train_batch_size  # type: ignore[misc]


class PickledAsStock:
    """Pickles arguments as their stock class, so that checkpoints open without this package."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        bases = type(self).__bases__
        if PickledAsStock in bases:  # A user's own subclass keeps its type.
            return object.__new__, (bases[-1],), vars(self)
        return super().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin


def are_same_config(source: str, other: str | None) -> bool:
    return source == other or (other is not None and to_config(source) == to_config(other))


def check_early(source: ConfigLike) -> None:
    """Refuse a bad config before the model loads.

    A file can differ from host to host. If this rank raised alone, the others would only see a
    lost connection, so a bad file is left to the start-up check, which raises on all of them.
    """
    try:
        to_config(source)
    except ValueError as error:
        if dist.get_world_size() <= 1 or not names_file(source):
            raise
        warnings.warn(f"training will refuse to start: {error}", stacklevel=2)
