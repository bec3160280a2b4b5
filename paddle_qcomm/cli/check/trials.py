"""Runs each collective once, and compares it with the exact result, which NumPy computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ...codecs.base import FlatCodec
from ...codecs.tokens import token_codec
from ...collectives.public import all_reduce, reduce
from ...collectives.tokens import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Exchange,
    finish,
    job_for,
)
from ...comm.exact import exact_broadcast
from ...comm.flags import all_ranks, any_rank, same_on_all_ranks
from ...comm.transport import Transport
from ...compression.protection.weight_error import round_trip
from ...config import Config
from ...config.names import WITH_A_BUDGET
from ...paddle_compat import tensors

_COUNT = 100_003
_TOKENS, _WIDTH = 16, 320


class Trial(NamedTuple):
    name: str
    result: str
    problem: str

    def expecting(self, is_so: object, problem: str) -> Trial:
        """This trial, failed with `problem` unless that is so. An earlier problem stays."""
        return self if is_so or self.problem else Trial(self.name, self.result, problem)


def setting_for(codec: FlatCodec, config: Config, *kept: str) -> dict[str, object]:
    """A config for one of `config`'s codecs, with those of the `kept` keys that it sets."""
    bits = {"bits": config.bits} if codec.name in WITH_A_BUDGET else {}
    return {"codec": codec.name, **bits, **config.model_dump(include=set(kept), exclude_unset=True)}


def round_trip_trial(codec: FlatCodec) -> Trial:
    """Try whether a codec loses about as much on the device as on the CPU."""
    values = _values(0)
    restored = round_trip(codec, paddle.to_tensor(values))
    return _compared(f"{codec.name} round trip", restored, values, 1.2 * loss_on_cpu(codec) + 1e-6)


def trials_on_ranks(
    codecs: Sequence[FlatCodec], config: Config, transport: Transport
) -> Iterator[Trial]:
    rank, ranks = transport.rank, transport.size
    total = sum((_values(other) for other in range(ranks)), np.zeros(_COUNT))
    for codec in codecs:
        setting, loss = setting_for(codec, config), 2 * loss_on_cpu(codec)
        for dtype, rounding in [("float32", 1e-5), ("bfloat16", 5e-3), ("float16", 1e-3)]:
            tensor = paddle.to_tensor(_values(rank)).astype(dtype)
            all_reduce(tensor, codec=setting)
            name = f"all_reduce of {dtype} with {codec.name}"
            trial = _compared(name, tensor, total, loss + rounding)
            yield trial.expecting(same_on_all_ranks([tensor], transport), "ranks differ")
        tensor = paddle.to_tensor(_values(rank))
        reduce(tensor, 0, codec=setting)  # What sharding sends.
        expected = _values(rank) if rank else total
        yield _compared(f"reduce with {codec.name}", tensor, expected, loss + 1e-5)
        values = _values(rank)
        values[7] = np.inf if rank == ranks - 1 else 0
        tensor = paddle.to_tensor(values)
        all_reduce(tensor, codec=setting)
        problem = "it arrived as a finite value" if np.isfinite(tensor.numpy()[7]) else ""
        yield Trial(f"an inf on one rank with {codec.name}", "reaches all", problem)
    yield from _exact_trials(transport)


def activation_trials(name: str, transport: Transport) -> Iterator[Trial]:
    """Try each exchange of activations, on tokens of bf16 whose last tile is padded."""
    rank, ranks, codec = transport.rank, transport.size, token_codec(name, _WIDTH)
    every = np.stack([np.resize(_values(one), (ranks, _TOKENS, _WIDTH)) for one in range(ranks)])
    total = every.sum(axis=0, dtype=float)
    sent = [(rank + to) % _TOKENS for to in range(ranks)]  # Each pair has its own count, or none.
    routed = np.concatenate([every[rank, to, :count] for to, count in enumerate(sent)])
    arriving = np.concatenate([every[source, rank, :count] for source, count in enumerate(sent)])
    for exchange, given, expected in [
        (Exchange(ALL_TO_ALL, [], [], sent, sent), routed, arriving),
        (Exchange(ALL_GATHER, [], []), every[rank, 0], every[:, 0]),
        (Exchange(REDUCE_SCATTER, [], []), every[rank], total[rank]),
        (Exchange(ALL_REDUCE, [], []), every[rank], total),
    ]:
        title = f"{exchange.operation} of activations with {name}"
        if exchange.sent and transport.exchange_method() != "native":
            yield Trial(title, f"not tried, since {transport.backend} has no uneven one", "")
            continue
        source = paddle.to_tensor(given).astype("bfloat16")
        result = paddle.empty(expected.shape, "bfloat16")
        inputs, outputs = ([(one, tensors.count_of(one) // _WIDTH)] for one in (source, result))
        finish(job_for(exchange._replace(inputs=inputs, outputs=outputs), codec, transport))
        trial = _compared(title, result, expected, 2 * loss_on_cpu(codec.codec) + 5e-3)
        is_shared = exchange.operation in (ALL_GATHER, ALL_REDUCE)
        yield trial.expecting(
            not is_shared or same_on_all_ranks([result], transport), "ranks differ"
        )


def _exact_trials(transport: Transport) -> Iterator[Trial]:
    rank, ranks = transport.rank, transport.size
    every = np.arange(ranks * ranks * 4, dtype=np.float32).reshape(ranks, ranks, 4) + 1
    mine = every[rank].ravel()
    largest, first = paddle.to_tensor(mine), paddle.to_tensor(mine)
    all_reduce(largest, ReduceOp.MAX)
    yield _compared("all_reduce by MAX", largest, every[-1], 0)
    exact_broadcast(first, transport)
    yield _compared("broadcast", first, every[0], 0)
    for name, call, expected in [
        ("all_gather", transport.all_gather, every),
        ("all-to-all", transport.all_to_all, every[:, rank]),
    ]:
        outgoing = paddle.to_tensor(mine)
        incoming, task = call(outgoing)
        task.wait()
        yield _compared(name, incoming, expected, 0)
    shard = transport.reduce_scatter(paddle.to_tensor(mine), ReduceOp.SUM)
    yield _compared("reduce_scatter", shard, every[:, rank].sum(0, dtype=float), 1e-6)
    flags = paddle.to_tensor([rank == 0, False])
    all_reduce(flags)
    answers = [*flags.numpy().tolist(), any_rank(rank == 0), all_ranks(rank == 0)]
    problem = "" if answers == [True, False, True, False] else f"got {answers}"
    yield Trial("bool flags", "travel as int32", problem)


def _values(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal(_COUNT, np.float32)


def loss_on_cpu(codec: FlatCodec) -> float:
    with tensors.cpu_as_default():
        return relative_error(round_trip(codec, paddle.to_tensor(values := _values(0))), values)


def relative_error(got: Tensor, expected: Tensor | np.ndarray) -> float:
    """The L2 distance over the L2 norm of what was expected."""
    if isinstance(expected, Tensor):
        expected = expected.astype("float32").numpy()
    distance = got.astype("float32").numpy().ravel() - expected.ravel()
    return float(np.linalg.norm(distance) / np.linalg.norm(expected))


def _compared(name: str, got: Tensor, expected: np.ndarray, limit: float) -> Trial:
    return compared(name, [got], [expected], limit)


def compared(
    name: str, got: Sequence[Tensor], expected: Sequence[np.ndarray], limit: float
) -> Trial:
    """A trial that judges by the worst of the tensors."""
    error = np.max(list(map(relative_error, got, expected)))  # Python's max could drop a NaN.
    problem = f"error {error:.3g}, where {limit:.3g} is the most to expect"
    trial = Trial(name, f"error {error:.2g}" if error else "exact", "")
    return trial.expecting(error <= limit, problem)
