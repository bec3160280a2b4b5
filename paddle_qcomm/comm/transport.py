"""A process group, with whatever its back end lacks filled in."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..config import Config
from ..paddle_compat import tensors
from ..paddle_compat.process_groups import global_group
from .liveness import GlooCall
from .store import Store
from .tasks import Finished, Queued


@dataclass(frozen=True)
class Hosts:
    members: list[list[int]]
    """The group's ranks on each host."""
    host: int
    local_rank: int
    """This rank's place on its host, and the number of its inter-host group if there is one."""
    inside: Transport | None
    between: Transport | None
    units: str = "hosts"
    """What the members stand for. DiLoCo takes the same route between its islands."""

    @cached_property
    def group_count(self) -> int:
        return min(map(len, self.members))

    @cached_property
    def member_tuples(self) -> tuple[tuple[int, ...], ...]:
        """`members` as a key for plans."""
        return tuple(map(tuple, self.members))


@dataclass
class Agreed:
    """What a group's ranks have settled together, and need not settle again."""

    is_inline: bool = False
    has_same_kernels: bool = False
    methods: dict[str, str] = field(default_factory=dict)
    """How the group makes each collective that a CCL may lack."""
    ranks_by_host: list[list[int]] = field(default_factory=list)
    hosts: Hosts | None = None
    store: Store | None = None
    """The group's own key-value store, on its first rank, if it does not use the job's."""
    bytes_for_single_calls: int | None = None
    fastest_gbit: int = 0
    """The speed of the fastest of the group's `timed_sums` on Gloo, in whole Gbit/s."""
    timed_sums: int = 0
    link_speeds: dict[int, float] = field(default_factory=dict)
    background_groups: dict[int, Transport] = field(default_factory=dict)
    busy_background_groups: set[int] = field(default_factory=set)
    config_check: Callable[[Config, Transport], None] | None = None
    """Compares the configs of the group's single collectives."""


_AGREED: WeakKeyDictionary[Any, Agreed] = WeakKeyDictionary()
_DIRECT_METHODS = "native", "send and recv"
_EVEN, _UNEVEN = "all-to-all", "uneven all-to-all"
_MOST_PADDING = 1.03

SHARD_ALIGNMENT = 16
"""NCCL copies in its widest words only what starts at a multiple of these bytes."""
FILLER = SHARD_ALIGNMENT
"""The bytes sent in place of nothing: Gloo counts calls, and Paddle refuses empty slices."""


class Sizes(NamedTuple):
    """The bytes of an uneven all-to-all, by rank."""

    sent: Sequence[int]
    received: Sequence[int]
    widest: Sequence[int]
    """The most that any one rank sends to each. The same on all ranks, and 0 for only filler."""


class Transport:
    """Makes a group's calls through `paddle.distributed.stream`, which our patches never touch."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = group.rank
        self.size: int = group.nranks
        self.backend: str = group.backend.lower()
        self.blocks = self.backend == "gloo"
        """Whether a call returns only once the data has arrived."""
        self._naming_missing_ranks = GlooCall(group.ranks) if self.blocks else nullcontext()
        self.agreed = _AGREED.setdefault(group, Agreed())
        self.is_inline = self.agreed.is_inline
        """Whether calls go on the current stream. The group's own stream is a blocking one, for
        which every copy to or from the host would wait."""
        self.own_stream: Any = None
        """The stream for an inline group's started calls, so that they run beside other groups'."""
        self.shares_cores = False
        """Whether the caller computes meanwhile, so that processor time counts before latency."""
        self.is_inside_host = False
        """Whether all its ranks share a host, where a copy costs as much as a transfer."""

    @classmethod
    def of(cls, group: Any = None) -> Transport | None:
        """The transport for a group. None if this rank has no one to talk to in it."""
        if group is None:
            if dist.get_world_size() <= 1:
                return None
            if not dist.is_initialized():
                raise RuntimeError("call paddle.distributed.init_parallel_env() before qcomm")
            group = global_group()
        return cls(group) if group.is_member() else None

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        self._call(dist.stream.all_reduce, tensor, op=op)

    def reduce(self, tensor: Tensor, root: int, op: Any) -> None:
        self._call(dist.stream.reduce, tensor, dst=self.group.ranks[root], op=op)

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        self._call(dist.stream.broadcast, tensor, src=self.group.ranks[root])

    def start_sum(self, tensor: Tensor, root: int) -> Any:
        """Start a sum in place. For every call that only starts, keep the buffers until it ends."""
        return self._start(dist.stream.reduce, tensor, self.group.ranks[root])

    def start_broadcast(self, tensor: Tensor, root: int) -> Any:
        return self._start(dist.stream.broadcast, tensor, self.group.ranks[root])

    def all_gather(self, part: Tensor) -> tuple[Tensor, Any]:
        """Start to gather a flat tensor from each rank. Returns the result and its task."""
        whole = tensors.empty(part.shape[0] * self.size, part.dtype, part)
        return whole, self.start_gather(whole, part)

    def start_gather(self, whole: Tensor, part: Tensor) -> Any:
        return self._start(dist.stream.all_gather, whole, part)

    def all_to_all(self, outgoing: Tensor) -> tuple[Tensor, Any]:
        """Start to send the i-th shard to rank i. Returns the shards for this rank, and a task."""
        return self._all_to_all(self.all_to_all_method(), outgoing)

    def exchange(self, outgoing: Tensor, sizes: Sizes) -> tuple[Tensor, Any]:
        """Start an `all_to_all` of bytes, in shards of different sizes."""
        return self._exchange(self.exchange_method(), outgoing, sizes)

    def native_exchange(
        self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> tuple[Tensor, Any]:
        """`exchange` by the CCL's own call, whose shards may be empty."""
        incoming = tensors.empty(sum(received), outgoing.dtype, outgoing)
        splits = list(received), list(sent)
        return incoming, self._start(dist.stream.alltoall_single, incoming, outgoing, *splits)

    def reduce_scatter(self, outgoing: Tensor, op: Any) -> Tensor:
        """This rank's shard of the exact reduction of a flat tensor."""
        return self._reduce_scatter(self.reduce_scatter_method(), outgoing, op)

    def all_to_all_method(self) -> str:
        return self.agreed.methods.get(_EVEN) or self._find_all_to_all_method()

    def _find_all_to_all_method(self) -> str:
        if self.backend == "gloo":
            # Gloo's send and recv match on a counter of all calls in the group, so no rank may
            # sit out a round, as one would in an odd group.
            return "scatter" if self.size % 2 else "send and recv"

        def works(method: str) -> bool:
            grid = np.add.outer(3 * np.arange(self.size), np.arange(self.size)).astype(np.uint8)
            incoming, task = self._all_to_all(method, tensors.to_device(grid[self.rank].repeat(4)))
            task.wait()
            return np.array_equal(tensors.to_host(incoming), grid[:, self.rank].repeat(4))

        return self._first_that_works(_EVEN, [*_DIRECT_METHODS, "all-gather"], works)

    def exchange_method(self) -> str:
        return self.agreed.methods.get(_UNEVEN) or self._find_exchange_method()

    def _find_exchange_method(self) -> str:
        if (even_method := self.all_to_all_method()) != "native":
            return even_method if even_method == "send and recv" else "gather"

        def works(method: str) -> bool:
            ranks = np.arange(self.size)
            widths = (FILLER * (1 + ranks % 2)).tolist()
            sizes = Sizes(widths, [widths[self.rank]] * self.size, widths)
            mine = (3 * self.rank + ranks).astype(np.uint8).repeat(sizes.sent)
            incoming, task = self._exchange(method, tensors.to_device(mine), sizes)
            task.wait()
            expected = (3 * ranks + self.rank).astype(np.uint8).repeat(sizes.received)
            return np.array_equal(tensors.to_host(incoming), expected)

        return self._first_that_works(_UNEVEN, [*_DIRECT_METHODS, "gather"], works)

    def reduce_scatter_method(self) -> str:
        if self.backend == "gloo":
            return "all-to-all"

        def works(method: str) -> bool:
            outgoing = tensors.to_device(np.arange(self.size, dtype=np.float32))
            shard = self._reduce_scatter(method, outgoing, ReduceOp.SUM)
            return tensors.to_host(shard)[0] == self.rank * self.size

        return self._first_that_works("reduce-scatter", ["native", "all-to-all"], works)

    def _call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with self._naming_missing_ranks:
            collective(*args, **kwargs, group=self.group, use_calc_stream=self.is_inline)

    def _start(self, collective: Callable[..., Any], *args: Any) -> Any:
        if not self.is_inline:
            with self._naming_missing_ranks:
                return collective(*args, group=self.group, sync_op=False)
        if self.own_stream is None:
            self._call(collective, *args)
            return Finished()
        self.own_stream.wait_stream(paddle.device.current_stream())
        with paddle.device.stream_guard(self.own_stream):
            self._call(collective, *args)
            return Queued()

    def _first_that_works(
        self, name: str, methods: Sequence[str], works: Callable[[str], bool]
    ) -> str:
        """The first method that works, tried once for each group, since Paddle cannot be asked."""
        if name in self.agreed.methods:
            return self.agreed.methods[name]
        problem = ""
        for method in methods:
            try:
                problem = "" if works(method) else "wrong values arrived"
            except (RuntimeError, OSError, ValueError, AttributeError) as error:
                problem = str(error)
            failed = tensors.to_device(np.array([bool(problem)], np.int32))
            self.all_reduce(failed, ReduceOp.MAX)
            if not tensors.to_host(failed)[0]:
                if method in ("all-gather", "gather"):
                    warnings.warn(
                        f"{self.backend} has neither {name} nor send and recv here, so qcomm "
                        f"sends {(self.size + 1) / 2:g} times its usual bytes, or more",
                        stacklevel=2,
                    )
                return self.agreed.methods.setdefault(name, method)
        problem = problem or "it failed on another rank"
        raise RuntimeError(f"qcomm found no working {name}: {problem}")

    def _all_to_all(self, method: str, outgoing: Tensor) -> tuple[Tensor, Any]:
        incoming = tensors.empty(outgoing.shape[0], outgoing.dtype, outgoing)
        if method == "native":
            return incoming, self._start(dist.stream.alltoall_single, incoming, outgoing)
        if method == "send and recv":
            sizes = [outgoing.shape[0] // self.size] * self.size
            self._swap_in_pairs(tensors.cut(outgoing, sizes), tensors.cut(incoming, sizes))
        elif method == "scatter":
            for root in range(self.size):
                shard = self.shard(incoming, root)
                with self._naming_missing_ranks:
                    self.group.process_group.scatter_tensor(shard, outgoing, root, True)
        else:
            for owner in range(self.size):
                shards, task = self.all_gather(self.shard(outgoing, owner))
                task.wait()
                incoming = shards if owner == self.rank else incoming
        return incoming, Finished()

    def _exchange(self, method: str, outgoing: Tensor, sizes: Sizes) -> tuple[Tensor, Any]:
        if method == "gather":
            return self._gather_for_each(outgoing, sizes), Finished()
        if method == "native":
            return self.native_exchange(outgoing, sizes.sent, sizes.received)
        incoming = tensors.empty(sum(sizes.received), outgoing.dtype, outgoing)
        shards = tensors.cut(outgoing, sizes.sent), tensors.cut(incoming, sizes.received)
        self._swap_in_pairs(*shards)
        return incoming, Finished()

    def _gather_for_each(self, outgoing: Tensor, sizes: Sizes) -> Tensor:
        incoming = tensors.zeros(FILLER * self.size, outgoing.dtype, outgoing)
        for root, (part, widest) in enumerate(zip(tensors.cut(outgoing, sizes.sent), sizes.widest)):
            if not widest:
                continue
            part = tensors.padded(part, widest)
            if self.blocks:
                # Gloo wants a list on every rank.
                whole = tensors.empty(widest * self.size, part.dtype, part)
                shards = tensors.cut(whole, [widest] * self.size)
                with self._naming_missing_ranks:
                    self.group.process_group.gather(part, shards, root, True, False)
            else:
                whole, task = self.all_gather(part)
                task.wait()
            if root == self.rank:
                ends = [(at * widest, at * widest + size) for at, size in enumerate(sizes.received)]
                incoming = paddle.concat([tensors.narrow(whole, *pair) for pair in ends])
        return incoming

    def _swap_in_pairs(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        process_group, even_size = self.group.process_group, self.size + self.size % 2
        incoming[self.rank].copy_(outgoing[self.rank], self.blocks)
        is_slow_pair = self.blocks and self.size == 2 and not self.is_inside_host
        if is_slow_pair and self._swap_by_gathering(outgoing, incoming):
            return
        for turn in range(even_size - 1):
            if (peer := round_robin_peer(self.rank, even_size, turn)) == self.size:
                continue
            calls = [("send", outgoing), ("recv", incoming)]
            for name, shards in calls if self.rank < peer else reversed(calls):
                if self.is_inline:
                    getattr(process_group, f"{name}_on_calc_stream")(shards[peer], peer)
                else:
                    # On a device, `sync_op` alone does not make the compute stream wait.
                    with self._naming_missing_ranks:
                        getattr(process_group, name)(shards[peer], peer, True).wait()

    def _swap_by_gathering(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> bool:
        """Swap by an all-gather if the sizes allow. Gloo's send and recv would take turns."""
        peer = 1 - self.rank
        fewest, most = sorted([outgoing[peer].shape[0], incoming[peer].shape[0]])
        if most > _MOST_PADDING * fewest:
            return False
        gathered, task = self.all_gather(tensors.padded(outgoing[peer], most))
        task.wait()
        received = tensors.narrow(self.shard(gathered, peer), 0, incoming[peer].shape[0])
        incoming[peer].copy_(received, True)
        return True

    def _reduce_scatter(self, method: str, outgoing: Tensor, op: Any) -> Tensor:
        if method == "native":
            shard = tensors.empty(outgoing.shape[0] // self.size, outgoing.dtype, outgoing)
            self._call(dist.stream.reduce_scatter, shard, outgoing, op=op)
            return shard
        incoming, task = self.all_to_all(outgoing)
        task.wait()
        names = {getattr(ReduceOp, name.upper()): name for name in ("sum", "max", "min", "prod")}
        return getattr(incoming.reshape([self.size, -1]), names[op])(axis=0).astype(outgoing.dtype)

    def shard(self, buffer: Tensor, rank: int) -> Tensor:
        """One rank's part of a flat tensor, as a view."""
        size = buffer.shape[0] // self.size
        return tensors.narrow(buffer, rank * size, (rank + 1) * size)


def has_been_used() -> bool:
    """Whether qcomm has worked with any group in this process."""
    return bool(_AGREED)


def ranks_of(group: Any) -> list[int]:
    """The global ranks in a group. None stands for all of them."""
    return list(range(dist.get_world_size()) if group is None else group.ranks)


def ring_bytes(nbytes: int, ranks: int) -> int:
    """What one rank sends to all-reduce `nbytes`, on our routes and on a ring alike."""
    return 2 * (ranks - 1) * nbytes // ranks


def gather_bytes(nbytes: int, ranks: int) -> int:
    """What a ring's link carries to gather `nbytes` on each rank: all but one owner's."""
    return (ranks - 1) * nbytes // ranks


def round_robin_peer(rank: int, size: int, turn: int) -> int:
    """A rank's peer. In `size - 1` turns, each rank of an even group meets every other once."""
    last = size - 1
    if rank == last:
        return turn
    return last if rank == turn else (2 * turn - rank) % last
