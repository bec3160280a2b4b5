"""The finer codecs that may stand in for one, and the per-weight error that each may have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ...codecs.base import FlatCodec
from ...codecs.catalog import get_codec
from ...paddle_compat import tensors
from .weight_error import round_trip

_HARMLESS = 0.04
"""A per-weight error that adds under 0.2% to the variance that a batch gives a gradient."""
# A coarse codec may lose that much more than on values of one size.
_TIMES_THE_USUAL = 2.5
BF16_ERROR = 0.0017  # It needs no measuring, since each value keeps its own exponent.


class Ladder(NamedTuple):
    """A codec and its stand-ins, from the coarsest to the finest."""

    codecs: tuple[FlatCodec, ...]
    limits: tuple[float, ...]
    """The error that each codec may have, but for the last, which takes any tensor."""

    @property
    def measured(self) -> tuple[FlatCodec, ...]:
        return self.codecs[:-1] or self.codecs

    def rung_for(self, errors: Sequence[float], share: float = 1.0) -> int:
        """The number of the coarsest codec whose error is within that share of its limit."""
        fits = [error <= share * limit for error, limit in zip(errors, self.limits)]
        return [*fits, True].index(True)

    def error_at(self, rung: int, errors: Sequence[float]) -> float:
        return errors[rung] if rung < len(errors) else BF16_ERROR


@cache
def ladder_for(codec: FlatCodec, is_fixed: bool = False) -> Ladder:
    """A codec's ladder. If it `is_fixed`, as by a rule, nothing stands in for it."""
    if is_fixed or codec.bits >= 16:
        return Ladder((codec,), ())
    usual = _usual_error(codec)
    own = max(_HARMLESS, _TIMES_THE_USUAL * usual)
    if codec.bits >= 8:
        return Ladder((codec, get_codec("bf16")), (own,))
    return Ladder((codec, get_codec("int8"), get_codec("bf16")), (own, max(_HARMLESS, usual)))


def _usual_error(codec: FlatCodec) -> float:
    """The codec's error on Gaussian values. It is rounded, since all ranks must find the same."""
    values = np.random.default_rng(0).standard_normal(1 << 14).astype(np.float32)
    lost = tensors.to_host(round_trip(codec, tensors.to_device(values))) - values
    return float(f"{np.linalg.norm(lost) / np.linalg.norm(values):.2g}")
