"""Where stock Paddle finishes a loop with equal ranks, so does qcomm, and near stock's weights.

LOOPS gives the first seed and the one after the last. This file comes last in its launch, since
it installs the hooks of `qcomm run`.
"""

import faulthandler
import gc
import os
import sys
from types import SimpleNamespace

import numpy as np
import paddle.distributed as dist
import pytest
from random_loops import draw_loop, run_loop
from support import relative_error

from harness.ranks import ON_DEVICE, gather
from paddle_qcomm.hooks.backward.end import BACKWARD_END
from paddle_qcomm.hooks.swap import wrapped
from paddle_qcomm.sync.sharded.self_driven import SelfDrivenSharding
from paddle_qcomm.sync.takeover import Takeover

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["cuda" if ON_DEVICE else "numba"], indirect=True)
SEEDS = range(*map(int, os.environ.get("LOOPS", "0 49").split()))
LIMITS = {"none": 1e-4, "int8": 0.03, "int4": 0.3}

switch = SimpleNamespace(is_on=False)
takeover = Takeover("int8", lambda: switch.is_on)


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(90, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def under_qcomm_run(loop):
    takeover._source, takeover._syncs, switch.is_on = loop.config, False, True
    try:
        moves = run_loop(loop, None)
        assert takeover.has_taken_over
        return moves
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

    def reduce(stock, tensor, dst, *args, **kwargs):
        sums.append((tuple(tensor.shape), dst))
        return stock(tensor, dst, *args, **kwargs)

    sums = []
    with wrapped(dist, "reduce", reduce):
        stock, _ = run_loop(loop, None)
    if len(set(gather(tuple(sums)))) > 1:
        pytest.skip("stock's ranks make different calls, which only the test device lets pass")
    shared, exact = under_qcomm_run(loop) if loop.under_run else run_loop(loop, loop.config)
    if seed % 10 == 0:
        gc.collect()
    assert np.isfinite(exact).all() and exact.any()
    # Paddle's reducer leaves a further backward pass local, and ours does not.
    if is_equal_on_all_ranks(stock) or loop.mode == "DataParallel":
        assert is_equal_on_all_ranks(shared) and is_equal_on_all_ranks(exact)
    if is_equal_on_all_ranks(stock):
        codecs = loop.config["codec"], loop.config.get("weights", "none")
        assert relative_error(exact, stock) < sum(LIMITS[name] for name in codecs)
