"""Keeps the ranks' buckets level, so that all call their communicators in one order.

NCCL may hang if one rank calls communicator A and then B, while another calls B and then A. A rank
that skips a parameter would: its peers have started a bucket that it has not. So each bucket is
announced, and a rank with buckets left listens before it goes on to any other collective.
"""

from __future__ import annotations

from ...collectives.background import Background

_WAITING, _BACKWARD_ENDED, _BUCKET_FOLLOWS = range(3)


class CallOrder:
    def __init__(self, background: Background) -> None:
        self._background = background

    def announce_bucket(self) -> None:
        self._background.start_largest(_BUCKET_FOLLOWS)

    def peer_started_bucket(self, is_waiting: bool) -> bool:
        """Ask in `wait()` or after a backward pass. It waits until each peer does either."""
        own = _WAITING if is_waiting else _BACKWARD_ENDED
        while True:
            most = self._background.start_largest(own)()
            # Otherwise a peer has ended a pass that this rank did not run, and may run another.
            if most in (own, _BUCKET_FOLLOWS):
                return most == _BUCKET_FOLLOWS
