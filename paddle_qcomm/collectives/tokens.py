"""The collectives of activations. Each is one encode, one call and one decode.

Only an all-reduce on more than two ranks takes two calls. Every rank decodes its own tokens too, so
that a token's result does not depend on where it goes, and all ranks of a sum hold the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..codecs.tokens import TokenCodec, Tokens
from ..comm.transport import Transport, gather_bytes, ring_bytes
from ..paddle_compat.streams import finish_current_stream
from .pipeline import InFlight, Job

ALL_TO_ALL, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = OPERATIONS = (
    "all-to-all",
    "all-gather",
    "reduce-scatter",
    "all-reduce",
)


class Exchange(NamedTuple):
    """One collective of tokens."""

    operation: str
    inputs: Tokens
    outputs: Tokens
    sent: Sequence[int] = ()
    received: Sequence[int] = ()
    """The tokens from each rank, as `sent` has those for each, if an all-to-all may be uneven."""

    @property
    def tokens(self) -> int:
        return sum(count for _, count in self.inputs)

    def bytes_sent(self, token_bytes: int, transport: Transport) -> int:
        """What this rank sends, if a token takes that many bytes."""
        nbytes, ranks = self.tokens * token_bytes, transport.size
        if self.sent:
            return nbytes - self.sent[transport.rank] * token_bytes
        if self.operation == ALL_REDUCE:
            return ring_bytes(nbytes, ranks)
        return gather_bytes(nbytes * ranks if self.operation == ALL_GATHER else nbytes, ranks)


class Started(InFlight):
    """An exchange that is on the wire. Whoever asks about it gets it decoded, in stream order."""

    def synchronize(self) -> None:
        self.wait()
        finish_current_stream()

    def is_completed(self) -> bool:
        return self.wait()

    @property
    def is_decoded(self) -> bool:
        return super().is_completed()


def finish(job: Job) -> None:
    """Run a job to its end. On a device only the stream waits."""
    for task in job:
        if task is not None:
            task.wait()


def job_for(exchange: Exchange, codec: TokenCodec, transport: Transport) -> Job:
    return _JOBS[exchange.operation](exchange, codec, transport)


def _all_to_all(exchange: Exchange, codec: TokenCodec, transport: Transport) -> Job:
    size, ranks = codec.nbytes, transport.size
    payload = codec.encode(exchange.inputs, exchange.tokens * size)
    yield
    if exchange.sent:
        sent, received = ([size * count for count in counts] for counts in exchange[3:])
    else:
        sent = received = [payload.shape[0] // ranks] * ranks
    incoming, task = transport.native_exchange(payload, sent, received)
    yield task
    codec.decode(incoming, exchange.outputs)


def _all_gather(exchange: Exchange, codec: TokenCodec, transport: Transport) -> Job:
    payload = codec.encode(exchange.inputs, exchange.tokens * codec.nbytes)
    yield
    gathered, task = transport.all_gather(payload)
    yield task
    codec.decode(gathered, exchange.outputs)


def _reduce_scatter(exchange: Exchange, codec: TokenCodec, transport: Transport) -> Job:
    payload = codec.encode(exchange.inputs, exchange.tokens * codec.nbytes)
    yield
    incoming, task = transport.all_to_all(payload)
    yield task
    codec.decode(incoming, exchange.outputs, transport.size, is_sum=True)


def _all_reduce(exchange: Exchange, codec: TokenCodec, transport: Transport) -> Job:
    ranks, tiles = transport.size, exchange.tokens * codec.tiles
    tiles += -tiles % ranks if ranks > 2 else 0
    payload = codec.encode(exchange.inputs, tiles * codec.codec.tile_bytes)
    yield
    if ranks > 2:
        incoming, task = transport.all_to_all(payload)
        yield task
        payload = codec.merge(incoming, ranks)
        yield
    gathered, task = transport.all_gather(payload)
    yield task
    codec.decode(gathered, exchange.outputs, 2 if ranks == 2 else 1, is_sum=True)


_JOBS = dict(zip(OPERATIONS, [_all_to_all, _all_gather, _reduce_scatter, _all_reduce]))
