"""The saved states, as docs/formats.md describes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Optional, TypeVar, Union

import numpy as np
from paddle import Tensor
from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
    model_validator,
)

from ..codecs.packers import RESIDUAL
from ..codecs.pieces import Matrix

STATE_VERSION = 1
Array = Union[Tensor, np.ndarray]
_Statistic = Literal["steps", "bytes_sent", "stock_bytes", "timed_steps", "seconds", "error"]


class Layout:
    """What follows a parameter's name in the key of its residual. Checkpoints hold these."""

    STAGE_1, STAGE_2, STAGE_3 = "sharding stage 1", "sharding stage 2", "sharding stage 3"
    SPLIT_PARAM, MUON, DILOCO = "split_param", "muon", "diloco"


class _Schema(BaseModel, arbitrary_types_allowed=True):
    VERSION: ClassVar[int] = STATE_VERSION
    """The newest version. A schema reads every earlier one too."""


class ResidualState(_Schema):
    matrix: tuple[int, int, bool]
    residual: Array
    loss_scale: float = Field(1, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _is_whole(self) -> ResidualState:
        size = Matrix(*self.matrix).tiles * RESIDUAL.tile_bytes
        if list(self.residual.shape) != [size] or "uint8" not in str(self.residual.dtype).lower():
            raise ValueError(f"its residual must be {size} values of uint8")
        return self


_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Count = Annotated[StrictInt, Field(ge=0, le=1 << 24)]


class ProtectionRecord(_Schema):
    codec: str
    name: str
    errors: list[_Size]
    held: list[_Size]
    peak: _Size
    rung: _Count
    samples: _Count
    misses: _Count
    confirmations: _Count
    due: _Count
    quiet_until: _Count
    is_alarmed: bool

    @model_validator(mode="after")
    def _has_each_error_twice(self) -> ProtectionRecord:
        if len(self.errors) != len(self.held):
            raise ValueError("`errors` and `held` must be equally long")
        return self


class ProfileState(_Schema):
    levels: Array
    samples: _Count

    @model_validator(mode="after")
    def _has_a_byte_for_each_line(self) -> ProfileState:
        if len(self.levels.shape) != 1 or "uint8" not in str(self.levels.dtype).lower():
            raise ValueError("`levels` must be flat and uint8")
        return self


class ProtectionState(_Schema):
    records: list[ProtectionRecord]
    profiles: dict[str, ProfileState]
    raised: list[_Count]
    unread: list[_Count]


class ChannelState(_Schema):
    step: StrictInt = Field(ge=0)
    error_feedback: dict[str, ResidualState]
    stats: dict[_Statistic, Union[StrictInt, StrictFloat]] = {}
    chosen: Optional[Literal["none", "bf16", "int8", "int4"]] = None
    rank: Optional[StrictInt] = Field(None, ge=0)


class WeightTrafficState(_Schema):
    bytes_sent: StrictInt = Field(ge=0)
    stock_bytes: StrictInt = Field(ge=0)


class ActivationKindState(WeightTrafficState):
    chosen: dict[str, StrictBool]


class ActivationsState(_Schema):
    kinds: dict[str, ActivationKindState]


class ReplicaState(_Schema):
    weights: dict[str, Array]
    masters: list[str]
    optimizer: dict[str, Any]
    scaler: dict[str, Any]


class DiLoCoState(_Schema):
    VERSION: ClassVar[int] = 3
    settings: dict[str, Any]
    steps: int
    started_at: Optional[int]
    ranks: Optional[int]
    island_number: Optional[int]
    sharding: str
    offsets: dict[str, int]
    moved: list[str]
    anchors: dict[str, Array]
    momenta: dict[str, Array]
    due: int
    in_flight: list[str]
    averages: dict[str, Array]
    departures: dict[str, Array]
    replica: ReplicaState
    island: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_versions(cls, state: Any) -> Any:
        """Fills in what older states lack. Version 2 had no settings, so its defaults stand for
        them. Version 1 also knew no warm-up or sharding, and did not say who had saved it."""
        if not isinstance(state, Mapping) or state.get("version") not in (1, 2):
            return state
        state = {"settings": {"local_steps": 100, "outer_lr": 0.7, "outer_momentum": 0.9}, **state}
        if state["version"] == 2:
            return state
        averages = state.get("averages")
        added = {"started_at": 0, "ranks": None, "island_number": None, "sharding": ""}
        in_flight = list(averages) if isinstance(averages, Mapping) else []
        return {**state, **added, "offsets": {}, "in_flight": in_flight}

    def at_the_anchor(self) -> DiLoCoState:
        """The state for another island: without what this one has learned since its outer steps."""
        changes = {
            "replica": self.replica.model_copy(update={"weights": self.anchors}),
            "departures": {
                name: self.anchors[name] for name in self.anchors if name in self.averages
            },
            "island": {**self.island, "error_feedback": {}},
        }
        return self.model_copy(update=changes)


Schema = TypeVar("Schema", bound=_Schema)


def validated(schema: type[Schema], state: Any, owner: str) -> Schema:
    """The state as its schema. Raises a ValueError that names the first problem."""
    versions = range(1, schema.VERSION + 1)
    if isinstance(state, Mapping) and (version := state.get("version")) not in versions:
        known = f"version {' or '.join(map(str, versions))} of {owner}'s state"
        raise ValueError(f"this release reads {known}, not version {version!r}")
    try:
        return schema.model_validate(state)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"{owner}'s state is damaged: {where}: {first['msg']}") from None
