"""`GradSync`: averages a model's gradients over the ranks."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import ReduceOp

from ..codecs import tensors
from ..collectives.exact import exact_broadcast
from ..collectives.flags import gather_json, largest
from ..collectives.patching import swapped
from ..collectives.quantized import route_name
from ..collectives.transport import Transport
from ..config import ConfigLike
from ..versions import require, warn_if_untested
from .agreement import agree_on_setup
from .compressor import Compressor
from .gradients import Parameter, shared_parameters, shared_state
from .loss_scale import following
from .reducer import refuse_sparse_reducer
from .sparse import average_sparse, make_dense
from .topology import copies_in_other_data_groups, refuse_unsupported

_UNUSED, _SPARSE, _DENSE, _NEW_MAXIMUM = range(4)


class GradSync:
    """Call `wait()` between the backward pass and the optimizer's step.

    Every rank must create it at the same point: it checks that ranks have the same config and
    parameters, and copies the first rank's weights to the others unless `broadcast` is false.
    A `paddle.DataParallel` model stops syncing by itself until `close()`. With fp16, pass the
    `GradScaler`, and call `wait()` before it unscales.
    """

    def __init__(
        self,
        model: nn.Layer,
        config: ConfigLike = "int8",
        *,
        group: Any = None,
        broadcast: bool = True,
        scaler: Any = None,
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
        self._transport = Transport.of(group)
        self.config = agree_on_setup(model, config, self._transport)
        self._parameters = shared_parameters(model)
        exact = copies_in_other_data_groups(model)
        self._compressor = Compressor(self.config, self._parameters, exact)
        self.stats, self._maxima = self._compressor.stats, self._compressor.maxima
        self._accumulating = False
        self._closed = False
        self._ran_backward: bool | None = None
        """Since the last sync. None until a backward pass has been seen at all."""
        self._undo = ExitStack()
        for maximum in self._maxima.values():
            self._undo.callback(maximum.register().remove)
        if scaler is not None:
            self._undo.enter_context(following(scaler, self._compressor, sums_come_first=True))
        if self._transport is None:
            return
        self._compressor.prepare(self._transport)
        if broadcast:
            with tensors.plain_ops():
                for tensor in shared_state(model).values():
                    exact_broadcast(tensor.detach(), self._transport)
        if wrapper is not None:
            self._undo.enter_context(swapped(wrapper, "grad_need_sync", False))
        for parameter in self._parameters:
            if not parameter.tensor.stop_gradient:
                self._undo.callback(parameter.tensor.register_hook(self._on_gradient).remove)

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
        with tensors.plain_ops():
            if self._transport is None:
                for maximum in self._maxima.values():
                    if maximum.value is not None:
                        maximum.store_in(maximum.parameter.dense_gradient(), False)
                return
            uses, is_new = self._agree_on_use(self._transport)
            used = [one for one in self._parameters if uses[one.name] >= _DENSE]
            sparse = [one.tensor for one in self._parameters if uses[one.name] == _SPARSE]
            for parameter in used:
                if self._use_of(parameter) == _SPARSE:
                    make_dense(parameter.tensor)
            gradients = [parameter.dense_gradient() for parameter in used]
            if not is_new and _same_on_all_ranks(gradients, self._transport):
                return
            for parameter, gradient in zip(used, gradients):
                if parameter.name in self._maxima:
                    is_fresh = uses[parameter.name] == _NEW_MAXIMUM
                    self._maxima[parameter.name].store_in(gradient, is_fresh)
            self._combine(used, gradients, sparse, self._transport)
        if self._ran_backward:
            self._ran_backward = False

    def state_dict(self) -> dict[str, Any]:
        """This rank's own: the error feedback differs from rank to rank."""
        return self._compressor.state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._compressor.set_state_dict(state)

    def close(self) -> None:
        """Remove the hooks, and let a `DataParallel` model sync by itself again."""
        self._closed = True
        self._undo.close()

    def __str__(self) -> str:
        if self._transport is None:
            return f"codec {self.config.codec}, one rank: nothing to sync"
        return self._compressor.describe(route_name(self._transport.size), self._transport)

    def _on_gradient(self, gradient: Tensor) -> None:
        self._ran_backward = True

    def _use_of(self, parameter: Parameter) -> int:
        gradient = None if parameter.tensor.stop_gradient else parameter.gradient
        if gradient is None:
            return _UNUSED
        if gradient.is_selected_rows():
            return _SPARSE
        maximum = self._maxima.get(parameter.name)
        return _NEW_MAXIMUM if maximum and maximum.value is not None else _DENSE

    def _agree_on_use(self, transport: Transport) -> tuple[dict[str, int], bool]:
        """The most that any rank has for each parameter, and whether any gradient may be new."""
        mine = [self._use_of(parameter) for parameter in self._parameters]
        may_be_new = self._ran_backward is not False or _NEW_MAXIMUM in mine
        feedback = self._compressor.feedback
        flags = largest([*mine, may_be_new], transport, feedback.unread)
        uses, (is_new, *was_not_finite) = flags[: len(mine)], flags[len(mine) :]
        feedback.settle(any(was_not_finite))
        return {one.name: use for one, use in zip(self._parameters, uses)}, bool(is_new)

    def _combine(
        self,
        used: list[Parameter],
        gradients: list[Tensor],
        sparse: list[Tensor],
        transport: Transport,
    ) -> None:
        compressor = self._compressor
        parts = list(zip(used, map(compressor.part, used, gradients)))
        averaged = [part for one, part in parts if one.name not in self._maxima]
        maxima = [replace(part, codec=None) for one, part in parts if one.name in self._maxima]
        with compressor.timed(transport):
            compressor.all_reduce(averaged, transport, ReduceOp.AVG)
            compressor.all_reduce(maxima, transport, ReduceOp.MAX)
            sent = sum(average_sparse(weight, transport) for weight in sparse)
        self.stats.bytes_sent += sent
        self.stats.stock_bytes += sent
        if compressor.has_feedback:
            compressor.feedback.check(gradients)
        compressor.end_step()


def _same_on_all_ranks(gradients: list[Tensor], transport: Transport) -> bool:
    """Tells a repeated `wait()` from gradients that were changed without a backward pass."""
    checksum = 0
    for gradient in gradients:
        checksum = zlib.crc32(gradient.numpy().tobytes(), checksum)
    return len(set(gather_json(checksum, transport))) == 1
