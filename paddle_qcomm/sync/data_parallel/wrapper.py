"""`DataParallel`: Paddle's wrapper, with our sync in the place of its reducer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import nn

from ...comm.attendance import check_in
from ...comm.transport import Transport
from ...compression.meter import Stats
from ...config import ConfigLike, to_config
from ...hooks.distributed import bools_sent_as_int32
from ...hooks.wrappers import ReducerWrapper
from ..own_state import own_state
from .reducer import Reducer


class DataParallel(ReducerWrapper):
    """Takes the place of `paddle.DataParallel`. Gradients are averaged when `backward()` returns.

    Args:
        layers: The model.
        strategy: As for Paddle's class, like the four arguments after it. Only `group` affects
            the sync: the config sets the buckets, and unused parameters are always found.
        qcomm: A codec's name, the path of a YAML file, a dict or a `Config`.

    Raises:
        ValueError: On every rank, if a config is bad or names `diloco`, or if the ranks differ.

    Example:
        >>> model = qcomm.DataParallel(model, qcomm="int8")
        >>> model(batch).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        layers: nn.Layer,
        strategy: Any = None,
        comm_buffer_size: int = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        group: Any = None,
        *,
        qcomm: ConfigLike = "int8",
    ) -> None:
        self._qcomm_config = qcomm
        self._qcomm: Reducer | None = None
        sizes = comm_buffer_size, last_comm_buffer_size
        if transport := Transport.of(group):
            check_in(transport)  # Before Paddle's broadcast, which sends bools in another way here.
        with bools_sent_as_int32():
            super().__init__(layers, strategy, *sizes, find_unused_parameters, group)
        if self._qcomm is None:  # One rank has no reducer, but should hear of a bad config.
            to_config(qcomm)

    def init_reducer(self) -> None:
        self._qcomm = Reducer(self, self._qcomm_config)
        self.use_reducer(self._qcomm)

    @property
    def qcomm_stats(self) -> Stats:
        """This rank's bytes, time and error so far."""
        if not self._qcomm:
            return Stats()
        self._qcomm.strategy.channel.meter.read_events()
        return self._qcomm.strategy.channel.stats

    def qcomm_per_weight_errors(self) -> dict[str, float]:
        """Tell how much of each gradient the codec loses, as Adam sees it.

        Returns:
            By name, the latest estimate for each parameter that travels compressed.
        """
        return self._qcomm.strategy.channel.protection.errors() if self._qcomm else {}

    def qcomm_state_dict(self) -> dict[str, Any]:
        """What `state_dict()` leaves out, so that it has Paddle's keys.

        Returns:
            This rank's error feedback, warm-up position and statistics.
        """
        return own_state(self._qcomm.strategy) if self._qcomm else {}

    def set_qcomm_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. Call it on every rank or on none.

        Args:
            state: What `qcomm_state_dict()` returned on this rank.

        Raises:
            ValueError: If the state is damaged, or newer than this release. If it holds another
                rank's error feedback, all ranks raise one in the next backward pass.
        """
        if self._qcomm and state:
            self._qcomm.loader.load(state)
