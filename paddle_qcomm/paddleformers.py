"""qcomm for PaddleFormers' Trainer."""

from __future__ import annotations

from dataclasses import dataclass

from .requirements import importing_extra

with importing_extra("paddleformers"):
    from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments

from .trainer.arguments import PickledAsStock, QCommArguments
from .trainer.callback import Callback
from .trainer.mixin import Mixin

__all__ = [
    "QCommArguments",
    "QCommCallback",
    "QCommMixin",
    "QCommTrainer",
    "QCommTrainingArguments",
]


class QCommCallback(Callback, TrainerCallback):
    __doc__ = Callback.__doc__
    trainer_package = "paddleformers"


class QCommMixin(Mixin):
    """Makes a Trainer class obey the `qcomm` argument: `class Mine(QCommMixin, SFTTrainer)`."""

    qcomm_callback_class = QCommCallback


class QCommTrainer(QCommMixin, Trainer):
    """PaddleFormers' Trainer, obeying the `qcomm` argument."""


@dataclass(repr=False)
class QCommTrainingArguments(PickledAsStock, QCommArguments, TrainingArguments):
    """PaddleFormers' TrainingArguments, with the `qcomm` field."""
