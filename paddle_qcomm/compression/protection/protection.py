"""Gives a finer codec to each parameter whose per-weight error would be too large.

A parameter is measured before it first travels compressed, then at growing intervals, and soon
after its guard has raised an alarm. The ranks of its sum average what they find, so all choose
alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, Optional

import numpy as np
import paddle
from paddle import Tensor

from ...codecs.base import FlatCodec
from ...codecs.guard import Guard, guard_word
from ...codecs.pieces import Matrix
from ...collectives.calls import choose_codec
from ...comm.transport import Transport
from ...kernels.formats import GUARDED_FORMATS
from ...paddle_compat import tensors
from ...serialization.schemas import STATE_VERSION, ProtectionState, validated
from ..parameters import Parameter
from ..policy import Policy
from ..slices import GradientSlice
from .error_record import GUARDED_PEAKS, ErrorRecord, agree_on_records, mean_over_ranks
from .ladder import Ladder, ladder_for
from .summary import Protected
from .weight_error import Estimate, Profile, estimate

ALARMS = 32
"""The number of flags that parameters share, so ranks with different model parts can compare."""

Sample = tuple[Parameter, Optional[Tensor], int]
"""A parameter, this rank's contiguous values for it if it has any, and where they start in it."""


class Protection:
    """The codecs that stand in for a policy's, in the sums over one kind of group."""

    def __init__(self, policy: Policy, device_of: Tensor, loss_scale: Callable[[], float]) -> None:
        self._policy, self._device_of, self._loss_scale = policy, device_of, loss_scale
        self._records: dict[tuple[str, str], ErrorRecord] = {}
        """The records, by the policy's codec and the parameter's name."""
        self._profiles: dict[str, Profile] = {}
        """This rank's own profiles. They sway only its estimates, which the ranks then average."""
        self._by_name = {weight.name: weight for weight in policy.parameters}
        self._flags = {name: number % ALARMS for number, name in enumerate(self._by_name)}
        self._finer: dict[tuple[str, str], FlatCodec | None] = {}
        self._limits: dict[str, int] = {}
        self._limits_of: dict[tuple[str, ...], list[int]] = {}
        """The same for the slices of each sum, until one changes."""
        self._just_measured: set[str] = set()
        """The parameters that were measured in this sync, and so need no guard."""
        self._clock = 0
        self._changed: set[str] = set()
        self._has_news = False
        self.version = 0
        """A number that changes whenever what `applied` gives does."""
        self.is_fresh = True
        """Whether nothing has been sampled since the start or a load."""
        self.has_guards = not GUARDED_FORMATS.keys().isdisjoint(policy.config.candidates)
        """Whether tiles raise alarms. It goes by the config, which all ranks have in common."""
        self._alarms: Tensor | None = None
        self.unread: Tensor | None = None
        """Flags that stay on the device until the ranks have something else to agree on."""

    def is_due(self, name: str) -> bool:
        """Whether `sample` would measure it, or compare it with the other ranks."""
        route = self._policy.routes.get(name)
        if route is None or route.codec.name == "none":
            return False
        record = self._records.get((route.codec.name, name))
        return record is None or not record.is_agreed or record.due <= self._clock

    def sample(self, due: Sequence[Sample], transport: Transport) -> None:
        """Measure those that are due. All ranks of their sum call it, with the same parameters."""
        found = {parameter.name: (parameter, values, first) for parameter, values, first in due}

        def measure(name: str, turn: int) -> Estimate:
            (parameter, values, first), route = found[name], self._policy.routes[name]
            if values is None:
                return Estimate([], 0.0)
            is_whole = tensors.count_of(values) == parameter.count
            matrix = route.matrix if is_whole else Matrix.flat(values)
            if choose_codec(route.codec, values, matrix) is not route.codec:  # It travels exact.
                return Estimate([0.0] * len(self._ladder(name).measured), 0.0)
            shape, codecs = parameter.tensor.shape, self._ladder(name).measured
            earlier = self._profiles.get(name)
            errors, peak, profile = estimate(values, shape, matrix, codecs, first, turn, earlier)
            if profile:
                self._profiles[name] = profile
            return Estimate(errors, peak / self._loss_scale())

        self._sample(found, transport, measure)

    def follow(self, leader: Protection, names: Iterable[str], transport: Transport) -> None:
        """Take the errors that a first sum's ranks have found, for a second of the same values."""

        def look_up(name: str, turn: int) -> Estimate:
            record = leader._records.get((self._policy.routes[name].codec.name, name))
            if record and record.samples:
                return Estimate(record.held, record.peak)
            return Estimate([], 0.0)

        self._sample(names, transport, look_up)

    def applied(self, part: GradientSlice) -> GradientSlice:
        """The slice with the codec that stands in for its own, if one does."""
        if not (finer := part.codec and self._finer.get((part.codec.name, part.name))):
            return part
        flat = Matrix(1, part.matrix.rows * part.matrix.width)
        codec = choose_codec(finer, part.values, part.matrix if finer.aligns_rows else flat)
        matrix = part.matrix if codec and codec.aligns_rows else flat
        return replace(part, codec=codec, matrix=matrix, feedback=False)

    def guard_for(self, names: tuple[str, ...], summed_ranks: int) -> Guard | None:
        """The guard for values that hold the gradients of that many ranks."""
        if not (self.has_guards and self._limits):
            return None
        limits, unguarded = self._limits_of.get(names), self._just_measured
        if limits is None or unguarded:
            limits = [0 if name in unguarded else self._limits.get(name, 0) for name in names]
        if not unguarded:
            self._limits_of[names] = limits
        return Guard(limits, self.alarms, summed_ranks * self._loss_scale())

    @property
    def alarms(self) -> Tensor:
        """The flags that the guards set from now on."""
        if self._alarms is None:
            self._alarms = self._no_alarms()
        return self._alarms

    def sealed_alarms(self) -> Tensor:
        """The flags to compare with the other ranks'. Later sums set new ones."""
        if self.unread is None:
            self.unread, self._alarms = self.alarms, None
        return self.unread

    def alarms_of_last_sync(self) -> Tensor:
        """The sealed flags, and none of the sums that may be under way."""
        return self._no_alarms() if self.unread is None else self.unread

    def _no_alarms(self) -> Tensor:
        return tensors.zeros(ALARMS, paddle.int32, self._device_of)

    def answer_alarms(self, flags: Sequence[int], in_syncs: int = 1) -> None:
        """Make the alarmed parameters due, given the largest of `unread` over the ranks."""
        self.unread = None
        for (_, name), record in self._records.items() if any(flags) else ():
            if flags[self._flags[name]]:
                record.due = min(record.due, max(self._clock + in_syncs, record.quiet_until))
                record.is_alarmed = True

    def end_sync(self, steps: int = 1) -> None:
        """Move the clock on, by more than one step for a sync that stands for several."""
        self._clock, self._just_measured = self._clock + steps, set()

    def take_changed(self) -> set[str]:
        """The parameters that have got another codec since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def take_news(self) -> bool:
        """Whether a protected parameter has been measured since the last call."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def errors(self) -> dict[str, float]:
        """The per-weight error of each parameter that has been measured, as it travels now."""
        return {
            name: self._ladder(name).error_at(record.rung, record.errors)
            for name, record in self._in_use()
            if any(record.errors)  # Or it travels exact.
        }

    def worst(self) -> tuple[float, str]:
        """The largest per-weight error, and whose it is."""
        return max(((error, name) for name, error in self.errors().items()), default=(0.0, ""))

    def protected(self) -> list[Protected]:
        found = []
        for name, record in self._in_use():
            if record.rung and not record.confirmations:
                route, count = self._policy.routes[name], self._by_name[name].count
                finer = self._ladder(name).codecs[record.rung]
                extra = finer.nbytes(count) - route.codec.nbytes(count)
                found.append(Protected(name, route.codec.name, record.held[0], finer.name, extra))
        return found

    def state_dict(self) -> dict[str, Any]:
        records = [
            {
                **{key: value for key, value in asdict(record).items() if key != "is_agreed"},
                "codec": codec,
                "name": name,
                "due": max(0, record.due - self._clock),
                "quiet_until": max(0, record.quiet_until - self._clock),
            }
            for (codec, name), record in self._records.items()
        ]
        alarms: dict[str, list[int]] = {
            key: [] if flags is None else np.flatnonzero(tensors.to_host(flags)).tolist()
            for key, flags in {"raised": self._alarms, "unread": self.unread}.items()
        }
        profiles = {name: profile._asdict() for name, profile in self._profiles.items()}
        return {"version": STATE_VERSION, "records": records, "profiles": profiles, **alarms}

    def set_state_dict(self, state: ProtectionState | None) -> None:
        """Resume. A parameter without a record, as in an older state, is measured anew."""
        self._records, self._finer, self._limits, self._clock = {}, {}, {}, 0
        self._limits_of = {}
        self._alarms, self.unread = (
            tensors.to_device(np.isin(range(ALARMS), raised).astype(np.int32), self._device_of)
            if raised
            else None
            for raised in ((state.raised, state.unread) if state else ([], []))
        )
        self._profiles = {
            name: Profile(np.array(saved.levels, np.uint8), saved.samples)
            for name, saved in (state.profiles if state else {}).items()
        }
        for saved in state.records if state else ():
            route = self._policy.routes.get(saved.name)
            if route and route.codec.name == saved.codec:
                ladder = self._ladder(saved.name)
                if len(saved.errors) == len(ladder.measured) and saved.rung < len(ladder.codecs):
                    record = ErrorRecord(**saved.model_dump(exclude={"codec", "name"}))
                    self._records[saved.codec, saved.name] = record
                    self._put_into_effect(saved.name, record)
        self._changed.clear()
        self.compare_again()

    def compare_again(self) -> None:
        """Make the ranks agree on each record before its next use."""
        for record in self._records.values():
            record.is_agreed = False
        self.is_fresh, self.version = True, self.version + 1

    def _ladder(self, name: str) -> Ladder:
        route = self._policy.routes[name]
        return ladder_for(route.codec, route.is_by_rule)

    def _in_use(self) -> list[tuple[str, ErrorRecord]]:
        routes = self._policy.routes
        return [
            (name, record)
            for (codec, name), record in self._records.items()
            if record.samples and routes[name].codec.name == codec
        ]

    def _sample(
        self, names: Iterable[str], transport: Transport, find: Callable[[str, int], Estimate]
    ) -> None:
        if self._policy.is_warming_up:
            return
        records = {name: self._record_for(name) for name in filter(self.is_due, names)}
        if not records:
            return
        self.is_fresh = False
        unagreed = [record for record in records.values() if not record.is_agreed]
        agree_on_records(unagreed, self._clock, transport)
        due = [name for name, record in records.items() if record.due <= self._clock]
        estimates = [find(name, records[name].samples + records[name].misses) for name in due]
        means = mean_over_ranks(estimates, list(map(self._ladder, due)), transport)
        for name, (found, ladder) in zip(due, means):
            records[name].note(found, ladder, self._clock)
            if found.errors:
                self._just_measured.add(name)
        for name, record in records.items():
            self._put_into_effect(name, record)

    def _record_for(self, name: str) -> ErrorRecord:
        key, rungs = (self._policy.routes[name].codec.name, name), len(self._ladder(name).measured)
        return self._records.setdefault(key, ErrorRecord([0.0] * rungs, [0.0] * rungs))

    def _put_into_effect(self, name: str, record: ErrorRecord) -> None:
        ladder = self._ladder(name)
        key = ladder.codecs[0].name, name
        finer = ladder.codecs[record.rung] if record.rung else None
        if self._finer.get(key) is not finer:
            self._finer[key], self.version = finer, self.version + 1
            self._changed.add(name)
        self._has_news |= finer is not None
        if ladder.limits:
            self._limits[name] = guard_word(GUARDED_PEAKS * record.peak, self._flags[name])
            self._limits_of = {}


def saved_protection(state: object) -> ProtectionState | None:
    """The checked state. None for one that an earlier release has saved."""
    return None if state is None else validated(ProtectionState, state, "the protection")
