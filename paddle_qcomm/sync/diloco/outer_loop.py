"""DiLoCo's outer loop: ranks train alone, and now and then average how far they have moved."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ...collectives.background import Background, why_no_background
from ...collectives.flags import same_on_all_ranks
from ...collectives.quantized import ring_bytes
from ...collectives.transport import Transport
from ...compression.channel import Channel
from ...compression.meter import ErrorMeter
from ...compression.parameters import Parameter, in_buckets
from ...compression.policy import Policy
from ...compression.summary import describe
from ...config import Config
from ...paddle_compat import tensors
from ...serialization.schemas import STATE_VERSION, DiLoCoState, Layout
from .islands import Islands
from .replica import Replica


class _PendingFragment(NamedTuple):
    """A fragment whose average is applied some steps after it left."""

    due: int
    averages: dict[str, Tensor]
    departures: dict[str, Tensor]
    """This rank's weights when it left."""


class OuterLoop:
    def __init__(
        self,
        config: Config,
        parameters: Sequence[Parameter],
        replica: Replica,
        world: Transport,
        islands: Islands,
    ) -> None:
        assert config.diloco is not None
        self._settings, self._replica, self._islands = config.diloco, replica, islands
        self._by_name = {weight.name: weight for weight in parameters}
        self._fragments = _fragments(parameters, self._settings.fragments)
        self.channel = Channel(Policy(config, parameters, set(), Layout.DILOCO))
        self._why_waiting = ""
        if self._settings.steps_in_flight and parameters:
            codecs, device_of = self.channel.policy.codecs, parameters[0].tensor
            self._why_waiting = why_no_background(world, codecs, device_of)
        is_streaming = self._settings.steps_in_flight and not self._why_waiting
        self._background = Background(world) if is_streaming else None
        wire = self._background.transport if self._background else world
        self.channel.open(islands.crossing(wire))
        gradients = sum(map(_gradient_bytes, parameters))
        self._stock_bytes = ring_bytes(gradients, world.size)
        self._world, self._meter = world, ErrorMeter(False)
        self.start_anew()

    def start_anew(self) -> None:
        self.steps, self._is_agreed = 0, False
        self._pending: _PendingFragment | None = None
        self._moved: set[str] = set()
        """The weights that may differ between ranks."""
        self._momenta: dict[str, Tensor] = {}
        with self._working():
            if self._background:
                self._background.join()
            self._anchors = {
                name: self._stored(self._replica.weights(weight))
                for name, weight in self._by_name.items()
            }

    def before_update(self) -> None:
        """Only now is it sure that the user has loaded all weights and state."""
        if self._is_agreed:
            return
        if not self.steps:
            self.start_anew()
        position = paddle.full([1], self.steps, "int32")
        if not same_on_all_ranks([position, *self._anchors.values()], self._world):
            warnings.warn("DiLoCo starts anew, from the first rank's weights", stacklevel=4)
            with tensors.plain_ops():
                for parameter in self._by_name.values():
                    self._world.broadcast(weights := self._replica.weights(parameter))
                    self._replica.set_weights(parameter, weights)
            self.start_anew()
        self._is_agreed = True

    def __str__(self) -> str:
        settings, islands = self._settings, len(self._islands.members)
        text = f"{islands} islands that sync every {settings.local_steps} steps"
        if settings.fragments > 1:
            text += f" in {len(self._fragments)} fragments"
        text += f" (and wait for each, as {self._why_waiting})" * bool(self._why_waiting)
        return f"{describe(self.channel, 'diloco')}, {text}"

    @property
    def is_shared(self) -> bool:
        return not self._moved

    def step(self) -> None:
        """After each local step, also one that the loss scaler skipped."""
        settings, stats = self._settings, self.channel.stats
        self.steps += 1
        self._moved.update(self._by_name)
        stats.steps, stats.timed_steps = stats.steps + 1, stats.timed_steps + 1
        stats.stock_bytes += self._stock_bytes
        with self._working():
            if self._pending and self._pending.due <= self.steps:
                self._finish_sync()
            for number, fragment in enumerate(self._fragments, 1):
                turn = number * settings.local_steps // len(self._fragments)
                if (self.steps - turn) % settings.local_steps:
                    continue
                self._finish_sync()
                if delay := settings.steps_in_flight:
                    self._pending = self._start_sync(fragment, self.steps + delay)
                else:
                    self._sync_now(fragment, is_plain=False)

    def finish(self) -> None:
        """A plain average: a momentum step is sized for a whole round, and none would follow."""
        with self._working():
            self._finish_sync()
            moved = [weight for name, weight in self._by_name.items() if name in self._moved]
            self._sync_now(moved, is_plain=True)

    def close(self) -> None:
        if self._background:
            self._background.close()

    def state_dict(self) -> dict[str, Any]:
        def copies(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensors.on_host(value) for name, value in values.items()}

        pending = self._pending or _PendingFragment(0, {}, {})
        with self._working():
            self._await_sum(pending)
            return {
                "version": STATE_VERSION,
                "steps": self.steps,
                "moved": sorted(self._moved),
                "anchors": copies(self._anchors),
                "momenta": copies(self._momenta),
                "due": pending.due,
                "averages": copies(pending.averages),
                "departures": copies(pending.departures),
                "replica": self._replica.state_dict(),
            }

    def set_state_dict(self, state: DiLoCoState) -> None:
        def loaded(saved: Mapping[str, Any], is_stored: bool = False) -> dict[str, Tensor]:
            arrays = {name: np.array(value) for name, value in saved.items()}
            if is_stored and self._settings.offload:
                return {name: tensors.from_numpy(array) for name, array in arrays.items()}
            return {
                name: tensors.to_device(array, self._by_name[name].tensor)
                for name, array in arrays.items()
            }

        saved = {(name, *value.shape) for name, value in state.anchors.items()}
        if odd := saved ^ {(name, *weight.tensor.shape) for name, weight in self._by_name.items()}:
            raise ValueError(f"DiLoCo's state is for other trainable weights: see {min(odd)[0]}")
        with self._working():
            if self._background:
                self._background.join()
            self._replica.set_state_dict(state.replica)
            self._anchors, self._momenta = loaded(state.anchors, True), loaded(state.momenta, True)
            pending = _PendingFragment(state.due, loaded(state.averages), loaded(state.departures))
        self.steps, self._moved, self._is_agreed = state.steps, set(state.moved), False
        self._pending = pending if pending.averages else None

    @contextmanager
    def _working(self) -> Iterator[None]:
        start = time.perf_counter()
        with tensors.plain_ops():
            yield
        self.channel.stats.seconds += time.perf_counter() - start

    def _sync_now(self, parameters: Sequence[Parameter], is_plain: bool) -> None:
        for bucket in in_buckets(parameters, self.channel.config.bucket_mb * 2**18):
            self._apply(self._start_sync(bucket, self.steps), is_plain)
        self._moved.difference_update(weight.name for weight in parameters)

    def _start_sync(self, parameters: Sequence[Parameter], due: int) -> _PendingFragment:
        weights = {weight.name: self._replica.weights(weight) for weight in parameters}
        if not all(map(tensors.all_finite, weights.values())):
            self._start_over()
            weights = {weight.name: self._replica.weights(weight) for weight in parameters}
        moves = {name: self._anchor(name) - own for name, own in weights.items()}
        channel = self.channel
        parts = list(map(channel.policy.slice_of, parameters, moves.values()))
        average = partial(channel.send, parts, channel.transport, ReduceOp.AVG, self._meter)
        if self._background:
            self._background.submit(average, self.channel.ready_residuals(parts))
        else:
            average()
        return _PendingFragment(due, moves, weights if due > self.steps else {})

    def _finish_sync(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._apply(pending, is_plain=False)

    def _await_sum(self, pending: _PendingFragment) -> bool:
        """Whether it is finite, which is the same on all ranks."""
        if self._background:
            self._background.join()
        is_finite = all(map(tensors.all_finite, pending.averages.values()))
        self.channel.feedback.settle(not is_finite)
        self.channel.stats.error = self._meter.relative_error() or self.channel.stats.error
        self._meter = ErrorMeter(False)
        return is_finite

    def _apply(self, pending: _PendingFragment, is_plain: bool) -> None:
        if not (is_finite := self._await_sum(pending)):
            warnings.warn(
                f"DiLoCo drops a part of the outer step at step {self.steps}: its sum overflowed",
                stacklevel=2,
            )
        for name, average in pending.averages.items():
            parameter, anchor = self._by_name[name], self._anchor(name)
            if is_finite:
                anchor = anchor - (average if is_plain else self._nesterov(name, average))
                self._anchors[name] = self._stored(anchor)
            if name in pending.departures:  # What this rank has learned since then is kept.
                anchor = anchor + (self._replica.weights(parameter) - pending.departures[name])
            self._replica.set_weights(parameter, anchor)

    def _nesterov(self, name: str, average: Tensor) -> Tensor:
        rate, decay = self._settings.outer_lr, self._settings.outer_momentum
        if not decay:
            return average * rate
        kept = self._momenta.get(name)
        momentum = average if kept is None else self._fetched(kept, average) * decay + average
        self._momenta[name] = self._stored(momentum)
        return (momentum * decay + average) * rate

    def _start_over(self) -> None:
        warnings.warn(
            f"rank {paddle.distributed.get_rank()} has non-finite weights at step {self.steps}. "
            "DiLoCo sets it back to the shared weights, and leaves out what it has learned since.",
            stacklevel=2,
        )
        for name, parameter in self._by_name.items():
            self._replica.set_weights(parameter, self._anchor(name))
        self._replica.clear_non_finite_moments()

    def _anchor(self, name: str) -> Tensor:
        return self._fetched(self._anchors[name], self._by_name[name].tensor)

    def _stored(self, values: Tensor) -> Tensor:
        return tensors.on_host(values) if self._settings.offload else values

    def _fetched(self, stored: Tensor, device_of: Tensor) -> Tensor:
        return tensors.moved_to(stored, device_of.place) if self._settings.offload else stored


def _gradient_bytes(parameter: Parameter) -> int:
    has_master = hasattr(parameter.tensor, "main_grad")
    return parameter.count * (4 if has_master else parameter.tensor.element_size())


def _fragments(parameters: Sequence[Parameter], count: int) -> list[list[Parameter]]:
    """Runs of about equal size. A weight is never cut, so there may be fewer."""
    sizes = [weight.count for weight in parameters]
    total = sum(sizes)
    runs: list[list[Parameter]] = [[] for _ in range(count)]
    for parameter, size, end in zip(parameters, sizes, accumulate(sizes)):
        runs[(2 * end - size) * count // (2 * total)].append(parameter)
    return [run for run in runs if run]
