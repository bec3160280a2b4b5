"""`DataParallel`: Paddle's wrapper, with our sync in the place of its reducer."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from paddle import Tensor, nn

from ...collectives.attendance import check_in
from ...collectives.transport import Transport
from ...compression.meter import Stats
from ...config import ConfigLike, to_config
from ...hooks.backward_end import BACKWARD_END
from ...hooks.distributed import bools_sent_as_int32
from ...hooks.manual_all_reduce import redirect_data_all_reduce
from ...hooks.wrappers import ReducerWrapper
from ...paddle_compat.layers import inside_wrapper
from ..replicated import replicated
from ..report import RunReport


class Reducer:
    """As in Paddle, a forward pass outside `no_sync()` asks for the next backward pass's sync."""

    def __init__(self, wrapper: Any, config: ConfigLike) -> None:
        model, group = inside_wrapper(wrapper), wrapper.group
        self.strategy = replicated(model, config, group, False, None, None, "DataParallel")[1]
        self.report, undo = RunReport(self.strategy), self.strategy.undo
        self._idle, self._is_asked, self._has_gradients = ExitStack(), False, False
        self._idle.enter_context(self.strategy.no_sync())
        self._unhooked = [parameter.tensor for parameter in self.strategy.parameters]
        undo.enter_context(BACKWARD_END.listening(self._on_backward_end))
        undo.enter_context(redirect_data_all_reduce(group, self._unhooked, self._average))
        undo.callback(self.report.close)
        weakref.finalize(wrapper, self.strategy.close)

    def prepare_for_backward(self, outputs: Any) -> None:
        self._is_asked, self._has_gradients = True, False
        self._idle.close()
        # Paddle takes no hook on a frozen parameter, which may be unfrozen later.
        for weight in (weight for weight in self._unhooked if not weight.stop_gradient):
            self.strategy.undo.callback(weight.register_hook(self._on_gradient).remove)
        self._unhooked = [weight for weight in self._unhooked if weight.stop_gradient]

    def _on_gradient(self, gradient: Tensor) -> None:
        self._has_gradients = True

    def _on_backward_end(self) -> None:
        if self._is_asked and self._has_gradients:  # Else the pass was another model's.
            self._average()

    def _average(self) -> None:
        self._idle.close()
        self._is_asked = False
        try:
            self.strategy.before_update()
        finally:
            self._idle.enter_context(self.strategy.no_sync())
        self.report.end_step()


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
        self._qcomm.strategy.channel.meter.settle()
        return self._qcomm.strategy.channel.stats

    def qcomm_state_dict(self) -> dict[str, Any]:
        """What `state_dict()` leaves out, so that it has Paddle's keys.

        Returns:
            This rank's error feedback, warm-up position and statistics.
        """
        return self._qcomm.strategy.state_dict() if self._qcomm else {}

    def set_qcomm_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. Call it on every rank or on none.

        Args:
            state: What `qcomm_state_dict()` returned on this rank.

        Raises:
            ValueError: If the state is damaged, or newer than this release.
        """
        if self._qcomm and state:
            self._qcomm.strategy.set_state_dict(state)
