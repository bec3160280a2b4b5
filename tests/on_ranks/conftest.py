import paddle
import pytest
from support import ON_DEVICE

from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cpu import run_on_cpu


@pytest.fixture(params=["cuda", "portable"] if ON_DEVICE else ["numba"])
def backend(request, monkeypatch):
    """With `cuda`, the test device passes for a GPU, whose driver is our stand-in."""
    if request.param == "cuda":
        monkeypatch.setattr(backends, "cuda_device", lambda tensor: 0)
        monkeypatch.setattr(backends, "cuda_stream", lambda device: 0)
        monkeypatch.setattr(backends, "cuda_tensor", lambda array, device: paddle.to_tensor(array))
        assert backends.name_for(paddle.ones([1])) == "CUDA kernels"
    if request.param == "numba" and ON_DEVICE:  # Its memory is the host's, and this is quickest.
        monkeypatch.setattr(backends, "kernels_for", lambda tensor: run_on_cpu)
    return request.param
