"""Under `qcomm run`, compresses the sync of a loop that has no Trainer and knows nothing of us."""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

from paddle import Tensor, nn

from ..comm.transport import Transport, ranks_of
from ..config import ConfigLike, to_config
from ..hooks.manual_all_reduce import MANUAL_ALL_REDUCE, redirect_data_all_reduce
from ..hooks.wrappers import model_inside, watch_wrappers
from ..paddle_compat.layers import is_never_synced
from ..paddle_compat.optimizers import unfused_parameters_in
from ..paddle_compat.topology import Topology
from .activations.whole_process import ActivationsOnly
from .agreement import agree_on_setup, describe_activations
from .data_parallel.reducer import Reducer
from .factory import Job, data_parallel_part, make_strategy
from .report import RunReport
from .sharded.self_driven import SelfDrivenSharding


class Takeover:
    """Takes over each sync that the process sets up. `is_on` is false once a Trainer does."""

    def __init__(self, source: ConfigLike, is_on: Callable[[], bool]) -> None:
        self._source, self._is_on = source, is_on
        self._syncs = False
        self._activations: ActivationsOnly | None = None
        self._hybrid_models: list[nn.Layer] = []
        self._sharded: WeakSet[Any] = WeakSet()
        self._hooks = ExitStack()
        self._hooks.enter_context(MANUAL_ALL_REDUCE.listening(self._on_manual_all_reduce))
        watch_wrappers(self)

    @property
    def has_taken_over(self) -> bool:
        return self._syncs or bool(self._activations and self._activations.has_sent)

    def take_over_activations(self) -> str:
        """Start as the ranks connect, since such a loop may wrap no model. Returns the setting."""
        try:
            config = to_config(self._source)
        except ValueError as error:  # The first model's start-up check tells all ranks.
            warnings.warn(f"qcomm cannot load its config on this rank: {error}", stacklevel=2)
            return "none"
        if config.activation_settings:
            self._activations = ActivationsOnly(config, self._is_on)
            self._source = config.model_copy(update={"activations": "none"})
        return describe_activations(config)

    def reducer_for(self, wrapper: Any) -> Reducer | None:
        if not self._is_on():
            return None
        self._syncs = True
        self._follow(model_inside(wrapper))
        return Reducer(wrapper, self._source, may_hand_back=True)

    def on_hybrid_model(self, model: nn.Layer) -> None:
        if self._is_on():
            self._hybrid_models.append(model)
            self._follow(model)

    def on_sharded_model(
        self, model: nn.Layer, wrapper: nn.Layer, optimizer: Any, topology: Topology
    ) -> None:
        if self._is_on() and topology.sharding > 1:
            self._shard(model, wrapper, optimizer, topology)

    def after_hybrid_step(self, optimizer: Any) -> None:
        """Take over after a first step of stock's. Only now is it sure that the model is wrapped,
        if it ever is, and that no sum of Paddle's own is under way."""
        if self._is_on() and optimizer not in self._sharded:
            self._sharded.add(optimizer)
            if (topology := Topology.current()).sharding > 1:
                model = self._model_of(unfused_parameters_in(optimizer))
                self._shard(model, model, optimizer, topology)

    def _follow(self, model: nn.Layer) -> None:
        if self._activations:
            self._activations.activations.add_model(model)

    def _shard(
        self, model: nn.Layer, wrapper: nn.Layer, optimizer: Any, topology: Topology
    ) -> None:
        job = Job("this loop", model, optimizer, topology=topology, sharded=wrapper)
        strategy = make_strategy(job, self._source)
        assert isinstance(strategy, SelfDrivenSharding)
        if strategy.weights.keeps_shared_weights:
            warnings.warn(
                "a model that this loop saves holds the shared weights, which `weights: "
                f"{strategy.channel.config.weights}` has rounded. Lossless weights avoid that.",
                stacklevel=2,
            )
        strategy.on_step_end = partial(self._report_on(strategy).end_step, strategy)

    def _on_manual_all_reduce(self, weights: Sequence[Tensor], group: Any) -> Sequence[Tensor]:
        """Take over parameters that no strategy has yet. Returns those that are left to Paddle."""
        topology = Topology.current()
        shared = [weight for weight in weights if not is_never_synced(weight)]
        is_plain = not (topology.splits_model or topology.sep > 1)
        is_replicas = is_plain or ranks_of(group) == ranks_of(topology.replica_group)
        if not (self._is_on() and shared and is_replicas and topology.sharding == 1):
            return weights
        if (transport := Transport.of(group)) is None or transport.size == 1:
            return weights
        model = self._model_of(shared)
        config = agree_on_setup(model, self._source, transport, topology)
        # Such a loop may change its gradients between the backward pass and this call.
        config = config.model_copy(update={"overlap": False})
        strategy = data_parallel_part(make_strategy(Job("this loop", model, group=group), config))
        average = partial(_average, strategy, self._report_on(strategy))
        ours = [parameter.tensor for parameter in strategy.parameters]
        self._hooks.enter_context(redirect_data_all_reduce(group, ours, average))
        average()
        return [weight for weight in weights if is_never_synced(weight)]

    def _model_of(self, weights: Sequence[Tensor]) -> nn.Layer:
        """The model that has these, and else a layer that names them by their position."""
        wanted = {id(weight) for weight in weights if not weight.stop_gradient}
        for model in reversed(self._hybrid_models):
            if wanted <= set(map(id, model.parameters())):
                return model
        warnings.warn(
            "qcomm sees this loop's parameters but not its model. So rules know them only by their "
            "position, and embeddings get no protection for rare tokens. A wrapper such as "
            "paddle.DataParallel would show the model.",
            stacklevel=2,
        )
        return nn.ParameterList(weights)

    def _report_on(self, strategy: Any) -> RunReport:
        self._syncs, report = True, RunReport.of_loops(strategy)
        atexit.register(report.close, strategy)
        return report


def _average(strategy: Any, report: RunReport) -> None:
    strategy.before_update()
    report.end_step(strategy)
