"""Gives a finer codec to the quantized weights whose small updates would drown in noise.

An owner measures its own slices, and its choice travels with each step's checksums. Nothing is
saved: after a checkpoint, the resumed and the unbroken run both measure anew.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from paddle import Tensor

from ...codecs.base import FlatCodec
from ...codecs.pieces import Matrix
from ...compression.meter import StepMeter
from ...compression.protection.error_record import interval_after
from ...compression.protection.ladder import ladder_for
from ...compression.protection.summary import Protected, describe_protected
from ...compression.protection.weight_error import estimate
from ...log import say
from ...paddle_compat import tensors
from .weight_slices import WeightSlice
from .weight_transfer import Key

_MILLIONTHS = 1e6


class Choice(NamedTuple):
    """One slice's rung and errors, as whole numbers to exchange. Errors are in millionths."""

    rung: int = 0
    error: int = 0
    coarse_error: int = 0


class WeightProtection:
    """The codecs of one `QuantizedTransfer`."""

    def __init__(self, codec: FlatCodec, meter: StepMeter) -> None:
        self._ladder, self._meter = ladder_for(codec), meter
        self._own: dict[Key, tuple[Choice, int, int]] = {}
        """This rank's choices, with their samples so far and the update that the next is due at."""
        self._agreed: dict[Key, tuple[WeightSlice, Choice]] = {}
        self._announced: set[str] = set()

    def start_anew(self) -> None:
        self._own = {}

    def choose(self, part: WeightSlice, update: int, difference: Callable[[], Tensor]) -> Choice:
        """Choose for a slice of this rank's. `difference` makes the values that would travel."""
        choice, samples, due = self._own.get(part.key, (Choice(), 0, 0))
        if update < due or part.span is None:
            return choice
        parameter, first = part.span.parameter, part.start - part.span.start
        # Not the padding after the parameter.
        if (count := min(part.count, parameter.count - first)) > 0:
            values, ladder = tensors.narrow(difference(), 0, count), self._ladder
            shape, flat = parameter.tensor.shape, Matrix(1, count)
            if errors := estimate(values, shape, flat, ladder.measured, first, samples).errors:
                rung = ladder.rung_for(errors)
                found = ladder.error_at(rung, errors), errors[0]
                choice = Choice(rung, *(round(error * _MILLIONTHS) for error in found))
                samples += 1
        # Before a first sample, as for a weight that has not moved yet, the waits double.
        wait = interval_after(samples - 1) if samples else update
        self._own[part.key] = choice, samples, update + wait
        return choice

    def adopt(
        self, parts: Sequence[WeightSlice], choices: Sequence[Choice], speaks: bool
    ) -> list[FlatCodec]:
        """Takes the owners' choices, and returns each slice's codec."""
        new = {part.key: (part, choice) for part, choice in zip(parts, choices) if part.span}
        known = self._agreed
        if any(key not in known or known[key][1] != choice for key, (_, choice) in new.items()):
            self._agreed |= new
            self._report(speaks)
        return [self._ladder.codecs[choice.rung] for choice in choices]

    def _report(self, speaks: bool) -> None:
        coarse, worst, usual_bytes = self._ladder.codecs[0], (0, ""), 0
        protected: dict[str, Protected] = {}
        for part, choice in sorted(self._agreed.values(), key=lambda pair: pair[1].coarse_error):
            assert part.span is not None
            name, count = part.span.parameter.name, part.count
            worst = max(worst, (choice.error, name))
            usual_bytes += coarse.nbytes(count)
            if choice.rung:
                fine = self._ladder.codecs[choice.rung]
                extra = min(fine.nbytes(count), part.nbytes) - coarse.nbytes(count)
                extra += protected[name].extra_bytes if name in protected else 0
                error = choice.coarse_error / _MILLIONTHS
                protected[name] = Protected(name, coarse.name, error, fine.name, extra)
        self._meter.note_worst(worst[0] / _MILLIONTHS, worst[1])
        if speaks and not self._announced.issuperset(protected):
            self._announced.update(protected)
            say(describe_protected(list(protected.values()), "updates", usual_bytes))
