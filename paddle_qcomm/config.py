"""The settings, and the forms in which users give them."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Optional, Union

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from . import config_text
from .registry import codec_setting, rule_target, suggest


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


class Config(_Section):
    """How gradients are compressed. Bad input raises a ValueError that names the cause."""

    codec: Annotated[str, BeforeValidator(codec_setting)] = "int8"
    bits: Annotated[float, Field(ge=2, le=8), _Number] = 4.0
    error_feedback: Optional[bool] = None
    bucket_mb: Annotated[float, Field(gt=0, le=4096), _Number] = 25.0
    warmup_steps: Annotated[int, Field(ge=0, le=10**9), _Number] = 0
    overlap: bool = True
    hierarchy: bool = True
    rules: Annotated[tuple[Rule, ...], BeforeValidator(_rules)] = ()

    @model_validator(mode="after")
    def _bits_are_used(self) -> Config:
        codecs = {self.codec, *(rule.codec for rule in self.rules)}
        if self.bits != Config.model_fields["bits"].default and "adaptive" not in codecs:
            raise ValueError(
                f"bits = {self.bits:g} has no effect on {self.codec}. "
                "Set `codec: adaptive`, or remove `bits`."
            )
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read a YAML or JSON file."""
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
