"""The callback, which is the one implementation behind every way to turn qcomm on."""

from __future__ import annotations

import functools
import inspect
import warnings
from contextlib import nullcontext, suppress
from typing import Any

from paddle import nn

from ..comm.attendance import training_without_qcomm
from ..config import ConfigLike, as_text
from ..hooks.backward.reducer import reducers_built_on_demand
from ..hooks.distributed import bools_sent_as_int32
from ..hooks.trainer import wrap_next_train, wrap_train
from ..paddle_compat.frames import calling_trainer
from ..paddle_compat.topology import Topology
from ..paddle_compat.versions import require, warn_if_untested
from ..sync.agreement import agree_on_job
from .arguments import are_same_config, check_early
from .checkpoints.resume import agree_on_checkpoint
from .modes import refuse_other_modes
from .session import Session

_FROM_ARGUMENTS: Any = object()


class Callback:
    """Swaps the Trainer's gradient sync for a quantized one.

    Args:
        config: A codec's name, a path, a dict, a `Config`, or `"off"` or None to do nothing. Left
            out, it is the Trainer's `qcomm` argument if the arguments have that field, or int8.

    Raises:
        ValueError: If the config is bad. In `train()`, on every rank, if the ranks' setups differ.
        NotImplementedError: When a Trainer starts in a parallel mode that qcomm cannot compress.

    Example:
        >>> Trainer(model=model, args=args, callbacks=[QCommCallback("int8")]).train()
    """

    is_qcomm_callback = True
    trainer_package: str
    """The trainer package that a binding's subclass is for."""

    def __init__(self, config: ConfigLike | None = _FROM_ARGUMENTS) -> None:
        self._given = config is not _FROM_ARGUMENTS
        self._source = as_text(config) if self._given else None
        if self._source is not None:
            check_early(self._source)
        self._session: Session | None = None
        self._broadcast, self._has_begun = True, False

    def attach(self, trainer: Any) -> None:
        """Go first among the callbacks, and put `trainer.train` inside our set-up and clean-up."""
        if not self._given:
            self._source = as_text(getattr(trainer.args, "qcomm", True))
        if self._source is None:
            return
        warn_if_untested(self.trainer_package)
        require(trainer, "model_wrapped", "training_step", "do_grad_scaling")
        refuse_other_modes(trainer.args)
        handler = trainer.callback_handler
        others = [callback for callback in handler.callbacks if callback is not self]
        if any(other is not self and other._source for other in our_callbacks(trainer)):
            raise ValueError(
                "qcomm is turned on twice, and would sync each gradient twice. Keep one "
                "QCommCallback, or the `qcomm` argument."
            )
        # The others then see averaged gradients, and our statistics in their logs.
        handler.callbacks = [self, *others]
        wrap_train(trainer, self, functools.partial(self._train, trainer, self._source))

    def _train(self, trainer: Any, source: str, train: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._close()
        if self not in trainer.callback_handler.callbacks:
            return train(*args, **kwargs)
        if not isinstance(trainer.model, nn.Layer):
            raise NotImplementedError(
                f"qcomm syncs a Trainer's one model, and that of {type(trainer).__name__} is no "
                "Layer, as in PPO and GRPO. Train without qcomm."
            )
        # Before DataParallel broadcasts, which would hang on parameters that differ.
        agree_on_job(trainer.model, source, Topology.current())
        # Only a new wrapper broadcasts, and only rank 0 loads a resumed run's weights.
        self._broadcast, self._has_begun = trainer.model_wrapped is not trainer.model, False
        args, kwargs = _with_agreed_checkpoint(trainer, train, args, kwargs)
        try:
            with bools_sent_as_int32(), reducers_built_on_demand():
                result = train(*args, **kwargs)
            if not self._has_begun:
                warnings.warn(
                    f"qcomm compressed nothing: {type(trainer).__name__}.train never called "
                    "its callbacks. For a loop of your own, use paddle_qcomm.GradSync.",
                    stacklevel=3,
                )
            return result
        finally:
            self._close()

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session, self._broadcast = None, True

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.attach(trainer := calling_trainer(self)[0])
        _tell_others_if_off(trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, loop = calling_trainer(self)
        self._has_begun = True
        self.attach(trainer)  # `add_callback` skips on_init_end.
        if self._given:
            _warn_if_argument_is_unused(trainer)
        if self._source is not None:
            broadcast = self._broadcast
            self._close()
            self._session = Session(trainer, self._source, loop, broadcast)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.begin_step(state.global_step + 1)

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.sync(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.end_step()
            # Before the last step's evaluation and checkpoint.
            if state.global_step >= state.max_steps or control.should_training_stop:
                self._session.finish()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None and control.should_training_stop:
            self._session.finish()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._session is not None and logs is not None and "loss" in logs:
            logs.update(self._session.logs())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None:
            if not (args.load_best_model_at_end and state.best_model_checkpoint):
                self._session.finish()
            self._session.end_training()
        self._close()


def our_callbacks(trainer: Any) -> list[Callback]:
    return [given for given in trainer.callback_handler.callbacks if isinstance(given, Callback)]


def _is_followed(trainer: Any, source: str) -> bool:
    return any(are_same_config(source, callback._source) for callback in our_callbacks(trainer))


def add_callback(trainer: Any, source: str | None, callback_class: type[Callback]) -> None:
    """Add our callback, unless `source` is off or one with the same config is there."""
    if source is None:
        _tell_others_if_off(trainer)
    if source is None or _is_followed(trainer, source):
        return
    callback = callback_class(source)
    trainer.callback_handler.add_callback(callback)
    callback.attach(trainer)


def _tell_others_if_off(trainer: Any) -> None:
    """Announce a run without qcomm, so that ranks that have it on need not wait for this one."""

    def train(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_on = any(callback._source for callback in our_callbacks(trainer))
        with nullcontext() if is_on else training_without_qcomm():
            return stock(*args, **kwargs)

    if trainer.args.world_size > 1:
        wrap_next_train(trainer, train)


def _warn_if_argument_is_unused(trainer: Any) -> None:
    asked = as_text(getattr(trainer.args, "qcomm", None))
    if asked is None:
        return
    with suppress(ValueError):  # A bad file that nothing uses must not stop one rank alone.
        if _is_followed(trainer, asked):
            return
    warnings.warn(
        f"`--qcomm {asked}` has no effect, since the QCommCallback has a config of its own. "
        "To follow the argument, pass QCommCallback().",
        stacklevel=2,
    )


def _with_agreed_checkpoint(
    trainer: Any, train: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    name = "resume_from_checkpoint"
    first = next(iter(inspect.signature(train).parameters.values()), None)
    if args and first and (first.name == name or first.kind is first.VAR_POSITIONAL):
        return (agree_on_checkpoint(trainer.args, args[0]), *args[1:]), kwargs
    agreed = agree_on_checkpoint(trainer.args, kwargs.get(name))
    return args, kwargs if agreed is kwargs.get(name) else {**kwargs, name: agreed}
