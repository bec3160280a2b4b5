"""Codec names. Imports no Paddle, so that a config can be checked anywhere."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

BUILT_IN = (
    "int8",
    "int4",
    "adaptive",
    "none",
    "fp16",
    "bf16",
    "scaled-fp16",
    "fp8",
    "uniform8bit",
    "quantile8bit",
    "blockwise8bit",
    "float4",
    "normfloat4",
)
WITH_A_BUDGET = ("adaptive",)
"""The codecs that the setting `bits` applies to."""
MAX_GRAD = "fp32_max_grad"
"""What a rule names in place of a codec, to combine gradients by their maximum."""

LOSSLESS = "lossless"
"""What `weights` names in place of a codec, to send only the exact changes."""

AUTO, AUTO_CANDIDATES = "auto", ("none", "bf16", "int8", "int4")
"""`auto`, and the codecs that it tries, finest first. `min_bits` says whether the last counts."""

ACTIVATION_KINDS = "experts", "pipeline", "tensor", "context"
ACTIVATION_SETTINGS = "none", AUTO, "int8", "int4", "fp8", "bf16"
"""What `activations` takes. The other codecs let one token's values change another's, or were
not measured there."""

OFF_WORDS = ("off", "false", "no", "f", "n", "0", "null")
ON_WORDS = ("on", "true", "yes", "t", "y", "1")
"""What the argument `qcomm` takes in place of a config: the words of YAML and of Trainer flags."""

ALIASES = {"float16": "fp16", "blockwise8": "blockwise8bit"}
NOT_CODECS = {
    "fm32": f"'fm32' is now called {MAX_GRAD!r}, and is given in a rule.",
    MAX_GRAD: f"{MAX_GRAD} combines gradients by MAX, so it is for single parameters. Give it in "
    f"a rule: `rules: [{{match: '*.amax_history', codec: {MAX_GRAD}}}]`.",
    AUTO: "auto times training steps, so it is only for the `codec` of a Trainer or GradSync.",
    LOSSLESS: "lossless is for the setting `weights`. For exact gradients, use `none`.",
    "fp32": "for fp32 without compression, use `none`.",
    "nf4": "NF4 is called `normfloat4`.",
    "fp4": "FP4 is called `float4`.",
    "off": "'off' is no codec. `none` syncs without compression, and the trainer argument "
    "`--qcomm off` leaves the sync to the stock Trainer.",
}

USER_CODECS: dict[str, Any] = {}


def names() -> list[str]:
    return [*BUILT_IN, *USER_CODECS]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the choice that is nearest to a misspelt word, then all of them."""
    choices = list(choices)
    (nearest,) = get_close_matches(word, choices, n=1, cutoff=0)
    return f"Did you mean {nearest!r}? Valid: {', '.join(choices)}."


def canonical_name(name: object, also: tuple[str, ...] = ()) -> str:
    """The registered spelling of a codec's name. Raises ValueError if there is none."""
    valid = [*names(), *also]
    if not isinstance(name, str):
        raise ValueError(f"expected a codec name, one of: {', '.join(valid)}.")
    folded = normalize("NFKC", name).strip().lower()  # Full-width letters, from an input method.
    folded = ALIASES.get(folded, folded)
    if folded in valid:
        return folded
    if folded in NOT_CODECS:
        raise ValueError(NOT_CODECS[folded])
    raise ValueError(
        f"unknown codec {name[:80]!r}. {suggest(folded[:80], valid)} "
        "A codec of your own must be registered before its name is used."
    )


def rule_target(name: object) -> str:
    return canonical_name(name, also=(MAX_GRAD,))


def codec_setting(name: object) -> str:
    return canonical_name(name, also=(AUTO,))


def weights_setting(name: object) -> str | None:
    return None if name is None else canonical_name(name, also=(LOSSLESS, AUTO))


def activation_setting(name: object) -> str:
    word = normalize("NFKC", str(name)).strip().lower()
    if word in (*OFF_WORDS, *ON_WORDS):
        return "none" if word in OFF_WORDS else "int8"
    if word not in ACTIVATION_SETTINGS:
        raise ValueError(f"activations cannot take that. {suggest(word[:80], ACTIVATION_SETTINGS)}")
    return word
