"""DiLoCo's outer loop: ranks train alone, and now and then average how far they have moved."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ...collectives.background import Background, why_no_background
from ...collectives.plans.bucket_size import fixed_bucket_mb
from ...comm.flags import checksum_of
from ...comm.roll_call import RollCall
from ...compression.outer_channel import OuterChannel
from ...compression.parameters import Parameter, in_buckets
from ...compression.policy import Policy
from ...compression.summary import describe
from ...config import Config
from ...paddle_compat import tensors
from ...paddle_compat.optimizer_shards import OptimizerShard
from ...serialization.schemas import DiLoCoState, Layout
from .average import MoveAverage
from .islands import Islands
from .outer_values import OuterValues
from .replica import Replica


class _PendingFragment(NamedTuple):
    """A fragment whose average is applied some steps after it left."""

    due: int
    names: list[str]
    """The names of its weights, also of those that the replica's other ranks update."""
    averages: dict[str, Tensor]
    departures: dict[str, Tensor]
    """This rank's weights when it left."""


class OuterLoop:
    def __init__(self, config: Config, replica: Replica, islands: Islands) -> None:
        assert config.diloco is not None
        self._settings, self.replica, self.islands = config.diloco, replica, islands
        parameters, peers, settings = replica.parameters, islands.peers, config.diloco
        self.given_settings = settings
        self.saved_settings: dict[str, Any] = {}
        """The settings of the run that this one resumes."""
        self._fragments = _fragments(parameters, settings.fragments)
        self.channel = OuterChannel(Policy(config, parameters, set(), Layout.DILOCO))
        self._why_waiting = ""
        self._background: Background | None = None
        self._thread_roll_call: RollCall | None = None
        self.prepare_streaming()
        if not self._background:
            self.channel.open(islands.crossing(peers))
        self.roll_call = islands.roll_call(islands.world)
        self._anchors = OuterValues(replica.shards, settings.offload)
        self._momenta = OuterValues(replica.shards, settings.offload)
        self._average = MoveAverage(self.channel, replica)
        self._gradient_bytes = sum(map(_gradient_bytes, replica.shards.values()))
        self._pending: _PendingFragment | None = None
        self.start_anew()

    def prepare_streaming(self) -> None:
        """Set up the background's sums, if the settings newly ask for them. All ranks call it."""
        islands = self.islands
        if self._background or not self._settings.steps_in_flight:
            return
        codecs, device_of = self.channel.policy.codecs, self.channel.device_of
        self._why_waiting = why_no_background(islands.peers, codecs, device_of)
        if self._why_waiting:
            return
        self._background = Background(islands.peers)
        wire = self._background.transport
        self.channel.transport = islands.crossing(wire)
        self.channel.open(self.channel.transport)
        # On a device, a call that waits for a lost rank would hold up the host at its next copy.
        self._thread_roll_call = islands.roll_call(wire) if wire.blocks else None

    def keep_settings(self, saved: Mapping[str, Any]) -> None:
        """Take a saved run's settings where the config gives none. It calls no other rank."""
        self._settings = settings = self.given_settings.resumed_from(saved)
        self.saved_settings = dict(saved)
        self._fragments = _fragments(self.replica.parameters, settings.fragments)
        self._anchors.offload = self._momenta.offload = settings.offload
        self.islands.set_timeout(settings.timeout)
        config = self.channel.config.model_copy(update={"diloco": settings})
        self.channel.config = self.channel.policy.config = config

    def start_anew(self) -> None:
        self.steps = 0
        self.started_at = None if self.channel.policy.is_warming_up else 0
        """The steps before the first round. None until the warm-up has ended."""
        self._moved: set[str] = set()
        """The weights that may differ between islands."""
        with self.working():
            self._drop_pending()
            self._momenta.kept = {}
            self._take_anchors()

    @property
    def is_warming_up(self) -> bool:
        return self.started_at is None

    @property
    def is_shared(self) -> bool:
        return not self._moved

    def has_left_the_anchor(self) -> bool:
        with self.working():
            weights = map(self.replica.weights, self._anchors.kept)
            return checksum_of(weights) != checksum_of(self._anchors.kept.values())

    def fingerprint(self) -> int:
        """A checksum of all that peers must have in common."""
        position = [self.steps, self.started_at, self._pending and self._pending.due]
        return checksum_of([*self._anchors.kept.values()], str(position).encode())

    def __str__(self) -> str:
        settings, islands = self._settings, len(self.islands.members)
        text = f"{islands} islands that sync every {settings.local_steps} steps"
        if settings.fragments > 1:
            text += f" in {len(self._fragments)} fragments"
        if self._why_waiting:
            text += f" (and wait for each, as {self._why_waiting})"
        return f"{describe(self.channel, 'diloco')}, {text}"

    def step(self) -> None:
        """Count a local step, also one that the loss scaler skipped, and sync what is due."""
        self.steps += 1
        peers = self.islands.peers.size
        self.channel.end_local_step(self._gradient_bytes, peers, self.is_warming_up)
        with self.working():
            if self.started_at is not None:
                self._sync_what_is_due(self.steps - self.started_at)
            elif not self.channel.policy.is_warming_up:
                self.started_at = self.steps
                self.replica.finish_transfers()
                self._take_anchors()

    def finish(self) -> None:
        """End with a plain average. A momentum step is sized for a round, and none would follow."""
        with self.working():
            self._finish_sync()
            if moved := [one for one in self.replica.parameters if one.name in self._moved]:
                self._sync_now(moved, is_plain=True)

    def close(self) -> None:
        if self._background:
            self._background.close()

    def state_dict(self) -> dict[str, Any]:
        pending, shards = self._pending or _PendingFragment(0, [], {}, {}), self.replica.shards
        with self.working():
            self._await_sum(pending)
            if self.is_warming_up:  # All ranks share these weights, and a new island needs them.
                self._take_anchors()
            return {
                "version": DiLoCoState.VERSION,
                "settings": self._settings.model_dump(),
                "steps": self.steps,
                "started_at": self.started_at,
                "ranks": self.islands.world.size,
                "island_number": self.islands.number,
                "sharding": self.replica.sharding,
                "offsets": {name: shard.start for name, shard in shards.items() if shard.start},
                "moved": sorted(self._moved),
                "anchors": _on_host(self._anchors.kept),
                "momenta": _on_host(self._momenta.kept),
                "due": pending.due,
                "in_flight": pending.names,
                "averages": _on_host(pending.averages),
                "departures": _on_host(pending.departures),
                "replica": self.replica.state_dict(),
            }

    def set_state_dict(self, state: DiLoCoState) -> None:
        """Resume, without calling another rank. The replica's ranks must then share weights."""

        def loaded(saved: Mapping[str, Any]) -> dict[str, Tensor]:
            return {
                name: tensors.to_device(np.array(value), self.replica.shards[name].weight)
                for name, value in saved.items()
            }

        self._refuse_other_shards(state)
        self.keep_settings(state.settings)
        with self.working():
            self._drop_pending()
            self.replica.set_state_dict(state.replica)
            self._anchors.set_state_dict(state.anchors)
            self._momenta.set_state_dict(state.momenta)
            if state.in_flight:
                values = loaded(state.averages), loaded(state.departures)
                self._pending = _PendingFragment(state.due, state.in_flight, *values)
        self.steps, self.started_at, self._moved = state.steps, state.started_at, set(state.moved)
        if self.is_warming_up and not self.channel.config.warmup_steps:
            self.started_at = self.steps

    @contextmanager
    def working(self) -> Iterator[None]:
        with self.channel.timed(), tensors.plain_ops():
            yield

    def _refuse_other_shards(self, state: DiLoCoState) -> None:
        then, now = (one or "the whole model" for one in (state.sharding, self.replica.sharding))
        if then != now:
            raise ValueError(f"DiLoCo's state is for {then}, and this rank updates {now}")
        offsets, anchors = state.offsets, state.anchors.items()
        saved = {(name, offsets.get(name, 0), *anchor.shape) for name, anchor in anchors}
        own = {(name, shard.start, *shard.shape) for name, shard in self.replica.shards.items()}
        if odd := saved ^ own:
            raise ValueError(f"DiLoCo's state is for other trainable weights: see {min(odd)[0]}")

    def _take_anchors(self) -> None:
        for name in self.replica.shards:
            self._anchors[name] = self.replica.weights(name)

    def _drop_pending(self) -> None:
        if self._background:
            self._background.join()
        self._pending = None

    def _sync_what_is_due(self, steps: int) -> None:
        """Sync the fragments whose turn it is, `steps` after the start of the first round."""
        settings = self._settings
        self._moved.update(self.replica.names)
        if self._pending and self._pending.due <= self.steps:
            self._finish_sync()
        for number, fragment in enumerate(self._fragments, 1):
            turn = number * settings.local_steps // len(self._fragments)
            if (steps - turn) % settings.local_steps:
                continue
            self._finish_sync()
            if delay := settings.steps_in_flight:
                self._meet()
                self._pending = self._start_sync(fragment, self.steps + delay)
            else:
                self._sync_now(fragment, is_plain=False)

    def _meet(self) -> None:
        """Wait for all ranks before a sum, whose own timeout may be too short and names none."""
        self.channel.protection.end_sync(self._settings.local_steps // len(self._fragments))
        occasion = f"DiLoCo's outer step after {self.steps} steps"
        if self._thread_roll_call:
            self._run(partial(self._thread_roll_call.meet, occasion))
        else:
            self.roll_call.meet(occasion)
        self.replica.finish_transfers()

    def _run(self, collective: Callable[[], object]) -> None:
        if self._background:
            self._background.submit(collective)
        else:
            collective()

    def _sync_now(self, parameters: Sequence[Parameter], is_plain: bool) -> None:
        self._meet()
        bucket_mb = fixed_bucket_mb(self.channel.config, self.islands.peers)
        for bucket in in_buckets(parameters, bucket_mb * 2**18):
            self._apply(self._start_sync(bucket, self.steps), is_plain)
        self._moved.difference_update(weight.name for weight in parameters)

    def _start_sync(self, parameters: Sequence[Parameter], due: int) -> _PendingFragment:
        replica, names = self.replica, [weight.name for weight in parameters]
        weights = {name: replica.weights(name) for name in names if name in replica.shards}
        if replica.on_any_rank(not all(map(tensors.all_finite, weights.values()))):
            self._start_over()
            weights = {name: replica.weights(name) for name in weights}
        moves = {name: self._anchors[name] - own for name, own in weights.items()}
        policy = self.channel.policy  # A resumed run may name a longer warm-up than it has had.
        policy.step = max(policy.step, policy.config.warmup_steps)
        self._run(self._average.prepare(moves))
        return _PendingFragment(due, names, moves, weights if due > self.steps else {})

    def _finish_sync(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self.replica.finish_transfers()
            self._apply(pending, is_plain=False)

    def _await_sum(self, pending: _PendingFragment) -> bool:
        """Wait for the sum, and return whether it is finite, which is the same on all peers."""
        if self._background:
            self._background.join()
        is_finite = all(map(tensors.all_finite, pending.averages.values()))
        self.channel.end_average(is_finite)
        return is_finite

    def _apply(self, pending: _PendingFragment, is_plain: bool) -> None:
        if not (is_finite := self._await_sum(pending)):
            warnings.warn(
                f"DiLoCo drops a part of the outer step at step {self.steps}: its sum overflowed",
                stacklevel=2,
            )
        for name, average in pending.averages.items():
            anchor = self._anchors[name]
            if is_finite:
                anchor = anchor - (average if is_plain else self._nesterov(name, average))
                self._anchors[name] = anchor
            if name in pending.departures:  # What this rank has learned since then is kept.
                anchor = anchor + (self.replica.weights(name) - pending.departures[name])
            self.replica.set_weights(name, anchor)
        self.replica.share(set(pending.names))

    def _nesterov(self, name: str, average: Tensor) -> Tensor:
        rate, decay = self._settings.outer_lr, self._settings.outer_momentum
        if not decay:
            return average * rate
        momentum = self._momenta[name] * decay + average if name in self._momenta else average
        self._momenta[name] = momentum
        return (momentum * decay + average) * rate

    def _start_over(self) -> None:
        who = "the sharding group of rank" if self.replica.sharding else "rank"
        warnings.warn(
            f"{who} {paddle.distributed.get_rank()} has non-finite weights "
            f"at step {self.steps}. DiLoCo sets it back to the shared weights, and leaves out what "
            "it has learned since.",
            stacklevel=2,
        )
        for name in self.replica.shards:
            self.replica.set_weights(name, self._anchors[name])
        self.replica.share(self.replica.names)
        self.replica.clear_non_finite_moments()


def _on_host(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensors.on_host(value) for name, value in values.items()}


def _gradient_bytes(shard: OptimizerShard) -> int:
    has_master = hasattr(shard.weight, "main_grad")
    return shard.size * (4 if has_master else shard.weight.element_size())


def _fragments(parameters: Sequence[Parameter], count: int) -> list[list[Parameter]]:
    """Runs of about equal size. A weight is never cut, so there may be fewer."""
    sizes = [weight.count for weight in parameters]
    total = sum(sizes)
    runs: list[list[Parameter]] = [[] for _ in range(count)]
    for parameter, size, end in zip(parameters, sizes, accumulate(sizes)):
        runs[(2 * end - size) * count // (2 * total)].append(parameter)
    return [run for run in runs if run]
