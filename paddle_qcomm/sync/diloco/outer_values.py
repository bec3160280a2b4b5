"""DiLoCo's fp32 values for each weight, on the device or offloaded to the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor

from ...paddle_compat import tensors
from ...paddle_compat.optimizer_shards import OptimizerShard


class OuterValues:
    def __init__(self, shards: Mapping[str, OptimizerShard], offload: bool) -> None:
        self._shards, self.offload = shards, offload
        self.kept: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.kept

    def __getitem__(self, name: str) -> Tensor:
        """A weight's values, on its device."""
        kept = self.kept[name]
        return tensors.moved_to(kept, self._shards[name].weight.place) if self.offload else kept

    def __setitem__(self, name: str, values: Tensor) -> None:
        self.kept[name] = tensors.on_host(values) if self.offload else values

    def set_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.kept = {}
        for name, values in saved.items():
            array, weight = np.array(values), self._shards[name].weight
            kept = tensors.from_numpy(array) if self.offload else tensors.to_device(array, weight)
            self.kept[name] = kept
