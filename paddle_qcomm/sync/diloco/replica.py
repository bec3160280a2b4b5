"""One rank's own weights, optimizer state and loss scale, which differ under DiLoCo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...compression.parameters import Parameter
from ...paddle_compat import tensors
from ...paddle_compat.optimizers import master_weight, state_without_masters
from ...serialization.schemas import ReplicaState


class Replica:
    def __init__(self, parameters: Sequence[Parameter], optimizer: Any, scaler: Any) -> None:
        self._parameters, self._optimizer, self._scaler = parameters, optimizer, scaler

    def weights(self, parameter: Parameter) -> Tensor:
        """An fp32 copy, of the master weights where the optimizer has some."""
        master = master_weight(self._optimizer, parameter.tensor)
        if master is not None:  # An optimizer may keep them on the host.
            return tensors.copy_of(tensors.moved_to(master, parameter.tensor.place))
        return tensors.copy_of(parameter.tensor.astype("float32"))

    def set_weights(self, parameter: Parameter, values: Tensor) -> None:
        if (master := master_weight(self._optimizer, parameter.tensor)) is not None:
            master.copy_(tensors.moved_to(values, master.place), True)
        paddle.assign(values.astype(parameter.tensor.dtype), parameter.tensor.detach())

    def clear_non_finite_moments(self) -> None:
        """Or the next local step would spoil the weights again."""
        for value in self._optimizer.state_dict().values():
            if isinstance(value, Tensor) and not tensors.all_finite(value):
                value.zero_()

    def state_dict(self) -> dict[str, Any]:
        names = {weight.tensor.name: f"{weight.name}|" for weight in self._parameters}
        moments = {
            _renamed(key, names): tensors.on_host(value) if isinstance(value, Tensor) else value
            for key, value in state_without_masters(self._optimizer).items()
        }
        return {
            "weights": {
                weight.name: tensors.on_host(self.weights(weight)) for weight in self._parameters
            },
            "masters": [
                weight.name
                for weight in self._parameters
                if master_weight(self._optimizer, weight.tensor) is not None
            ],
            "optimizer": moments,
            "scaler": self._scaler.state_dict() if self._scaler else {},
        }

    def set_state_dict(self, state: ReplicaState) -> None:
        names, moments = {weight.name: weight.tensor.name for weight in self._parameters}, {}
        for key, value in state.optimizer.items():
            name, bar, suffix = key.rpartition("|")
            moments[names[name] + suffix if bar else key] = _as_tensor(value)
        self._optimizer.set_state_dict(moments)
        for parameter in self._parameters:
            if parameter.name in state.masters and parameter.tensor.dtype != paddle.float32:
                master_weight(self._optimizer, parameter.tensor, create=True)
            values = np.asarray(state.weights[parameter.name])
            self.set_weights(parameter, tensors.to_device(values, parameter.tensor))
        if self._scaler and state.scaler:
            scale = np.asarray(state.scaler["scale"])
            self._scaler.load_state_dict({**state.scaler, "scale": scale})


def _renamed(key: str, names: Mapping[str, str]) -> str:
    """Paddle's keys start with a generated name, which another run may give to another weight."""
    prefix = key
    while prefix := prefix.rpartition("_")[0]:
        if prefix in names:
            return names[prefix] + key[len(prefix) :]
    return key


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return tensors.to_device(value.view(np.uint16) if value.dtype.name == "bfloat16" else value)
