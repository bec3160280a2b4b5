"""Lossless changes of weights: what differs from a copy that the receiver holds too.

The copy has a weight's upper 16 bits. Those of fp32 below them always travel as they are.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import CHANGES, CHANGES_TILE
from ..kernels.tasks import Call, Task
from ..paddle_compat import tensors
from . import backends
from . import changes_portable as portable


def new_copy(weights: Tensor) -> Tensor:
    """Of zeros. Its dtype says only that it has 16 bits for each weight."""
    return tensors.zeros(weights.shape[0], paddle.float16, weights)


def tiles_in(weights: Tensor) -> int:
    return -(-weights.shape[0] // CHANGES_TILE)


def whole_sizes(weights: Tensor) -> np.ndarray:
    """Each tile's bytes if it travels as it is, which needs no copy at the receiver."""
    counts = np.minimum(
        weights.shape[0] - CHANGES_TILE * np.arange(tiles_in(weights)), CHANGES_TILE
    )
    return (counts + counts % 2) * weights.element_size()


def payload_bytes(sizes: np.ndarray) -> int:
    return 4 * len(sizes) + int(sizes.sum())


def checksums(values: Sequence[Tensor], all_bits: bool = False) -> Tensor:
    """One int32 for each flat tensor, of its upper 16 bits unless `all_bits`."""
    if not backends.kernels_for(values[0]):
        return paddle.concat([portable.checksum(tensor, all_bits) for tensor in values])
    result, tasks = tensors.zeros(len(values), paddle.int32, values[0]), []
    for number, tensor in enumerate(values):
        task = _task(tensor, out=result.data_ptr() + 4 * number)
        halves = tensors.ELEMENTS[paddle.float16], 1, tensors.nbytes_of(tensor) // 2
        tasks.append(Task(task.address, *halves, *task[4:]) if all_bits else task)
    backends.run(Call("checksum", CHANGES), tasks, result)
    return result


def measure(weights: Sequence[Tensor], copies: Sequence[Tensor]) -> Tensor:
    """Each tile's bytes as int32, through all the tensors."""
    if not backends.kernels_for(weights[0]):
        return paddle.concat(list(map(portable.measure, weights, copies)))
    ends = np.cumsum([0, *map(tiles_in, weights)]).tolist()
    sizes = tensors.zeros(ends[-1], paddle.int32, weights[0])
    tasks = [
        _task(tensor, copy=copy.data_ptr(), out=sizes.data_ptr() + 4 * start)
        for tensor, copy, start in zip(weights, copies, ends)
    ]
    backends.run(Call("measure", CHANGES), tasks, sizes)
    return sizes


def encode(
    weights: Sequence[Tensor],
    copies: Sequence[Tensor],
    layouts: Sequence[np.ndarray],
    payloads: Sequence[Tensor],
) -> None:
    """Fills payloads of zeros, and updates the copies.

    A layout has the start of each tile and the last one's end, by `measure` or `whole_sizes`.
    The layouts are views of one int64 array.
    """
    rows = list(zip(weights, copies, layouts, payloads))
    if not backends.kernels_for(weights[0]):
        for row in rows:
            portable.encode(*row)
        return
    tasks = [
        _task(tensor, payload.data_ptr(), backends.layout_address(layout, tensor), copy.data_ptr())
        for tensor, copy, layout, payload in rows
    ]
    backends.run(Call("encode", CHANGES), tasks, weights[0])


def decode(weights: Sequence[Tensor], payloads: Sequence[Tensor]) -> None:
    """In place."""
    if not backends.kernels_for(weights[0]):
        for tensor, payload in zip(weights, payloads):
            portable.decode(tensor, payload)
        return
    tasks = [_task(tensor, payload.data_ptr()) for tensor, payload in zip(weights, payloads)]
    backends.run(Call("decode", CHANGES), tasks, weights[0])


def _task(tensor: Tensor, payload: int = 0, layout: int = 0, copy: int = 0, out: int = 0) -> Task:
    window = tensor.data_ptr(), tensors.ELEMENTS[tensor.dtype], 1, tensor.shape[0], 0, 0
    return Task(*window, payload, layout, copy, out)


def try_out(device_of: Tensor) -> None:
    """Compiles the kernels now, and keeps a fault in a driver or compiler away from the weights."""
    positions = np.arange(2 * CHANGES_TILE + 5)
    old = (positions * 7).astype(np.uint16)
    new = old + ((positions % 11 - 5) ** 3 * (positions % 3 == 0)).astype(np.uint16)
    owner, receiver, copy = (tensors.to_device(bits, device_of) for bits in (new, old, old))
    sizes = tensors.to_host(measure([owner], [copy]))
    payload = tensors.zeros(payload_bytes(sizes), paddle.uint8, owner)
    encode([owner], [copy], [np.cumsum([0, *sizes], dtype=np.int64)], [payload])
    decode([receiver], [payload])
    is_same = len(set(tensors.to_host(checksums([owner, receiver, copy])).tolist())) == 1
    if not (is_same and np.array_equal(tensors.to_host(receiver).view(np.uint16), new)):
        raise RuntimeError(
            "in a trial on this device, lossless weights arrived wrong. Set `weights: none`, and "
            "please report it."
        )
