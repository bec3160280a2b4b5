"""Where stock Paddle finishes a loop with equal ranks, so does qcomm, and near stock's weights.

LOOPS gives the first seed and the one after the last. This file needs a launch of its own, since
it installs the hooks of `qcomm run`.
"""

import gc
import os
from types import SimpleNamespace

import numpy as np
import paddle.distributed as dist
import pytest
from random_loops import draw_loop, run_loop
from support import ON_DEVICE, gather, relative_error

from paddle_qcomm.hooks.backward_end import BACKWARD_END
from paddle_qcomm.sync.sharded.self_driven import SelfDrivenSharding
from paddle_qcomm.sync.takeover import Takeover

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["cuda" if ON_DEVICE else "numba"], indirect=True)
SEEDS = range(*map(int, os.environ.get("LOOPS", "0 49").split()))
LIMITS = {"none": 1e-4, "int8": 0.03, "int4": 0.3}

switch = SimpleNamespace(is_on=False)
takeover = Takeover("int8", lambda: switch.is_on)


def under_qcomm_run(loop):
    takeover._source, switch.is_on = loop.config, True
    try:
        return run_loop(loop, None)
    finally:
        switch.is_on = False
        for listener in list(BACKWARD_END.listeners):  # They would last as long as the process.
            if isinstance(listener.__self__, SelfDrivenSharding):
                listener.__self__.close()


def is_equal_on_all_ranks(values):
    return len(set(gather(values.tobytes()))) == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop(seed, backend):
    loop = draw_loop(seed)
    print(loop)
    stock, _ = run_loop(loop, None)
    shared, exact = under_qcomm_run(loop) if loop.under_run else run_loop(loop, loop.config)
    if seed % 10 == 0:
        gc.collect()
    assert np.isfinite(exact).all() and exact.any()
    # Paddle's reducer leaves a further backward pass local, and ours does not.
    if is_equal_on_all_ranks(stock) or loop.mode == "DataParallel":
        assert is_equal_on_all_ranks(shared) and is_equal_on_all_ranks(exact)
    if is_equal_on_all_ranks(stock):
        error = relative_error(exact, stock)
        assert (
            error
            < LIMITS[loop.config.get("weights", loop.config["codec"])]
            + LIMITS[loop.config["codec"]]
        )
        assert error > 0 or loop.config["codec"] == "none"
