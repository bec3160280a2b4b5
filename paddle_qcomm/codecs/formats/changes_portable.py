"""The reference for the kernels of `changes.py`: Paddle ops on int32, with a row for each tile.

Only `checksum` runs in training, for quantized weights on a device without kernels.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import CHANGES_TILE, HASH_FACTORS
from ...paddle_compat import tensors
from .blocks import as_blocks

_BYTE_ESCAPE = 14


class _Section(NamedTuple):
    """One section of each tile's payload: those `values` whose `is_present` is 1, in order."""

    values: Tensor
    is_present: Tensor


def checksum(weights: Tensor, all_bits: bool) -> Tensor:
    halves = _halves(weights)
    halves = (halves.reshape([-1]) if all_bits else halves[:, -1]).astype("int64")
    position, *factors, modulus = (_ints([n], halves, np.int64) for n in (*HASH_FACTORS, 1 << 32))
    mixed = (halves + _ints(np.arange(halves.shape[0]), halves, np.int64) * position) % modulus
    for factor in factors:
        mixed = mixed * factor % modulus
        mixed = paddle.bitwise_xor(mixed, mixed // (1 << 15))
    return (mixed.sum(keepdim=True) % modulus).astype("int32")


def measure(weights: Tensor, copy: Tensor) -> Tensor:
    head, codes, escapes = (_count(part.is_present) for part in _sections(weights, copy))
    coded = _padded(head) + _padded((codes + 1) // 2) + _padded(escapes)
    raw = _padded(2 * _count(_is_weight(weights)))
    return (paddle.minimum(coded, raw) + raw * (weights.element_size() // 4)).reshape([-1])


def encode(weights: Tensor, copy: Tensor, layout: np.ndarray, payload: Tensor) -> None:
    ends = (layout[1:] - layout[0]).astype("<u4")
    starts, is_whole, lower_starts = _tile_starts(weights, _ints(ends, weights))
    index = np.concatenate([ends.view(np.uint8), np.zeros(payload.shape[0] - ends.nbytes)])
    octets, is_coded, halves = _ints(index, weights), 1 - is_whole, _halves(weights)

    def put(octets: Tensor, places: Tensor, values: Tensor, is_present: Tensor) -> Tensor:
        places, values = (places * is_present).reshape([-1, 1]), (values * is_present).reshape([-1])
        return paddle.scatter_nd_add(octets, places, values)

    for half, first, is_used in [(-1, starts, is_whole), (0, lower_starts, 1)][: halves.shape[1]]:
        has = _each_twice(_is_weight(weights)) * is_used
        places = first + _count_before(has)
        octets = put(octets, places, _digits(_in_tiles(halves[:, half]), 256, 2), has)
    for (values, has), per_byte in zip(_sections(weights, copy), (1, 2, 1)):
        numbers = _count_before(has)
        shifted = values * (numbers % per_byte * 15 + 1)
        octets = put(octets, starts + numbers // per_byte, shifted, has * is_coded)
        starts = starts + _padded((_count(has) + per_byte - 1) // per_byte)
    tensors.copy_into(payload, octets.astype("uint8"))
    _store(copy, halves[:, -1:])


def decode(weights: Tensor, payload: Tensor) -> None:
    octets, is_weight = payload.astype("int32"), _is_weight(weights)
    tiles, count = is_weight.shape[0], weights.shape[0]
    ends = _from_digits(octets[: 4 * tiles].reshape([1, -1]), 256, 4)
    starts, is_whole, lower_starts = _tile_starts(weights, ends)

    def take(places: Tensor, is_present: Tensor) -> Tensor:
        found = paddle.gather(octets, (places * is_present).reshape([-1]))
        return found.reshape(is_present.shape) * is_present

    def halves_at(first: Tensor, is_used: Tensor | int) -> Tensor:
        has = _each_twice(is_weight) * is_used
        return _from_digits(take(first + _count_before(has), has), 256, 2)

    upper, has = halves_at(starts, is_whole), paddle.tile(1 - is_whole, [1, 4])
    for has_pairs in (True, False, False):  # The runs' bits, the groups' bits, and the groups.
        found, starts = take(starts + _count_before(has), has), starts + _count(has)
        has = _each_twice(_digits(found, 2, 8)) if has_pairs else _digits(found, 2, 8)
    symbols, starts = _digits(found, 4, 4), _padded(starts)
    is_wide = symbols // 3
    numbers = _count_before(is_wide)
    codes = take(starts + numbers // 2, is_wide) // (numbers % 2 * 15 + 1) % 16
    nbytes = (codes - (_BYTE_ESCAPE - 1)).clip(min=0)
    has = _escape_mask(nbytes)
    starts = starts + _padded((_count(is_wide) + 1) // 2)
    escaped = _from_digits(take(starts + _count_before(has), has), 256, 2)
    escaped = escaped - nbytes % 2 * _flag(escaped > 127) * 256
    short = (codes - 8 + 3 * _flag(codes > 6)) * is_wide * _flag(nbytes == 0)
    change = symbols % 2 - symbols // 2 + short + escaped
    old = _in_tiles(_halves(weights)[:, -1])
    columns = [upper + (old + change + 65536) % 65536 * (1 - is_whole)]
    if weights.element_size() == 4:
        columns.insert(0, halves_at(lower_starts, 1))
    _store(weights, paddle.stack([column.reshape([-1])[:count] for column in columns], axis=1))


def _sections(weights: Tensor, copy: Tensor) -> list[_Section]:
    """The bits and groups, the 4-bit codes, and the escaped bytes."""
    wrapped = _in_tiles(_halves(weights)[:, -1] - _halves(copy)[:, 0] + 65536) % 65536
    change = wrapped - 65536 * _flag(wrapped > 32767)
    is_wide = _flag(change.abs() > 1)
    groups = _from_digits(3 * is_wide + _flag(change == 1) + 2 * _flag(change == -1), 4, 4)
    group_bits = _from_digits(_flag(groups > 0), 2, 8)
    has_run = _flag(_from_digits(group_bits, 1, 2) > 0)
    run_bits = _from_digits(has_run, 2, 8)
    head = [run_bits, group_bits, groups]
    is_in_head = [run_bits * 0 + 1, _each_twice(has_run), _flag(groups > 0)]
    nbytes = _flag(change.abs() > 8) + _flag(change > 127) + _flag(change < -128)
    codes = paddle.where(
        nbytes > 0, nbytes + (_BYTE_ESCAPE - 1), change + 8 - 3 * _flag(change > 0)
    )
    return [
        _Section(paddle.concat(head, axis=1), paddle.concat(is_in_head, axis=1)),
        _Section(codes, is_wide),
        _Section(_digits(wrapped, 256, 2), _escape_mask(nbytes)),
    ]


def _tile_starts(weights: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each tile: its start, whether it travels whole, and the start of fp32's lower halves."""
    raw, ends = _padded(2 * _count(_is_weight(weights))), ends.reshape([-1])
    starts = paddle.concat([_ints([0], ends), ends])[: ends.shape[0]].reshape([-1, 1])
    coded = ends.reshape([-1, 1]) - starts - raw * (weights.element_size() // 4)
    starts = starts + 4 * ends.shape[0]
    return starts, _flag(coded == raw), starts + coded


def _halves(weights: Tensor) -> Tensor:
    """The weights' 16-bit halves, in one row for each weight, with the upper half last."""
    octets = tensors.reinterpret(weights, paddle.uint8).astype("int32")
    return _from_digits(octets.reshape([weights.shape[0], -1]), 256, 2)


def _store(target: Tensor, halves: Tensor) -> None:
    octets = _digits(halves, 256, 2).astype("uint8").reshape([-1])
    tensors.copy_into(target, tensors.reinterpret(octets, target.dtype))


def _is_weight(weights: Tensor) -> Tensor:
    return _in_tiles(tensors.zeros(weights.shape[0], paddle.int32, weights) + 1)


def _in_tiles(values: Tensor) -> Tensor:
    return as_blocks(tensors.dense(values), CHANGES_TILE)


def _digits(values: Tensor, base: int, digits: int) -> Tensor:
    """Each value's digits, the lowest first."""
    powers = _ints(base ** np.arange(digits), values)
    return (values.unsqueeze(2) // powers % base).reshape([values.shape[0], -1])


def _from_digits(values: Tensor, base: int, digits: int) -> Tensor:
    terms = values.reshape([values.shape[0], -1, digits]) * _ints(base ** np.arange(digits), values)
    return terms.sum(axis=2).astype("int32")


def _escape_mask(nbytes: Tensor) -> Tensor:
    return _digits(nbytes + nbytes // 2, 2, 2)


def _each_twice(flags: Tensor) -> Tensor:
    return _digits(flags * 3, 2, 2)


def _count_before(flags: Tensor) -> Tensor:
    return flags.cumsum(axis=1).astype("int32") - flags


def _count(flags: Tensor) -> Tensor:
    return flags.sum(axis=1, keepdim=True).astype("int32")


def _padded(nbytes: Tensor) -> Tensor:
    return (nbytes + 3) // 4 * 4


def _flag(condition: Tensor) -> Tensor:
    return condition.astype("int32")


def _ints(values: object, device_of: Tensor, dtype: type = np.int32) -> Tensor:
    return tensors.to_device(np.asarray(values).astype(dtype), device_of)
