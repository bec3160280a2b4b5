"""Keeps a rank from resuming with what belongs to another: its error feedback or its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle.distributed as dist

from ..serialization.schemas import ChannelState, DiLoCoState, validated
from .diloco.strategy import DiLoCoStrategy
from .strategy import Strategy


def own_state(strategy: Strategy) -> dict[str, Any]:
    """The strategy's state, with the rank that it belongs to."""
    return {**strategy.state_dict(), "rank": dist.get_rank()}


def why_not_own(strategy: Strategy, state: Mapping[str, Any]) -> str:
    """Why this rank must not load a state. Empty if it is its own, or the same for all ranks.

    Release 0.1.0 did not record the rank, so its states pass.
    """
    saved = validated(ChannelState, state, "GradSync")
    if saved.rank in (None, dist.get_rank()):
        return ""
    has_feedback = bool(saved.error_feedback) and strategy.channel.policy.has_feedback
    if isinstance(strategy, DiLoCoStrategy) and "diloco" in state:
        outer, islands = validated(DiLoCoState, state["diloco"], "DiLoCo"), strategy.outer.islands
        if outer.ranks is not None and islands.world.rank >= outer.ranks:
            return ""  # A new rank, which takes only the anchor and the optimizer's state.
        if outer.island_number != islands.number:
            return f"the state is rank {saved.rank}'s, and holds the weights of its island"
        has_feedback |= bool(outer.island.get("error_feedback"))
    return f"the state is rank {saved.rank}'s, and holds its error feedback" if has_feedback else ""


class StateLoader:
    """Loads states in a loop without a Trainer. All ranks make it at the same point.

    Not every rank need call `load`, so it calls no other rank. They hear of a refusal at the next
    step, where they all meet.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        strategy.channel.refusal = ""

    def load(self, state: Mapping[str, Any]) -> None:
        refusal = why_not_own(self._strategy, state)
        self._strategy.set_state_dict({**state, "error_feedback": {}} if refusal else state)
        self._strategy.channel.refusal = refusal
