"""What `fleet.init` has arranged."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from paddle.distributed import fleet


@dataclass(frozen=True)
class Topology:
    """The degree of each kind of parallelism. Without `fleet.init`, all are 1."""

    data: int = 1
    sharding: int = 1
    tensor: int = 1
    pipeline: int = 1
    sep: int = 1
    data_group: Any = None
    sharding_group: Any = None
    tensor_group: Any = None
    data_and_sep_group: Any = None
    sep_group: Any = None
    pipeline_group: Any = None

    @classmethod
    def current(cls) -> Topology:
        if (groups := getattr(fleet.fleet, "_hcg", None)) is None:
            return cls()
        kinds = "data", "sharding", "model", "pipe", "sep"
        fields = [getattr(groups, f"get_{kind}_parallel_world_size")() for kind in kinds]
        fields += [groups.get_data_parallel_group(), groups.get_sharding_parallel_group()]
        fields.append(groups.get_model_parallel_group())
        if fields[4] > 1:
            fields += [groups.get_dp_sep_parallel_group(), groups.get_sep_parallel_group()]
        return replace(cls(*fields), pipeline_group=groups.get_pipe_parallel_group())

    def beside(self, other: Topology) -> Topology:
        """These groups, in a model that is split as in `other`."""
        return replace(self, tensor=other.tensor, pipeline=other.pipeline)

    @property
    def splits_model(self) -> bool:
        """Whether ranks hold different parts of the model."""
        return self.tensor > 1 or self.pipeline > 1

    @property
    def replica_group(self) -> Any:
        """The ranks that hold the same part of the model as this one. None stands for all."""
        if self.sep > 1:
            return self.data_and_sep_group
        return self.data_group if self.splits_model else None
