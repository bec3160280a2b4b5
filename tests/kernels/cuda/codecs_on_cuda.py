"""A pytest plugin that gives every tensor to the CUDA kernels, through the stand-in driver."""

from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cuda.driver import CudaKernels

_KERNELS = CudaKernels(0, lambda: 0)
backends.kernels_for = lambda tensor: _KERNELS
