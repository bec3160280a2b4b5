"""Which codec a gradient gets in each step: by the rules, the warm-up and `auto`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.pieces import Matrix
from ..collectives.calls import choose_codec
from ..comm.transport import Transport
from ..config import Config
from ..config.names import AUTO, MAX_GRAD
from ..config.rules import targets_for
from ..kernels.formats import TILE
from ..serialization.schemas import Layout
from .maxima import RunningMax
from .parameters import Parameter
from .slices import GradientSlice
from .tuner import Tuner

_FEWEST_VALUES_TO_WARN_OF = 1 << 16


@dataclass(frozen=True)
class Route:
    codec: FlatCodec
    matrix: Matrix
    feedback: bool
    is_by_rule: bool = False
    """Whether a rule names the codec, so that no finer one stands in for it."""

    def slice_of(
        self, key: str, name: str, values: Tensor, matrix: Matrix, owner: int = 0
    ) -> GradientSlice:
        """How some values of the parameter travel: without loss, unless the codec shrinks them."""
        codec = choose_codec(self.codec, values, matrix)
        if codec is self.codec:
            return GradientSlice(key, values, codec, matrix, self.feedback, owner, name)
        return GradientSlice(key, values, codec, Matrix.flat(values), owner=owner)


class Policy:
    """Chooses each parameter's codec. `exact` has the ids of those that travel without loss."""

    def __init__(
        self, config: Config, parameters: Sequence[Parameter], exact: set[int], layout: str = ""
    ) -> None:
        self.config, self.parameters, self._layout = config, parameters, layout
        self.tuner = Tuner.for_gradients(config.candidates) if config.codec == AUTO else None
        self.decision_group: Transport | None = None
        """The ranks that `auto` chooses for."""
        self.step = 0
        """The optimizer steps before this one."""
        self._exact, names = exact, [parameter.names for parameter in parameters]
        self._rule_targets = by_rule = targets_for(config.model_copy(update={"codec": ""}), names)
        """The codec that a rule names for each parameter. Empty where no rule matches."""
        self._has_only_exact_rules = set(by_rule) <= {"", "none"}
        self._tables = {
            name: _routes_for(config, parameters, name, by_rule, exact, layout == Layout.DILOCO)
            for name in config.candidates
        }
        self.every_route = [route for table in self._tables.values() for route in table.values()]
        self.codecs = list(dict.fromkeys(route.codec for route in self.every_route))
        self.has_feedback = any(route.feedback for route in self.every_route)
        by_max = (weight for weight in parameters if weight.name not in self.routes)
        self.maxima = {weight.name: RunningMax(weight) for weight in by_max}

    @property
    def routes(self) -> dict[str, Route]:
        return self._tables[self.tuner.candidate if self.tuner else self.config.codec]

    @property
    def phase(self) -> str | None:
        """A key for what `slice_of` chooses, which stays the same for as long as the key does."""
        if self.is_warming_up:
            return None
        return self.tuner.candidate if self.tuner else self.config.codec

    @property
    def exact_weights(self) -> list[Tensor]:
        """The weights that no codec may round: copies of each other, and those exact by a rule."""
        return [
            parameter.tensor
            for parameter, target in zip(self.parameters, self._rule_targets)
            if id(parameter.tensor) in self._exact or target in ("none", MAX_GRAD)
        ]

    @property
    def chosen(self) -> str | None:
        return self.tuner.chosen if self.tuner else None

    @property
    def may_leave_to_paddle(self) -> bool:
        """Whether `auto`'s exact candidate can be Paddle's own sync, which knows no rule."""
        return self.tuner is not None and self._has_only_exact_rules

    @property
    def leaves_to_paddle(self) -> bool:
        """Whether `auto` is trying Paddle's own sync in this step, or has chosen it."""
        return bool(self.tuner and self.tuner.candidate == "none") and self.may_leave_to_paddle

    @property
    def is_undecided(self) -> bool:
        return self.tuner is not None and not self.tuner.chosen

    @property
    def is_warming_up(self) -> bool:
        return self.step < self.config.warmup_steps

    @property
    def is_tuning(self) -> bool:
        return self.is_undecided and not self.is_warming_up

    def resume(self, step: int, chosen: str | None) -> None:
        self.step = step
        if self.tuner:
            self.tuner.resume(chosen)

    def slice_of(self, parameter: Parameter, values: Tensor, owner: int = 0) -> GradientSlice:
        """How a parameter's whole gradient travels in this step."""
        route = self.routes.get(parameter.name)
        key = f"{parameter.name}|{self._layout}" if self._layout else parameter.name
        if route is None or self.is_warming_up:
            return GradientSlice.exact(key, values, owner)
        return route.slice_of(key, parameter.name, values, route.matrix, owner)

    def name_in(self, key: str) -> str:
        """The parameter that a slice's key stands for."""
        return key.rpartition("|")[0] if self._layout else key

    def payload_bytes(self) -> int:
        """The bytes of all trainable parameters, in their routes' codecs."""
        weights = (weight for weight in self.parameters if weight.is_trainable)
        routes = filter(None, (self.routes.get(weight.name) for weight in weights))
        return sum(route.matrix.rows * route.codec.nbytes(route.matrix.width) for route in routes)

    def still_fits(self, key: str, matrix: Matrix) -> bool:
        """Whether a residual can be used again."""
        name, _, layout = key.rpartition("|") if self._layout else (key, "", "")
        tables = self._tables.values() if self.is_undecided else [self.routes]
        routes = [table[name] for table in tables if name in table]
        # Without the key, what a run with error feedback has saved is sent once, in the next step.
        is_unset = self.config.error_feedback is None
        routes = [one for one in routes if one.feedback or (is_unset and one.codec.bits < 8)]
        if layout:
            return bool(routes) and f"{layout} ".startswith(f"{self._layout} ")
        return any(matrix in (route.matrix, route.matrix.flattened) for route in routes)


def takes_feedback(config: Config, codec: FlatCodec, is_for_moves: bool = False) -> bool:
    """Whether a codec gets error feedback. Gradients in `int4` lose no less with it."""
    if config.error_feedback is not None:
        return config.error_feedback
    return codec.bits < 8 and (is_for_moves or codec.name != "int4")


def _routes_for(
    config: Config,
    parameters: Sequence[Parameter],
    default: str,
    by_rule: Sequence[str],
    exact: set[int],
    is_for_moves: bool,
) -> dict[str, Route]:
    """The route of each parameter that is averaged, by name. The others combine by MAX."""
    routes = {}
    for parameter, rule in zip(parameters, by_rule):
        if (target := rule or default) != MAX_GRAD:
            if id(parameter.tensor) in exact:
                target = "none"
            codec = get_codec(target, bits=config.bits)
            feedback = takes_feedback(config, codec, is_for_moves)
            route = Route(codec, parameter.matrix(codec), feedback and target != "none", bool(rule))
            routes[parameter.name] = route
            _announce_padding(parameter, route)
    return routes


def _announce_padding(parameter: Parameter, route: Route) -> None:
    rows, width = route.matrix.rows, route.matrix.width
    if rows > 1 and 2 * width <= TILE and rows * width >= _FEWEST_VALUES_TO_WARN_OF:
        warnings.warn(
            f"qcomm pads each token of {parameter.name} from {width} to {TILE} values, so "
            f"{route.codec.name} saves little or nothing on it. A rule can give it another codec, "
            "such as bf16.",
            stacklevel=5,
        )
