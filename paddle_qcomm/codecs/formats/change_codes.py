"""Lossless changes of weights as codes of one width, for devices that run Paddle ops.

The ops work on a batch of slices at once, each padded to whole tiles. They compute on the weights'
16-bit halves as integers, so NaN and -0 are like any other value, and no result overflows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import CHANGES_TILE as TILE
from ...paddle_compat import tensors
from .changes import FAILED_TRIAL, tiles_in

UNCHANGED, WHOLE = 0, 16
"""The widths of a slice without codes: one in which no upper half differs, and one sent as is."""
WIDTHS = UNCHANGED, 2, 4, 8
TEMPORARY_BYTES = 40
"""What the ops hold at a time for each value of a batch, at most."""

_PRIME = 2**31 - 1
_TURNS = 256  # After this many transfers, the checksum's factors repeat.
_CONSTANTS: dict[Hashable, Tensor] = {}


class Plan(NamedTuple):
    """How a slice travels. The ranks agree on it beforehand, so the payload does not hold it."""

    width: int
    """The bits of each weight's code."""
    escapes: int = 0
    """The number of weights whose change has no code."""

    def sections(self, count: int, element_size: int) -> tuple[int, int, int]:
        """The bytes of the codes, of the escapes, and of what travels as it is."""
        if self.width == WHOLE:
            return 0, 0, count * element_size
        codes = tiles_in(count) * TILE * self.width // 8
        return codes, 2 * self.escapes, count * (element_size - 2)

    def nbytes(self, count: int, element_size: int) -> int:
        return max(4, -(-sum(self.sections(count, element_size)) // 4) * 4)


def survey(
    held: Sequence[Tensor],
    weights: Sequence[Tensor],
    copies: Sequence[Tensor],
    turn: int,
    most: int,
) -> tuple[list[int], list[Plan]]:
    """A checksum of the upper halves of each tensor in `held`, and the smallest plan for each in
    `weights`. It waits for the device once.

    Checksums compare only within one `turn`, so what one misses, the next does not. A batch has at
    most `most` values.
    """
    summed, measured = list(_batches(held, most)), list(_batches(weights, most))
    found = [_tile_sums(_pick(held, batch), turn) for batch in summed]
    for batch in measured:
        found += _tile_escapes(_pick(weights, batch), _pick(copies, batch))
    ends = list(accumulate(part.shape[0] for part in found))
    on_host = iter(np.split(tensors.to_host(paddle.concat(found)), ends[:-1]))
    checksums, plans = [0] * len(held), [Plan(WHOLE)] * len(weights)
    for batch in summed:
        starts = _first_tiles(_pick(held, batch))
        places = np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
        factors = _factors(1, 1 << int(places.max()).bit_length())[places]
        sums = np.add.reduceat(next(on_host) % _PRIME * factors % _PRIME, starts[:-1]) % _PRIME
        for number, checksum in zip(batch, sums.tolist()):
            checksums[number] = checksum
    for batch in measured:
        starts = _first_tiles(_pick(weights, batch))
        by_width = np.add.reduceat([next(on_host) for _ in WIDTHS], starts[:-1], axis=1)
        for number, escapes in zip(batch, by_width.T.tolist()):
            plans[number] = _smallest_plan(weights[number], escapes)
    return checksums, plans


def encode(
    weights: Sequence[Tensor],
    copies: Sequence[Tensor],
    plans: Sequence[Plan],
    payloads: Sequence[Tensor],
    most: int,
) -> None:
    """Fills payloads of zeros, and updates the copies."""
    for batch in _batches(weights, most, plans):
        _encode_batch(*(_pick(items, batch) for items in (weights, copies, plans, payloads)))


def decode(
    weights: Sequence[Tensor], plans: Sequence[Plan], payloads: Sequence[Tensor], most: int
) -> None:
    """Applies each payload's changes to its weights, in place."""
    for batch in _batches(weights, most, plans):
        _decode_batch(*(_pick(items, batch) for items in (weights, plans, payloads)))


def check_round_trip(device_of: Tensor) -> None:
    """Keeps ops that are not exact on this device away from the weights."""
    old = np.arange(-(1 << 15), 1 << 15, 15)  # It has NaNs and subnormal values of each dtype.
    places = np.arange(len(old))
    for dtype, reach in [(np.uint16, 1), (np.float16, 7), (np.float32, 127), (np.uint16, 999)]:
        new = np.where(places % 50, old + places % (2 * reach + 1) - reach, ~old)
        lower = [places * 15] if dtype == np.float32 else []
        bits = [np.stack([*lower, one], 1).astype(np.int16).ravel() for one in (new, old)]
        owner, receiver = (tensors.to_device(one.view(dtype), device_of) for one in bits)
        copy = tensors.to_device(old.astype(np.int16).view(np.float16), device_of)
        before, plans = survey([receiver, copy], [owner], [copy], 0, TILE)
        nbytes = plans[0].nbytes(len(old), owner.element_size())
        payloads = [tensors.zeros(nbytes, paddle.uint8, owner)]
        encode([owner], [copy], plans, payloads, TILE)
        decode([receiver], plans, payloads, TILE)
        sums = np.pad(new.astype(np.int16), (0, -len(new) % TILE)).reshape(-1, TILE)
        is_right = tensors.to_host(_tile_sums([copy], 0)) == sums @ _factors(0, TILE)
        has_arrived = tensors.to_host(receiver).tobytes() == bits[0].tobytes()
        if not (has_arrived and is_right.all() and before[0] == before[1]):
            raise RuntimeError(FAILED_TRIAL)


def _smallest_plan(weights: Tensor, escapes: Sequence[int]) -> Plan:
    unchanged, *coded = map(Plan, WIDTHS, escapes)
    if not unchanged.escapes:
        return unchanged
    count, size = weights.shape[0], weights.element_size()
    return min([Plan(WHOLE), *coded], key=lambda plan: plan.nbytes(count, size))


def _tile_sums(values: Sequence[Tensor], turn: int) -> Tensor:
    """Each tile's upper halves, times a factor for each place, summed. That stays below 2**57."""
    factors = _constant("factors", lambda: _factors(0, TILE + _TURNS), values[0])
    factors = tensors.narrow(factors, turn % _TURNS, turn % _TURNS + TILE)
    upper = _halves(values, paddle.int64)[-1]
    return paddle.sum(paddle.multiply(upper.reshape([-1, TILE]), factors), axis=1)


def _tile_escapes(weights: Sequence[Tensor], copies: Sequence[Tensor]) -> list[Tensor]:
    """For each of `WIDTHS`, how many changes in each tile lie beyond its codes."""
    # An XPU has no abs for integers, and fp32 holds these exactly.
    sizes = paddle.subtract(*(_halves(one, paddle.float32)[-1] for one in (weights, copies)))
    sizes = paddle.abs(sizes).reshape([-1, TILE])
    limits = [tensors.scalar(float(_reach(width)), sizes) for width in WIDTHS]
    return [paddle.sum(paddle.greater_than(sizes, limit), axis=1) for limit in limits]


def _encode_batch(
    weights: Sequence[Tensor],
    copies: Sequence[Tensor],
    plans: Sequence[Plan],
    payloads: Sequence[Tensor],
) -> None:
    width, size = plans[0].width, weights[0].element_size()
    codes, escapes, rest = _sections(weights, plans, payloads)
    starts = [TILE * first for first in _first_tiles(weights)]
    if width == WHOLE:
        _spread(_bytes(_joined(weights)), rest, [size * start for start in starts])
    elif width == UNCHANGED and size == 2:
        return
    *lower, upper = _halves(weights, paddle.int32)
    if lower and width != WHOLE:
        _spread(_bytes(paddle.cast(lower.pop(), paddle.int16)), rest, [2 * at for at in starts])
    if width not in (UNCHANGED, WHOLE):
        packed, is_escape = _packed_codes(upper, copies, width)
        _spread(packed, codes, [start * width // 8 for start in starts])
        # Other weights add a zero to the escape before them. Place 0 is for those with none.
        firsts = list(accumulate((plan.escapes for plan in plans), initial=1))
        found = tensors.zeros(firsts[-1], paddle.int32, upper)
        places = paddle.cumsum(is_escape, 0, "int32").reshape([-1, 1])
        found = paddle.scatter_nd_add(found, places, paddle.multiply(upper, is_escape))
        _spread(_bytes(paddle.cast(found, paddle.int16)), escapes, [2 * at for at in firsts])
    _spread(tensors.viewed_as(paddle.cast(upper, paddle.int16), copies[0].dtype), copies, starts)


def _packed_codes(upper: Tensor, copies: Sequence[Tensor], width: int) -> tuple[Tensor, Tensor]:
    """The codes' bytes, and an int32 for each weight that is 1 for an escape."""
    escape, reach, minus_one = (tensors.scalar(n, upper) for n in (2**width - 1, _reach(width), -1))
    codes = paddle.add(paddle.subtract(upper, _halves(copies, paddle.int32)[0]), reach)
    # Changes beyond either end become -1 or the escape, which are the same in `width` bits.
    codes = paddle.minimum(paddle.maximum(codes, minus_one), escape)
    base = tensors.scalar(2**width, upper)
    codes = paddle.remainder(paddle.add(codes, base), base)
    is_escape = paddle.cast(paddle.equal(codes, escape), paddle.int32)
    codes = paddle.multiply(
        codes.reshape([-1, 8 // width, TILE * width // 8]), _powers(width, upper)
    )
    return paddle.cast(paddle.sum(codes, 1, "int32"), paddle.uint8).reshape([-1]), is_escape


def _decode_batch(
    weights: Sequence[Tensor], plans: Sequence[Plan], payloads: Sequence[Tensor]
) -> None:
    width, size, dtype = plans[0].width, weights[0].element_size(), weights[0].dtype
    codes, escapes, rest = _sections(weights, plans, payloads)
    if width == WHOLE:
        whole = tensors.viewed_as(paddle.concat(rest), dtype)
        return _spread(whole, weights, [0, *accumulate(one.shape[0] for one in weights)])
    if width == UNCHANGED and size == 2:
        return None
    upper = _halves(weights, paddle.int32)[-1]
    if width != UNCHANGED:
        upper = _changed(upper, codes, escapes, width)
    halves = paddle.cast(upper, paddle.int16)
    if size == 4:  # Only bytes can become a wider dtype in every release of Paddle.
        halves = _bytes(paddle.stack([_int16(_joined(rest, 2 * TILE)), halves], axis=1))
    starts = [TILE * first for first in _first_tiles(weights)]
    return _spread(tensors.viewed_as(halves, dtype).reshape([-1]), weights, starts)


def _changed(
    upper: Tensor, packed: Sequence[Tensor], escapes: Sequence[Tensor], width: int
) -> Tensor:
    """The new upper halves, from the old ones."""
    base, escape, reach = (
        tensors.scalar(n, upper) for n in (2**width, 2**width - 1, _reach(width))
    )
    codes = paddle.cast(paddle.concat(packed), paddle.int32).reshape([-1, 1, TILE * width // 8])
    codes = paddle.remainder(paddle.floor_divide(codes, _powers(width, upper)), base).reshape([-1])
    is_escape = paddle.equal(codes, escape)
    upper = paddle.subtract(paddle.add(upper, codes), reach)
    # An escape's number counts from 1, and the weights before the first read a place of their own.
    parts = [tensors.zeros(2, paddle.uint8, upper), *(part for part in escapes if part is not None)]
    found = paddle.cast(_int16(paddle.concat(parts)), paddle.int32)
    places = paddle.cumsum(paddle.cast(is_escape, paddle.int32), 0, "int32")
    return paddle.where(is_escape, paddle.gather(found, places), upper)


def _batches(
    values: Sequence[Tensor], most: int, plans: Sequence[Plan] = ()
) -> Iterator[list[int]]:
    """The numbers of tensors with one dtype and width: one, or as many as have `most` values."""
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for number, (tensor, plan) in enumerate(zip(values, plans or repeat(Plan(WHOLE)))):
        key, count = (tensor.dtype, plan.width), TILE * tiles_in(tensor.shape[0])
        batch, total = filling.get(key, ([], 0))
        if batch and total + count > most:
            yield batch
            batch, total = [], 0
        batch.append(number)
        filling[key] = batch, total + count
    yield from (batch for batch, _ in filling.values())


def _pick(items: Sequence[Any], numbers: Sequence[int]) -> list[Any]:
    return [items[number] for number in numbers]


def _sections(
    weights: Sequence[Tensor], plans: Sequence[Plan], payloads: Sequence[Tensor]
) -> tuple[list[Any], list[Any], list[Any]]:
    """Views of the payloads' three sections, with None for an empty one."""
    found: tuple[list[Any], list[Any], list[Any]] = [], [], []
    for tensor, plan, payload in zip(weights, plans, payloads):
        sizes = plan.sections(tensor.shape[0], tensor.element_size())
        for views, size, end in zip(found, sizes, accumulate(sizes)):
            views.append(tensors.narrow(payload, end - size, end) if size else None)
    return found


def _first_tiles(values: Sequence[Tensor], tile: int = TILE) -> list[int]:
    """Each tensor's first tile in a batch, and then the batch's end."""
    return list(accumulate((-(-tensor.shape[0] // tile) for tensor in values), initial=0))


def _joined(values: Sequence[Tensor], tile: int = TILE) -> Tensor:
    """A copy of the tensors, each padded with zeros to whole tiles."""
    *starts, end = (tile * first for first in _first_tiles(values, tile))
    return paddle.concat(tensors.with_zeros_between(values, starts, end))


def _spread(source: Tensor, targets: Sequence[Tensor | None], starts: Sequence[int]) -> None:
    for target, start in zip(targets, starts):
        if target is not None:
            tensors.copy_into(target, tensors.narrow(source, start, start + target.shape[0]))


def _halves(values: Sequence[Tensor], dtype: Any) -> list[Tensor]:
    """The joined weights' lower halves if they have any, and their upper halves, as signed."""
    halves = paddle.cast(tensors.viewed_as(_joined(values), paddle.int16), dtype)
    if values[0].element_size() == 2:
        return [halves]
    pairs = halves.reshape([-1, 2])  # On a custom device, `split` may copy row by row.
    return [tensors.dense(paddle.slice(pairs, [1], [at], [at + 1])).reshape([-1]) for at in (0, 1)]


def _bytes(values: Tensor) -> Tensor:
    return tensors.viewed_as(values, paddle.uint8)


def _int16(octets: Tensor) -> Tensor:
    return tensors.viewed_as(tensors.viewed_as(octets, paddle.float16), paddle.int16)


def _reach(width: int) -> int:
    """The largest change that has a code."""
    return (1 << width) // 2 - 1 if width else 0


def _powers(width: int, device_of: Tensor) -> Tensor:
    """What each of a byte's codes is multiplied by, as a column."""
    return _constant(width, lambda: 1 << np.arange(0, 8, width, np.int32)[:, None], device_of)


def _constant(key: Hashable, make: Callable[[], np.ndarray], device_of: Tensor) -> Tensor:
    if (slot := (key, str(device_of.place))) not in _CONSTANTS:
        _CONSTANTS[slot] = tensors.to_device(make(), device_of)
    return _CONSTANTS[slot]


@cache
def _factors(seed: int, count: int) -> np.ndarray:
    """The start of a sequence that is the same in every release of NumPy. None is 0 modulo the
    prime, so one changed weight always changes the checksum."""
    return np.random.RandomState(seed).randint(1, _PRIME, count, np.int64)
