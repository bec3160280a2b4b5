"""A step of a Llama of 7B weights in each mode: the calls that Paddle would make to the package."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import ReduceOp

from harness.counting_device import CountingDevice, Group
from paddle_qcomm.collectives.plans.bucket_size import bucket_mb_for
from paddle_qcomm.comm.tasks import Finished
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression.policy import Policy
from paddle_qcomm.config import Config, to_config
from paddle_qcomm.hooks.activations.install import ACTIVATIONS
from paddle_qcomm.hooks.backward.end import BACKWARD_END
from paddle_qcomm.hooks.sharding.gradient_adapters import Adapter
from paddle_qcomm.paddle_compat import tensors
from paddle_qcomm.paddle_compat.sharding_buffers import Gradient
from paddle_qcomm.paddle_compat.topology import Topology
from paddle_qcomm.sync.activations import exchanges
from paddle_qcomm.sync.data_parallel import strategy as data_parallel
from paddle_qcomm.sync.sharded import strategy as sharded

Step = Callable[[], None]

_WIDTH, _FEED_FORWARD, _VOCABULARY, _LAYERS = 4096, 11008, 32000, 32
_BUFFER_VALUES = 128 << 20
"""Paddle's default of 256 MiB, in bf16."""
_EXPERT_RANKS, _EXPERT_TOKENS, _EXPERT_WIDTH, EXPERT_CALLS = 8, 8 * 4096, 2048, 4 * 48
_ALL_TO_ALL = dist.stream.alltoall_single


class Embedding(nn.Layer):
    """The package knows an embedding by this name."""


def step_of(mode: str, device: CountingDevice, settings: dict[str, Any], shrink: int) -> Step:
    config = to_config({**settings, "overlap": False} if mode.endswith("no overlap") else settings)
    if shrink > 1:
        config = config.model_copy(update={"bucket_mb": _bucket_mb(config, device, mode) / shrink})
    model = _llama(device, shrink)
    if mode.startswith("data parallel"):
        return _data_parallel(model, config, device)
    adapter = Adapter(mode, mode, lambda *_: None, mode == "stage 3")
    topology = Topology(sharding=device.world.nranks, sharding_group=device.world)
    with patch.object(sharded, "adapter_for", lambda *_: adapter):
        strategy = sharded.ShardedStrategy(model, model, None, config, topology)
    strategy.channel.policy.decision_group = strategy.transport
    make = {"split_param": _split_param, "stage 1": _stage_1, "stage 2": _stage_2}.get(
        mode, _stage_3
    )
    send_gradients, send_weights = make(strategy, model.parameters(), device, shrink)

    def step() -> None:
        device.note_work()
        with strategy.micro_batch(is_last=True):
            send_gradients()
        strategy.before_update()
        with strategy.weights.updating(), strategy.weights.batch():
            send_weights()
        strategy.after_update()

    return step


def expert_steps(device: CountingDevice, undo: ExitStack) -> tuple[Step, Step]:
    """The all-to-alls of a micro-batch like Qwen3-30B-A3B's, as in stock and with `activations`."""
    kind, group = paddle.base.core.ProcessGroup, Group(range(_EXPERT_RANKS))

    class StandIn:
        def all_to_all_single(self, *args: Any) -> Any:
            return kind.all_to_all_single(self, *args)

    class Send(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context: Any, tokens: Tensor, counts: list[int]) -> Tensor:
            dist.stream.alltoall_single(arrived, tokens, counts, counts, group, False).wait()
            return done

    class Experts(nn.Layer):
        def forward(self) -> None:
            for counts in routing:
                Send.apply(tokens, counts)

    def call(*_: Any) -> Finished:
        device.counts["calls"] += 1
        return Finished()

    shape, done = [_EXPERT_TOKENS, _EXPERT_WIDTH], paddle.zeros([1])
    tokens, arrived = (
        device.tensor(math.prod(shape), paddle.bfloat16).reshape(shape) for _ in "ab"
    )
    shares = [1 / _EXPERT_RANKS] * _EXPERT_RANKS
    routing = np.random.default_rng(0).multinomial(_EXPERT_TOKENS, shares, EXPERT_CALLS).tolist()
    vars(group).update(process_group=StandIn(), is_member=lambda: True)
    device.settle(group)
    undo.enter_context(patch.object(kind, "all_to_all_single", call))
    undo.enter_context(patch.object(dist.stream, "alltoall_single", _ALL_TO_ALL))
    undo.enter_context(patch.object(exchanges, "group_of", lambda _: group))
    activations = exchanges.Activations(Policy(Config(activations="int8"), [], set()))
    activations.channels["experts"].meter._has_measured = True  # Only steady steps are counted.
    layer = Experts()

    def encoded() -> None:
        with ACTIVATIONS.listening(activations):
            layer()

    return layer, encoded


def _bucket_mb(config: Config, device: CountingDevice, mode: str) -> float:
    """As in the full-sized job, where memory is plentiful."""
    return bucket_mb_for(
        config, Transport(device.world), 8 if config.hierarchy else 1, "data" not in mode
    )


def _llama(device: CountingDevice, shrink: int) -> nn.Layer:
    """bf16 weights with fp32 master gradients."""

    def add(layer: nn.Layer, name: str, *shape: int) -> None:
        weight = paddle.base.framework.EagerParamBase(list(shape), paddle.bfloat16)
        memory = device.tensor(math.prod(shape), paddle.bfloat16).reshape(shape)
        memory._share_underline_tensor_to(weight)
        weight.main_grad = device.tensor(math.prod(shape), paddle.float32).reshape(shape)
        layer.add_parameter(name, weight)

    model, embedding = nn.Sequential(), Embedding()
    add(embedding, "weight", _VOCABULARY // shrink, _WIDTH)
    model.add_sublayer("embedding", embedding)
    for number in range(_LAYERS):
        block = model.add_sublayer(f"block{number}", nn.Layer())
        for name in ("query", "key", "value", "output"):
            add(block, name, _WIDTH, _WIDTH // shrink)
        for name in ("gate", "up", "down"):
            add(block, name, _WIDTH, _FEED_FORWARD // shrink)
        for name in ("attention_norm", "feed_forward_norm"):
            add(block, name, max(_WIDTH // shrink, 128))
    top = model.add_sublayer("top", nn.Layer())
    add(top, "norm", max(_WIDTH // shrink, 128))
    add(top, "lm_head", _WIDTH, _VOCABULARY // shrink)
    return model


def _data_parallel(model: nn.Layer, config: Config, device: CountingDevice) -> Step:
    hooks, listeners = [], len(BACKWARD_END.listeners)

    def register_hook(weight: Tensor, hook: Callable[..., None]) -> Any:
        hooks.append(hook)
        return SimpleNamespace(remove=lambda: None)

    with patch.object(Tensor, "register_hook", register_hook):
        transport = Transport(device.world)
        strategy = data_parallel.DataParallelStrategy(model, config, Topology(), transport, True)
    at_the_end = BACKWARD_END.listeners[listeners:]
    strategy._is_agreed = True  # There is no other rank to compare with.

    def step() -> None:
        with strategy.micro_batch(is_last=True):
            for hook in reversed(hooks):
                device.note_work()
                hook(None)
            for listener in at_the_end:
                listener()
        strategy.before_update()
        strategy.after_update()

    return step


def _split_param(
    strategy: Any, weights: Sequence[Tensor], device: CountingDevice, shrink: int
) -> tuple[Step, Step]:
    group, buffers = device.world, []
    for members in _runs_of(weights, _BUFFER_VALUES // shrink):
        alignment = group.nranks * max(1, 128 // shrink)
        sizes = [-(-tensors.count_of(weight) // alignment) * alignment for weight in members]
        buffer = device.tensor(sum(sizes), paddle.float32)
        gradients = [Gradient(one, buffer, sum(sizes[:at])) for at, one in enumerate(members)]
        buffers.append((gradients, device.tensor(sum(sizes), paddle.bfloat16)))

    def send_gradients() -> None:
        tasks = [strategy.reduce_scatter(found, group, ReduceOp.AVG, False) for found, _ in buffers]
        for task in tasks:
            task.wait()

    def send_weights() -> None:
        for _, buffer in buffers:
            strategy.weights.all_gather(buffer, group, Finished).wait()

    return send_gradients, send_weights


def _stage_1(
    strategy: Any, weights: Sequence[Tensor], device: CountingDevice, shrink: int
) -> tuple[Step, Step]:
    owned = _with_owners(weights, device.world.nranks)
    gradients = [(Gradient(weight, weight.main_grad, 0), owner) for weight, owner in owned]

    def send_weights() -> None:
        for weight, owner in sorted(owned, key=lambda pair: pair[1]):
            strategy.weights.broadcast(weight, owner, device.world, Finished)

    return lambda: strategy.reduce(gradients, device.world, ReduceOp.AVG, True), send_weights


def _stage_2(
    strategy: Any, weights: Sequence[Tensor], device: CountingDevice, shrink: int
) -> tuple[Step, Step]:
    """With bf16 gradients, for one micro-batch."""
    gradients = [
        (Gradient(weight, device.tensor(tensors.count_of(weight), weight.dtype), 0), owner)
        for weight, owner in reversed(_with_owners(weights, device.world.nranks))
    ]

    def send_gradients() -> None:
        for gradient in gradients:
            strategy.reduce_soon([gradient], device.world, ReduceOp.SUM, True)

    return send_gradients, _stage_1(strategy, weights, device, shrink)[1]


def _stage_3(
    strategy: Any, weights: Sequence[Tensor], device: CountingDevice, shrink: int
) -> tuple[Step, Step]:
    """Its weights travel as in stock."""

    def send_gradients() -> None:
        for weight in reversed(weights):
            gradient = Gradient(weight, weight.main_grad.reshape([-1]), 0)
            strategy.reduce_scatter([gradient], device.world, ReduceOp.SUM, True, copies=2)

    return send_gradients, lambda: None


def _runs_of(weights: Sequence[Tensor], values: int) -> Iterator[list[Tensor]]:
    run: list[Tensor] = []
    for weight in weights:
        run.append(weight)
        if sum(map(tensors.count_of, run)) >= values or weight is weights[-1]:
            yield run
            run = []


def _with_owners(weights: Sequence[Tensor], ranks: int) -> list[tuple[Tensor, int]]:
    """As Paddle deals them out: each to the rank that has the least so far."""
    loads, owned = [0] * ranks, []
    for weight in weights:
        owned.append((weight, owner := loads.index(min(loads))))
        loads[owner] += tensors.count_of(weight)
    return owned
