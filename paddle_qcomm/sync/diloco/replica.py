"""One rank's own weights, optimizer state and loss scale, which differ under DiLoCo."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...compression.parameters import Parameter
from ...paddle_compat import tensors
from ...paddle_compat.optimizer_shards import OptimizerShard
from ...paddle_compat.optimizers import master_weight, state_without_masters
from ...serialization.schemas import ReplicaState


class Replica:
    """The replica of a rank that updates the whole model. `parameters` are the trainable ones."""

    sharding = ""
    """How the ranks share the model. A saved state fits only the same way."""

    def __init__(self, parameters: Sequence[Parameter], optimizer: Any, scaler: Any) -> None:
        self.parameters, self._optimizer, self._scaler = parameters, optimizer, scaler
        self.names = {weight.name for weight in parameters}
        self.shards = {weight.name: OptimizerShard.whole(weight.tensor) for weight in parameters}
        """What this rank updates of each weight, by name."""

    def finish_transfers(self) -> None:
        """Finish the transfers of weights between the replica's ranks. They all call it."""

    def share(self, names: Collection[str]) -> None:
        """Send what `set_weights` has changed to the replica's other ranks. They all call it."""

    def on_any_rank(self, flag: bool) -> bool:
        return flag

    def weights(self, name: str) -> Tensor:
        """An fp32 copy, of the master weights where the optimizer has some."""
        shard = self.shards[name]
        if (master := self._master(shard)) is not None:  # An optimizer may keep them on the host.
            values = tensors.moved_to(master, shard.weight.place)
        else:
            values = run_of(shard.weight, shard.start, shard.size).astype("float32")
        return tensors.copy_of(values).reshape(shard.shape)

    def set_weights(self, name: str, values: Tensor) -> None:
        shard = self.shards[name]
        if (master := self._master(shard)) is not None:
            master.copy_(tensors.moved_to(values, master.place).reshape(master.shape), True)
        weight = run_of(shard.weight, shard.start, shard.size)
        paddle.assign(values.astype(weight.dtype).reshape(weight.shape), weight)

    def clear_non_finite_moments(self) -> None:
        """Zero the optimizer's non-finite state, or the next step would spoil the weights again."""
        for value in self._optimizer.state_dict().values():
            if isinstance(value, Tensor) and not tensors.all_finite(value):
                value.zero_()

    def state_dict(self) -> dict[str, Any]:
        names = {generated: f"{name}|" for name, generated in self._generated_names().items()}
        moments = {
            _renamed(key, names): tensors.on_host(value) if isinstance(value, Tensor) else value
            for key, value in state_without_masters(self._optimizer).items()
        }
        shards = self.shards.items()
        return {
            "weights": {name: tensors.on_host(self.weights(name)) for name in self.shards},
            "masters": [name for name, shard in shards if self._master(shard) is not None],
            "optimizer": moments,
            "scaler": self._scaler.state_dict() if self._scaler else {},
        }

    def set_state_dict(self, state: ReplicaState) -> None:
        names, moments = self._generated_names(), {}
        for key, value in state.optimizer.items():
            name, bar, suffix = key.rpartition("|")
            moments[names[name] + suffix if bar else key] = _as_tensor(value)
        self._optimizer.set_state_dict(moments)
        for name, shard in self.shards.items():
            if name in state.masters and shard.weight.dtype != paddle.float32:
                master_weight(self._optimizer, shard.holder, create=True)
            self.set_weights(name, tensors.to_device(np.asarray(state.weights[name]), shard.weight))
        if self._scaler and state.scaler:
            scale = np.asarray(state.scaler["scale"])
            self._scaler.load_state_dict({**state.scaler, "scale": scale})

    def _master(self, shard: OptimizerShard) -> Tensor | None:
        master = master_weight(self._optimizer, shard.holder)
        return None if master is None else run_of(master, shard.offset, shard.size)

    def _generated_names(self) -> dict[str, str]:
        """For each weight, the name under which the optimizer keeps its state."""
        names = {weight.name: weight.tensor.name for weight in self.parameters}
        return names | {name: shard.holder.name for name, shard in self.shards.items()}


def run_of(tensor: Tensor, start: int, size: int) -> Tensor:
    """A view of some flat values. All of them keep their shape."""
    if size == tensors.count_of(tensor):
        return tensor.detach()
    return tensors.narrow(tensor.detach().reshape([-1]), start, start + size)


def _renamed(key: str, names: Mapping[str, str]) -> str:
    """An optimizer's key with its generated name replaced, which another run may give elsewhere."""
    prefix = key
    while prefix := prefix.rpartition("_")[0]:
        if prefix in names:
            return names[prefix] + key[len(prefix) :]
    return key


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return tensors.to_device(value.view(np.uint16) if value.dtype.name == "bfloat16" else value)
