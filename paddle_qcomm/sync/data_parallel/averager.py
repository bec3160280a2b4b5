"""One average of a model's gradients over a group, in each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from paddle import Tensor
from paddle.distributed import ReduceOp

from ...collectives.background import Background, why_no_background
from ...collectives.hierarchy import shares_of
from ...collectives.pipeline import InFlight
from ...collectives.plans.bucket_size import bucket_mb_for, bucket_tiles
from ...comm.flags import largest, same_on_all_ranks
from ...comm.transport import Transport
from ...compression.gradient_channel import GradientChannel
from ...compression.parameters import Parameter
from ...compression.protection.protection import ALARMS
from ...compression.slices import groups_of
from ...hooks.backward.end import BACKWARD_END
from ...hooks.backward.other_calls import OTHER_CALLS
from ...hooks.swap import swapped
from ...kernels.formats import TILE
from ...paddle_compat import tensors
from ...paddle_compat.layers import widen_gradient
from ...paddle_compat.topology import Topology
from .call_order import CallOrder, OtherCalls
from .overlap import Overlap, bucket_values
from .sparse import average_sparse, make_dense
from .step_boundary import StepBoundary

_UNUSED, _SPARSE, _DENSE, _WIDER_THAN_WEIGHT, _NEW_MAXIMUM = range(5)
_BUCKETS_PER_SAMPLE = 4


class _Agreement(NamedTuple):
    """What the ranks tell each other before a sum. Of each number, the largest counts."""

    uses: dict[str, int]
    may_be_new: bool
    is_new_step: bool
    steps_to_take_back: int
    had_other_calls: bool
    has_later_model: bool
    overlap_report: list[int]
    votes: list[int]


class Averager:
    """Averages the gradients, as far as possible during the backward pass.

    `exact` has the ids of parameters that must travel without loss. `undo` gets the hooks.
    `why_no_overlap` is the caller's reason against overlap, if it has one.
    """

    def __init__(
        self,
        channel: GradientChannel,
        exact: set[int],
        transport: Transport | None,
        topology: Topology,
        undo: ExitStack,
        boundary: StepBoundary | None = None,
        why_no_overlap: str = "",
    ) -> None:
        self.channel, self._policy, self.transport = channel, channel.policy, transport
        self._parameters, self._maxima = self._policy.parameters, self._policy.maxima
        self._undo, self._topology = undo, topology
        self.is_accumulating = False
        self.stands_in_for_reducer = False
        """Whether Paddle would sync this model by itself, so that `auto` must beat that."""
        self._ran_backward: bool | None = None
        """Whether a backward pass has run since the last sync. None until one has run at all."""
        self._is_in_backward = self._is_syncing = False
        self._overlap: Overlap | None = None
        self._background: Background | None = None
        # On a device, a bucket's steps inside the host run beside the next bucket's link.
        self._unfinished = InFlight()
        self._boundary = boundary or StepBoundary((), is_watching=False)
        self._other_calls: OtherCalls | None = None
        self._had_other_calls = False
        self._had_later_model = False  # On any rank, at the last sync.
        self._samples_next = False
        """Whether the next sync measures a gradient in a bucket, before that may travel."""
        self._has_lossy_bucket = any(codec.name != "none" for codec in self._policy.codecs)
        self._why_no_overlap, self._could_overlap = why_no_overlap, False
        self._meetings: dict[Transport, Callable[[], None]] = {}
        for maximum in self._maxima.values():
            undo.callback(maximum.register().remove)
        if transport:
            self._watch_gradients(exact, transport)

    @property
    def may_overlap(self) -> bool:
        return self._overlap is not None

    @property
    def why_no_overlap(self) -> str:
        """The reason not to overlap. Empty also if the config or the model leaves nothing to."""
        if self._other_calls and not self._other_calls.is_newest:
            return "a later model on the same ranks overlaps"
        return self._why_no_overlap if self._could_overlap else ""

    @property
    def _may_send(self) -> bool:
        """Whether a bucket may start now. Peers that decide otherwise catch up."""
        # Only the sync will tell whether the last exact step is over on all ranks.
        may_end_warm_up = 0 < self._policy.config.warmup_steps == self._policy.step
        is_in_order = self._other_calls is None or self._other_calls.allows_buckets
        will_sample = self._samples_next or self.channel.protection.is_fresh
        is_measured = will_sample and self._has_lossy_bucket and not self._policy.is_warming_up
        is_unsure = may_end_warm_up or is_measured or self._boundary.is_first_step
        return self._any_rank_may_send and is_in_order and not is_unsure

    @property
    def _any_rank_may_send(self) -> bool:
        """Whether buckets may start on any rank. All ranks find the same."""
        return not (self._policy.is_tuning or self._had_later_model)

    def meet_before_sums(self, meeting_of: Callable[[Transport], Callable[[], None]]) -> None:
        """Hold a meeting before each sum on Gloo, which gives up after 30 s. All ranks call it."""
        if self.transport and self.transport.blocks:
            groups = dict.fromkeys([self.transport, self.channel.transport])
            self._meetings = {group: meeting_of(group) for group in groups}

    def average(self, votes: Sequence[int] = (), is_new: bool | None = None) -> list[int]:
        """Average the gradients. Returns the largest of each vote, which travels with the flags.

        A caller that knows whether this rank has new gradients spares us comparing their values.
        """
        self._is_in_backward = False
        with tensors.plain_ops(), swapped(self, "_is_syncing", True):
            if self.transport is None:
                for maximum in self._maxima.values():
                    if maximum.value is not None:
                        maximum.store_in(maximum.parameter.dense_gradient(), False)
                return list(votes)
            if self._meetings:
                self._meetings[self.transport]()
            agreed = self._agree(self.transport, votes, is_new)
            if is_new is not None and not agreed.may_be_new:
                return agreed.votes
            uses = agreed.uses
            used = [weight for weight in self._parameters if uses[weight.name] >= _DENSE]
            sparse = [weight for weight in self._parameters if uses[weight.name] == _SPARSE]
            for parameter in used:
                if (use := self._use_of(parameter)) == _SPARSE:
                    make_dense(parameter.tensor)
                # A bucket's dtype decides its calls, so zeros must have that of the other ranks.
                if use < _DENSE and uses[parameter.name] == _WIDER_THAN_WEIGHT:
                    parameter.dense_gradient()
                    widen_gradient(parameter.tensor)
            # Tells a repeated `wait()` from gradients that were changed without a backward pass.
            gradients = map(Parameter.dense_gradient, used)
            if not agreed.may_be_new and same_on_all_ranks(gradients, self.transport):
                return agreed.votes
            for parameter in used:
                if parameter.name in self._maxima:
                    is_fresh = uses[parameter.name] == _NEW_MAXIMUM
                    self._maxima[parameter.name].store_in(parameter.dense_gradient(), is_fresh)
            if not agreed.is_new_step:
                self.channel.reopen_step()
            if self._overlap and agreed.had_other_calls:
                self._overlap.turn_off("that pass also runs collectives, or waits for the device")
            self._combine(used, [weight.tensor for weight in sparse], agreed.overlap_report)
            for parameter in used:
                tensors.keep_gradient(parameter.tensor)
            self.channel.take_back_steps(agreed.steps_to_take_back)
            self._boundary.after_sync(used, agreed.is_new_step, agreed.steps_to_take_back)
        if self._ran_backward:
            self._ran_backward = False
        return agreed.votes

    def _watch_gradients(self, exact: set[int], transport: Transport) -> None:
        trainable = [weight for weight in self._parameters if weight.is_trainable]
        # Paddle changes copies of a weight after their hooks, and a maximum is stored at the end.
        early = {
            weight.name: weight
            for weight in trainable
            if weight.tensor.ndim
            and id(weight.tensor) not in exact
            and weight.name not in self._maxima
        }
        self._set_up_overlap(list(early.values()), transport)
        self._policy.decision_group = transport
        self.channel.open(self._background.transport if self._background else transport)
        for parameter in trainable:
            hook = partial(self._on_gradient, parameter, parameter.name in early)
            self._undo.callback(parameter.tensor.register_hook(hook).remove)

    def _set_up_overlap(self, early: Sequence[Parameter], transport: Transport) -> None:
        config = self._policy.config
        shares = shares_of(transport, config)
        most = shares * bucket_tiles(bucket_mb_for(config, transport, shares)) * TILE
        if not (config.overlap and bucket_values(early, most)):
            return
        self._could_overlap = True
        if self._topology.pipeline > 1:
            self._why_no_overlap = "a pipeline's schedule may change gradients after their hooks"
        elif reason := why_no_background(transport, self._policy.codecs, early[0].tensor):
            self._why_no_overlap = reason
        if self._why_no_overlap:
            return
        self._background = Background(transport)
        # Gloo's two groups run on two threads, so their calls may come in any order.
        order = None if transport.blocks else CallOrder(self._background)
        self._overlap = Overlap(early, most, self._send, order)
        self._undo.callback(self._overlap.reattach_gradients)
        self._undo.callback(self._background.close)
        if order:
            self._other_calls = OtherCalls(self._background, self._before_other_call)
            self._undo.enter_context(OTHER_CALLS.listening(self._other_calls))
            # Before another model's listener starts a collective.
            self._undo.enter_context(BACKWARD_END.listening(self._on_backward_end, goes_first=True))

    def _on_gradient(self, parameter: Parameter, is_early: bool, gradient: Tensor) -> None:
        if self._is_syncing:  # Sparse gradients take backward passes of our own.
            return
        self._ran_backward, self._is_in_backward = True, not self.is_accumulating
        self._boundary.on_gradient(parameter)
        if self._overlap and is_early:
            self._overlap.is_on_trial = self._boundary.is_first_step
            self._overlap.before_contribution(parameter, not self.is_accumulating, self._may_send)

    def _before_other_call(self, is_on_all_ranks: bool) -> None:
        assert self._overlap is not None
        is_expected = self._is_in_backward or (is_on_all_ranks and not self.is_accumulating)
        if is_expected and self._any_rank_may_send:
            with swapped(self, "_is_syncing", True):
                self._overlap.level_inside_backward_pass()

    def _on_backward_end(self) -> None:
        assert self._other_calls is not None
        was_ours, self._is_in_backward = self._is_in_backward, False
        if was_ours:
            other = self._other_calls
            self._had_other_calls |= other.in_this_pass or other.has_stock_reducer
            with swapped(self, "_is_syncing", True):
                self._start_missing_buckets(is_waiting=False)
        self._other_calls.end_pass()

    def _start_missing_buckets(self, is_waiting: bool) -> None:
        assert self._overlap is not None
        self._overlap.note_arrival(self._may_send)
        if self._any_rank_may_send:
            self._overlap.start_missing_buckets(is_waiting)

    def _send(self, number: int, bucket: Sequence[Parameter], gradients: Sequence[Tensor]) -> None:
        assert self._background is not None and self._overlap is not None
        channel, is_sample = self.channel, number % _BUCKETS_PER_SAMPLE == 0
        channel.feedback.end_check_alone()
        channel.meter.begin(times_itself=False)
        sums = channel.pack(groups_of(list(map(channel.slice_of, bucket, gradients))))
        call = sums, channel.transport, ReduceOp.AVG, is_sample, self._unfinished
        work = partial(channel.all_reduce, *call)
        if self._meetings:
            self._background.submit(self._meetings[channel.transport])
        self._background.submit(work)
        if number == len(self._overlap.buckets) - 1:
            self._background.submit(self._unfinished.wait)

    def _join(self) -> None:
        """Wait for the buckets. All ranks call it after the same ones, so calls stay in order."""
        assert self._background is not None
        if not self._unfinished.is_completed():
            self._background.submit(self._unfinished.wait)
        self._background.join()

    def _use_of(self, parameter: Parameter) -> int:
        if self._overlap and self._overlap.is_in_flight(parameter):
            return _DENSE
        gradient = None if parameter.tensor.stop_gradient else parameter.gradient
        if gradient is None:
            return _UNUSED
        if gradient.is_selected_rows():
            return _SPARSE
        maximum = self._maxima.get(parameter.name)
        if maximum and maximum.value is not None:
            return _NEW_MAXIMUM
        return _DENSE if gradient.dtype == parameter.tensor.dtype else _WIDER_THAN_WEIGHT

    def _agree(self, transport: Transport, votes: Sequence[int], is_new: bool | None) -> _Agreement:
        feedback, report = self.channel.feedback, []
        if self._overlap:
            feedback.end_check_alone()
            self._start_missing_buckets(is_waiting=True)
            report = self._overlap.report()
        uses = [self._use_of(parameter) for parameter in self._parameters]
        ran_backward = bool(self._ran_backward or is_new)
        if is_new is None:
            is_new = self._ran_backward is not False or _NEW_MAXIMUM in uses
        has_later_model = self._other_calls is not None and not self._other_calls.is_newest
        steps = self._boundary.has_ended(ran_backward), self._boundary.steps_to_take_back
        facts = [is_new, *steps, self._had_other_calls, has_later_model]
        protection = self.channel.protection
        on_device = [protection.alarms_of_last_sync()] if protection.has_guards else []
        on_device += [] if feedback.unread is None else [feedback.unread]
        flags = iter(largest([*uses, *facts, *report, *votes], transport, *on_device))
        agreed = _Agreement(
            {weight.name: next(flags) for weight in self._parameters},
            may_be_new=bool(next(flags)),
            is_new_step=bool(next(flags)),
            steps_to_take_back=next(flags),
            had_other_calls=bool(next(flags)),
            has_later_model=bool(next(flags)),
            overlap_report=list(islice(flags, len(report))),
            votes=list(islice(flags, len(votes))),
        )
        if protection.has_guards:
            # With overlap, this sync's buckets may have left already.
            protection.answer_alarms(list(islice(flags, ALARMS)), 1 if self._overlap else 0)
        if feedback.unread is not None:
            feedback.end_check(any(flags))
        self._had_later_model = agreed.has_later_model
        if self._overlap and not agreed.may_be_new:
            self._overlap.skip_sync()
        return agreed

    def _combine(self, used: list[Parameter], sparse: list[Tensor], report: list[int]) -> None:
        channel, wire = self.channel, self.channel.transport
        with channel.timed():
            self._sample(used, started=report[0] if report else 0)
            # Gloo cannot add 16 bits, and there our exact sum makes the same calls for fp32.
            is_stock = self.stands_in_for_reducer and self._policy.leaves_to_paddle
            is_stock = is_stock and self._policy.is_tuning and not wire.blocks
            left = self._finish_buckets(used, report, sends_the_rest=not is_stock)
            if is_stock:
                channel.average_as_stock([one.dense_gradient() for one in left], wire)
                left = []
            parts = [(one.name, channel.slice_of(one, one.dense_gradient())) for one in left]
            averaged = [part for name, part in parts if name not in self._maxima]
            maxima = [replace(part, codec=None) for name, part in parts if name in self._maxima]
            channel.all_reduce(channel.pack(groups_of(averaged)), wire, ReduceOp.AVG)
            channel.all_reduce(channel.pack(groups_of(maxima)), wire, ReduceOp.MAX)
            for tensor in sparse:
                average_sparse(tensor, channel)
        if self._topology.sep > 1:  # Those ranks share each sequence, so their gradients add up.
            for parameter in used:
                if parameter.name not in self._maxima:
                    parameter.dense_gradient().scale_(self._topology.sep)
        if self._policy.has_feedback:
            channel.feedback.check([weight.dense_gradient() for weight in used])
        channel.end_step()
        if channel.protection.has_guards:
            channel.protection.sealed_alarms()
        if self._overlap:
            names = (weight.name for bucket in self._overlap.buckets for weight in bucket)
            self._samples_next = any(map(channel.protection.is_due, names))

    def _sample(self, used: list[Parameter], started: int) -> None:
        """Measure the gradients that are due, unless some rank has started their bucket."""
        buckets = self._overlap.buckets[:started] if self._overlap else []
        sent = {weight.name for bucket in buckets for weight in bucket}
        is_due = self.channel.protection.is_due
        if due := [weight for weight in used if is_due(weight.name) and weight.name not in sent]:
            assert self.transport is not None
            samples = [(weight, weight.dense_gradient(), 0) for weight in due]
            self.channel.sample(samples, self.transport)

    def _finish_buckets(
        self, used: list[Parameter], report: list[int], sends_the_rest: bool
    ) -> list[Parameter]:
        """Complete the buckets' sums, and return the parameters that are still to be averaged."""
        if self._overlap is None or self._background is None:
            return used
        try:
            done = self._overlap.catch_up(report)
            self._join()
            self._overlap.store_copies()
        finally:
            self._background.join()
            self._overlap.reattach_gradients()
        if cleared := self._overlap.cleared:  # What they left behind may not even be finite.
            self.channel.feedback.keep(lambda key, _: key not in cleared)
        self._overlap.learn({weight.name for weight in used})
        # By bucket in the first step too, so that a resumed run gives the same bits.
        for number, bucket in enumerate(self._overlap.buckets if sends_the_rest else ()):
            if left := [weight for weight in bucket if weight.name not in done]:
                self._send(number, left, [weight.dense_gradient() for weight in left])
                done.update(weight.name for weight in left)
        self._join()
        return [weight for weight in used if weight.name not in done]
