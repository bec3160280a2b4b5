"""`qcomm check`: what a config would do here, and whether it works and pays on this fleet."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import ReduceOp

from ...codecs import backends
from ...codecs.base import FlatCodec
from ...codecs.catalog import get_codec
from ...codecs.tokens import token_codec
from ...collectives.hierarchy import hosts_of
from ...collectives.plans.bucket_size import SMALL_BUCKET_MB, bucket_mb_for, bucket_tiles
from ...collectives.public import all_reduce
from ...collectives.same_setup import agree_on_kernels
from ...comm.flags import by_rank, gather_json, largest
from ...comm.timing import grown_until_slow, seconds_for
from ...comm.transport import Transport, ring_bytes
from ...compression.activation_channel import time_exchange
from ...compression.policy import takes_feedback
from ...compression.tuner import pays
from ...config import Config
from ...config.names import AUTO, LOSSLESS, MAX_GRAD, WITH_A_BUDGET
from ...kernels.formats import TILE
from ...paddle_compat.topology import Topology
from ...sync.agreement import agree_on_setup
from ...sync.sharded.weights import way_for
from ...version import __version__
from ..passes import LONG_ENOUGH, all_reduce_seconds
from ..weight_updates import WeightUpdates, weights_trial
from .report import CheckReport
from .steps import DataParallelSteps, sharded_step
from .trials import Trial, activation_trials, round_trip_trial, setting_for, trials_on_ranks

_CCL_FOR_DEVICE = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}
_PACKAGES = ("numba", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc", "paddlenlp", "paddleformers")
_RANKS_IF_ALONE, _TOKEN_WIDTH = 8, 2048
_SETTINGS = (
    "QCOMM_CUDA_KERNELS",
    "QCOMM_HOST_ID",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "FLAGS_use_stride_kernel",
)
"""The environment variables that change what qcomm does."""


def run_check(source: str, mib: int, timeout: int) -> int:
    report = CheckReport(dist.get_rank(), timeout)
    report.fact("versions", _versions())
    if dist.get_world_size() > 1:
        with report.stage("connecting the ranks"):
            dist.init_parallel_env()
    transport = Transport.of()
    with report.time_limit("comparing the configs"):  # A bad one needs no bug report.
        config = agree_on_setup(paddle.nn.Layer(), source, transport, Topology())
    codecs = _codecs_of(config)
    with report.stage("the set-up"):
        _describe_setup(report, config, codecs, transport)
    if transport is None:
        with report.stage("the codecs"):
            for codec in codecs:
                _report_trial(report, round_trip_trial(codec), None)
        report.fact("overlap", "not tried, nor is any step: they need two ranks or more")
    else:
        with report.stage("the collectives"):
            for trial in trials_on_ranks(codecs, config, transport):
                _report_trial(report, trial, transport)
        for codec in codecs:
            _try_steps(report, codec, config, transport)
        with report.stage("weight updates"):
            _try_weights(report, config, mib, transport)
        settings = config.activation_settings.values()
        for name in dict.fromkeys("int8" if setting == AUTO else setting for setting in settings):
            with report.stage(f"activations with {name}"):
                _try_activations(report, name, mib, transport)
    lossy = [codec for codec in codecs if codec.name != "none"]
    if lossy and not report.failures:
        for dtype in ("float32", "bfloat16"):
            with report.stage(f"the timing of {dtype}"):
                _report_speed(report, lossy[0], config, mib, dtype, transport)
    report.show()
    if report.failures and transport:
        # All ranks print first, since the launcher stops them as soon as one has failed.
        with report.time_limit("the end"):
            largest([0], transport)
    return int(bool(report.failures))


def _codecs_of(config: Config) -> list[FlatCodec]:
    main = reversed(config.candidates)
    names = dict.fromkeys([*main, *(rule.codec for rule in config.rules)])
    return [get_codec(name, bits=config.bits) for name in names if name != MAX_GRAD]


def _versions() -> str:
    found = [f"paddle_qcomm {__version__}", f"Paddle {paddle.__version__}"]
    if paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm():
        found[-1] += f" for CUDA {paddle.version.cuda()}"
    found.append(f"Python {platform.python_version()}")
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return ", ".join(found)


def _describe_setup(
    report: CheckReport, config: Config, codecs: Sequence[FlatCodec], transport: Transport | None
) -> None:
    device_of = paddle.zeros([1])
    unused = set() if any(codec.name in WITH_A_BUDGET for codec in codecs) else {"bits"}
    report.fact("config", config.model_dump_json(exclude_none=True, exclude=unused))
    is_gpu = device_of.place.is_gpu_place()
    model = paddle.device.cuda.get_device_name() if is_gpu else f"{platform.machine()} host"
    report.fact("device", f"{paddle.get_device()} ({model})")
    if settings := [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]:
        report.fact("settings", " ".join(settings))
    if transport and len(set(told := gather_json(f"{_versions()}, {model}", transport))) > 1:
        report.fact("warning", f"ranks differ. {by_rank(told, transport.group.ranks)}")
    report.fact("CCL", _describe_ccl(transport))
    for codec in codecs:
        report.fact("kernels", f"{codec.name}: {codec.backend_for(device_of)}")
    if problem := backends.cuda_problem(device_of):
        report.fact("warning", f"the CUDA kernels are not in use: {problem}")
    if transport:
        agree_on_kernels(device_of, transport)


def _try_steps(report: CheckReport, codec: FlatCodec, config: Config, transport: Transport) -> None:
    with report.stage(f"data-parallel steps with {codec.name}"):
        steps = DataParallelSteps(codec, config, transport)
        for trial in steps.run():
            _report_trial(report, trial, transport)
        report.fact("sync", steps.sync_line)
        report.fact("overlap", f"{codec.name}: {steps.overlap}")
    with report.stage(f"a sharded step with {codec.name}"):
        _report_trial(report, sharded_step(codec, config, transport), transport)


def _try_weights(report: CheckReport, config: Config, mib: int, transport: Transport) -> None:
    way, why = way_for(config)
    if way == "none":
        text = "under sharding, they travel as in stock"
        report.fact("weights", f"{text} ({why})" if why else text)
        return
    way = LOSSLESS if way == AUTO else way
    ours, stock = (
        config.model_copy(update={"codec": "none", "rules": (), "weights": name})
        for name in (way, "none")
    )
    _report_trial(report, weights_trial(ours, transport), transport)
    (seconds, bits), (stock_seconds, _) = (
        WeightUpdates(settings, mib << 19, transport).measure() for settings in (ours, stock)
    )
    times = f"{seconds * 1e3:.1f} ms, Paddle's {stock_seconds * 1e3:.1f}"
    report.result("speed", f"bf16 weights: {bits:.2f} bits each with {way}, which takes {times}")
    if not pays(seconds, stock_seconds):
        warning = f"`weights: {way}` does not pay on this link. Try `weights: none`."
        report.result("warning", warning)


def _try_activations(report: CheckReport, name: str, mib: int, transport: Transport) -> None:
    for trial in activation_trials(name, transport):
        _report_trial(report, trial, transport)
    codec = token_codec(name, _TOKEN_WIDTH)
    if codec.nbytes < 2 * _TOKEN_WIDTH:
        stock, ours = time_exchange(transport, codec, paddle.bfloat16, (mib << 19) // _TOKEN_WIDTH)
        report.result(
            "speed", f"bf16 activations: {name} takes {ours / stock:.2f} of Paddle's time"
        )
        if not pays(ours, stock):
            report.result("warning", f"`activations: {name}` does not pay on this link.")


def _describe_ccl(transport: Transport | None) -> str:
    if transport is None:
        ccl = _CCL_FOR_DEVICE.get(paddle.get_device().split(":")[0], "xccl")
        return f"{ccl}, not tried: run this under fleetrun to test the collectives"
    return (
        f"{transport.backend}, {transport.size} ranks; "
        f"all-to-all: {transport.all_to_all_method()}; "
        f"reduce-scatter: {transport.reduce_scatter_method()}"
    )


def _report_trial(report: CheckReport, trial: Trial, transport: Transport | None) -> None:
    """Report a trial, as failed on all ranks if it failed on one."""
    name, result, problem = trial
    if transport is not None:
        problem = by_rank(gather_json(problem, transport), transport.group.ranks)
    report.result("FAILED" if problem else "ok", f"{name}: {problem or result}")


def _report_speed(
    report: CheckReport,
    codec: FlatCodec,
    config: Config,
    mib: int,
    dtype: str,
    transport: Transport | None,
) -> None:
    values = _noise(mib << 18, dtype)
    if codec.bits >= 8 * values.element_size():
        report.result("speed", f"{dtype}: {codec.name} saves nothing")
        return
    report.result("speed", f"{dtype}: {_describe_break_even(codec, config, dtype, transport)}")
    if transport is None:
        return
    setting = setting_for(codec, config, "bucket_mb", "hierarchy")
    stock = seconds_for(lambda: transport.all_reduce(values.clone(), ReduceOp.SUM), transport)
    ours = seconds_for(lambda: all_reduce(values.clone(), codec=setting), transport)
    times = f"{ours * 1e3:.1f} ms, Paddle's {stock * 1e3:.1f}"
    report.result("speed", f"{dtype}: an all-reduce of {len(values):,} values takes {times}")
    if not pays(ours, stock):
        warning = f"{codec.name} on this device is too slow to pay on this link. Train without it."
        report.result("warning", f"{dtype}: {warning}")


def _describe_break_even(
    codec: FlatCodec, config: Config, dtype: str, transport: Transport | None
) -> str:
    hosts = transport and hosts_of(transport, config)
    ranks = len(hosts.members) if hosts else transport.size if transport else _RANKS_IF_ALONE
    bucket_mb = config.bucket_mb or SMALL_BUCKET_MB
    if transport:
        bucket_mb = bucket_mb_for(config, transport, hosts.group_count if hosts else 1)

    def seconds_of(count: int) -> float:
        feedback = takes_feedback(config, codec)
        return all_reduce_seconds(codec, _noise(count, dtype), ranks, feedback, transport)

    count, seconds = grown_until_slow(seconds_of, bucket_tiles(bucket_mb) * TILE, LONG_ENOUGH)
    sample = _noise(TILE, dtype)
    speed = ring_bytes(int(count * (8 * sample.element_size() - codec.bits)), ranks) / seconds
    return (
        f"{codec.name} stops paying at about {speed / 1e9:.3g} Gbit/s for each rank: its "
        f"{codec.backend_for(sample)} take {seconds * 1e3:.1f} ms for a bucket of "
        f"{count:,} values between {ranks} {'hosts' if hosts else 'ranks'}"
    )


def _noise(count: int, dtype: str) -> paddle.Tensor:
    noise = np.random.default_rng(0).standard_normal(count, np.float32)
    return paddle.to_tensor(noise).astype(dtype)
