"""The adapter for `MuonShardingOptimizer`, which no release of Paddle has yet.

So these tests run on a model of its calls, built from Paddle's own buffers.
"""

from contextlib import closing

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from sharded_checks import Given, noise
from support import as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet
from harness.ranks import RANK, WORLD, gather, traced

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)


class MuonShardingOptimizer(dygraph_sharding_optimizer.DygraphShardingOptimizerV2):
    """Splits the first two parameters, and gives each of the others an owner. It steps by SGD."""

    def __init__(self, weights):
        groups = fleet.get_hybrid_communicate_group()
        super().__init__(MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, weights[:2])), groups)
        self.matrices, self.group = weights[2:], groups.get_sharding_parallel_group()

    @paddle.no_grad()
    def _reduce_2d_grads(self, matrices, owners, group):
        for matrix, owner in zip(matrices, owners):
            dist.reduce(matrix.main_grad.scale_(1 / WORLD), dst=owner, group=group, sync_op=True)

    def reduce_gradients(self, parameter_list, groups):
        self._reduce_2d_grads(self.matrices, range(WORLD), self.group)
        super().reduce_gradients(parameter_list, groups)

    @paddle.no_grad()
    def _sharding_sync_parameters(self):
        for owner, matrix in enumerate(self.matrices):
            updated = (matrix - matrix.main_grad if owner == RANK else matrix * 0).detach()
            dist.broadcast(updated, src=owner, group=self.group, sync_op=False).wait()
            matrix.set_value(updated)
            matrix.main_grad.zero_()
        super()._sharding_sync_parameters()


def start():
    init_fleet(sharding="stage1", sharding_parallel_config="split_param", **MASTER_GRADIENTS)
    MixPrecisionLayer(model := Given(noise), "bfloat16")
    return model, MuonShardingOptimizer(model.parameters())


def test_all_gradients_are_compressed_and_the_matrices_come_back_as_in_stock(backend):
    model, optimizer = start()
    with closing(qcomm.GradSync(model, "int8", optimizer=optimizer)) as sync, traced() as calls:
        for _ in range(3):
            model(None, None).backward()
            optimizer.reduce_gradients(model.parameters(), optimizer._hcg)
            optimizer.step()
            optimizer.clear_grad()
    for weight in model.parameters()[1:]:
        every = [noise(call + 1, weight.shape, rank) for call in range(3) for rank in range(WORLD)]
        assert 1e-4 < relative_error(-as_numpy(weight), np.sum(every, axis=0) / WORLD) < 0.01
        assert len(set(gather(as_numpy(weight).tobytes()))) == 1
    large = {call[:2] for call in calls if call[2] > 100_000 and call[1] == "float32"}
    assert large == {("broadcast", "float32")} and sync.stats.ratio > 3.5
    assert "under Muon's sharding" in str(sync)


@pytest.mark.parametrize("name", ["use_group_call_opt", "_grad_comm_backend"])
def test_sums_that_would_bypass_it_are_refused(name, backend):
    model, optimizer = start()
    setattr(optimizer, name, True)
    with pytest.raises(NotImplementedError, match="cannot be used"):
        qcomm.GradSync(model, "int8", optimizer=optimizer)
