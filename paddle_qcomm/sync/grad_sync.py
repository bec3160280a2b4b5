"""`GradSync`: averages a model's gradients over the ranks."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import ReduceOp

from ..codecs import tensors
from ..collectives.background import Background, why_no_background
from ..collectives.exact import exact_broadcast
from ..collectives.flags import largest, same_on_all_ranks
from ..collectives.patching import swapped
from ..collectives.transport import Transport
from ..config import ConfigLike
from ..versions import require, warn_if_untested
from .agreement import agree_on_setup
from .compressor import Compressor
from .diloco import OuterLoop
from .gradients import Parameter, shared_parameters, shared_state
from .islands import Islands
from .loss_scale import following
from .overlap import Overlap, bucket_values
from .reducer import refuse_sparse_reducer
from .replica import Replica
from .sparse import average_sparse, make_dense
from .stats import Stats
from .topology import copies_in_other_data_groups, is_pipelined, refuse_unsupported

_UNUSED, _SPARSE, _DENSE, _NEW_MAXIMUM = range(4)
_BUCKETS_PER_SAMPLE = 4
_WAITS_WITHOUT_A_STEP = 3


class GradSync:
    """Call `wait()` between the backward pass and the optimizer's step.

    Gradients start to travel during a backward pass outside `no_sync()`, and are off their
    parameters until `wait()` returns.

    Every rank must create it at the same point: it checks that ranks have the same config and
    parameters, and copies the first rank's weights to the others unless `broadcast` is false.
    A `paddle.DataParallel` model stops syncing by itself until `close()`. With fp16, pass the
    `GradScaler`, and call `wait()` before it unscales. With `diloco`, pass the optimizer, call
    `step()` after each of its steps, and `finish()` at the end.
    """

    def __init__(
        self,
        model: nn.Layer,
        config: ConfigLike = "int8",
        *,
        group: Any = None,
        broadcast: bool = True,
        scaler: Any = None,
        optimizer: Any = None,
    ) -> None:
        if not isinstance(model, nn.Layer):
            raise TypeError(f"GradSync takes a paddle.nn.Layer, not {type(model).__name__}")
        warn_if_untested()
        wrapper = model if isinstance(model, paddle.DataParallel) else None
        if wrapper is not None:
            require(wrapper, "_layers", "group", "grad_need_sync")
            refuse_sparse_reducer(wrapper)
            model, group = wrapper._layers, group or wrapper.group
        refuse_unsupported(model, group)
        self._transport = world = Transport.of(group)
        self.config = config = agree_on_setup(model, config, world)
        self._parameters = shared_parameters(model)
        self._trainable = [one for one in self._parameters if not one.tensor.stop_gradient]
        self._frozen = [one for one in self._parameters if one.tensor.stop_gradient]
        if config.diloco and optimizer is None:
            raise TypeError(
                "with `diloco`, pass the optimizer: GradSync(model, config, optimizer=)"
            )
        islands = Islands(world, config.diloco) if world and config.diloco else None
        if islands and config.diloco:
            inside = {"codec": config.diloco.island_codec, "rules": (), "error_feedback": None}
            self._transport, config = islands.own, config.model_copy(update=inside)
        exact = copies_in_other_data_groups(model)
        self._compressor = Compressor(config, self._parameters, exact)
        self._maxima = self._compressor.maxima
        self._outer: OuterLoop | None = None
        self._waits = 0
        self._accumulating = False
        self._closed = False
        self._ran_backward: bool | None = None
        """Since the last sync. None until a backward pass has been seen at all."""
        self._overlap: Overlap | None = None
        self._background: Background | None = None
        self._why_no_overlap = ""
        self._undo = ExitStack()
        for maximum in self._maxima.values():
            self._undo.callback(maximum.register().remove)
        if scaler is not None:
            self._undo.enter_context(following(scaler, self._compressor, sums_come_first=True))
        if world and broadcast:
            with tensors.plain_ops():
                for tensor in shared_state(model).values():
                    exact_broadcast(tensor.detach(), world)
        if world and wrapper is not None:
            self._undo.enter_context(swapped(wrapper, "grad_need_sync", False))
        if world and islands:
            replica = Replica(self._trainable, optimizer, scaler)
            self._outer = OuterLoop(self.config, self._trainable, replica, world, islands)
            self._undo.callback(self._outer.close)
        if self._transport:
            self._watch_gradients(exact, self._transport)

    @property
    def stats(self) -> Stats:
        return self._reporter.stats

    @property
    def overlaps(self) -> bool:
        """Whether the next backward pass can start buckets. The same on all ranks."""
        return bool(self._overlap and self._overlap.buckets)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients accumulate on this rank. Inside, `wait()` does nothing."""
        with swapped(self, "_accumulating", True):
            yield

    def wait(self) -> None:
        """Average the gradients. A parameter that no rank used keeps `grad is None`."""
        if self._closed:
            raise RuntimeError("this GradSync is closed, so it no longer averages gradients")
        if self._accumulating:
            return
        self._waits += 1
        if self._outer:
            if not self._outer.steps and self._waits > _WAITS_WITHOUT_A_STEP:
                raise RuntimeError("with `diloco`, call sync.step() after each optimizer step")
            self._outer.before_update()
        with tensors.plain_ops():
            if self._transport is None:
                for maximum in self._maxima.values():
                    if maximum.value is not None:
                        maximum.store_in(maximum.parameter.dense_gradient(), False)
                return
            uses, is_new, report = self._agree_on_use(self._transport)
            used = [one for one in self._parameters if uses[one.name] >= _DENSE]
            sparse = [one.tensor for one in self._parameters if uses[one.name] == _SPARSE]
            for parameter in used:
                if self._use_of(parameter) == _SPARSE:
                    make_dense(parameter.tensor)
            # Tells a repeated `wait()` from gradients that were changed without a backward pass.
            if not is_new and same_on_all_ranks(
                map(Parameter.dense_gradient, used), self._transport
            ):
                return
            for parameter in used:
                if parameter.name in self._maxima:
                    is_fresh = uses[parameter.name] == _NEW_MAXIMUM
                    self._maxima[parameter.name].store_in(parameter.dense_gradient(), is_fresh)
            self._combine(used, sparse, report)
        if self._ran_backward:
            self._ran_backward = False

    def step(self) -> None:
        """With `diloco`, call it after each optimizer step, also a skipped one."""
        if self._outer is None:
            return
        if not all(one.tensor.stop_gradient for one in self._frozen):
            raise RuntimeError(
                "a weight was unfrozen, and DiLoCo has no anchor for it. Call finish() and close() "
                "before you unfreeze it, and then make a new GradSync."
            )
        self._outer.step()

    def finish(self) -> None:
        """With `diloco`, give all ranks the same weights. Call it before you save the model."""
        if self._outer:
            self._outer.finish()

    def state_dict(self) -> dict[str, Any]:
        """This rank's own. With `diloco`, it includes the rank's weights and optimizer state."""
        if self._outer is None:
            return self._compressor.state_dict()
        outer = {**self._outer.state_dict(), "island": self._compressor.state_dict()}
        return {**self._outer.compressor.state_dict(), "diloco": outer}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reporter.set_state_dict(state)
        if self._outer and "diloco" in state:
            try:
                self._compressor.set_state_dict(state["diloco"]["island"])
                self._outer.set_state_dict(state["diloco"])
            except (KeyError, TypeError, AttributeError, AssertionError) as error:
                raise ValueError(f"DiLoCo's state does not fit this job: {error!r}") from error
        elif self._outer:
            self._outer.start_anew()
            warnings.warn("DiLoCo starts anew, from the present weights", stacklevel=2)

    def close(self) -> None:
        """Remove the hooks, and let a `DataParallel` model sync by itself again."""
        if self._outer and not (self._outer.is_shared or self._closed or sys.exc_info()[0]):
            warnings.warn("ranks keep different weights, as finish() was not called", stacklevel=2)
        self._closed = True
        self._undo.close()

    def __str__(self) -> str:
        if self._outer:
            return str(self._outer)
        if self._transport is None:
            return f"codec {self.config.codec}, one rank: nothing to sync"
        line, why_not = self._compressor.describe(self._wire), self._why_no_overlap
        return line + (
            f", no overlap ({why_not})" if why_not else ", overlap" * bool(self._overlap)
        )

    @property
    def _reporter(self) -> Compressor:
        """The one whose traffic crosses the slow link."""
        return self._outer.compressor if self._outer else self._compressor

    @property
    def _wire(self) -> Transport:
        """What gradients travel on."""
        assert self._transport is not None
        return self._background.transport if self._background else self._transport

    def _watch_gradients(self, exact: set[int], transport: Transport) -> None:
        # Paddle changes copies of a weight after their hooks, and a maximum is stored at the end.
        early = {
            one.name: one
            for one in self._trainable
            if one.tensor.ndim and id(one.tensor) not in exact and one.name not in self._maxima
        }
        self._set_up_overlap(list(early.values()), transport)
        self._compressor.voters = transport
        self._compressor.prepare(self._wire)
        for parameter in self._trainable:
            hook = partial(self._on_gradient, early.get(parameter.name))
            self._undo.callback(parameter.tensor.register_hook(hook).remove)

    def _set_up_overlap(self, early: Sequence[Parameter], transport: Transport) -> None:
        size = bucket_values(early, self.config)
        if not (self.config.overlap and size):
            return
        if is_pipelined():
            self._why_no_overlap = "a pipeline's schedule may change gradients after their hooks"
        elif self._compressor.is_adaptive and not transport.blocks:
            self._why_no_overlap = "adaptive waits for the device in each bucket"
        else:
            self._why_no_overlap = why_no_background(transport)
        if not self._why_no_overlap:
            self._background, self._overlap = (
                Background(transport),
                Overlap(early, size, self._send),
            )
            self._undo.callback(self._overlap.end_loans)
            self._undo.callback(self._background.close)

    def _on_gradient(self, early: Parameter | None, gradient: Tensor) -> None:
        self._ran_backward = True
        if self._overlap and early:
            may_send = not self._compressor.is_trying
            self._overlap.before_contribution(early, not self._accumulating, may_send)

    def _send(self, number: int, bucket: Sequence[Parameter], gradients: Sequence[Tensor]) -> None:
        assert self._background is not None
        compressor, is_sample = self._compressor, number % _BUCKETS_PER_SAMPLE == 0
        compressor.feedback.settle_alone()
        compressor.begin_measuring(may_wait=False)
        if compressor.has_feedback:
            compressor.loss_scale()  # It is read from the device once, and not by the sum.
        parts = list(map(compressor.part, bucket, gradients))
        work = partial(compressor.all_reduce, parts, self._wire, ReduceOp.AVG, is_sample)
        self._background.submit(work)

    def _use_of(self, parameter: Parameter) -> int:
        if self._overlap and self._overlap.is_lent(parameter):
            return _DENSE
        gradient = None if parameter.tensor.stop_gradient else parameter.gradient
        if gradient is None:
            return _UNUSED
        if gradient.is_selected_rows():
            return _SPARSE
        maximum = self._maxima.get(parameter.name)
        return _NEW_MAXIMUM if maximum and maximum.value is not None else _DENSE

    def _agree_on_use(self, transport: Transport) -> tuple[dict[str, int], bool, list[int]]:
        """The most that any rank has for each parameter, whether any gradient may be new, and the
        overlap's report."""
        feedback, report = self._compressor.feedback, []
        if self._overlap:
            feedback.settle_alone()
            self._overlap.note_arrival(not self._compressor.is_trying)
            report = self._overlap.report()
        mine = [self._use_of(parameter) for parameter in self._parameters]
        may_be_new = self._ran_backward is not False or _NEW_MAXIMUM in mine
        flags = iter(largest([may_be_new, *mine, *report], transport, feedback.unread))
        is_new, uses = bool(next(flags)), {one.name: next(flags) for one in self._parameters}
        report = [next(flags) for _ in report]
        if feedback.unread is not None:
            feedback.settle(any(flags))
        return uses, is_new, report

    def _combine(self, used: list[Parameter], sparse: list[Tensor], report: list[int]) -> None:
        compressor, wire = self._compressor, self._wire
        with compressor.timed(wire):
            left = self._finish_buckets(used, report)
            parts = [(one, compressor.part(one, one.dense_gradient())) for one in left]
            averaged = [part for one, part in parts if one.name not in self._maxima]
            maxima = [replace(part, codec=None) for one, part in parts if one.name in self._maxima]
            compressor.all_reduce(averaged, wire, ReduceOp.AVG)
            compressor.all_reduce(maxima, wire, ReduceOp.MAX)
            sent = sum(average_sparse(weight, wire) for weight in sparse)
        compressor.stats.bytes_sent += sent
        compressor.stats.stock_bytes += sent
        if compressor.has_feedback:
            compressor.feedback.check([one.dense_gradient() for one in used])
        compressor.end_step()

    def _finish_buckets(self, used: list[Parameter], report: list[int]) -> list[Parameter]:
        """Returns the parameters that are still to be averaged."""
        if self._overlap is None or self._background is None:
            return used
        try:
            done = self._overlap.catch_up(report)
        finally:
            self._background.join()
            self._overlap.end_loans()
        if cleared := self._overlap.cleared:  # What they left behind may not even be finite.
            self._compressor.feedback.keep(lambda key, _: key not in cleared)
        self._overlap.learn({one.name for one in used})
        # By bucket in the first step too, so that a resumed run gives the same bits.
        for number, bucket in enumerate(self._overlap.buckets):
            if left := [one for one in bucket if one.name not in done]:
                self._send(number, left, [one.dense_gradient() for one in left])
                done.update(one.name for one in left)
        self._background.join()
        return [one for one in used if one.name not in done]
