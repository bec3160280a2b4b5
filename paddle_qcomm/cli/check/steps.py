"""Runs training steps of a small model, and compares each with the exact result from NumPy."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import paddle
from paddle import Tensor, nn

from ...codecs.base import FlatCodec
from ...comm.flags import any_rank, same_on_all_ranks
from ...comm.transport import Transport
from ...config import Config, to_config
from ...hooks.sharding.fleet import stage_1_over
from ...paddle_compat.topology import Topology
from ...sync.factory import Job, make_strategy
from ...sync.grad_sync import GradSync
from .trials import Trial, compared, loss_on_cpu, setting_for

# Each layer fills the smallest bucket that overlap makes.
_LAYERS, _WIDTH, _BATCH = 4, 512, 33
# A middle layer, so that the rank without it has sent some buckets early, but not all.
_SKIPPED_LAYER = 1


class _Model(nn.Layer):
    """Layers whose gradients depend only on the batch, so NumPy can compute every rank's."""

    def __init__(self) -> None:
        super().__init__()
        zeros = nn.initializer.Constant(0)
        self.weights = nn.ParameterList(
            self.create_parameter([_WIDTH, _WIDTH], default_initializer=zeros)
            for _ in range(_LAYERS)
        )

    def forward(self, rank: int, step: int, skips: bool = False) -> Tensor:
        loss = paddle.zeros([])
        for layer, weight in enumerate(self.weights):
            if not (skips and layer == _SKIPPED_LAYER):
                inputs, targets = map(paddle.to_tensor, _batch(rank, step, layer))
                loss = loss + (paddle.matmul(inputs, weight) * targets).sum()
        return loss


class DataParallelSteps:
    """Three steps of a `GradSync`. Overlap plans its buckets in the first, and then uses them."""

    def __init__(self, codec: FlatCodec, config: Config, transport: Transport) -> None:
        self._codec, self._transport, self._model = codec, transport, _Model()
        self._config = _config_for(codec, config)
        self.sync_line = self.overlap = ""

    def run(self) -> Iterator[Trial]:
        with closing(GradSync(self._model, self._config)) as sync:
            self.sync_line = str(sync)
            why_not = _why_no_overlap(self.sync_line, self._config)
            yield self._step(sync, 0, "a first step")[0]
            name = "a second step, without overlap," if why_not else "an overlapped step"
            trial, early = self._step(sync, 1, name)
            self.overlap = f"off: {why_not}" if why_not else _what_overlap_did(early)
            yield trial.expecting(why_not or early, "no gradient left during the backward pass")
            name = "a step in which one rank skips a parameter"
            yield self._step(sync, 2, name, skipper=self._transport.size - 1)[0]

    def _step(self, sync: GradSync, step: int, name: str, skipper: int = -1) -> tuple[Trial, int]:
        """Run one step. Returns its trial, and how many gradients left in the backward pass."""
        weights, transport = list(self._model.weights), self._transport
        for weight in weights:
            weight.clear_gradient(False)
        self._model(transport.rank, step, transport.rank == skipper).backward()
        # One value stands in for a gradient that is on its way.
        early = sum(one.grad is not None and one.grad.shape != one.shape for one in weights)
        sync.wait()
        got = [paddle.zeros_like(one) if one.grad is None else one.grad for one in weights]
        expected = _averages(transport.size, step, skipper)
        return _judged(name, self._codec, got, expected, transport), early


def sharded_step(codec: FlatCodec, config: Config, transport: Transport) -> Trial:
    """Try a step in which Paddle's optimizer for stage 1 reduces, updates and broadcasts."""
    model, group = _Model(), transport.group
    weights, topology = model.parameters(), Topology(sharding=group.nranks, sharding_group=group)
    with stage_1_over(group, paddle.optimizer.SGD(1.0, weights)) as (optimizer, groups):
        job = Job("Trainer", model, optimizer, topology=topology, sharded=model)
        with closing(make_strategy(job, _config_for(codec, config))) as sync:
            model(transport.rank, 0).backward()
            optimizer.reduce_gradients(weights, groups)
            optimizer.step()
            sync.after_update()
    # From zero, at a rate of 1, each weight has moved by its averaged gradient.
    expected = [-average for average in _averages(transport.size, 0)]
    trial = _judged("a sharded step (stage 1)", codec, weights, expected, transport)
    has_sent = any_rank(sync.channel.stats.bytes_sent > 0)
    return trial.expecting(has_sent, "Paddle sent the gradients itself, past qcomm")


def _config_for(codec: FlatCodec, config: Config) -> Config:
    """The config for our model: without a warm-up, and without rules, which name another's."""
    kept = "bucket_mb", "error_feedback", "hierarchy", "overlap"
    return to_config(setting_for(codec, config, *kept))


def _why_no_overlap(sync_line: str, config: Config) -> str:
    found = re.search(r"no overlap \((.*)\)", sync_line)
    by_config = "" if config.overlap else "the config has `overlap: false`"
    return found[1] if found else by_config


def _what_overlap_did(early: int) -> str:
    if not early:
        return "is on, but did not run"
    return f"ran: {early} of {_LAYERS} gradients left during the backward pass"


def _batch(rank: int, step: int, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets of small odd numbers: TF32 multiplies them exactly, and none gives 0."""
    draws = np.random.default_rng([rank, step, layer]).integers(-2, 2, (2, _BATCH, _WIDTH))
    inputs, targets = (2 * draws + 1).astype(np.float32)
    return inputs, targets / 32


def _averages(ranks: int, step: int, skipper: int = -1) -> list[np.ndarray]:
    totals = np.zeros((_LAYERS, _WIDTH, _WIDTH))
    for rank in range(ranks):
        for layer in range(_LAYERS):
            if (rank, layer) != (skipper, _SKIPPED_LAYER):
                inputs, targets = _batch(rank, step, layer)
                totals[layer] += inputs.T @ targets
    return list(totals / ranks)


def _judged(
    name: str,
    codec: FlatCodec,
    got: Sequence[Tensor],
    expected: Sequence[np.ndarray],
    transport: Transport,
) -> Trial:
    """Judge by the worst layer. A value is quantized twice, and carries the last residual."""
    name = f"{name} with {codec.name}"
    trial = compared(name, got, expected, 2.5 * loss_on_cpu(codec) + 1e-5)
    return trial.expecting(same_on_all_ranks(got, transport), "ranks differ")
