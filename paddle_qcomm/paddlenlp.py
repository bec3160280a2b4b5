"""qcomm for PaddleNLP's Trainer."""

from __future__ import annotations

from dataclasses import dataclass

from .requirements import importing_extra

with importing_extra("paddlenlp"):
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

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
    trainer_package = "paddlenlp"


class QCommMixin(Mixin):
    """Makes a Trainer class obey the `qcomm` argument.

    Raises:
        TypeError: If it is listed after the Trainer, or the arguments lack that field.

    Example:
        >>> class Mine(QCommMixin, SFTTrainer): ...
    """

    qcomm_callback_class = QCommCallback


class QCommTrainer(QCommMixin, Trainer):
    """PaddleNLP's Trainer, obeying the `qcomm` argument. It takes what the Trainer takes.

    Raises:
        TypeError: If `args` lacks that field.

    Example:
        >>> QCommTrainer(model=model, args=QCommTrainingArguments("output", qcomm="int8")).train()
    """


@dataclass(repr=False)
class QCommTrainingArguments(PickledAsStock, QCommArguments, TrainingArguments):
    """PaddleNLP's TrainingArguments, with the field of `QCommArguments`.

    Example:
        >>> args = QCommTrainingArguments("output", qcomm="int8")
    """
