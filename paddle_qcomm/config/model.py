"""The settings, and the forms in which users give them."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Optional, Union

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from . import text as config_text
from .names import (
    ACTIVATION_KINDS,
    AUTO,
    AUTO_CANDIDATES,
    MAX_GRAD,
    activation_setting,
    canonical_name,
    codec_setting,
    rule_target,
    suggest,
    weights_setting,
)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number.")
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            raise ValueError("expected a plain number, such as 25 or 0.5.") from None
    return value


def _rules(value: object) -> object:
    if value is None:  # `rules:`, with every rule commented out.
        return ()
    if not isinstance(value, (list, tuple)):
        raise ValueError("expected a list, with items such as `- {match: '*norm*', codec: none}`.")
    return value


def _island(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() == "host":
        return "host"
    if not (found := re.fullmatch(r"0*([1-9]\d*)(\.0*)?", str(value).strip())):
        raise ValueError("expected `host`, or the number of ranks in each island.")
    return int(found[1])


def _diloco(value: object) -> object:
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        return value


_Number = BeforeValidator(_number)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            raise ValueError(
                f"expected `key: value` pairs such as `codec: int8`, not {reprlib.repr(data)}."
            )
        folded = config_text.fold_keys(data.items())
        for key in folded:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return folded


class Rule(_Section):
    match: Annotated[str, Field(min_length=1, max_length=1000)]
    codec: Annotated[str, BeforeValidator(rule_target)]


ISLAND_KEYS = "island", "island_codec"


class DiLoCo(_Section):
    local_steps: Annotated[int, Field(ge=1, le=10**9), _Number] = 30
    outer_lr: Annotated[float, Field(gt=0, le=10), _Number] = 0.8
    outer_momentum: Annotated[float, Field(ge=0, lt=1), _Number] = 0.75
    fragments: Annotated[int, Field(ge=1, le=10**4), _Number] = 1
    delay: Annotated[Optional[int], Field(ge=0), _Number] = None
    island: Annotated[Union[int, str], BeforeValidator(_island)] = 1
    island_codec: Annotated[str, BeforeValidator(canonical_name)] = "none"
    offload: bool = False
    timeout: Annotated[float, Field(gt=0, le=10**7), _Number] = 1800.0

    @property
    def steps_in_flight(self) -> int:
        if self.delay is not None or self.fragments == 1:
            return self.delay or 0
        return max(1, self.local_steps // max(10, self.fragments))

    def resumed_from(self, saved: Mapping[str, Any]) -> DiLoCo:
        """These settings, with a saved run's value for each key that is not set here.

        The islands are the exception, since their groups are made before a state is loaded.
        """
        kept = {key: value for key, value in saved.items() if key not in ISLAND_KEYS}
        settings = kept | self.model_dump(exclude_unset=True)
        resumed = _validated("with the saved run's settings", lambda: {"diloco": settings}).diloco
        assert resumed is not None
        return resumed

    @model_validator(mode="after")
    def _fragments_take_turns(self) -> DiLoCo:
        if "local_steps" not in self.model_fields_set:  # The default makes room, and stays unset.
            needed = self.fragments * (self.delay or 1)
            vars(self)["local_steps"] = max(self.local_steps, needed)
        if not (gap := self.local_steps // self.fragments):
            raise ValueError(
                f"{self.fragments} fragments cannot take turns in {self.local_steps} local steps."
            )
        if self.steps_in_flight > gap:
            raise ValueError(f"delay = {self.delay} is more than local_steps / fragments = {gap}.")
        if self.island == 1 and self.island_codec != "none":
            raise ValueError("island_codec has no effect while each rank is alone. Set `island`.")
        return self


_ActivationSetting = Annotated[str, BeforeValidator(activation_setting)]


class Activations(_Section):
    """How each kind of activations travels."""

    experts: _ActivationSetting = "none"
    pipeline: _ActivationSetting = "none"
    tensor: _ActivationSetting = "none"
    context: _ActivationSetting = "none"


def _activations(value: object) -> Activations | str:
    """One word if all kinds have the same, so that equal settings compare as equal."""
    if not isinstance(value, (Mapping, Activations)):
        return activation_setting(value)
    by_kind = Activations.model_validate(value)
    settings = set(by_kind.model_dump().values())
    return by_kind if len(settings) > 1 else settings.pop()


class Config(_Section):
    """How gradients are compressed. docs/configuration.md explains each setting.

    Args:
        codec: A codec's name, or `auto`.
        bits: The budget of `adaptive`.
        min_bits: With `auto`, 4 lets it try `int4` too.
        error_feedback: Whether to resend what the codec lost. By default, below 8 bits, but not
            for gradients in `int4`.
        bucket_mb: The most fp32 MiB that a rank encodes at once. Unset, 25 or more on devices.
        warmup_steps: How many first steps are exact.
        overlap: Whether to send during the backward pass.
        hierarchy: Whether to sum exactly inside each host.
        rules: Other codecs for the parameters whose names match.
        diloco: Settings for a sync only every so many steps.
        weights: How updated weights travel under sharding: `lossless`, `none`, `auto` or a codec.
        activations: How activations travel: `none`, `auto` or a codec, or one of those for each of
            `experts`, `pipeline`, `tensor` and `context`.

    Raises:
        ValueError: For an unknown key or a bad value. The message names the cause.

    Example:
        >>> qcomm.Config(codec="int4", rules=[{"match": "*norm*", "codec": "none"}])
    """

    codec: Annotated[str, BeforeValidator(codec_setting)] = "int8"
    bits: Annotated[float, Field(ge=2, le=8), _Number] = 4.0
    error_feedback: Optional[bool] = None
    bucket_mb: Annotated[Optional[float], Field(gt=0, le=4096), _Number] = None
    warmup_steps: Annotated[int, Field(ge=0, le=10**9), _Number] = 0
    overlap: bool = True
    hierarchy: bool = True
    rules: Annotated[tuple[Rule, ...], BeforeValidator(_rules)] = ()
    diloco: Annotated[Optional[DiLoCo], BeforeValidator(_diloco)] = None
    weights: Annotated[Optional[str], BeforeValidator(weights_setting)] = None
    min_bits: Annotated[Literal[4, 8], _Number] = 8
    activations: Annotated[Union[Activations, str], BeforeValidator(_activations)] = "none"

    @property
    def activation_settings(self) -> dict[str, str]:
        """The setting of each kind of activations that may be compressed."""
        given = self.activations
        by_kind = dict.fromkeys(ACTIVATION_KINDS, given) if isinstance(given, str) else dict(given)
        return {kind: setting for kind, setting in by_kind.items() if setting != "none"}

    @property
    def candidates(self) -> tuple[str, ...]:
        """The codecs that `auto` tries, or else the one that is named."""
        if self.codec != AUTO:
            return (self.codec,)
        return AUTO_CANDIDATES if self.min_bits < 8 else AUTO_CANDIDATES[:-1]

    @model_validator(mode="after")
    def _suits_diloco(self) -> Config:
        clashes = {
            f"codec: {AUTO}": self.codec == AUTO,
            f"an {MAX_GRAD} rule": any(rule.codec == MAX_GRAD for rule in self.rules),
            "`activations`": bool(self.activation_settings),
        }
        if self.diloco and (found := [name for name, is_set in clashes.items() if is_set]):
            raise ValueError(f"diloco syncs weights, not gradients, and cannot take {found[0]}.")
        return self

    @model_validator(mode="after")
    def _bits_are_used(self) -> Config:
        codecs = {self.codec, self.weights, *(rule.codec for rule in self.rules)}
        if self.diloco:
            codecs.add(self.diloco.island_codec)
        if self.bits != Config.model_fields["bits"].default and "adaptive" not in codecs:
            raise ValueError(
                f"bits = {self.bits:g} has no effect on {self.codec}. "
                "Set `codec: adaptive`, or remove `bits`."
            )
        if self.min_bits < 8 and self.codec != AUTO:
            raise ValueError(
                f"min_bits = {self.min_bits} has no effect on {self.codec}. "
                "Set `codec: auto`, or remove `min_bits`."
            )
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read a config from a file.

        Args:
            path: Of a YAML or JSON file.

        Returns:
            The validated config.

        Raises:
            ValueError: If the file is missing or bad. The message names the cause.
        """
        file = Path(path).expanduser()
        return _validated(str(path), lambda: config_text.parse(config_text.read_file(file)))


ConfigLike = Union[Config, str, "os.PathLike[str]", Mapping[str, Any]]


def names_file(source: object) -> bool:
    """Whether a config is given as a path. A bare word is one only if it is no codec's name."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if source.lstrip().startswith("{"):
        return False
    try:
        codec_setting(source)
    except ValueError:
        return any(mark in source for mark in "./\\") or os.path.isfile(source)
    return False


def to_config(source: ConfigLike) -> Config:
    """Accept a Config, a codec name, a path, inline JSON or a dict."""
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return _validated("qcomm config", lambda: source)
    if not isinstance(source, (str, os.PathLike)):
        raise ValueError(
            f"a qcomm config is a codec name, a path, a dict or a Config, not {source!r}"
        )
    if names_file(source):
        return Config.load(source)
    text = str(source)
    if text.lstrip().startswith("{"):
        return _validated("inline qcomm config", lambda: config_text.parse(text))
    return Config(codec=codec_setting(text))


def _validated(origin: str, read: Callable[[], object]) -> Config:
    try:
        return Config.model_validate(read())
    except ValidationError as error:
        problems = " ".join(_describe(problem) for problem in error.errors())
        raise ValueError(f"{origin}: {problems}") from None
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def _describe(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    message = message.replace("Field required", "is missing")
    message = message if message.endswith(".") else f"{message}."
    if not problem["loc"]:
        return message
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    key = key.removeprefix(".")
    if isinstance(problem["input"], Mapping):
        return f"{key}: {message}"
    return f"{key} = {reprlib.repr(problem['input'])}: {message}"
