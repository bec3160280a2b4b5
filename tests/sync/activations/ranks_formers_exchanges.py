"""PaddleFormers' own functions that send activations, on the test device."""

from contextlib import closing

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddleformers.nn.moe.all_gather import AllGatherAsync
from paddleformers.nn.moe.all_to_all import AlltoAll, AlltoAllAsync
from paddleformers.transformers.segment_parallel_utils import ReshardQKV
from support import as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.ranks import RANK, draws, traced


def beside_a_layer(function):
    return lambda x, group: function.apply(x, x * 1, group=group, fn=paddle.tanh)[0]


EXCHANGES = {
    "all-to-all": ("experts", AlltoAll.apply),
    "all-to-all beside a layer": ("experts", beside_a_layer(AlltoAllAsync)),
    "all-gather beside a layer": ("experts", beside_a_layer(AllGatherAsync)),
    "sep": ("context", ReshardQKV.apply),
}


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("name", EXCHANGES)
def test_both_passes_send_a_byte_for_each_value(name, backend):
    def both_passes(activations):
        tokens = paddle.to_tensor(draws(RANK, (16, 2, 256)), stop_gradient=False)
        config = {"codec": "none", "activations": activations}
        with closing(qcomm.GradSync(nn.Linear(2, 2), config)), traced() as calls:
            output = exchange(tokens * 1, group)
            output.backward(paddle.to_tensor(draws(RANK, output.shape, 1)))
            found = np.concatenate([as_numpy(one).ravel() for one in (output, tokens.grad)])
        return found, sum(size for _, dtype, size in calls if dtype != "-")

    dist.init_parallel_env()
    (kind, exchange), group = EXCHANGES[name], dist.new_group()
    (stock, stock_bytes), (ours, our_bytes) = map(both_passes, ["none", {kind: "int8"}])
    assert 1e-3 < relative_error(ours, stock) < 0.01 and our_bytes <= 0.26 * stock_bytes
