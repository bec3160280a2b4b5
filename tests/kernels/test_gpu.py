"""The CUDA kernels on a real GPU. Needs NumPy and CuPy only: `python tests/kernels/test_gpu.py`."""

import sys
import unittest
from functools import partial
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[2]))
from harness.cuda import changes_checks
from harness.cuda.cupy_kernels import GpuBuffer, run_with_cupy, why_no_gpu
from harness.cuda.kernel_checks import FORMATS, differences, noise
from paddle_qcomm.kernels.cuda.driver import CudaKernels
from paddle_qcomm.kernels.cuda.source import DEFAULT_VARIANT, variants_of
from paddle_qcomm.kernels.formats import FP16, TILE, TILE_BYTES
from paddle_qcomm.kernels.tasks import Call, Task


class ThroughCuPy(unittest.TestCase):
    def setUp(self):
        if reason := why_no_gpu():
            self.skipTest(reason)
        self.kernels = self.kernels_of(DEFAULT_VARIANT)

    def kernels_of(self, variant):
        return partial(run_with_cupy, variant=variant)

    def test_the_same_bits_as_the_cpu_kernels(self):
        for name in FORMATS:
            for variant in variants_of(name):
                with self.subTest(name, variant=variant):
                    self.assertEqual(differences(self.kernels_of(variant), name, GpuBuffer), [])

    def test_the_changes_of_weights(self):
        for name, element in changes_checks.ELEMENTS.items():
            found = changes_checks.results_of(self.kernels, element, GpuBuffer)
            self.assertEqual(found, changes_checks.expected(name))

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


class ThroughTheDriver(ThroughCuPy):
    """The compile and launch code that training uses."""

    def kernels_of(self, variant):
        import cupy

        return CudaKernels(
            cupy.cuda.Device().id, lambda: cupy.cuda.get_current_stream().ptr, variant
        )


if __name__ == "__main__":
    unittest.main(verbosity=2)
