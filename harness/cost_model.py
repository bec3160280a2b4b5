"""Predicts a step of the usual job: bf16 weights, sharded in stage 1 with `split_param`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

# Paddle's buffers hold 256 MiB of bf16 weights by default.
BUFFER_VALUES = 128 << 20
WEIGHT_BYTES = 2
OPS_BYTES = {"checksum": 38, "measure": 64, "encode": 135, "decode": 94}
"""What each pass of lossless weights reads and writes for a weight, as Paddle ops."""


@dataclass(frozen=True)
class Fleet:
    """What a fleet's ranks cost. A collective's figure is seconds for each byte that one sends."""

    peers: int
    """The hosts, or the ranks, between which gradients travel compressed."""
    shares: int
    """The ranks of a host that share its link. 1 if they do not first sum inside it."""
    reduce_scatter: float
    all_gather: float
    all_to_all: float
    """The cost of an all-to-all between the peers, while all ranks send."""
    inside: float
    """The cost of a reduce-scatter inside a host."""
    memory: float
    """Seconds for each byte that a kernel reads or writes."""
    gradient_buffer: float
    """Seconds that the host spends on a buffer, whatever its size."""
    weight_buffer: float
    has_kernels: bool = True

    @property
    def ranks(self) -> int:
        return self.peers * self.shares


class CodecCost(NamedTuple):
    bits: float
    seconds: float
    """The time to encode a value, and to add it on its owner."""


class Sync(NamedTuple):
    """The seconds that a step spends on each part of its sync."""

    gradients: float
    weights: float
    host: float = 0.0
    """qcomm's time on the host. Paddle's own is a part of the computation, and is taken to stay."""

    @property
    def seconds(self) -> float:
        return sum(self)


def stock_sync(fleet: Fleet, params: float, gradient_bytes: int) -> Sync:
    sent = params * _share_sent(fleet.ranks)
    return Sync(
        sent * gradient_bytes * fleet.reduce_scatter, sent * WEIGHT_BYTES * fleet.all_gather
    )


def compressed_sync(
    fleet: Fleet, params: float, gradient_bytes: int, codec: CodecCost, lossless_bits: float | None
) -> Sync:
    """Predict a step's sync with qcomm. Without `lossless_bits`, weights travel as in stock.

    A device could hide a part of the host's time. The model counts all of it.
    """
    buffers = math.ceil(params / BUFFER_VALUES)
    gradients = _gradient_seconds(fleet, params, gradient_bytes, codec)
    if lossless_bits is None:
        weights = stock_sync(fleet, params, gradient_bytes).weights
        return Sync(gradients, weights, buffers * fleet.gradient_buffer)
    host = buffers * (fleet.gradient_buffer + fleet.weight_buffer)
    return Sync(gradients, _lossless_seconds(fleet, params, lossless_bits), host)


def _gradient_seconds(fleet: Fleet, params: float, gradient_bytes: int, codec: CodecCost) -> float:
    # The link carries one bucket while the ranks work on the next, so the slower one counts.
    share, nbytes = params / fleet.shares, params * gradient_bytes
    link = share * codec.bits / 8 * _share_sent(fleet.peers) * fleet.all_to_all
    work = share * codec.seconds
    if fleet.shares > 1:  # Gradients are copied into the shares' order, and then summed.
        work += nbytes * (2 * fleet.memory + _share_sent(fleet.shares) * fleet.inside)
    return max(link, work)


def _lossless_seconds(fleet: Fleet, params: float, bits: float) -> float:
    # Ranks compare checksums before anything travels, and then decode beside the link.
    one_pass = params * WEIGHT_BYTES * fleet.memory
    link = params * bits / 8 * _share_sent(fleet.ranks) * fleet.all_gather
    if not fleet.has_kernels:  # An XPU's collectives share the compute stream, so nothing overlaps.
        nbytes = OPS_BYTES["checksum"] + OPS_BYTES["decode"] * _share_sent(fleet.ranks)
        nbytes += (OPS_BYTES["measure"] + OPS_BYTES["encode"]) / fleet.ranks
        return link + params * nbytes * fleet.memory
    # An owner also reads its shard and its copy twice more: to measure, and to encode.
    return one_pass * (1 + 4 / fleet.ranks) + max(link, 2 * one_pass * _share_sent(fleet.ranks))


def _share_sent(ranks: int) -> float:
    return (ranks - 1) / ranks
