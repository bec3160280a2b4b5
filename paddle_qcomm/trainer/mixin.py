"""The mixin, which adds the callback to a Trainer whose `qcomm` argument asks for it."""

from __future__ import annotations

from typing import Any

from ..config import as_text
from ..paddle_compat.trainers import is_trainer_class
from .callback import Callback, add_callback, our_callbacks


class Mixin:
    qcomm_callback_class: type[Callback]
    args: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(Mixin)]:
            if is_trainer_class(base) and not issubclass(base, Mixin):
                raise TypeError(
                    f"list QCommMixin before {base.__name__}, or it has no effect: "
                    f"class {cls.__name__}(QCommMixin, ...)"
                )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(self, "callback_handler"):  # A Trainer without a model has none.
            return
        if not our_callbacks(self) and not hasattr(self.args, "qcomm"):
            raise TypeError(
                f"QCommMixin reads the `qcomm` argument, which {type(self.args).__name__} lacks. "
                "Use QCommTrainingArguments, or add QCommArguments to the bases of your class."
            )
        source = as_text(getattr(self.args, "qcomm", None))
        add_callback(self, source, self.qcomm_callback_class)
