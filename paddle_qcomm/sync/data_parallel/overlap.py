"""Starts each bucket of gradients during the backward pass, once they are final.

Nothing says that a contribution is a parameter's last: recompute and shared layers bring several.
So ranks learn their number and order from the steps before. A step that brings more is averaged
again, which is right since an average is linear. No rank waits for another inside a backward pass.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ...comm.flags import checksum_of
from ...compression.parameters import Parameter
from ...hooks.backward.in_flight_gradients import InFlightGradient, detach_gradient
from ...paddle_compat import tensors
from .call_order import CallOrder
from .sparse import make_dense

FEWEST_BUCKETS = 8  # A small model gets at least this many.
_TAPER = 8  # How many times smaller the last bucket may be.
FEWEST_VALUES = 1 << 18

Send = Callable[[int, Sequence[Parameter], Sequence[Tensor]], None]
"""Starts to average a bucket, given its number."""


class _Seen(NamedTuple):
    """What a rank has seen of one parameter in one step. The largest of each field counts."""

    contributions: int
    turn: int
    was_changed: int
    is_late: int
    is_in_flight: int
    was_cleared: int
    was_changed_in_flight: int


def bucket_values(parameters: Sequence[Parameter], most: int) -> int:
    """The values in a bucket. 0 if one bucket would hold them all."""
    total = sum(weight.count for weight in parameters)
    size = min(most, max(FEWEST_VALUES, total // FEWEST_BUCKETS))
    return size if total > size else 0


def _tapered(parameters: Sequence[Parameter], size: int, most: int) -> list[list[Parameter]]:
    """Buckets that halve towards the end, since the last one cannot be hidden."""
    left = sum(weight.count for weight in parameters)
    fewest = max(FEWEST_VALUES, size // _TAPER)
    buckets: list[list[Parameter]] = []
    room = filled = 0
    for parameter in parameters:
        count = parameter.count
        if room <= 0 or filled + count > most:  # Beyond `most`, the calls would double.
            buckets.append([])
            room, filled = min(size, max(fewest, left // 2)), 0
        buckets[-1].append(parameter)
        room, filled, left = room - count, filled + count, left - count
    return buckets


class Overlap:
    """Plans and starts the buckets. With `order`, ranks announce those that they start."""

    def __init__(
        self, parameters: Sequence[Parameter], most: int, send: Send, order: CallOrder | None
    ) -> None:
        self._parameters, self._most, self._send = parameters, most, send
        self._bucket_size = bucket_values(parameters, most)
        self._order = order
        self.buckets: list[list[Parameter]] = []
        self._expected: dict[str, int] = {}
        self._agreed: dict[str, _Seen] = {}
        self._is_off = False
        self.is_on_trial = True
        """Whether this is the first step, which sends nothing early and compares values too."""
        self._in_flight: dict[str, InFlightGradient] = {}
        self._reset()

    def _reset(self) -> None:
        self._counts: Counter[str] = Counter()
        self._turns: dict[str, int] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._fingerprints: dict[str, Tensor | None] = {}
        self._arriving: Parameter | None = None
        self._copies: list[tuple[Parameter, Tensor]] = []
        self._started = self._turn = 0
        self._is_level = False

    def before_contribution(self, parameter: Parameter, counts: bool, may_send: bool) -> None:
        """Note that the previous contribution is in. Paddle's removable hook precedes the sum."""
        if counts:
            self.note_arrival(may_send)
            self._arriving = parameter
        if parameter.name in self._in_flight:
            self._in_flight[parameter.name].remove_marker()

    def note_arrival(self, may_send: bool) -> None:
        parameter, self._arriving = self._arriving, None
        if parameter is None or self._is_off:
            return
        self._counts[parameter.name] += 1
        self._turns[parameter.name] = self._turn = self._turn + 1
        if parameter.name not in self._in_flight:
            self._stamps[parameter.name] = _stamp(parameter)
            if self.is_on_trial:
                self._fingerprints[parameter.name] = _fingerprint(parameter)
        may_send = may_send and not self._is_level
        while may_send and self._started < len(self.buckets) and self._next_is_ready():
            if self._order:
                self._order.announce_bucket()
            self._start(self._detach)

    def start_missing_buckets(self, is_waiting: bool) -> None:
        """Start what another rank has started, before any call on another communicator."""
        if self._order is None or self._is_level:
            return
        self._is_level = True
        while self._started < len(self.buckets) and self._order.peer_started_bucket():
            # In `wait()`, a peer may have sent and then cleared a batch that this rank never had.
            self._start(self._copy if is_waiting else self._detach)

    def level_inside_backward_pass(self) -> None:
        """`start_missing_buckets`, at a point where a contribution may be about to be added."""
        self.start_missing_buckets(is_waiting=False)
        if self._arriving and self._arriving.name in self._in_flight:
            self._in_flight[self._arriving.name].remove_marker()

    def turn_off(self, reason: str) -> None:
        """Stop overlapping from the next `learn` on. All ranks call it in the same step."""
        if not self._is_off:
            self._is_off = True
            warnings.warn(
                f"qcomm syncs after the backward pass from now on, since {reason}. "
                "`overlap: false` ends this warning.",
                stacklevel=4,
            )

    def is_in_flight(self, parameter: Parameter) -> bool:
        return parameter.name in self._in_flight and not self._in_flight[parameter.name].was_cleared

    def report(self) -> list[int]:
        """What `catch_up` needs the largest of, over the ranks."""
        for detached in self._in_flight.values():
            detached.remove_marker()
        facts = (fact for weight in self._parameters for fact in self._seen(weight))
        return [self._started, *facts]

    def catch_up(self, report: Sequence[int]) -> set[str]:
        """Start what another rank has started. Returns the names that will need no other sum."""
        width, names = len(_Seen.__annotations__), [weight.name for weight in self._parameters]
        self._agreed = {
            name: _Seen(*report[1 + at * width : 1 + (at + 1) * width])
            for at, name in enumerate(names)
        }
        while self._started < report[0]:
            self._start(self._stand_in)
        sent = [weight.name for bucket in self.buckets[: report[0]] for weight in bucket]
        for name in sent:
            if self._agreed[name].was_changed_in_flight:
                raise RuntimeError(
                    f"the gradient of {name} was changed while qcomm averaged it. Change it "
                    "after wait(), or set `overlap: false`."
                )
            if self._agreed[name].was_cleared and self._agreed[name].is_in_flight:
                raise RuntimeError(
                    f"only some ranks cleared the gradient of {name} while qcomm averaged it. "
                    "Call wait() before clearing, or set `overlap: false`."
                )
        spoiled = {name for name, seen in self._agreed.items() if seen.is_late or seen.was_cleared}
        return set(sent) - spoiled

    @property
    def cleared(self) -> set[str]:
        return {name for name, seen in self._agreed.items() if seen.was_cleared}

    def learn(self, dense: set[str]) -> None:
        """Plan the buckets, from this step on. `dense` names the gradients that some rank has."""
        if changed := [name for name, seen in self._agreed.items() if seen.was_changed]:
            self.turn_off(f"{changed[0]}'s gradient changed after that pass had made it")
        expected = {
            name: most
            for name, seen in self._agreed.items()
            if (most := max(seen.contributions, self._expected.get(name, 0)))
            and name in dense
            and not self._is_off
        }
        if expected != self._expected:
            members = [weight for weight in self._parameters if weight.name in expected]
            members.sort(key=lambda one: self._agreed[one.name].turn or math.inf)
            self._expected = expected
            self.buckets = _tapered(members, self._bucket_size, self._most)

    def skip_sync(self) -> None:
        """Take back a `report`, after which no rank had anything to average."""
        self._is_level = False

    def reattach_gradients(self) -> None:
        in_flight, self._in_flight = self._in_flight, {}
        for detached in in_flight.values():
            detached.end()
        self._reset()

    def store_copies(self) -> None:
        """Put the copies that were sent into their gradients, once their sums have arrived."""
        for parameter, average in self._copies:
            if not self._agreed[parameter.name].was_cleared:
                paddle.assign(average, parameter.dense_gradient())

    def _next_is_ready(self) -> bool:
        return all(
            self._counts[weight.name] >= self._expected[weight.name] and self._stamps[weight.name]
            for weight in reversed(self.buckets[self._started])
        )

    def _start(self, values_of: Callable[[Parameter], Tensor]) -> None:
        bucket = self.buckets[self._started]
        with tensors.plain_ops():
            gradients = list(map(values_of, bucket))
        self._send(self._started, bucket, gradients)
        self._started += 1

    def _detach(self, parameter: Parameter) -> Tensor:
        _densify(parameter)
        detached = self._in_flight[parameter.name] = detach_gradient(parameter)
        return detached.gradient

    def _copy(self, parameter: Parameter) -> Tensor:
        _densify(parameter)
        own = parameter.gradient
        copy = parameter.zero_gradient() if own is None else tensors.copy_of(own)
        self._copies.append((parameter, copy))
        return copy

    def _stand_in(self, parameter: Parameter) -> Tensor:
        """What a late rank sends: zeros if others have cleared theirs, as its own comes later."""
        was_cleared = self._agreed[parameter.name].was_cleared
        return parameter.zero_gradient() if was_cleared else parameter.dense_gradient()

    def _seen(self, parameter: Parameter) -> _Seen:
        name = parameter.name
        detached, stamp = self._in_flight.get(name), self._stamps.get(name)
        has_new_stamp = not detached and stamp is not None and stamp != _stamp(parameter)
        return _Seen(
            self._counts[name],
            self._turns.get(name, 0),
            was_changed=has_new_stamp or (not detached and self._has_other_values(parameter)),
            is_late=detached is not None and detached.late_gradient is not None,
            is_in_flight=self.is_in_flight(parameter),
            was_cleared=detached is not None and detached.was_cleared,
            was_changed_in_flight=detached is not None and detached.was_changed,
        )

    def _has_other_values(self, parameter: Parameter) -> bool:
        """Whether a gradient has changed since its last hook. Custom ops leave no other trace."""
        if parameter.name not in self._fingerprints:
            return False
        then, now = self._fingerprints[parameter.name], _fingerprint(parameter)
        if then is None or now is None:
            return then is not now
        return tensors.to_host(then).tobytes() != tensors.to_host(now).tobytes()


def _fingerprint(parameter: Parameter) -> Tensor | None:
    """Stands for the values of a dense gradient, and makes the host wait for nothing."""
    gradient = parameter.gradient
    if gradient is None or gradient.is_selected_rows() or not tensors.has_memory(gradient):
        return None
    with tensors.plain_ops():
        if tensors.runs_on_numba(gradient):
            return tensors.from_numpy(np.array([checksum_of([gradient])]))
        return gradient.sum(dtype="float32")


def _densify(parameter: Parameter) -> None:
    if parameter.gradient is not None and parameter.gradient.is_selected_rows():
        make_dense(parameter.tensor)


def _stamp(parameter: Parameter) -> tuple[int, int] | None:
    """A value that changes when an op writes to the gradient. None if there is no dense one."""
    gradient = parameter.gradient
    if gradient is None or gradient.is_selected_rows():
        return None
    return gradient.data_ptr(), gradient.inplace_version
