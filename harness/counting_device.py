"""One GPU of a large job, whose kernels and collectives are counted and never run.

It replaces only what lies below the package: memory, streams, launches and `paddle.distributed`.
"""

from __future__ import annotations

import ctypes
import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_qcomm.codecs import backends
from paddle_qcomm.codecs.formats import changes
from paddle_qcomm.collectives import background, hierarchy
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression.protection import protection
from paddle_qcomm.kernels.cuda.source import launches
from paddle_qcomm.kernels.tasks import Call, Task
from paddle_qcomm.paddle_compat import tensors

_COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "alltoall_single",
)
_DEVICE_BYTES = 80 << 30
_ARENA_BYTES, _REAL_BYTES = 4 << 30, 1 << 18
_NUMPY = {paddle.uint8: "u1", paddle.float32: "f4", paddle.float16: "f2", paddle.bfloat16: "u2"}
_as_numpy = tensors.as_numpy
_TILE_BYTES = 284
"""Of 2,048 lossless weights at a learning rate of 1e-5."""


class Group:
    """Of which this process is the first rank."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks, self.nranks, self.rank, self.backend = list(ranks), len(ranks), 0, "nccl"


class CountingDevice:
    """With `is_fused`, tensors may be of any size: the large ones share memory that is never used.

    Without it, codecs run as real Paddle ops on the CPU.
    """

    def __init__(self, hosts: int, ranks_per_host: int, is_fused: bool, spare: int) -> None:
        """`spare` are the bytes that are still free at the job's peak."""
        self._spare = spare
        self.counts: Counter[str] = Counter()
        self._is_fused, self._is_busy, self._has_measured = is_fused, False, False
        ranks = np.arange(hosts * ranks_per_host).reshape(hosts, -1)
        self._members, self.world = ranks.tolist(), Group(ranks.ravel().tolist())
        self.settle(self.world)
        arena = mmap.mmap(-1, _ARENA_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._buffers: dict[tuple[int, Any], Tensor] = {}
        self._last_joined: list[int] = []
        """The lengths of the parts of the last concatenation."""
        self._arenas = {
            dtype: tensors.from_numpy(np.frombuffer(arena, name)) for dtype, name in _NUMPY.items()
        }

    def tensor(self, count: int, dtype: Any) -> Tensor:
        if self._is_fused and dtype in self._arenas and count > _REAL_BYTES:
            return tensors.narrow(self._arenas[dtype], 0, count)
        return paddle._C_ops.full([count], 0, dtype, paddle.CPUPlace())

    def note_work(self) -> None:
        """The device has something to do, so the next wait for it is a real one."""
        self._is_busy = True

    @contextmanager
    def installed(self) -> Iterator[None]:
        event = SimpleNamespace(record=_nothing, synchronize=self._wait, elapsed_time=lambda _: 1.0)
        stream = SimpleNamespace(
            wait_stream=_nothing, wait_event=_nothing, record_event=lambda: event,
            synchronize=self._wait,
        )  # fmt: skip
        replacements: list[tuple[Any, dict[str, Any]]] = [
            (dist.stream, dict.fromkeys(_COLLECTIVES, self._collective)),
            (paddle, {"get_device": lambda: "gpu:0"}),
            (paddle.base.core, {"CUDAEvent": event}),
            (paddle.device, {"Stream": lambda: stream, "current_stream": lambda: stream}),
            (paddle.device, {"Event": lambda **_: event, "synchronize": self._wait}),
            (paddle.device, {"stream_guard": lambda _: nullcontext()}),
            (tensors, {"runs_on_numba": lambda _: False, "_finish_gpu_stream": self._wait}),
            (hierarchy, {"subgroup": self._subgroup}),
            (background, {"subgroup": self._subgroup}),
            (changes, {"check_round_trip": _nothing}),
            # Only steady steps are counted, and these gradients have no values to measure.
            (protection, {"estimate": lambda *_: protection.Estimate([0.01, 0.001], 1.0)}),
        ]
        if self._is_fused:
            replacements += [
                (
                    backends,
                    {"cuda_device": lambda _: 0, "_load_cuda": lambda _: (self._launch, "")},
                ),
                (backends, {"layout_address": self._layout_address()}),
                (tensors, {"empty": self._empty, "zeros": self._zeros, "copy_into": self._op}),
                (tensors, {"all_finite": self._all_finite, "as_numpy": self._to_be_zeroed}),
                (Tensor, {"scale_": lambda tensor, _: self._op(tensor)}),
                (paddle, {"concat": self._concat}),
            ]
        memory: dict[str, Any] = {
            "gpu_memory_available": lambda: _DEVICE_BYTES,
            "device_memory_stat_current_value": lambda *_: 0,
            "device_memory_stat_peak_value": lambda *_: _DEVICE_BYTES - self._spare,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(paddle.base.core, create=True, **memory))
            for owner, attributes in replacements:
                stack.enter_context(patch.multiple(owner, **attributes))
            yield

    def settle(self, group: Group) -> Transport:
        """What the ranks would find out at the start."""
        transport = Transport(group)
        agreed = transport.agreed
        agreed.has_same_kernels, agreed.ranks_by_host = True, self._members
        agreed.methods = dict.fromkeys(
            ["all-to-all", "uneven all-to-all", "reduce-scatter"], "native"
        )
        return transport

    def _subgroup(self, parent: Transport, members: Sequence[int], inline: bool = False) -> Any:
        if len(members) < 2:
            return None
        made = self.settle(Group(members))
        made.is_inline = made.agreed.is_inline = inline or parent.is_inline
        return made

    def _collective(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.counts["calls"] += 1
        self.note_work()
        is_sum = "op" in kwargs and kwargs["op"] == dist.ReduceOp.SUM
        if is_sum and tensor.dtype == paddle.float32 and tensor.ndim == 2:
            # The protection's errors and limits, which the ranks average. All have the same.
            _as_numpy(tensor)[:] *= kwargs["group"].nranks
        if self._has_measured and "op" in kwargs:
            # The checksums and their inverses come before the sizes of the owners' weight payloads.
            _, _, sizes, *_ = np.split(_as_numpy(tensor), np.cumsum(self._last_joined))
            self._has_measured = False
            others = (
                np.random.default_rng(0).uniform(0.8, 1.2, len(sizes)) * sizes[sizes > 0].mean()
            )
            sizes[sizes == 0] = others[sizes == 0] // 4 * 4
        return SimpleNamespace(wait=_nothing)

    def _launch(self, call: Call, tasks: Sequence[Task]) -> None:
        self.counts["launches"] += len(list(launches(call, tasks)))
        self.counts[f"in {call.format}"] += 1
        self.note_work()
        if call.kernel == "measure":
            self._has_measured = True
            for task in tasks:
                sizes = (ctypes.c_int32 * -(-task.width // 2048)).from_address(task.out)
                np.ctypeslib.as_array(sizes).fill(_TILE_BYTES)
                ctypes.c_int32.from_address(task.payload).value += len(sizes) * (4 + _TILE_BYTES)

    def _layout_address(self) -> Any:
        """As on a GPU, a new layout is copied to the device."""
        last: list[Any] = [None]

        def address(layout: np.ndarray | None, device_of: Tensor) -> int:
            if (
                layout is not None
                and (whole := layout.base) is not last[0]
                and layout is not last[0]
            ):
                last[0] = layout if whole is None else whole
                self._wait()
            return 0

        return address

    def _wait(self, *_: Any) -> None:
        self.counts["waits"] += self._is_busy
        self._is_busy = False

    def _op(self, target: Tensor, *_: Any) -> Tensor:
        self.counts["launches"] += 1
        self.note_work()
        return target

    def _empty(self, count: int, dtype: Any, device_of: Tensor) -> Tensor:
        paddle._C_ops.empty([1], dtype, device_of.place)  # For what a call to it costs.
        if dtype not in self._arenas:
            return self.tensor(count, dtype)
        if (key := (count, dtype)) not in self._buffers:
            self._buffers[key] = tensors.narrow(self._arenas[dtype], 0, count)
        return self._buffers[key]

    def _zeros(self, count: int, dtype: Any, device_of: Tensor) -> Tensor:
        return self._op(self._empty(count, dtype, device_of))

    def _concat(self, parts: Sequence[Tensor]) -> Tensor:
        self._last_joined = [part.shape[0] for part in parts]
        if (count := sum(self._last_joined)) <= _REAL_BYTES:
            return self._op(paddle._C_ops.concat(parts, 0))
        return self._op(self._empty(count, parts[0].dtype, parts[0]))

    def _to_be_zeroed(self, tensor: Tensor) -> np.ndarray:
        """The package zeroes a CPU tensor through NumPy, where it would launch a kernel."""
        self._op(tensor)
        return np.empty(0)

    def _all_finite(self, tensor: Tensor) -> Tensor:
        self.counts["launches"] += 3
        return self.tensor(4, paddle.float32).sum() * 0.0 < 1


def _nothing(*_: Any) -> None:
    pass
