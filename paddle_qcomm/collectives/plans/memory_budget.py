"""How much of a device's memory the sync may take, alike on all ranks of a group.

A budget starts at a thousandth of the device. After the second step the optimizer has its state,
and the peak includes the activations beside it. The budget then grows to a part of what the
fullest rank has to spare. Later checks only lower it. No result depends on it: see bucket_size.py.
"""

from __future__ import annotations

from collections.abc import Callable

from rich.filesize import decimal

from ...comm.flags import largest
from ...comm.transport import Transport
from ...log import say
from ...paddle_compat import memory
from .chunks import divide_up, plan_chunks
from .hosts import plan_for_all, plan_for_owners
from .owners import plan_rounds, plan_shares

_AT_FIRST, _FOR_SINGLE_CALLS = 1 / 1024, 1 / 256  # Shares of the smallest device.
_BYTES_IF_UNKNOWN = 64 << 20
# Shares of the spare memory, and of what the copy leaves of it. Half stays free for a batch that
# is larger than the first ones, and for the allocator's gaps.
_FOR_THE_COPY, _FOR_BUCKETS = 1 / 3, 1 / 4
_FIRST_CHECK, _MOST_STEPS_BETWEEN_CHECKS = 2, 128
_UNIT = 1 << 10  # Sizes travel in these, to fit an int32.


class Budget:
    """The bytes that one group's buffers may take at a time. None stands for no limit."""

    def __init__(self, nbytes: int | None) -> None:
        self.nbytes = self._least = nbytes
        self.keeps_copy: bool | None = True if nbytes is None else None
        """Whether the lossless weights' copy fits. None until the first check."""
        self._wanted = self._weights_bytes = self._steps = 0
        self._is_chosen = self._was_used = False

    def note_use(self) -> None:
        """Count this step, as the group's ranks meet in it. In others, islands may differ."""
        self._was_used = True

    def limit_for(self, wanted: int) -> int:
        """How many of these bytes a call may take."""
        self.note_use()
        self._wanted = max(self._wanted, wanted)
        return wanted if self.nbytes is None else min(wanted, self.nbytes)

    def admits_copy(self, of_all_ranks: int) -> bool:
        """Whether owners may keep a copy of some more weights. At first, only small ones fit."""
        self.note_use()
        if self.keeps_copy is not None or self.nbytes is None:
            return bool(self.keeps_copy)
        self._weights_bytes += of_all_ranks
        return self._weights_bytes <= self.nbytes

    def end_step(self) -> bool:
        """Returns whether a check is due. A peak grows ever more rarely, as any record does."""
        was_used, self._was_used, self._weights_bytes = self._was_used, False, 0
        self._steps = steps = self._steps + was_used
        is_round = steps & (steps - 1) == 0 or steps % _MOST_STEPS_BETWEEN_CHECKS == 0
        return was_used and steps >= _FIRST_CHECK and is_round

    def revise(self, spare: int | None, copy: int) -> list[str]:
        """Adapt to the fullest rank's spare bytes and the largest copy's. Returns what to log."""
        assert self.nbytes is not None and self._least is not None
        before, kept_copy = (self.nbytes if self._is_chosen else None), self.keeps_copy is not False
        if spare is None:
            self.keeps_copy = False
        elif self._is_chosen:  # The peak now includes our own half, so these hold while it stays.
            self.keeps_copy = self.keeps_copy and copy <= 2 * spare
            self.nbytes = max(self._least, min(self.nbytes, spare // 2))
        else:
            self.keeps_copy = copy <= max(self._least, spare * _FOR_THE_COPY)
            left = spare - copy if self.keeps_copy else spare
            self.nbytes = max(self._least, int(left * _FOR_BUCKETS))
        self._is_chosen, lines = True, []
        cause = "this device does not tell its memory"
        if spare is not None:
            cause = f"the fullest rank has {decimal(spare)} of memory to spare"
        # Buckets come in powers of two, so a small change is not worth a line.
        if self.nbytes < self._wanted and (before is None or 2 * self.nbytes <= before):
            lines.append(
                f"{cause}, so the sync keeps to {decimal(self.nbytes)} in smaller buckets. That "
                "takes more calls. `bucket_mb` would fix their size."
            )
        if copy and kept_copy and not self.keeps_copy:
            lines.append(
                f"{cause}, so weights travel as in stock, with the same result. `weights: "
                f"lossless` would send less, and keep a copy of {decimal(copy)}."
            )
        return lines


class Budgets:
    """One strategy's budgets, by group."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, ...], tuple[Transport, Budget]] = {}
        self._copy_bytes = self._copy_bytes_in_step = 0
        self.on_check: Callable[[], None] = lambda: None
        """Frees what no longer fits, or was cut for another budget."""

    def of(self, transport: Transport) -> Budget:
        """The group's budget. At the first call for a group, all its ranks must take part."""
        if transport.blocks:
            return Budget(None)
        if (ranks := tuple(transport.group.ranks)) not in self._groups:
            self._groups[ranks] = transport, Budget(_share_of_device(_AT_FIRST, transport))
        return self._groups[ranks][1]

    def admits_copy(self, own_bytes: int, of_all_ranks: int, transport: Transport) -> bool:
        """Whether a copy of one more of this step's weights fits, so that it travels losslessly."""
        self._copy_bytes_in_step += own_bytes
        return self.of(transport).admits_copy(of_all_ranks)

    def end_step(self) -> None:
        """Count an optimizer step. At steps 2, 4, 8 and so on, ranks compare their memory."""
        self._copy_bytes = max(self._copy_bytes, self._copy_bytes_in_step)
        self._copy_bytes_in_step = 0
        due = [(group, budget) for group, budget in self._groups.values() if budget.end_step()]
        for transport, budget in due:
            before = budget.nbytes
            spare, copy = _least_and_most(memory.spare_bytes(), self._copy_bytes, transport)
            for line in budget.revise(spare, copy):
                if transport.rank == 0:
                    say(line)
            if budget.nbytes != before:
                _forget_plans()
        if due:
            self.on_check()


def budget_for_single_calls(transport: Transport) -> Budget:
    """The fixed budget of calls that know no steps. At the first, all ranks must take part."""
    if transport.blocks:
        return Budget(None)
    if transport.agreed.bytes_for_single_calls is None:
        transport.agreed.bytes_for_single_calls = _share_of_device(_FOR_SINGLE_CALLS, transport)
    return Budget(transport.agreed.bytes_for_single_calls)


def _share_of_device(share: float, transport: Transport) -> int:
    smallest, _ = _least_and_most(memory.capacity(), 0, transport)
    return _BYTES_IF_UNKNOWN if smallest is None else int(smallest * share)


def _least_and_most(free: int | None, needed: int, transport: Transport) -> tuple[int | None, int]:
    """The least `free` and the most `needed` over the ranks. One `free` of None speaks for all."""
    negated = 1 if free is None else -(free // _UNIT)
    negated, units = largest([negated, divide_up(needed, _UNIT)], transport)
    return None if negated > 0 else -negated * _UNIT, units * _UNIT


def _forget_plans() -> None:
    """Drop the cached plans. Those for a large model's first, small buckets take much memory."""
    for plans in (plan_chunks, plan_shares, plan_rounds, plan_for_all, plan_for_owners):
        plans.cache_clear()
