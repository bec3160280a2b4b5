"""Decides when a `DataParallel` model's gradients are averaged, in place of Paddle's reducer.

As in Paddle, a forward pass outside `no_sync()` asks for an average at the end of the next backward
pass. A loop may then run further passes through the same outputs, or through those of other forward
passes, and its ranks may run different numbers of them. So at each average the ranks tell each
other whether they could run another:

- If none could, they are done.
- If all could, and each has a parameter or a whole forward pass that it has not reached yet, each
  further pass ends with an average.
- Otherwise further passes stay local, since some ranks might not take part.

In the last two cases the ranks meet again as the optimizer starts, and average what is left.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any

from paddle import Tensor

from ...config import ConfigLike
from ...hooks.backward.end import BACKWARD_END, BACKWARD_PASS
from ...hooks.backward.forward_outputs import ForwardOutputs
from ...hooks.manual_all_reduce import redirect_data_all_reduce
from ...hooks.optimizers import OPTIMIZER_EVENTS, STEP_STARTS
from ...hooks.wrappers import give_stock_reducer
from ...paddle_compat.layers import inside_wrapper
from ...paddle_compat.optimizers import parameters_in
from ..agreement import first_difference
from ..factory import Job, data_parallel_part, make_strategy
from ..own_state import StateLoader
from ..report import RunReport
from .loop_guard import hook_trainable


class _Further(Enum):
    """Which ranks are expected to run a further backward pass."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


class Reducer:
    """What a `DataParallel` calls after each forward pass.

    With `may_hand_back`, the loop was written for Paddle's reducer, and `auto` may choose that.
    """

    def __init__(self, wrapper: Any, config: ConfigLike, may_hand_back: bool = False) -> None:
        model, group = inside_wrapper(wrapper), wrapper.group
        job = Job("DataParallel", model, group=group)
        self.strategy = data_parallel_part(make_strategy(job, config))
        self.report, undo = RunReport.of_loops(self.strategy), self.strategy.undo
        self._wrapper, self._hands_back = weakref.ref(wrapper), False
        self._trained = [weight for weight in self.strategy.parameters if weight.is_trainable]
        if may_hand_back:
            self.strategy.stand_in_for_reducer()
        self.loader = StateLoader(self.strategy)
        self._idle = ExitStack()
        """Holds `no_sync()` open while backward passes start no bucket."""
        self._idle.enter_context(self.strategy.no_sync())
        self._unhooked = [parameter.tensor for parameter in self.strategy.parameters]
        self._ids = set(map(id, self._unhooked))
        self._outputs, self._further, self._is_asked = ForwardOutputs(), _Further.NONE, False
        self._reached: set[int] = set()
        """The ids of the parameters that the running pass has reached."""
        self._unreached: set[int] = set()
        """The ids of the trainable ones that no pass has reached since the last forward pass."""
        self._unaveraged: set[int] = set()
        """The ids of those with a gradient from a further pass that stayed local."""
        self._has_cleared_unaveraged = False
        undo.enter_context(BACKWARD_END.listening(self._on_backward_end))
        undo.enter_context(STEP_STARTS.listening(self._on_step_start))
        undo.enter_context(OPTIMIZER_EVENTS.listening(self))
        undo.enter_context(redirect_data_all_reduce(group, self._unhooked, self._average_by_hand))
        undo.callback(self.report.close, self.strategy)
        weakref.finalize(wrapper, self.strategy.close)

    def prepare_for_backward(self, outputs: Any) -> None:
        # Paddle's reducer would leave out for good what is frozen now, as a GAN's critic may be.
        if self._hands_back and all(weight.is_trainable for weight in self._trained):
            self.report.forget(self.strategy)
            self.strategy.close()
            return give_stock_reducer(self._wrapper()).prepare_for_backward(outputs)
        self._is_asked = True
        self._outputs.watch(outputs)
        self._unreached = {id(one.tensor) for one in self.strategy.parameters if one.is_trainable}
        self._idle.close()
        self._unhooked = hook_trainable(self._unhooked, self._on_gradient, self.strategy.undo)

    def before_update(self, weights: Sequence[Tensor]) -> None:
        """Note that no gradient is left to average, so that Paddle's reducer could take over."""
        if self.strategy.has_chosen_paddle() and not self._ids.isdisjoint(map(id, weights)):
            self._hands_back = True

    def before_clearing(self, weight: Tensor) -> None:
        if id(weight) in self._unaveraged:
            self._unaveraged.remove(id(weight))
            self._has_cleared_unaveraged = True

    def _on_gradient(self, key: int, gradient: Tensor) -> None:
        if BACKWARD_PASS.is_running:
            self._reached.add(key)

    def _on_backward_end(self) -> None:
        reached, self._reached = self._reached, set()
        is_further, self._outputs.were_reached = self._outputs.were_reached, False
        if not reached:  # The pass was another model's.
            return
        self._unreached -= reached
        self._hands_back = False
        if self._is_asked or (is_further and self._further is _Further.ALL):
            self._average(is_new=True, is_stepping=False)
        elif is_further:
            self._unaveraged |= reached

    def _on_step_start(self, optimizer: Any) -> None:
        if self._further is _Further.NONE and not self._unaveraged:
            return
        updated = self._ids if self._further is not _Further.NONE else self._unaveraged
        if not updated.isdisjoint(map(id, parameters_in(optimizer))):
            while not self._average(is_new=bool(self._unaveraged), is_stepping=True):
                pass

    def _average_by_hand(self) -> None:
        self._average(is_new=None, is_stepping=False)

    def _average(self, is_new: bool | None, is_stepping: bool) -> bool:
        """Average and vote. Returns whether all ranks are at their optimizer's step."""
        could_go_on = is_new is not None and self._outputs.may_be_reached
        has_work_left = bool(self._unreached) or self._outputs.has_unreached_forward
        votes = [could_go_on, not (could_go_on and has_work_left), is_stepping, not is_stepping]
        self._idle.close()
        self._is_asked, self._unaveraged = self._is_asked and is_stepping, set()
        try:
            counted = self.strategy.average([*votes, self._has_cleared_unaveraged], is_new)
        finally:
            if not self._is_asked:
                self._idle.enter_context(self.strategy.no_sync())
        some_could, some_are_done, some_step, some_do_not_step, some_have_cleared = counted
        if not some_do_not_step or not (some_step or some_could):
            self._further = _Further.NONE
        else:
            self._further = _Further.SOME if some_step or some_are_done else _Further.ALL
        self._has_cleared_unaveraged = False
        if some_have_cleared:
            self._refuse_different_weights()
        self.report.end_step(self.strategy)
        return not some_do_not_step

    def _refuse_different_weights(self) -> None:
        """Raise if weights differ. A cleared local gradient may have been applied by hand."""
        assert self.strategy.transport is not None
        trained = [weight for weight in self.strategy.parameters if weight.is_trainable]
        if difference := first_difference(trained, self.strategy.transport):
            raise RuntimeError(
                "the ranks have trained apart: they ran different numbers of backward passes, and "
                f"then updated their weights without a Paddle optimizer. {difference}. Add up the "
                "losses for one backward pass, or use GradSync."
            )
