"""Notes every Paddle kernel that the portable route asks for, and holds them to XPU's lists."""

import json
import re

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from ranks_collectives import mine

import paddle_qcomm as qcomm
from harness import ROOT
from harness.jobs.memory_jobs import Memory
from harness.ranks import RANK, traced
from harness.weight_ops import passes, work_of
from paddle_qcomm.codecs.formats import change_codes
from paddle_qcomm.codecs.packers import RESIDUAL, packer_for
from paddle_qcomm.codecs.pieces import Matrix
from paddle_qcomm.collectives.plans.chunks import Tiles, lay_out
from paddle_qcomm.config.names import BUILT_IN
from paddle_qcomm.paddle_compat import tensors

dist.init_parallel_env()
XPU = json.loads((ROOT / "harness/xpu_kernels.json").read_text())
# Paddle's C++ API logs the key of each kernel that it selects.
SELECTED = re.compile(r"(\w+) API kernel key: \[(\w+), [^,]+, (\w+)\]")


def kernels_called(capfd, work):
    capfd.readouterr()
    paddle.base.core.set_vlog_level({"api": 6})
    try:
        work()
    finally:
        paddle.base.core.set_vlog_level({"api": 0})
    found = SELECTED.findall(capfd.readouterr().err)
    return [
        (name.rstrip("_").removesuffix("_out"), dtype)
        for name, backend, dtype in found
        if backend != "CPU"
    ]


def kernels_used(capfd, work):
    return set(kernels_called(capfd, work))


def missing_on_xpu(used):
    # Every back end has the views, for every dtype.
    used = {(name, dtype) for name, dtype in used if name not in XPU["views"]}
    return sorted(
        f"{name} {dtype}" for name, dtype in used if dtype not in XPU["kernels"].get(name, ())
    )


def test_the_check_sees_a_kernel_that_xpu_lacks(capfd):
    values = mine(9)
    assert missing_on_xpu(kernels_used(capfd, lambda: paddle.digamma(values))) == [
        "digamma float32"
    ]


def ops_by_pass(capfd, monkeypatch, codec, parameters, feedback):
    """Kernels other than views, in a pass that has run before. A copy selects none."""
    values = [mine((4, 128), "bfloat16") for _ in range(parameters)]
    residuals = [RESIDUAL.encode(tensor) for tensor in values] * feedback
    tiles, codec = Tiles(list(map(Matrix.flat, values))), qcomm.get_codec(codec)
    pieces, nbytes = lay_out(list(tiles.pieces(0, tiles.total)), codec)
    packer = packer_for(codec, values, residuals)
    payload = packer.encode(pieces, nbytes)
    of_eight = paddle.concat([payload] * 8)
    passes = {
        "encode": lambda: packer.encode(pieces, nbytes),
        "merge": lambda: packer.merge(pieces, of_eight, 8, 1 / 8),
        "decode": lambda: packer.decode(pieces, payload, 1, 1.0),
        "collect": lambda: packer.collect(pieces, of_eight, 8, 1 / 8),
    }
    counts = {}
    for name, work in passes.items():
        work()
        with monkeypatch.context() as patch, traced() as waits:
            patch.setattr(tensors, "to_device", lambda *_: pytest.fail("a copy from the host"))
            called = kernels_called(capfd, work)
        assert not waits
        counts[name] = sum(kernel not in XPU["views"] for kernel, _ in called)
    return counts


@pytest.mark.parametrize(
    ("codec", "feedback", "most"),
    [
        ("int8", False, {"encode": 31, "merge": 47, "decode": 17, "collect": 23}),
        ("int8", True, {"encode": 73, "merge": 83, "decode": 17, "collect": 23}),
        ("int4", True, {"encode": 86, "merge": 102, "decode": 23, "collect": 29}),
        ("bf16", False, {"encode": 3, "merge": 4, "decode": 2, "collect": 8}),
    ],
)
def test_a_pass_takes_few_ops_however_many_pieces(capfd, monkeypatch, codec, feedback, most):
    with tensors.plain_ops():
        few, many = (ops_by_pass(capfd, monkeypatch, codec, count, feedback) for count in (2, 30))
    assert few == many and all(0 < many[name] <= most[name] for name in most), many


def test_codecs_and_sync_use_xpu_kernels_only(capfd):
    used = set()
    for dtype in ("float32", "float16", "bfloat16"):
        for codec in BUILT_IN:
            model = nn.LayerDict({"table": nn.Embedding(9, 200), "head": nn.Linear(200, 9)})
            model["norm"] = nn.LayerNorm(8)
            model.to(dtype=dtype)
            for weight in model.parameters():
                weight.grad = mine(weight.shape, dtype)
            model["head"].bias.grad = None if RANK else model["head"].bias.grad
            rules = [{"match": "norm.bias", "codec": "fp32_max_grad"}]
            config = {"codec": codec, "error_feedback": True, "rules": rules}
            tensor, flag = mine((30, 25), dtype), paddle.to_tensor([True])

            def work(model=model, config=config, tensor=tensor, flag=flag):
                sync = qcomm.GradSync(model, config)
                sync.wait()
                sync._island._averager._ran_backward = True
                sync.wait()
                qcomm.unpack(
                    qcomm.pack({"tensor": tensor, "sync": sync.state_dict()}, config["codec"])
                )
                qcomm.all_reduce(tensor.T, codec=config["codec"])
                qcomm.all_reduce(flag)

            used |= kernels_used(capfd, work)
    assert len(used) > 30 and not missing_on_xpu(used), ", ".join(missing_on_xpu(used))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_lossless_weights_use_xpu_kernels_only(capfd, dtype):
    with tensors.plain_ops():
        used = kernels_used(capfd, lambda: change_codes.check_round_trip(paddle.zeros([1])))
        for how in [{"step": 0.0}, {}, {"whole": True}]:
            for work in passes(2, 3001, dtype, **how).values():
                used |= kernels_used(capfd, work)
    assert len(used) > 15 and not missing_on_xpu(used), ", ".join(missing_on_xpu(used))


def test_lossless_weights_take_few_ops_however_many_slices(capfd):
    def ops_for(slices):
        return {name: ops_in(work) for name, work in passes(slices, 4096).items()}

    def ops_in(work):
        return sum(kernel not in XPU["views"] for kernel, _ in kernels_called(capfd, work))

    with tensors.plain_ops():
        counted = {name: work_of(work).ops for name, work in passes(2, 4096).items()}
        assert ops_for(2) == ops_for(30) == counted
    assert sum(counted.values()) <= 65, counted


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lossless_weights_keep_to_their_memory_and_wait_only_for_the_survey(dtype):
    count, peaks, waits = 1 << 16, {}, {}
    with tensors.plain_ops():
        for name, work in passes(2, count, dtype).items():
            with Memory() as memory, traced() as calls:
                work()
            peaks[name], waits[name] = memory.peak / (2 * count), len(calls)
    assert 8 < max(peaks.values()) <= change_codes.TEMPORARY_BYTES, peaks
    assert waits == {"checksum": 1, "measure": 1, "encode": 0, "decode": 0}
