"""What the ranks know of one parameter's per-weight error: its codec, and its next sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from paddle.distributed import ReduceOp

from ...comm.flags import largest_of
from ...comm.transport import Transport
from ...paddle_compat import tensors
from .ladder import Ladder
from .weight_error import MOST_RELIEF, Estimate

# In syncs. Gradients change their shape fastest at the start.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 10, 100
_QUIET_SYNCS = 20  # How long an alarm waits after a false one.
# A large error counts this much less at each later sample, and must fall to this share of a limit
# before a parameter gets the coarser codec again.
_FADING, _TO_STEP_DOWN = 0.8, 0.8
# A small batch overstates an error, so a parameter that has just got a finer codec is measured
# in up to this many further syncs in a row.
_MOST_CONFIRMATIONS = 3
# A tile raises an alarm if its root mean square passes this many times the sampled peak.
GUARDED_PEAKS = 2.0


@dataclass
class ErrorRecord:
    """The errors of one parameter in one codec, by rung. Times are counts of syncs."""

    errors: list[float]
    """A running mean, to report."""
    held: list[float]
    """A fading maximum, to decide by."""
    peak: float = 0.0
    """The largest magnitude in the last sample, without a loss scale."""
    rung: int = 0
    samples: int = 0
    misses: int = 0
    """The samples in a row that found only zeros."""
    confirmations: int = 0
    """The confirming samples since the last regular one, if another is due."""
    due: int = 0
    quiet_until: int = 0
    is_alarmed: bool = False
    is_agreed: bool = field(default=False, compare=False)
    """Whether the ranks have compared it, which they must, as some may have loaded no state."""

    def note(self, found: Estimate, ladder: Ladder, now: int) -> None:
        """Choose the rung and the next sample's time, given the ranks' mean estimate."""
        if found.peak == math.inf:  # It stays due, as a loss scaler skips this step.
            return
        was_alarmed, self.is_alarmed, rung = self.is_alarmed, False, self.rung
        if not found.errors:  # As for LoRA's A in the first step.
            self.due = now + min(4**self.misses, _LONGEST_INTERVAL)
            self.misses = min(self.misses + 1, 8)
            return
        self._choose_rung(np.array(found.errors[: len(self.errors)], np.float32), ladder)
        if was_alarmed and self.rung == rung and found.peak <= GUARDED_PEAKS * self.peak:
            self.quiet_until = now + _QUIET_SYNCS
        self.peak, self.misses = found.peak, 0
        may_be_chance = ladder.rung_for(self.held, MOST_RELIEF) < self.rung
        is_recent = self.rung > rung or self.confirmations > 0
        if may_be_chance and is_recent and self.confirmations < _MOST_CONFIRMATIONS:
            self.due, self.confirmations = now + 1, self.confirmations + 1
        else:  # In step with the other parameters again.
            self.due = now + interval_after(self.samples - 1) - self.confirmations
            self.confirmations = 0

    def _choose_rung(self, new: np.ndarray, ladder: Ladder) -> None:
        errors, held = (np.array(old, np.float32) for old in (self.errors, self.held))
        if self.confirmations:  # Values that really differ in size do so in every batch.
            self.errors = self.held = np.minimum(new, held).tolist()
            self.rung = ladder.rung_for(self.held)
            return
        self.samples += 1
        self.errors = (errors + (new - errors) * np.float32(1 / min(self.samples, 4))).tolist()
        self.held = np.maximum(new, held * np.float32(_FADING)).tolist()
        coarser = min(self.rung, ladder.rung_for(self.held, _TO_STEP_DOWN))
        self.rung = max(coarser, ladder.rung_for(self.held))


def interval_after(earlier_samples: int) -> int:
    """How many syncs pass between a sample and the next."""
    return min(_FIRST_INTERVAL << min(earlier_samples, 8), _LONGEST_INTERVAL)


def agree_on_records(records: Sequence[ErrorRecord], now: int, transport: Transport) -> None:
    """Set each field to its largest over the ranks, so one without a state takes the others'."""
    if not records:
        return
    mine = []
    for one in records:
        mine += [*one.errors, *one.held, one.peak, one.rung, one.samples, one.misses]
        mine += [one.confirmations, max(0, one.due - now), max(0, one.quiet_until - now)]
        mine.append(one.is_alarmed)
    # Floats that are not negative have the order of their bits.
    bits = largest_of(np.array(mine, np.float32).view(np.int32), transport)
    most = iter(bits.view(np.float32).tolist())
    for one in records:
        one.errors, one.held = ([next(most) for _ in one.errors] for _ in range(2))
        one.peak = next(most)
        one.rung, one.samples, one.misses, one.confirmations = (int(next(most)) for _ in range(4))
        one.due, one.quiet_until = (now + int(next(most)) for _ in range(2))
        one.is_alarmed, one.is_agreed = bool(next(most)), True


def mean_over_ranks(
    estimates: Sequence[Estimate], ladders: Sequence[Ladder], transport: Transport
) -> list[tuple[Estimate, Ladder]]:
    """The mean estimates of the ranks that have one. Errors add in squares.

    The limits travel too, since a codec that rounds at random gives each rank slightly other ones.
    """
    if not estimates:
        return []
    rows = np.zeros((len(estimates), 7), np.float32)
    for row, (errors, peak, _), ladder in zip(rows, estimates, ladders):
        row[:3] = bool(errors), peak == math.inf, peak / transport.size if errors else 0
        row[3 : 3 + len(errors)] = np.square(errors)
        row[5 : 5 + len(ladder.limits)] = ladder.limits
    transport.all_reduce(totals := tensors.to_device(rows), ReduceOp.SUM)
    means = []
    for row, ladder in zip(tensors.to_host(totals), ladders):
        count, overflows, peak = row[:3]
        found = Estimate([], math.inf if overflows else 0.0)
        if count:
            errors = np.sqrt(row[3:5] / count).tolist()
            found = Estimate(errors, float(peak * (transport.size / count)))
        limits = row[5 : 5 + len(ladder.limits)] / transport.size
        means.append((found, ladder._replace(limits=tuple(limits.tolist()))))
    return means
