"""The CUDA kernels on a real GPU. Needs NumPy and CuPy only: `python tests/kernels/test_gpu.py`."""

import sys
import unittest
from importlib.util import find_spec
from pathlib import Path

sys.path += [
    str(Path(__file__).parents[2] / folder) for folder in ("", "benchmarks", "tests/kernels/cuda")
]
import changes_checks
import numpy as np
from cupy_kernels import GpuBuffer, run_with_cupy, why_no_gpu
from kernel_checks import FORMATS, cases, expected, noise, non_finite_survives, results_of

from paddle_qcomm.kernels.cuda.driver import CudaKernels
from paddle_qcomm.kernels.formats import FP16, TILE, TILE_BYTES
from paddle_qcomm.kernels.tasks import Call, Task


class ThroughCuPy(unittest.TestCase):
    def setUp(self):
        if reason := why_no_gpu():
            self.skipTest(reason)
        self.kernels = run_with_cupy

    def test_the_same_bits_as_the_cpu_kernels(self):
        for case, arguments in cases().items():
            with self.subTest(case):
                self.assertEqual(results_of(self.kernels, *arguments, GpuBuffer), expected(case))

    def test_the_changes_of_weights(self):
        for name, element in changes_checks.ELEMENTS.items():
            found = changes_checks.results_of(self.kernels, element, GpuBuffer)
            self.assertEqual(found, changes_checks.expected(name))

    def test_non_finite_values(self):
        for name in set(FORMATS) - {"level"}:
            with self.subTest(name):
                self.assertTrue(non_finite_survives(self.kernels, name, GpuBuffer))

    def test_more_values_than_an_int32_counts(self):
        import cupy

        count, tail = 2**31 + 2**20, noise(TILE * 70, 0, FP16)
        if cupy.cuda.Device().mem_info[0] < 4 * count:
            self.skipTest("needs 9 GB of free GPU memory")
        tensor = cupy.zeros(count, cupy.float16)
        payload = cupy.empty(count // TILE * TILE_BYTES["int8"], cupy.uint8)
        tensor[-len(tail) :] = cupy.asarray(tail)
        task = Task(tensor.data.ptr, FP16, 1, count, 0, 2, payload.data.ptr)
        self.kernels(Call("encode", "int8"), [task])
        tensor.fill(1)
        self.kernels(Call("decode", "int8"), [task])
        lost = tensor[-len(tail) :].get().astype(float) - tail
        self.assertLess(np.linalg.norm(lost), 0.01 * np.linalg.norm(tail.astype(float)))
        self.assertFalse(tensor[: 2**20].any())


class ThroughNvidiasBindings(ThroughCuPy):
    """The launch code that training uses."""

    def setUp(self):
        super().setUp()
        if not (find_spec("cuda") and find_spec("cuda.bindings")):
            self.skipTest("the extra `cuda` is not installed")
        import cupy

        self.kernels = CudaKernels(
            cupy.cuda.Device().id, lambda: cupy.cuda.get_current_stream().ptr
        )


if __name__ == "__main__":
    unittest.main(verbosity=2)
