"""Lossless changes of weights: what differs from a copy that the receiver holds too.

The copy has a weight's upper 16 bits. Those of fp32 below them always travel as they are.
This is the kernels' format. Devices without kernels send that of `change_codes.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import CHANGES, CHANGES_TILE, FP16
from ...kernels.tasks import Call, TaskTable
from ...paddle_compat import tensors
from .. import backends
from ..views import first_tensor, views_of
from . import changes_portable as portable

COPY_BYTES = 2
"""The bytes that the copy takes for each weight."""
FAILED_TRIAL = (
    "in a trial on this device, lossless weights arrived wrong. Set `weights: none`, and "
    "please report it."
)


def new_copy(weights: Tensor) -> Tensor:
    """A copy that starts as zeros. Its dtype says only that it has 16 bits for each weight."""
    return tensors.zeros(weights.shape[0], paddle.float16, weights)


def tiles_in(count: int) -> int:
    return -(-count // CHANGES_TILE)


def whole_sizes(count: int, element_size: int) -> np.ndarray:
    """Each tile's bytes if it travels as it is, which needs no copy at the receiver."""
    counts = np.minimum(count - CHANGES_TILE * np.arange(tiles_in(count)), CHANGES_TILE)
    return (counts + counts % 2) * element_size


def payload_bytes(sizes: np.ndarray) -> int:
    return 4 * len(sizes) + int(sizes.sum())


def checksums(values: Sequence[Tensor], all_bits: bool = False) -> Tensor:
    """An int32 checksum of each flat tensor: of its upper 16 bits, unless `all_bits`."""
    if not backends.kernels_for(device_of := first_tensor(values)):
        return paddle.concat([portable.checksum(tensor, all_bits) for tensor in values])
    result = tensors.zeros(len(values), paddle.int32, device_of)
    outs = result.data_ptr() + 4 * np.arange(len(values))
    backends.run(Call("checksum", CHANGES), _tasks(values, as_halves=all_bits, out=outs), result)
    return result


def measure(
    weights: Sequence[Tensor], copies: Sequence[Tensor], totals: Sequence[Tensor] = ()
) -> Tensor:
    """Each tile's bytes as int32, through all the tensors.

    With kernels, it adds each tensor's `payload_bytes` to the one int32 that it has in `totals`.
    """
    if not backends.kernels_for(device_of := first_tensor(weights)):
        assert not totals
        return paddle.concat(list(map(portable.measure, weights, copies)))
    *starts, end = accumulate((tiles_in(copy.shape[0]) for copy in copies), initial=0)
    sizes = tensors.zeros(end, paddle.int32, device_of)
    outs, sums = sizes.data_ptr() + 4 * np.array(starts), _addresses(totals) if totals else 0
    tasks = _tasks(weights, payload=sums, residual=_addresses(copies), out=outs)
    backends.run(Call("measure", CHANGES), tasks, sizes)
    return sizes


def upload(layout: np.ndarray, device_of: Tensor) -> None:
    """Copies a layout to the device for `encode`. That waits, so do it while nothing is queued."""
    backends.layout_address(layout, device_of)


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
    if not backends.kernels_for(device_of := first_tensor(weights)):
        for row in zip(weights, copies, layouts, payloads):
            portable.encode(*row)
        return
    starts = [backends.layout_address(layout, device_of) for layout in layouts]
    tasks = _tasks(
        weights, payload=_addresses(payloads), layout=starts, residual=_addresses(copies)
    )
    backends.run(Call("encode", CHANGES), tasks, device_of)


def decode(weights: Sequence[Tensor], payloads: Sequence[Tensor]) -> None:
    """Applies each payload's changes to its weights, in place."""
    if not backends.kernels_for(device_of := first_tensor(weights)):
        for tensor, payload in zip(weights, payloads):
            portable.decode(tensor, payload)
        return
    backends.run(Call("decode", CHANGES), _tasks(weights, payload=_addresses(payloads)), device_of)


def _addresses(values: Sequence[Tensor]) -> np.ndarray:
    return views_of(values).memory_table()[0]


def _tasks(weights: Sequence[Tensor], as_halves: bool = False, **addresses: Any) -> TaskTable:
    """One kernel task for each tensor of weights. A task's `residual` is the tensor's copy."""
    address, element, size, width = views_of(weights).memory_table()
    if as_halves:
        element, width = np.full_like(element, FP16), width * size // 2
    window = {"address": address, "element": element, "rows": 1, "width": width}
    return TaskTable.of_columns(len(address), **window, **addresses)


def check_round_trip(device_of: Tensor) -> None:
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
        raise RuntimeError(FAILED_TRIAL)
