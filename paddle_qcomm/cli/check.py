"""`qcomm check`: what a config would do here, and whether it works and pays on this fleet."""

from __future__ import annotations

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import ReduceOp

from .._version import __version__
from ..codecs import backends
from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..collectives.all_reduce import all_reduce
from ..collectives.flags import by_rank, gather_json
from ..collectives.preparation import agree_on_kernels
from ..collectives.transport import Transport
from ..config import Config
from ..registry import AUTO, AUTO_CANDIDATES, MAX_GRAD
from ..sync.agreement import agree_on_setup
from .timing import seconds_for
from .trials import round_trip_trial, setting_for, trials_on_ranks

_CCL_FOR_DEVICE = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}


def run_check(source: str, mib: int) -> int:
    if dist.get_world_size() > 1:
        dist.init_parallel_env()
    transport, beside = Transport.of(), paddle.zeros([1])
    config = agree_on_setup(paddle.nn.Layer(), source, transport)
    main = reversed(AUTO_CANDIDATES) if config.codec == AUTO else [config.codec]
    names = dict.fromkeys([*main, *(rule.codec for rule in config.rules)])
    codecs = [get_codec(name, bits=config.bits) for name in names if name != MAX_GRAD]
    unused = set() if "adaptive" in names else {"bits"}
    _say("config", config.model_dump_json(exclude_none=True, exclude=unused))
    _say("versions", f"paddle_qcomm {__version__}, Paddle {paddle.__version__}")
    _say("device", paddle.get_device())
    _say("CCL", _describe_ccl(transport))
    for codec in codecs:
        _say("kernels", f"{codec.name}: {codec.backend_for(beside)}")
    if problem := backends.cuda_problem(beside):
        _say("warning", f"the CUDA kernels are not in use: {problem}")
    if transport is None:
        failed = [_report(*round_trip_trial(codec), None) for codec in codecs]
    else:
        agree_on_kernels(beside, transport)
        failed = [
            _report(*trial, transport) for trial in trials_on_ranks(codecs, config, transport)
        ]
    lossy = [codec for codec in codecs if codec.name != "none"]
    if lossy and not any(failed):
        for dtype in ("float32", "bfloat16"):
            _report_speed(lossy[0], config, mib, dtype, transport)
    return int(any(failed))


def _describe_ccl(transport: Transport | None) -> str:
    if transport is None:
        ccl = _CCL_FOR_DEVICE.get(paddle.get_device().split(":")[0], "xccl")
        return f"{ccl}, not tried: run this under fleetrun to test the collectives"
    return (
        f"{transport.backend}, {transport.size} ranks; all-to-all: {transport.all_to_all_way()}; "
        f"reduce-scatter: {transport.reduce_scatter_way()}"
    )


def _report(name: str, result: str, problem: str, transport: Transport | None) -> bool:
    """Prints the outcome of a trial, and returns whether it failed on any rank."""
    if transport is not None:
        problem = by_rank(gather_json(problem, transport), transport.group.ranks)
    _say("FAILED" if problem else "ok", f"{name}: {problem or result}", everywhere=bool(problem))
    return bool(problem)


def _report_speed(
    codec: FlatCodec, config: Config, mib: int, dtype: str, transport: Transport | None
) -> None:
    noise = np.random.default_rng(0).standard_normal(mib << 18, np.float32)
    values = paddle.to_tensor(noise).astype(dtype)
    saved_bits = len(noise) * (8 * values.element_size() - codec.bits)
    if saved_bits <= 0:
        _say("speed", f"{dtype}: {codec.name} saves nothing")
        return
    coding = seconds_for(lambda: codec.decode(codec.encode(values), values.shape, dtype), transport)
    _say(
        "speed",
        f"{dtype}: {len(noise):,} values encode and decode in {coding * 1e3:.3g} ms, so "
        f"{codec.name} can pay on links below about {saved_bits / coding / 1e9:.3g} Gbit/s",
    )
    if transport is None:
        return
    setting = {**setting_for(codec, config), "bucket_mb": config.bucket_mb}
    stock = seconds_for(lambda: transport.all_reduce(values.clone(), ReduceOp.SUM), transport)
    ours = seconds_for(lambda: all_reduce(values.clone(), codec=setting), transport)
    _say(
        "speed", f"{dtype}: their all-reduce takes {ours * 1e3:.1f} ms, Paddle's {stock * 1e3:.1f}"
    )
    if ours >= stock:
        _say("warning", f"{dtype}: {codec.name} on this device is too slow to pay on this link")


def _say(topic: str, text: str, everywhere: bool = False) -> None:
    if everywhere or dist.get_rank() == 0:
        print(f"{topic:9}{text}", flush=True)
