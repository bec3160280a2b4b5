"""Keeps the ranks' buckets level, so that all call their communicators in one order.

NCCL may hang if one rank calls communicator A and then B, while another calls B and then A. A rank
that skips a parameter would: its peers have started a bucket that it has not. So each bucket is
announced, and a rank with buckets left listens before it goes on to any other collective.

It does so once for each sync, since ranks may run different numbers of backward passes. So buckets
start only in the first pass, and only until that pass makes another call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import nn

from ...collectives.background import Background
from ...hooks.backward.end import BACKWARD_PASS
from ...hooks.backward.other_calls import OTHER_CALLS, ranks_in

_NO_MORE, _BUCKET_FOLLOWS = range(2)
_CALLING_IN_CXX = "SyncBatchNorm", "MoELayer"
"""Paddle's layers whose backward ops call a communicator themselves."""


def hidden_calls_in(model: nn.Layer) -> str:
    """The reason not to overlap, if the backward pass makes calls that `OtherCalls` cannot see."""
    kinds = {kind for layer in model.sublayers(include_self=True) for kind in type(layer).__mro__}
    names = {kind.__name__ for kind in kinds if kind.__module__.startswith("paddle.")}
    found = [name for name in _CALLING_IN_CXX if name in names]
    return f"{found[0]} runs collectives in the backward pass" if found else ""


class CallOrder:
    """Announces each bucket to the other ranks, on the buckets' own communicator."""

    def __init__(self, background: Background) -> None:
        self._background = background

    def announce_bucket(self) -> None:
        self._background.start_largest(_BUCKET_FOLLOWS)

    def peer_started_bucket(self) -> bool:
        """Say that this rank starts no more buckets. It waits until each peer has spoken."""
        return self._background.start_largest(_NO_MORE)() == _BUCKET_FOLLOWS


class OtherCalls:
    """Notices the calls in a backward pass that could meet a bucket in another order on a peer.

    `level` starts the buckets that peers have started. It is told whether all ranks of the group
    are sure to do the same.
    """

    def __init__(self, background: Background, level: Callable[[bool], None]) -> None:
        self._transport, self._level = background.transport, level
        self._ranks = set(self._transport.group.ranks)
        self.in_this_pass = self.has_stock_reducer = self._has_leveled = False

    @property
    def allows_buckets(self) -> bool:
        return not (self.in_this_pass or self.has_stock_reducer) and self.is_newest

    @property
    def is_newest(self) -> bool:
        """Whether it is its ranks' newest sync. One pass may serve all, so only one overlaps."""
        rivals = (one for one in OTHER_CALLS.listeners[::-1] if self._shares_two_of(one._ranks))
        return next(rivals, self) is self

    def end_pass(self) -> None:
        self.in_this_pass = self._has_leveled = False

    def before_collective(self, process_group: Any) -> None:
        if not BACKWARD_PASS.is_running or self._has_leveled:
            return
        if any(other._carries_buckets(process_group) for other in OTHER_CALLS.listeners):
            return
        ranks = ranks_in(process_group)
        if ranks is None or self._shares_two_of(ranks):
            self.in_this_pass = self._has_leveled = True
            self._level(ranks is not None and ranks >= self._ranks)

    def before_device_wait(self) -> None:
        self.in_this_pass |= BACKWARD_PASS.is_running

    def before_stock_reducer(self) -> None:
        self.has_stock_reducer = True

    def _carries_buckets(self, process_group: Any) -> bool:
        hosts = self._transport.agreed.hosts
        transports = [self._transport, *([hosts.inside, hosts.between] if hosts else [])]
        return any(one and one.group.process_group is process_group for one in transports)

    def _shares_two_of(self, ranks: set[int]) -> bool:
        """Whether two of these are ours: it takes two to call communicators in different orders."""
        return len(ranks & self._ranks) > 1
