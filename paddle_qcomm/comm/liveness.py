"""Finds out which ranks are missing, where Gloo says only that a call has failed.

Each rank listens on a port of its own, which nothing uses until something has gone wrong. The
ranks ask each other and not the job's store, since that is lost with rank 0.
"""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from functools import cache
from ipaddress import IPv4Address

import paddle.distributed as dist

from .network import gloo_address
from .rank_names import name_ranks
from .store import SECONDS_TO_ANSWER, store_of_job

_NETWORK_ERROR = re.compile("TIMEOUT|gloo/transport/")
_NO_RANK = 0xFFFF_FFFF


class State(Enum):
    EXITED = "exited"
    SILENT = "no answer, so frozen or cut off"
    ELSEWHERE = "running, but not in the call"
    UNKNOWN = "no sign of qcomm"
    IN_A_CALL = "in a call"


_endpoints: dict[int, tuple[str, int]] = {}
_calls: list[object] = []
"""The calls that this rank's threads are in."""
_failed: set[int] = set()
"""The ranks that have told of a failed call. They may have exited since, but are not its cause."""


class GlooCall:
    """Goes around each call on a group, and adds the missing ranks to its error."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        listen()

    def __enter__(self) -> None:
        _calls.append(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _calls.remove(self)
        if isinstance(error, RuntimeError) and _NETWORK_ERROR.search(str(error)):
            raise RuntimeError(f"{_explain(self._ranks)} Gloo reported: {error}") from error


def look_up(ranks: Iterable[int]) -> None:
    """Learn where these ranks listen, while the job's store can still tell."""
    with suppress(OSError):
        for rank in (rank for rank in ranks if rank not in _endpoints):
            if packed := store_of_job().number(f"qcomm/endpoint/{rank}"):
                _endpoints[rank] = str(IPv4Address(packed >> 16)), packed & 0xFFFF


def exited_among(ranks: Sequence[int]) -> list[int]:
    """The ranks whose port refuses a connection. A slow, frozen or distant rank's never does."""
    look_up(ranks)
    answers = _ask([rank for rank in ranks if rank in _endpoints], _NO_RANK, 0.25)
    return [rank for rank, answer in answers.items() if isinstance(answer, ConnectionRefusedError)]


def _explain(group: Sequence[int]) -> str:
    own = dist.get_rank()
    _failed.add(own)
    look_up(group)
    # Also those outside the group, for which one of its ranks may wait in another.
    answers = _ask(sorted(_endpoints.keys() - {own}), own, SECONDS_TO_ANSWER)
    states = {rank: State.UNKNOWN for rank in group if rank not in _endpoints}
    states.update((rank, _state_of(answer)) for rank, answer in answers.items())
    if states.get(0) is State.UNKNOWN:
        states[0] = _state_of_the_store()
    states = {rank: state for rank, state in sorted(states.items()) if rank not in _failed}
    causes = {rank for rank, state in states.items() if state in (State.EXITED, State.SILENT)}
    if causes.isdisjoint(group):  # Else a rank that is only busy would share the blame.
        causes.update(rank for rank in group if states.get(rank) not in (None, State.IN_A_CALL))
    missing = [
        f"{name_ranks(ranks)} ({state.value})"
        for state in State
        if (ranks := [rank for rank in states if rank in causes and states[rank] is state])
    ]
    if missing:
        return f"qcomm's collective is missing {' and '.join(missing)}. Look for the cause there."
    if earlier := sorted(_failed - {own}):
        return f"qcomm's collective has failed on {name_ranks(earlier)} too. Look at the log there."
    return (
        "qcomm's collective has failed with all its ranks in a call. The link is too slow, or "
        "they make different calls."
    )


def _state_of(answer: bytes | OSError) -> State:
    if isinstance(answer, ConnectionError) or not answer:
        return State.EXITED
    if isinstance(answer, OSError):
        return State.SILENT
    return State.IN_A_CALL if answer == b"1" else State.ELSEWHERE


def _state_of_the_store() -> State:
    try:
        store_of_job().number("qcomm/endpoint/0")
    except OSError as error:
        return _state_of(error)
    return State.UNKNOWN


def _ask(ranks: Sequence[int], failed_rank: int, seconds: float) -> dict[int, bytes | OSError]:
    """Each rank's answer, or what came instead. All have the same time, and not one after another.

    The question is the number of this rank, if a call has failed here.
    """
    answers: dict[int, bytes | OSError] = {}
    with ExitStack() as stack:
        connections = {rank: stack.enter_context(socket.socket()) for rank in ranks}
        for rank, connection in connections.items():
            connection.setblocking(False)
            try:
                with suppress(BlockingIOError):
                    connection.connect(_endpoints[rank])
            except OSError as error:
                answers[rank] = error
        for is_reading in (False, True):
            deadline = time.monotonic() + seconds
            for rank in (rank for rank in ranks if rank not in answers):
                connections[rank].settimeout(max(0.001, deadline - time.monotonic()))
                try:
                    if is_reading:
                        answers[rank] = connections[rank].recv(1)
                    else:
                        connections[rank].sendall(failed_rank.to_bytes(4, "big"))
                except OSError as error:
                    answers[rank] = error
    return answers


@cache
def listen() -> None:
    """Answer other ranks from now on, at Gloo's own address. That must be an IPv4 address."""
    if (address := gloo_address()) is None:
        return
    server = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    os.register_at_fork(after_in_child=server.close)  # A data loader's worker may outlive its rank.
    threading.Thread(target=_answer, args=[server], name="liveness", daemon=True).start()
    packed = int(IPv4Address(address)) << 16 | server.getsockname()[1]
    with suppress(OSError):  # A subgroup may outlive rank 0.
        store_of_job().set(f"qcomm/endpoint/{dist.get_rank()}", packed)


def _answer(server: socket.socket) -> None:
    while True:
        try:
            with server.accept()[0] as connection:
                connection.settimeout(SECONDS_TO_ANSWER / 4)
                question = connection.recv(4)
                rank = int.from_bytes(question, "big")
                if len(question) == 4 and rank < dist.get_world_size():
                    _failed.add(rank)
                connection.sendall(b"1" if _calls else b"0")
        except OSError:  # The rank that asked has left, or this process has too many files open.
            time.sleep(0.01)
