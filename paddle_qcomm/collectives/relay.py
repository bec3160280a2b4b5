"""A sum for one owner, in which every link works all the time.

The other ranks each sum a share, and pass it on. Done in turn, each of those two steps would leave
links idle. So a round's shares travel together with the sums of the round before.
"""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..codecs.packers import Packer
from ..comm.transport import FILLER, Sizes, Transport
from ..paddle_compat import tensors
from .plans.owners import Round
from .quantized import Observer


def relay_to_owner(
    rounds: Sequence[Round],
    observers: Sequence[Observer],
    packer: Packer,
    transport: Transport,
    weight: float,
) -> None:
    """All the rounds have the same root."""
    root, senders = rounds[0].root, transport.size - 1
    assert root is not None
    idle = Sizes((FILLER,) * transport.size, (FILLER,) * transport.size, (0,) * transport.size)
    shares = [plan.sizes for plan in rounds] + [idle]
    sums = [idle] + [plan.relay or idle for plan in rounds]

    def encoded(number: int) -> Tensor:
        pieces = rounds[number].pieces if number < len(rounds) and transport.rank != root else []
        if pieces and (observer := observers[number]):
            observer(packer, pieces)
        return packer.encode(pieces, sum(shares[number].sent))

    outgoing, merged = encoded(0), None
    for number, both in enumerate(zip(shares, sums)):
        if merged is not None:
            outgoing = replace_filler(outgoing, sum(shares[number].sent[:root]), merged)
        sizes = Sizes(*(list(map(max, *pair)) for pair in zip(*both)))
        incoming, task = transport.exchange(outgoing, sizes)
        following = encoded(number + 1) if number < len(rounds) else outgoing
        task.wait()
        outgoing = following
        if transport.rank == root and number:
            packer.collect(rounds[number - 1].pieces, incoming, 1, weight)
        elif transport.rank != root and number < len(rounds):
            payloads = replace_filler(incoming, sum(sizes.received[:root]))
            merged = packer.merge(rounds[number].mine, payloads, senders, 1.0)


def replace_filler(buffer: Tensor, start: int, *parts: Tensor) -> Tensor:
    """The buffer with `parts` in place of the filler at `start`."""
    end = buffer.shape[0]
    before = [tensors.narrow(buffer, 0, start)] if start else []
    after = [tensors.narrow(buffer, start + FILLER, end)] if start + FILLER < end else []
    joined = [*before, *parts, *after]
    return paddle.concat(joined) if len(joined) > 1 else joined[0]
