"""The fixtures of every `ranks_*.py` file."""

from contextlib import ExitStack

import paddle
import pytest

from harness.as_gpu import as_gpu, host_kernels
from harness.ranks import ON_DEVICE
from paddle_qcomm.codecs import backends


@pytest.fixture(params=["cuda", "portable"] if ON_DEVICE else ["numba"])
def backend(request):
    """With `cuda` and `gpu ops`, the test device passes for a GPU, with our kernels or without."""
    with ExitStack() as stack:
        if request.param in ("cuda", "gpu ops"):
            stack.enter_context(as_gpu(has_kernels=request.param == "cuda"))
            assert (backends.name_for(paddle.ones([1])) == "Paddle ops") == ("ops" in request.param)
        if request.param == "numba" and ON_DEVICE:
            stack.enter_context(host_kernels())
        yield request.param
