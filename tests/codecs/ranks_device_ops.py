"""Notes every Paddle kernel that the portable route asks for, and holds them to XPU's lists."""

import json
import re
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle import nn
from ranks_collectives import mine
from support import RANK

import paddle_qcomm as qcomm
from paddle_qcomm.config.names import BUILT_IN

dist.init_parallel_env()
XPU = json.loads(Path(__file__).with_name("xpu_kernels.json").read_text())
# Paddle's C++ API logs the key of each kernel that it selects.
SELECTED = re.compile(r"(\w+) API kernel key: \[(\w+), [^,]+, (\w+)\]")


def kernels_used(capfd, work):
    capfd.readouterr()
    paddle.base.core.set_vlog_level({"api": 6})
    try:
        work()
    finally:
        paddle.base.core.set_vlog_level({"api": 0})
    found = SELECTED.findall(capfd.readouterr().err)
    return {
        (name.rstrip("_").removesuffix("_out"), dtype)
        for name, backend, dtype in found
        if backend != "CPU"
    }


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
