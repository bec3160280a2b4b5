"""Before the first step: finds the ranks that lack DiLoCo's state, and where they can get it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...comm.all_ranks import differing
from ...comm.flags import gather_json, largest, name_ranks
from ...comm.transport import Transport
from ...config.model import ISLAND_KEYS, DiLoCo
from ...paddle_compat import tensors
from ...serialization.schemas import DiLoCoState, validated
from ..report import say_once
from .outer_loop import OuterLoop

_CHUNK_BYTES = 1 << 24  # Few enough to cross a slow link within Gloo's timeout.


class Status(NamedTuple):
    steps: int
    fingerprint: int
    origin: str
    """Which saved island the rank's own weights and optimizer state go back to."""


class Plan(NamedTuple):
    source: int | None
    """The first replica with a whole state, by its rank among the peers. None to start anew."""
    joining: list[int]
    """The ranks that start from that replica's anchor."""
    is_conflict: bool = False
    """Whether ranks cannot go on from what they have, and all take the first rank's weights."""


def make_plan(outer: OuterLoop, origin: str) -> Plan:
    """Decide where each rank starts from. All ranks call it, and get the same."""
    islands, mine = outer.islands, Status(outer.steps, outer.fingerprint(), origin)
    outer.roll_call.meet("the start of DiLoCo")
    told = [Status(*status) for status in gather_json(mine, islands.world)]
    replicas = [[told[rank] for rank in ranks] for ranks in islands.replicas]

    def differ(numbers: Iterable[int], field: str) -> bool:
        found = {tuple(getattr(status, field) for status in replicas[at]) for at in numbers}
        return len(found) > 1

    # Shards of different origins would differ in their loss scale, and not fit together.
    whole = [
        at
        for at, replica in enumerate(replicas)
        if all(status.steps and status.origin == replica[0].origin for status in replica)
    ]
    if not whole:
        is_partial = any(status.steps for status in told)
        return Plan(None, [], is_partial or differ(range(len(replicas)), "fingerprint"))
    if differ(whole, "fingerprint") or len({status.steps for status in replicas[whole[0]]}) > 1:
        return Plan(None, [], True)
    joining = [
        rank
        for ranks, members in zip(islands.ranks, islands.members)
        if not set(members) <= set(whole) or differ(members, "origin")
        for rank in ranks
    ]
    return Plan(whole[0], joining)


def saved_state(state: Mapping[str, Any]) -> DiLoCoState:
    """DiLoCo's part of a strategy's state. Older files have its settings only in the config."""
    outer, config = state["diloco"], state.get("config")
    if isinstance(outer, Mapping) and isinstance(config, Mapping) and config.get("diloco"):
        outer = {"settings": config["diloco"], **outer}
    return validated(DiLoCoState, outer, "DiLoCo")


def agree_on_settings(outer: OuterLoop) -> None:
    """Give all ranks the saved settings, also those that have loaded no state."""
    world, given = outer.islands.world, outer.given_settings
    told = gather_json([outer.saved_settings, given.model_dump(exclude_unset=True)], world)
    if not (saved := next((saved for saved, _ in told if saved), None)):
        return
    resumed = [DiLoCo(**own).resumed_from(saved).model_dump() for _, own in told]
    if keys := [key for key in resumed[0] if len({own[key] for own in resumed}) > 1]:
        found = [_listed(own, keys) for own in resumed]
        cause = "Only some of their configs set that, and the others keep the saved run's value."
        raise ValueError(differing("setup", found, world.group.ranks, cause))
    outer.keep_settings(saved)
    outer.prepare_streaming()
    if kept := [key for key, value in given if resumed[0][key] != value]:
        say_once(f"DiLoCo keeps the saved run's {_listed(resumed[0], kept)}")
    unset = [key for key in ISLAND_KEYS if key in saved and key not in given.model_fields_set]
    if lost := [key for key in unset if saved[key] != resumed[0][key]]:
        warnings.warn(
            f"the saved run had {_listed(saved, lost)}, and this one has "
            f"{_listed(resumed[0], lost)}. DiLoCo takes its islands from the config alone.",
            stacklevel=5,
        )


def _listed(settings: Mapping[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(f"{key} = {settings[key]}" for key in keys)


def start_from_first_rank(outer: OuterLoop) -> None:
    warnings.warn("DiLoCo starts anew, from the first rank's weights", stacklevel=5)
    replica, policy = outer.replica, outer.channel.policy
    (policy.step,) = largest([policy.step], outer.islands.world)
    with tensors.plain_ops():
        for name in replica.shards:
            outer.islands.peers.broadcast(weights := replica.weights(name))
            replica.set_weights(name, weights)
    outer.start_anew()


def broadcast_bytes(data: bytes, root: int, transport: Transport, keep: bool) -> bytes:
    """Send the root's bytes to all ranks. A rank that does not `keep` them gets none back."""
    size, chunks = gather_json(len(data), transport)[root], []
    for start in range(0, size, _CHUNK_BYTES):
        count = min(_CHUNK_BYTES, size - start)
        mine = np.frombuffer(data, np.uint8, count, start) if data else np.zeros(count, np.uint8)
        transport.broadcast(chunk := tensors.to_device(mine), root)
        chunks += [tensors.to_host(chunk).tobytes()] if keep else []
    return b"".join(chunks)


def announce_joining(ranks: list[int]) -> None:
    warnings.warn(
        f"DiLoCo starts {name_ranks(ranks)} from the anchor, with another island's optimizer "
        "state, for lack of a state that the whole island shares",
        stacklevel=5,
    )
