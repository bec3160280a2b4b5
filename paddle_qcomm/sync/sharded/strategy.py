"""Does the sums that Paddle's sharding asks for, quantized. Its adapter hands them over."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import ReduceOp

from ...collectives.pipeline import InFlight
from ...collectives.plans.bucket_size import fixed_bucket_mb
from ...collectives.plans.owners import is_balanced
from ...comm.exact import reduce_in_buckets
from ...comm.tasks import TimedTask
from ...comm.transport import Transport
from ...compression.gradient_channel import GradientChannel
from ...compression.parameters import parameters_of
from ...compression.policy import Policy
from ...compression.protection.protection import saved_protection
from ...compression.slices import GradientSlice, groups_of
from ...compression.summary import describe
from ...config import Config
from ...hooks.manual_all_reduce import redirect_data_all_reduce
from ...hooks.optimizers import before_each_update
from ...hooks.sharding.dist_proxy import StockSum
from ...hooks.sharding.gradient_adapters import adapter_for
from ...paddle_compat import tensors
from ...paddle_compat.layers import is_never_synced
from ...paddle_compat.sharding_buffers import Gradient
from ...paddle_compat.topology import Topology
from ...serialization.schemas import STATE_VERSION, WeightTrafficState, validated
from ..strategy import Strategy
from ..topology import copies_in_other_data_groups
from .link_choice import LinkChoice
from .shards import GradientCutter, OwnedSlices, values_of
from .step_flags import StepFlags
from .weights import WeightSync

_HELD_BUCKETS = 4
_Owned = tuple[Tensor, Tensor, int]
"""A parameter, our view of its gradient, and its owner's rank in the group."""


class ShardedStrategy(Strategy):
    """Sends sharding's sums. Paddle still decides when, over which group, and who owns them."""

    makes_many_sums = True

    def __init__(
        self, model: nn.Layer, sharded: nn.Layer, optimizer: Any, config: Config, topology: Topology
    ) -> None:
        """Take over the calls of `sharded` and `optimizer`, as Paddle has wrapped them."""
        if config.diloco:
            raise ValueError("`diloco` needs a Trainer or GradSync, which count the local steps")
        self._adapter = adapter_for(sharded, optimizer)
        self.layout = self._adapter.layout
        self.transport = Transport(topology.sharding_group)
        replicas = topology.data_and_sep_group or topology.data_group
        self.data_transport = Transport(replicas) if topology.data * topology.sep > 1 else None
        self._sep, self._bucket_mb = topology.sep, fixed_bucket_mb(config, self.transport)
        parameters, exact = parameters_of(model), copies_in_other_data_groups(model, topology)
        for parameter in parameters:
            if parameter.is_trainable and parameter.tensor.dtype not in tensors.ELEMENTS:
                raise NotImplementedError(
                    "under sharding, qcomm syncs fp32, fp16 and bf16 only, and "
                    f"{parameter.name} is {parameter.tensor.dtype}"
                )
        self._policy = Policy(config, parameters, exact, self._adapter.layout)
        self.channel = GradientChannel(self._policy)
        self.channel.open(self.transport, to_owners=True)
        if self.data_transport:
            self.channel.open(self.data_transport)
        self._links = LinkChoice(self._policy)
        self.is_left_to_paddle = self._links.is_left_to_paddle
        self.weights = WeightSync(self.add_channel("weights"), self._adapter.gathers_layers)
        self._replica_protection = self.channel.new_protection()
        """The protection of the sum between sharding groups, whose own choices may differ."""
        self.flags = StepFlags(self.channel, self.wait, self._alarm_replicas)
        self.weights.carry_flags(self.flags.to_carry, self.flags.take_carried)
        self._held: list[_Owned] = []
        self._held_call: tuple[Any, Any, bool] = None, None, True
        self._held_bytes: list[int] = []
        """By owner."""
        self._cutter = GradientCutter(self._policy, self.channel.protection)
        self._in_flight = InFlight()
        self._unchecked: list[Tensor] = []
        self._received: dict[str, GradientSlice] = {}
        self._remembers_received = False
        self.failure: Exception | None = None
        with ExitStack() as self.undo:
            for maximum in self._policy.maxima.values():
                self.undo.callback(maximum.register().remove)
            self.undo.callback(self.weights.close)
            self._adapter.install(self, sharded, optimizer)
            if self._policy.maxima:
                self.undo.enter_context(before_each_update(optimizer, self._store_maxima))
            self.undo = self.undo.pop_all()

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        try:
            yield
        finally:
            if self.failure:
                raise self.failure
        # Trainers scale and unscale stage 2's gradients before Paddle waits for an overlapped sum.
        self.wait()

    def describe(self) -> str:
        data = f" x {self.data_transport.size} data-parallel" if self.data_transport else ""
        line = describe(self.channel, self._adapter.title, to_owners=True)
        return f"{line}{data}, {self.weights.describe()}"

    def before_saving(self) -> None:
        self.weights.make_exact()

    def finish(self) -> None:
        self.weights.make_exact()

    def state_dict(self) -> dict[str, Any]:
        stats = self.weights.channel.stats
        sent = {"bytes_sent": stats.bytes_sent, "stock_bytes": stats.stock_bytes}
        return {
            **super().state_dict(),
            "weights": {"version": STATE_VERSION, **sent},
            "replica_protection": self._replica_protection.state_dict(),
            "chosen_inside_hosts": self._links.tuner and self._links.tuner.chosen,
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        replica_protection = saved_protection(state.get("replica_protection"))
        super().set_state_dict(state)
        self._replica_protection.set_state_dict(replica_protection)
        self.flags.after_resume()
        if self._links.tuner:
            self._links.tuner.resume(state.get("chosen_inside_hosts"))
        if "weights" in state:
            saved = validated(WeightTrafficState, state["weights"], "the weight sync")
            self.weights.channel.meter.resume(saved.model_dump())

    def agree_on_choices(self, world: Transport) -> None:
        super().agree_on_choices(world)
        if self._links.tuner:
            self._links.tuner.agree(world)

    def average_over_data_group_later(self, weights: Sequence[Tensor]) -> None:
        """Take over the all-reduce by hand that some modes make after the sharded sums."""
        if self.data_transport:
            self._remembers_received, group = True, self.data_transport.group
            shared = [weight for weight in weights if not is_never_synced(weight)]
            self.undo.enter_context(redirect_data_all_reduce(group, shared, self._average_received))

    def before_sum(self, gradients: Iterable[Gradient], group: Any) -> None:
        """Take note of a sum that Paddle asks for."""

    def _sample_due(self, gradients: Sequence[Gradient], group: Any) -> None:
        """Measure the gradients that are due, before their first sum."""
        self.before_sum(gradients, group)
        is_due, parameters = self.channel.protection.is_due, self._cutter.parameters
        due = [
            (parameter, gradient)
            for gradient in gradients
            if (parameter := parameters.get(id(gradient.parameter))) and is_due(parameter.name)
        ]
        if due and not self._policy.is_warming_up:
            with self._working(group):
                samples = [
                    (parameter, tensors.flat(values_of(found)), 0) for parameter, found in due
                ]
                self.channel.sample(samples, self.channel.transport_for(group))

    def leave_to_paddle(self, asked: StockSum) -> Any:
        """Let Paddle make a sum, which we only time and count. Returns its task."""
        call, gradients, group, sent, received = asked
        if group.ranks == self.transport.group.ranks or received == "shard":
            self._sample_due(gradients, group)  # For the sum between sharding groups.
        self.wait()
        if self._remembers_received and received:
            with tensors.plain_ops():
                if received == "shard":
                    own = self._own_shard(gradients, self.channel.transport_for(group))
                else:
                    own = [(one.parameter, self._cutter.whole(one)) for one in gradients]
            for weight, part in own:
                self._remember(weight, part)
        self.channel.note_sent_by_stock(sent)
        with self._timed(group):
            task = call()
        return task and TimedTask(task, partial(self._timed, group))

    def reduce(
        self, gradients: Sequence[tuple[Gradient, int]], group: Any, op: Any, sync_op: bool
    ) -> Any:
        """Sum gradients on their owners. Each comes with its owner's rank in the group."""
        self._sample_due([gradient for gradient, _ in gradients], group)
        with self._working(group):
            owned = [(found.parameter, values_of(found), at) for found, at in gradients]
            return self._reduce_to_owners(owned, group, op, sync_op)

    def reduce_soon(
        self, gradients: Sequence[tuple[Gradient, int]], group: Any, op: Any, sync_op: bool
    ) -> Any:
        """`reduce`, held until all owners have about as much, so that all links work at once."""
        self._sample_due([gradient for gradient, _ in gradients], group)
        if (group, op, sync_op) != self._held_call:
            self._send_held()
        if not self._held:
            self._held_call, self._held_bytes = (group, op, sync_op), [0] * group.nranks
        loads = self._held_bytes
        for gradient, owner in gradients:
            self._held.append((gradient.parameter, values := values_of(gradient), owner))
            loads[owner] += tensors.nbytes_of(values)
        if is_balanced(loads) or sum(loads) >= _HELD_BUCKETS * self._bucket_mb * 2**20:
            self._send_held()
        return self

    def _send_held(self, now: bool = False) -> None:
        (group, op, sync_op), held, self._held = self._held_call, self._held, []
        if held:
            with self._working(group):
                self._reduce_to_owners(held, group, op, sync_op or now)

    def reduce_scatter(
        self, gradients: Sequence[Gradient], group: Any, op: Any, sync_op: bool, copies: int = 1
    ) -> Any:
        """Sum the buffer's i-th shard on rank i. Stock would send `copies` times as much."""
        self._sample_due(gradients, group)
        with self._working(group):
            transport = self.channel.transport_for(group)
            shards, buffer = self._cutter.shards(gradients, transport), gradients[0].buffer
            values = [buffer if sync_op else tensors.alias(buffer)]  # Paddle may release its own.
            weights = [gradient.parameter for gradient in gradients]
            return self._send(shards, values, weights, transport, op, sync_op, copies)

    def all_reduce(
        self, gradients: Sequence[Gradient], group: Any, op: Any, own_shard_only: bool = False
    ) -> None:
        if group.ranks == self.transport.group.ranks:
            self._sample_due(gradients, group)
        self.wait()
        with self._working(group):
            transport = self.channel.transport_for(group)
            if not own_shard_only:
                parts = list(map(self._cutter.whole, gradients))
                self._all_reduce(parts, transport, op)
                for gradient, part in zip(gradients, parts):
                    self._remember(gradient.parameter, part)
                return
            shards = self._cutter.shards(gradients, self.transport)
            self._all_reduce([part for _, part in shards.own([gradients[0].buffer])], transport, op)
            self.channel.note_stock_all_reduce(shards.bytes_of_others, group.nranks)

    def _average_received(self) -> None:
        """Average over the data group what this rank owns: its optimizer reads no more."""
        self.wait()
        with self._working((self.data_transport or self.transport).group):
            parts, self._received = list(self._received.values()), {}
            if self.data_transport:  # Under DiLoCo, an island may be this one sharding group.
                self._all_reduce(parts, self.data_transport, ReduceOp.AVG)
            for part in parts if self._sep > 1 else ():  # Ranks that share a sequence add up.
                part.values.scale_(self._sep)

    def wait(self, timeout: object = None) -> bool:
        """Finish the sums that were started with `sync_op=False`."""
        self._send_held(now=True)
        if not self._in_flight.is_completed():
            with self._timed(self.transport.group):
                self._in_flight.wait()
        if self._policy.has_feedback and self._unchecked:
            with tensors.plain_ops():
                self.channel.feedback.check(self._unchecked)
        self._unchecked = []
        return True

    def before_update(self) -> None:
        """Agree on the gradients that combine by MAX. `_store_maxima` then applies them."""
        self.flags.after_sums()
        maxima = [one for one in self._policy.maxima.values() if one.parameter.tensor.trainable]
        with tensors.plain_ops():
            for maximum in maxima:
                if maximum.value is None:
                    shape = maximum.parameter.tensor.shape
                    maximum.value = paddle.full(shape, -math.inf, "float32")
            values = [maximum.value for maximum in maxima]
            for transport in filter(None, [self.transport, self.data_transport]):
                reduce_in_buckets(values, ReduceOp.MAX, transport, self._bucket_mb)

    def _store_maxima(self) -> None:
        """Store the maxima just before the update. Until then, Paddle sums and scales them too."""
        with tensors.plain_ops():
            for maximum in self._policy.maxima.values():
                value, gradient = maximum.value, maximum.parameter.gradient
                if value is not None and gradient is not None and tensors.has_memory(gradient):
                    maximum.value = paddle.where(value > -math.inf, value, paddle.zeros_like(value))
                    maximum.store_in(gradient, True)

    def after_update(self) -> None:
        self.wait()
        self._received = {}
        for maximum in self._policy.maxima.values():
            maximum.value = None
        self.flags.end_step(self.weights.may_be_ours)
        self._replica_protection.end_sync()
        self._links.end_step()
        self.channel.end_step()
        self.weights.end_step()

    def _alarm_replicas(self, flags: Sequence[int]) -> None:
        deciders = set(self.flags.deciders.group.ranks)
        if self.data_transport and deciders.issuperset(self.data_transport.group.ranks):
            self._replica_protection.answer_alarms(flags)

    @contextmanager
    def _working(self, group: Any) -> Iterator[None]:
        with tensors.plain_ops(), self.channel.timed(), self._links.timed(group):
            yield

    @contextmanager
    def _timed(self, group: Any) -> Iterator[None]:
        with self.channel.timed(), self._links.timed(group):
            yield

    def _own_shard(
        self, gradients: Sequence[Gradient], transport: Transport
    ) -> list[tuple[Tensor, GradientSlice]]:
        own = self._cutter.shards(gradients, transport).own([gradients[0].buffer])
        return [(gradients[number].parameter, part) for number, part in own]

    def _reduce_to_owners(self, owned: Sequence[_Owned], group: Any, op: Any, sync_op: bool) -> Any:
        transport = self.channel.transport_for(group)
        weights, values, owners = zip(*owned) if owned else ((), (), ())
        slices = self._cutter.batch(weights, values, owners, transport.rank)
        return self._send(slices, values, weights, transport, op, sync_op)

    def _send(
        self,
        slices: OwnedSlices,
        values: Sequence[Tensor],
        weights: Sequence[Tensor],
        transport: Transport,
        op: Any,
        sync_op: bool,
        copies: int = 1,
    ) -> Any:
        sums = self.channel.pack(slices.groups(values), kept_by=transport.rank)
        tasks = None if sync_op else self._in_flight
        self.channel.reduce_to_owners(sums, transport, op, tasks, copies * slices.bytes_of_others)
        if self._policy.has_feedback or self._remembers_received:
            for number, part in slices.own(values):
                self._unchecked.append(part.values)
                self._remember(weights[number], part)
        if sync_op:
            self.wait()
        return self

    def _remember(self, weight: Tensor, part: GradientSlice) -> None:
        if self._remembers_received and not is_never_synced(weight):
            self._received[part.key] = part

    def _all_reduce(self, parts: Sequence[GradientSlice], transport: Transport, op: Any) -> None:
        if self.is_left_to_paddle(transport.group):
            parts = [GradientSlice.exact(part.key, part.values) for part in parts]
        # A gradient that is summed over two groups has a residual for each.
        is_second = transport.group.ranks != self.transport.group.ranks
        protection = self._replica_protection if is_second else self.channel.protection
        if is_second:
            names = dict.fromkeys(part.name for part in parts if part.name)
            protection.follow(self.channel.protection, names, transport)
            self.channel.follow_protection(protection)
        label = "data" if is_second else "all"
        parts = [protection.applied(replace(part, key=f"{part.key} {label}")) for part in parts]
        sums = self.channel.pack(groups_of(parts), None, self.transport.size if is_second else 1)
        self.channel.all_reduce(sums, transport, op)
        self._unchecked += [part.values for part in parts]
        self.wait()
