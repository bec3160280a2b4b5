"""Which way each parameter's gradient travels."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.pieces import Matrix
from ..config import Config
from ..config.names import MAX_GRAD
from ..config.rules import targets_for
from ..kernels.formats import TILE
from .parameters import Parameter

_WORTH_A_WARNING = 1 << 16


@dataclass(frozen=True)
class Route:
    codec: FlatCodec
    matrix: Matrix
    feedback: bool


def routes_for(
    config: Config, parameters: Sequence[Parameter], exact: set[int]
) -> dict[str, Route]:
    """By name, for every parameter that is averaged. The others combine by MAX."""
    targets = targets_for(config, [parameter.names for parameter in parameters])
    routes = {}
    for parameter, target in zip(parameters, targets):
        if target != MAX_GRAD:
            if id(parameter.tensor) in exact:
                target = "none"
            codec = get_codec(target, bits=config.bits)
            feedback = codec.bits < 8 if config.error_feedback is None else config.error_feedback
            routes[parameter.name] = Route(
                codec, parameter.matrix(codec), feedback and target != "none"
            )
            _announce_padding(parameter, routes[parameter.name])
    return routes


def _announce_padding(parameter: Parameter, route: Route) -> None:
    rows, width = route.matrix.rows, route.matrix.width
    if rows > 1 and 2 * width <= TILE and rows * width >= _WORTH_A_WARNING:
        warnings.warn(
            f"qcomm pads each token of {parameter.name} from {width} to {TILE} values, so "
            f"{route.codec.name} saves little or nothing on it. A rule can give it another codec, "
            "such as bf16.",
            stacklevel=5,
        )
