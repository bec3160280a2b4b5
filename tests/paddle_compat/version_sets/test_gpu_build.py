"""Run in an environment with the `paddlepaddle-gpu` wheel, which imports without a GPU.

It has the classes and functions that the CPU build lacks, and that no other test can call.
"""

import zlib  # noqa: F401  Paddle 2.6 breaks it unless it comes first.
from pathlib import Path

import paddle
import pytest
from paddle_names import Uses, accepts, own_names

PACKAGE = Path(__file__).parents[3] / "paddle_qcomm"
# The kernels cannot import Paddle, and call CUDA's driver themselves.
FILES = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("kernels/**/*.py"))
SOURCES = [file.read_text() for file in sorted(FILES)]
# What the package reads only where it exists, or only on another device.
NOT_IN_THIS_BUILD = {
    "FLAGS_use_cuda_malloc_async_allocator",
    "paddle.base.core.get_xpu_device_total_memory",
    "paddle.base.core.get_xpu_device_used_memory",
    "core.get_device_properties(kind, number)",  # A custom device's takes its kind too.
}
# Each call by a computed name: the methods that it stands for, and their number of arguments.
COMPUTED = {
    "getattr(process_group, f'{name}_on_calc_stream')": (
        ["send_on_calc_stream", "recv_on_calc_stream"],
        2,
    ),
    "getattr(process_group, name)": (["send", "recv"], 3),
}


def test_short_this_build_has_each_name_and_signature_that_the_package_uses():
    assert paddle.is_compiled_with_cuda()
    own = own_names(SOURCES)
    uses = [Uses(source, own) for source in SOURCES]
    problems = {use: problem for one in uses for use, problem in one.problems.items()}
    expected = {*NOT_IN_THIS_BUILD, *COMPUTED}
    assert {use: problem for use, problem in problems.items() if use not in expected} == {}
    assert expected <= set(problems), "the lists above name something that is no longer needed"
    found = set().union(*(one.found for one in uses))
    assert {"paddle.base.core.CUDAStream.cuda_stream", "paddle.device.Stream.wait_stream"} <= found


def test_short_the_methods_with_computed_names_exist():
    for names, count in COMPUTED.values():
        for name in names:
            method = getattr(paddle.base.core.ProcessGroupNCCL, name)
            assert accepts(method, 1 + count) and not accepts(method, 1), name


@pytest.mark.parametrize(
    "mistake",
    [
        "paddle.device.cuda.get_devices_name()",
        "paddle.device.Event(timing=True)",
        "paddle.base.core.gpu_memory_available(0)",
        "paddle.base.core.CUDAEvent(timing=True)",
        "paddle.device.current_stream().stream_base.raw_stream",
        "paddle.device.Stream().record_event().wait()",
        "self._stream.wait_stream()",
        "tensor.place.gpu_id()",
        "getattr(tensor.place, 'gpu_id')",
        "getattr(group.process_group, name)",
        "group.process_group.send_on_calc_stream(tensor)",
        "something.nccl_comm",
        "flags['FLAGS_use_safe_allocator']",
        "from paddle.device.cuda import memory_info",
    ],
)
def test_short_a_mistake_is_found(mistake):
    assert len(Uses(f"import paddle\n{mistake}").problems) == 1
