"""Makes sure that all ranks of a group have qcomm on, before it sends them anything.

A rank without qcomm is in a collective of Paddle's, which would take our bytes for its own.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import paddle.distributed as dist

from ..log import say
from ..paddle_compat.process_groups import JOINED_RANKS, job_store_endpoint, tcp_store
from . import liveness
from .rank_names import name_ranks
from .roll_call import RollCall, StoreLostError, StoreSilentError, library_seconds, name_of
from .store import store_of_job
from .transport import Transport

_SECONDS_UNTIL_A_LINE = 2.0
_SECONDS_FOR_RANK_0 = 5.0
_OCCASION = "its start"
_REMEDY = "Turn it on for all ranks, or for none."

_roll_calls: dict[str, _Start] = {}
_runs_without_qcomm = 0
_all_have_signed_in = False


def check_in(transport: Transport) -> None:
    """Returns once all ranks of the group have called it, and else raises with their names."""
    name, ranks = f"start/{name_of(transport)}", transport.group.ranks
    if name not in _roll_calls:
        _roll_calls[name] = _Start(name, ranks)
    roll_call = _roll_calls[name]
    # Gloo's limit is short, and ranks that have signed in can only be slow.
    roll_call.seconds = library_seconds(transport.blocks and not _all_have_signed_in)
    try:
        roll_call.meet(_OCCASION)
    except (StoreLostError, StoreSilentError):
        if 0 in ranks:
            raise
        say(f"rank 0 has left the job, so qcomm cannot check that it is on for {name_ranks(ranks)}")
    if transport.blocks:
        liveness.look_up(ranks)


@contextmanager
def training_without_qcomm() -> Iterator[None]:
    """Tells ranks that wait in `check_in` that this one is not just slow."""
    global _runs_without_qcomm
    _runs_without_qcomm += 1
    _tell_run_without_qcomm(_runs_without_qcomm)
    try:
        yield
    finally:
        _tell_run_without_qcomm(0)


@cache
def sign_in() -> None:
    """Says that this rank has qcomm on. It waits for the job's store, as Paddle does."""
    tcp_store(*job_store_endpoint(), is_server=False).add(f"qcomm/on/{dist.get_rank()}", 1)


def check_signatures(is_gloo: bool, activations: str) -> None:
    """Raise if a rank has joined the job without signing in, or sends its activations otherwise.

    The job's group must be made.
    """
    global _all_have_signed_in
    if is_gloo:
        liveness.listen()
    # No collective follows, so rank 0 may be through with a short script already.
    with suppress(StoreLostError):
        roll_call, key = _Signatures(is_gloo), f"qcomm/activations/{activations}"
        roll_call.add(key, 1)
        roll_call.meet(_OCCASION)
        _all_have_signed_in = True
        if others := dist.get_world_size() - roll_call.number(key):
            raise ValueError(
                f"qcomm needs the same `activations` on all ranks. Rank {dist.get_rank()} has "
                f"{activations}, and {others} of the {dist.get_world_size()} ranks do not."
            )


class _Start(RollCall):
    def __init__(self, name: str, ranks: Sequence[int]) -> None:
        advice = f"Either qcomm is off there, or something hangs. {_REMEDY}"
        super().__init__(store_of_job(), name, ranks, 0, advice)
        self._logged_meeting = 0

    def judge(self, late: list[int], waited: float, occasion: str) -> Exception | None:
        # A run that this rank has had too is an earlier one, which the other has yet to end.
        if off := [rank for rank in late if self.number(f"qcomm/off/{rank}") > _runs_without_qcomm]:
            return RuntimeError(
                f"qcomm is on for only some ranks, and off for {_names_and_remedy(off)}"
            )
        if error := super().judge(late, waited, occasion):
            return error
        if waited > _SECONDS_UNTIL_A_LINE and self._logged_meeting < self.meetings:
            self._logged_meeting = self.meetings
            say(
                f"rank {dist.get_rank()} waits up to {self.seconds:g} s for {name_ranks(late)} to "
                "start qcomm. Unless that is only a delay, qcomm is off there.",
                logging.WARNING,
            )
        return None

    def lost(self, ranks: Sequence[int], occasion: str) -> str:
        return f"{super().lost(ranks, occasion)} If qcomm was off there, turn it on for all ranks."


class _Signatures(RollCall):
    """Finds the ranks without qcomm: those that have joined the job's store without signing in.

    Rank 0 makes the store, and signs in just after all have joined. Gloo's group is made later
    still, and only together with every rank. A device's is not, so there rank 0 gets some time.
    """

    def __init__(self, is_gloo: bool) -> None:
        ranks, seconds = range(dist.get_world_size()), library_seconds(is_gloo=False)
        super().__init__(store_of_job(), "signatures", ranks, seconds, "Look for the cause there.")
        self._seconds_for_rank_0 = 0.0 if is_gloo else _SECONDS_FOR_RANK_0
        self._all_joined_at: float | None = None

    def judge(self, late: list[int], waited: float, occasion: str) -> Exception | None:
        if self._all_joined_at is None and self.number(JOINED_RANKS) >= len(self.ranks):
            self._all_joined_at = waited
        if self._all_joined_at is not None:
            off = [rank for rank in late if not self.number(f"qcomm/on/{rank}")]
            if off and (0 not in off or waited - self._all_joined_at >= self._seconds_for_rank_0):
                return RuntimeError(
                    "qcomm is on for only some ranks. `qcomm run` is missing, or has `--qcomm "
                    f"off`, for {_names_and_remedy(off)}"
                )
        return super().judge(late, waited, occasion)


def _names_and_remedy(ranks: Sequence[int]) -> str:
    return f"{name_ranks(ranks)}. {_REMEDY}"


def _tell_run_without_qcomm(number: int) -> None:
    if dist.is_initialized():
        with suppress(OSError):  # Rank 0 may have exited, and then no rank can ask.
            store_of_job().set(f"qcomm/off/{dist.get_rank()}", number)
