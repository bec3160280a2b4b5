"""DiLoCo: a sync at every step inside each island, and an outer step between the islands."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...compression.parameters import Parameter
from ...config import Config
from ...paddle_compat import tensors
from ...serialization.schemas import DiLoCoState
from ...serialization.state import pack, unpack
from ..strategy import Strategy
from . import resume
from .outer_loop import OuterLoop


class DiLoCoStrategy(Strategy):
    """Runs `outer` around the island's `inner` sync. A subclass drives that, and the warm-up."""

    skips_steps_alone = True

    def __init__(self, inner: Strategy, outer: OuterLoop) -> None:
        self._inner, self.outer = inner, outer
        self.channel, self.undo = outer.channel, inner.undo
        parameters = inner.channel.policy.parameters
        self._frozen = [weight for weight in parameters if not weight.is_trainable]
        self._is_agreed = self._has_stale_gradients = False
        self._origin = ""
        self.undo.callback(outer.close)

    @abstractmethod
    def before_inner_update(self) -> None: ...

    @abstractmethod
    def after_inner_update(self) -> None: ...

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self.agree_on_state()
        with self._inner.micro_batch(is_last):
            yield

    def before_update(self) -> None:
        """Sync inside the island. A loop may call it for each micro-batch, so it counts no step."""
        self.agree_on_state(has_gradients=True)
        self.before_inner_update()
        self.follow_warm_up()

    def after_update(self) -> None:
        if any(weight.is_trainable for weight in self._frozen):
            raise RuntimeError(
                "a weight was unfrozen, and DiLoCo has no anchor for it. Call finish() and close() "
                "before you unfreeze it, and then make a new GradSync."
            )
        self.agree_on_state(has_updated=True)
        self.after_inner_update()
        was_warming_up = self.outer.is_warming_up
        self.outer.step()
        self.follow_warm_up()
        if was_warming_up and not self.outer.is_warming_up:
            self._is_agreed = False  # Anchors that differ would stay so.
            self.agree_on_state()

    def wait_for_all_ranks(self, occasion: str) -> None:
        with self.outer.working():
            self.outer.roll_call.meet(occasion)

    def before_saving(self) -> None:
        self.agree_on_state()
        self._inner.before_saving()

    def finish(self) -> None:
        self.agree_on_state()
        # A loop that updates its weights by hand shows no optimizer step to count.
        if not self.outer.steps and self.outer.has_left_the_anchor():
            raise RuntimeError(
                "with `diloco`, call sync.step() after each optimizer step. The weights have "
                "changed without it, so ranks have trained apart."
            )
        self.outer.finish()
        self._inner.finish()

    def state_dict(self) -> dict[str, Any]:
        outer = {**self.outer.state_dict(), "island": self._inner.state_dict()}
        return {**self.channel.state_dict(), "diloco": outer}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        if "diloco" not in state:
            self.channel.set_state_dict(state)
            self.outer.start_anew()
            self._is_agreed = False
            warnings.warn("DiLoCo starts anew, from the present weights", stacklevel=3)
            return
        saved = resume.saved_state(state)
        if saved.ranks is not None and self.outer.islands.world.rank >= saved.ranks:
            self.start_from(state)
        else:
            self._load(state, saved, f"island {saved.island_number}")

    def can_start_from(self, rank: int) -> bool:
        shards = len(self.outer.islands.replicas[0])
        return rank % shards == self.outer.islands.world.rank % shards

    def start_from(self, state: Mapping[str, Any]) -> None:
        if "diloco" not in state:
            self.set_state_dict({**state, "error_feedback": {}})
            return
        saved = resume.saved_state(state).at_the_anchor()
        self._load({**state, "error_feedback": {}}, saved, f"anchor of {saved.island_number}")

    def describe(self) -> str:
        return str(self.outer)

    def _load(self, state: Mapping[str, Any], saved: DiLoCoState, origin: str) -> None:
        try:
            self.outer.set_state_dict(saved)
        except (KeyError, TypeError, AttributeError, AssertionError) as error:
            raise ValueError(f"DiLoCo's state does not fit this job: {error!r}") from error
        self.channel.set_state_dict(state)
        self._inner.set_state_dict(saved.island)
        self._origin, self._is_agreed = origin, False

    def agree_on_state(self, has_gradients: bool = False, has_updated: bool = False) -> None:
        """Give all ranks states that fit. Only at the first step is all sure to be loaded."""
        if self._is_agreed:
            return
        outer, replica = self.outer, self.outer.replica
        replica.finish_transfers()
        if not (outer.steps or has_updated):
            outer.start_anew()
        plan = resume.make_plan(outer, self._origin)
        self.channel.raise_refusals(outer.islands.world)
        resume.agree_on_settings(outer)
        if plan.is_conflict:
            resume.start_from_first_rank(outer)
        elif plan.joining and plan.source is not None:
            is_joining = outer.islands.world.rank in plan.joining
            resume.announce_joining(plan.joining)
            self._send_state(plan.source, is_joining)
            self._has_stale_gradients = is_joining and has_gradients
        replica.share(replica.names)
        self.channel.protection.compare_again()
        self._is_agreed, self._origin = True, f"island {outer.islands.number}"
        self.follow_warm_up()

    def _send_state(self, source: int, is_joining: bool) -> None:
        peers, data = self.outer.islands.peers, b""
        if peers.rank == source:
            state = self.state_dict()
            outer = {**state["diloco"], "departures": {}}
            outer["replica"] = {**outer["replica"], "weights": {}}
            data = pack({**state, "error_feedback": {}, "diloco": outer}, "none")
        self.wait_for_all_ranks("the start of a new island")
        if data := resume.broadcast_bytes(data, source, peers, is_joining):
            self.start_from(unpack(data, "numpy"))

    def drop_stale_gradients(self) -> None:
        """Zero the gradients that were computed before this rank took the anchor."""
        if self._has_stale_gradients:
            self._has_stale_gradients = False
            with tensors.plain_ops():
                for weight in self.outer.replica.parameters:
                    _zero_gradient(weight)

    def follow_warm_up(self) -> None:
        """Keep the inner sync exact for as long as the warm-up lasts."""
        policy, is_exact = self._inner.channel.policy, self.outer.is_warming_up
        policy.step = 0 if is_exact else max(policy.step, policy.config.warmup_steps)


def island_config(config: Config) -> Config:
    """The config inside an island. The given one's codec and rules are the outer step's."""
    assert config.diloco is not None
    changes = {"codec": config.diloco.island_codec, "rules": (), "error_feedback": None}
    return config.model_copy(update=changes)


def _zero_gradient(weight: Parameter) -> None:
    if (gradient := weight.gradient) is None or not tensors.has_memory(gradient):
        return
    if gradient.is_selected_rows():
        weight.tensor.clear_gradient(False)
    else:
        gradient.zero_()
