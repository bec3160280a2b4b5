"""How our sync fits into a Trainer's step, for each way to run in parallel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from ..compression.channel import Channel
from ..config import ConfigLike
from ..hooks.distributed import swapped
from ..hooks.loss_scale import track_loss_scale
from ..hooks.sharding_adapters import take_over
from ..paddle_compat.versions import degree, has_pipeline_option
from ..sync.agreement import agree_on_job
from ..sync.grad_sync import GradSync
from ..sync.topology import data_group, model_is_split, redirect_data_all_reduce

_OTHER_MODES = {
    "sep_parallel_degree": "sep parallel",
    "context_parallel_degree": "context parallel",
    "expert_parallel_degree": "expert parallel groups",
}


def refuse_other_modes(args: Any) -> None:
    modes = [mode for name, mode in _OTHER_MODES.items() if degree(args, name) > 1]
    if getattr(args, "enable_auto_parallel", False):
        modes.append("auto parallel")
    if degree(args, "pipeline_parallel_degree") > 1 and degree(args, "data_parallel_degree") > 1:
        # Either one makes the pipeline all-reduce its own buffers during the backward pass.
        overlaps = ("dp_comm_overlap", "sharding_comm_overlap")
        modes += [f"enable_{one}" for one in overlaps if has_pipeline_option(args, one)]
    if modes and args.world_size > 1:
        raise NotImplementedError(
            "qcomm compresses data parallel and sharding, alone or beside tensor and pipeline "
            f"parallel, and this job uses {' and '.join(modes)}. Turn that off, or train without "
            "qcomm."
        )


class Mode(Protocol):
    """Made at the start of a run, with a stack that undoes its changes at the end."""

    channel: Channel
    steps_between_measurements: int

    def begin_step(self) -> None: ...

    def before_update(self) -> None: ...

    def after_update(self) -> None: ...

    def finish(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def set_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Replicated:
    """Data parallel, in which we sync once in a step.

    The stock Trainer still wraps the model in `DataParallel`, so subclasses find what they expect
    and a resumed run gets rank 0's weights. Only its reducer and the manual all-reduce rest.
    """

    steps_between_measurements = 1

    def __init__(
        self,
        trainer: Any,
        config: ConfigLike,
        undo: ExitStack,
        broadcast: bool,
        on_manual_all_reduce: Callable[[], None],
    ) -> None:
        model, group = trainer.model_wrapped, data_group()
        # Tensor and pipeline parallel have no reducer, and sync by the manual all-reduce alone.
        wrapper = MetaParallelBase if model_is_split() else paddle.DataParallel
        if trainer.args.world_size > 1 and not isinstance(model, wrapper):
            raise NotImplementedError(
                f"qcomm expects the Trainer to wrap the model in {wrapper.__name__}, but "
                f"{type(trainer).__name__} trains a {type(model).__name__}, whose own sync "
                "it cannot turn off."
            )
        inner = trainer.model if model_is_split() else model
        scaler = trainer.scaler if trainer.do_grad_scaling else None
        self._sync = GradSync(
            inner,
            config,
            group=group,
            broadcast=broadcast,
            scaler=scaler,
            optimizer=trainer.optimizer,
        )
        undo.callback(self._sync.close)
        # We call wait() in each step, so a batch that a Trainer drops is no sign of a mistake.
        self._sync._guard.warns_of_clearing = False
        self._sync._guard.remedy = (
            "The Trainer's loop took this step without calling on_optimizer_begin, or ran a "
            "backward pass after qcomm's sync."
        )
        self.channel, self._averager = self._sync._reporter, self._sync._averager
        self._schedule, self._position = trainer.lr_scheduler, 0
        if self._sync.config.diloco and getattr(trainer.args, "use_expert_parallel", False):
            raise NotImplementedError("diloco cannot be used with experts that ranks share")
        if trainer.args.world_size > 1:
            ours = [parameter.tensor for parameter in self._averager.channel.parameters]
            undo.enter_context(redirect_data_all_reduce(group, ours, on_manual_all_reduce))
        self._micro_batches = 0
        self._has_synced = False
        if self._averager.may_overlap:
            stock, accumulation = trainer.training_step, trainer.args.gradient_accumulation_steps
            step = functools.wraps(stock)(functools.partial(self._micro_batch, stock, accumulation))
            undo.enter_context(swapped(trainer, "training_step", step))

    def __str__(self) -> str:
        return str(self._sync)

    def begin_step(self) -> None:
        # Also after an epoch's leftover micro-batches, which the Trainer does not count.
        self._micro_batches = 0

    def before_update(self) -> None:
        if not self._has_synced:
            self._wait()
        self._has_synced = False
        self._position = getattr(self._schedule, "last_epoch", -1)

    def after_update(self) -> None:
        # Islands skip steps on their own, and must not fall behind in the schedule.
        if self._sync._outer and getattr(self._schedule, "last_epoch", None) == self._position:
            self._schedule.step()
        self._sync.step()

    def finish(self) -> None:
        self._sync.finish()

    def state_dict(self) -> dict[str, Any]:
        return self._sync.state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sync.set_state_dict(state)

    def _micro_batch(self, stock: Callable[..., Any], last: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batches += 1
        if self._micro_batches != last:
            self._has_synced = False
            with self._sync.no_sync():
                return stock(*args, **kwargs)
        loss = stock(*args, **kwargs)
        self._wait()  # Now, since the Trainer may scale gradients before on_optimizer_begin.
        return loss

    def _wait(self) -> None:
        steps, self._has_synced = self.channel.stats.steps, True
        self._sync.wait()
        # A group with nothing new to sync must still keep pace with the others' vote.
        if (
            self.channel.is_tuning
            and self._averager.transport
            and self.channel.stats.steps == steps
        ):
            self.channel.end_step()


class Sharded:
    """Sharding, in which we sync whenever Paddle would."""

    # A measured step waits for the device around each of its many sums, and overlaps none.
    steps_between_measurements = 20

    def __init__(self, trainer: Any, config: ConfigLike, undo: ExitStack) -> None:
        settings = agree_on_job(trainer.model, config)
        self._sync = take_over(trainer.model, trainer.model_wrapped, trainer.optimizer, settings)
        undo.callback(self._sync.undo.close)
        self.channel, stock = self._sync.channel, trainer.training_step
        if trainer.do_grad_scaling:
            undo.enter_context(
                track_loss_scale(trainer.scaler, self.channel, sums_come_first=False)
            )

        # Trainers scale and unscale stage 2's gradients before Paddle waits for an overlapped sum.
        @functools.wraps(stock)
        def training_step(*args: Any, **kwargs: Any) -> Any:
            try:
                loss = stock(*args, **kwargs)
            finally:
                if self._sync.failure:
                    raise self._sync.failure
            self._sync.wait()
            return loss

        undo.enter_context(swapped(trainer, "training_step", training_step))

    def __str__(self) -> str:
        return str(self._sync)

    def begin_step(self) -> None:
        pass

    def before_update(self) -> None:
        self._sync.agree_on_maxima()

    def after_update(self) -> None:
        self._sync.end_step()

    def finish(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return self.channel.state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.channel.set_state_dict(state)
