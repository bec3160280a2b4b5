"""`qcomm bench`: each codec's time and error on this fleet, against Paddle's own all-reduce."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import ReduceOp

from ...codecs.catalog import get_codec
from ...collectives.public import all_reduce
from ...comm.all_ranks import AllRanks
from ...comm.timing import seconds_for
from ...comm.transport import Transport
from ...config import Config
from ...config.names import LOSSLESS, canonical_name
from ..check.trials import relative_error
from ..outputs import check_outputs
from ..weight_updates import WeightUpdates
from .report import STOCK, Report, Result

_BAR_WIDTH = 30


def run_bench(
    codecs: Sequence[str],
    sizes: Sequence[int],
    dtype: str,
    json: str | None,
    plot: str | None,
) -> int:
    if dist.get_world_size() <= 1:
        raise ValueError(
            "it measures the links between ranks, so launch it as you launch training: fleetrun "
            '--devices 0,1 "$(which qcomm)" bench'
        )
    dist.init_parallel_env()
    transport = Transport.of()
    assert transport is not None
    codecs, sizes = _agree_on_options(codecs, sizes, dtype, [json, plot], transport)
    results, total = [], len(sizes) * (1 + len(codecs))
    for mib in sizes:
        for result in _measure(codecs, mib, dtype, transport):
            results.append(result)
            if transport.rank == 0:  # Whole lines, since fleetrun shows a log and no terminal.
                bar = "#" * (_BAR_WIDTH * len(results) // total)
                print(f"[{bar:{_BAR_WIDTH}}] {result.codec}, {mib} MiB", flush=True)
    weights = list(_measure_weights(sizes[-1], transport))
    if transport.rank == 0:
        setup = paddle.get_device().split(":")[0], transport.backend, transport.size, dtype
        report = Report(*setup, results, weights)
        report.show()
        if json:
            report.write_json(Path(json))
        if plot:
            report.write_plot(Path(plot))
    return 0


def _agree_on_options(
    codecs: Sequence[str],
    sizes: Sequence[int],
    dtype: str,
    outputs: Sequence[str | None],
    transport: Transport,
) -> tuple[list[str], list[int]]:
    """The codecs and sizes to measure. Options that are bad on any rank raise on all of them."""
    everyone, sizes = AllRanks(transport), sorted(set(sizes))
    with everyone.doing("run this benchmark"):
        names = list(dict.fromkeys(map(canonical_name, codecs)))
        if transport.rank == 0:
            check_outputs(*outputs)
    plan = f"{' '.join(names)} on {' '.join(map(str, sizes))} MiB of {dtype}"
    everyone.require_same("options", plan)
    return names, sizes


def _measure(codecs: Sequence[str], mib: int, dtype: str, transport: Transport) -> Iterator[Result]:
    values = paddle.to_tensor(_like_gradients(mib, dtype, transport.rank)).astype(dtype)
    exact, work = values.astype("float32").clone(), values.clone()
    transport.all_reduce(exact, ReduceOp.SUM)

    def timed(call: Callable[[], object]) -> float:
        return seconds_for(call, transport, prepare=lambda: paddle.assign(values, work))

    stock = timed(partial(transport.all_reduce, work, ReduceOp.SUM))
    yield Result(STOCK, mib, 8 * values.element_size(), stock, 1.0, relative_error(work, exact))
    for codec in codecs:
        seconds = timed(partial(all_reduce, work, codec=codec))
        bits = min(get_codec(codec).bits, 8 * values.element_size())
        yield Result(codec, mib, bits, seconds, stock / seconds, relative_error(work, exact))


def _measure_weights(mib: int, transport: Transport) -> Iterator[Result]:
    stock = 0.0
    for way in ("none", LOSSLESS, "int4"):
        job = WeightUpdates(Config(weights=way), mib << 19, transport)
        seconds, bits = job.measure()
        stock, name = stock or seconds, STOCK if way == "none" else way
        yield Result(name, mib, bits, seconds, stock / seconds, job.error())


def _like_gradients(mib: int, dtype: str, rank: int) -> np.ndarray:
    """Values whose rows and columns differ in size as in a transformer, alike on all ranks."""
    shape = (mib << 20) // (4 if dtype == "float32" else 2) // 1024, 1024
    shared = np.random.default_rng(0)
    values = np.random.default_rng([1, rank]).standard_normal(shape, np.float32)
    values *= 1e-3 * shared.lognormal(size=(shape[0], 1)).astype(np.float32)
    values *= shared.lognormal(size=shape[1]).astype(np.float32)
    return values
