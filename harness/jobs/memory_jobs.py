"""Small jobs on the test device, as stock and with qcomm, under a limit on its memory.

They have almost no activations, so whatever the sync takes adds to the peak.
"""

import ctypes
import gc
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.base import core
from paddle.distributed import fleet, sharding
from paddle.distributed.fleet.utils import mix_precision_utils, tensor_fusion_helper

import paddle_qcomm as qcomm
from harness.as_gpu import device_library
from harness.ranks import RANK, WORLD, digest, draws, traced
from paddle_qcomm.collectives import same_setup
from paddle_qcomm.comm import roll_call, transport

MIB = 1 << 20
MODES = "data parallel", "stage 1", "split_param", "stage 2", "stage 3"
tensor_fusion_helper.alignment["testdev"] = 256
_agreed_by_layout = defaultdict(WeakKeyDictionary)


class Block(nn.Layer):
    """Its gradient is noise that differs by rank and by step. Only one's needs a finer codec."""

    def __init__(self, shape, number):
        super().__init__()
        self.weight = self.create_parameter(shape, default_initializer=nn.initializer.Constant(1))
        noise = (draws(RANK, size, number) for size in shape)
        self.rows, self.columns = (np.sign(one) + np.tanh(one) / 2 for one in noise)
        if number == 5:
            self.columns[::12] *= 1000

    def forward(self, step):
        rows, columns = (paddle.to_tensor(np.roll(one, step)) for one in (self.rows, self.columns))
        return (rows @ self.weight * columns).sum()


class Model(nn.LayerList):
    def __init__(self, layers):
        super().__init__(Block([256, 500 + number % 13], number) for number in range(layers))

    def forward(self, step):
        return sum(block(step) for block in self)


class Outcome(NamedTuple):
    peak: int
    """The most bytes that the steps took."""
    weights: str
    calls: list
    """By step."""


def allocated():
    return core.device_memory_stat_current_value("Allocated", RANK)


def reserved():
    return core.device_memory_stat_current_value("Reserved", RANK)


class Memory:
    """Counts and limits the bytes beyond those that are taken when it is entered."""

    def __enter__(self):
        gc.collect()
        paddle.device.empty_cache()
        self._fillers = list(_fill_gaps())
        core.device_memory_stat_reset_peak_value("Allocated", RANK)
        self._before = allocated()
        return self

    def __exit__(self, *error):
        self.limit(None)
        self._fillers = []

    def limit(self, nbytes):
        """None leaves the device its 80 GiB."""
        capacity = self._before + int(nbytes) if nbytes else 0
        device_library().testdev_set_capacity(ctypes.c_size_t(capacity))

    @property
    def peak(self):
        return core.device_memory_stat_peak_value("Allocated", RANK) - self._before


def _fill_gaps():
    """Earlier jobs leave free room in the allocator's chunks, which no limit would cover."""
    taken, size = reserved(), 1 << 30
    while size >= 1 << 12:
        if size <= taken - allocated():
            filler = paddle.empty([size - 1024], "uint8")
            if reserved() == taken:
                yield filler
                continue
            del filler
            paddle.device.empty_cache()
        size //= 2


@contextmanager
def on_hosts(layout):
    """All groups find these hosts, which are named by one letter for each rank."""
    with (
        patch.dict("os.environ", QCOMM_HOST_ID=layout[RANK]),
        patch.object(transport, "_AGREED", _agreed_by_layout[layout]),
        # Each layout's group counts its calls anew, so it needs its own keys in the store.
        patch.object(same_setup, "name_of", lambda group: f"{layout}/{roll_call.name_of(group)}"),
    ):
        yield


def train(mode, config, limits=(None,), layers=16, steps=3, before_step=lambda step: None):
    """As stock if `config` is None. Each limit holds for that many steps.

    A limit counts from the wrapped model on, since wrapping has a peak that would hide the sync's.
    At each further one the sync starts anew from its saved state, as after a resume.
    """
    (model, wrapped, optimizer), state, calls = _build(mode, layers), None, []
    given = {} if mode == "data parallel" else {"optimizer": optimizer}
    with Memory() as memory:
        for number, limit in enumerate(limits):
            memory.limit(limit)
            sync = None if config is None else qcomm.GradSync(wrapped, config, **given)
            if state:
                sync.set_state_dict(qcomm.unpack(state))
            for step in range(number * steps, (number + 1) * steps):
                before_step(step)
                with traced() as made:
                    _step(step, wrapped, optimizer, sync, mode)
                calls.append(made)
            peak = memory.peak
            memory.limit(None)
            if sync:
                state = qcomm.pack(sync.state_dict()) if len(limits) > 1 else None
                sync.close()
    if mode == "stage 3":
        wrapped.get_all_parameters()
    return Outcome(peak, digest(*model.parameters()), calls)


def _build(mode, layers):
    _use_fleet(mode)
    model = Model(layers)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    if mode == "data parallel":
        return model, model, optimizer
    if mode in ("stage 2", "stage 3"):
        level = "os_g" if mode == "stage 2" else "p_g_os"
        sizes = {"buffer_max_size": 1 << 16, "segment_size": 1 << 10}
        return model, *sharding.group_sharded_parallel(model, optimizer, level, **sizes)[:2]
    if mode == "split_param":
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    return model, fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)


def _use_fleet(mode):
    fleet.fleet._hcg = None
    if mode in ("stage 1", "split_param"):
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": WORLD}
        strategy.hybrid_configs["sharding_configs"].split_param = mode == "split_param"
        fleet.init(is_collective=True, strategy=strategy)
        fleet.fleet._hcg = fleet.base.topology._HYBRID_PARALLEL_GROUP


def _step(step, model, optimizer, sync, mode):
    model(step).backward()
    if sync:
        sync.wait()
    elif mode == "data parallel":  # In place. Paddle's DataParallel would take a copy of them all.
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.clear_grad()
