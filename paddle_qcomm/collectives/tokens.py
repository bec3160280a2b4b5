"""The collectives of activations. Each is one encode, one call and one decode.

Only an all-reduce on more than two ranks takes two calls. Every rank decodes its own tokens too, so
that a token's result does not depend on where it goes, and all ranks of a sum hold the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import NamedTuple

from paddle import Tensor

from ..codecs.tokens import TokenCodec, Tokens
from ..comm.flags import largest
from ..comm.transport import Transport, gather_bytes, ring_bytes
from ..paddle_compat import tensors
from ..paddle_compat.streams import finish_current_stream
from .pipeline import Job, finish, run_pipelined

ALL_TO_ALL, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = OPERATIONS = (
    "all-to-all",
    "all-gather",
    "reduce-scatter",
    "all-reduce",
)
_CHUNK_BYTES, _MOST_CHUNKS = 1 << 19, 32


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


class Started:
    """The task of a job that is on the wire. Whoever asks about it gets it decoded.

    Unlike `InFlight`, it sets no mode for Paddle ops, which takes as long as a launch.
    """

    def __init__(self, job: Job) -> None:
        next(job)
        self._job, self._task = job, next(job)

    def wait(self, timeout: object = None) -> bool:
        task, self._task = self._task, None
        if task is not None:
            task.wait()
            finish(self._job)
        return True

    def synchronize(self) -> None:
        self.wait()
        finish_current_stream()

    def is_completed(self) -> bool:
        return self.wait()

    @property
    def is_decoded(self) -> bool:
        return self._task is None


def job_for(exchange: Exchange, codec: TokenCodec, transport: Transport) -> Job:
    return _JOBS[exchange.operation](exchange, codec, transport)


def run_in_chunks(exchange: Exchange, codec: TokenCodec, transport: Transport) -> None:
    """Exchange over a group whose calls block, with one chunk's kernels beside the next's call.

    A CPU's kernels take a third as long as a link of 1 Gbit. Tokens keep their bits in any chunk.
    """
    operation, ranks, most = exchange.operation, transport.size, exchange.tokens
    if exchange.sent:
        (most,) = largest([most], transport)
    count = max(1, min(_MOST_CHUNKS, most * codec.nbytes // _CHUNK_BYTES))
    if count == 1:
        return finish(job_for(exchange, codec, transport))
    with tensors.plain_ops(), ExitStack() as stack:
        targets = [
            (stack.enter_context(tensors.dense_in_place(one)), n) for one, n in exchange.outputs
        ]
        sources = [(tensors.dense(one), tokens) for one, tokens in exchange.inputs]
        shares = ranks if operation in (ALL_TO_ALL, REDUCE_SCATTER) else 1
        inputs = _in_chunks(sources, exchange.sent, shares, count, codec.width)
        shares = ranks if operation in (ALL_TO_ALL, ALL_GATHER) else 1
        outputs = _in_chunks(targets, exchange.received, shares, count, codec.width)
        jobs = []
        for pair in zip(inputs, outputs):
            sent, received = ([tokens for _, tokens in parts] for parts in pair)
            if exchange.sent or any(sent):
                chunk = Exchange(operation, *pair, *((sent, received) if exchange.sent else ()))
                jobs.append(job_for(chunk, codec, transport))
        run_pipelined(jobs, 5 if operation == ALL_REDUCE and ranks > 2 else 3, calls_block=True)


def _in_chunks(
    parts: Tokens, splits: Sequence[int], shares: int, chunks: int, width: int
) -> list[Tokens]:
    """For each chunk, its piece of each rank's share. `parts` are those shares, or one tensor."""
    runs = [(tensors.flat(tensor) if tokens else tensor, 0, tokens) for tensor, tokens in parts]
    if len(parts) == 1:
        ((tensor, _, tokens),) = runs
        splits = splits or [tokens // shares] * shares
        runs = [(tensor, end - size, size) for size, end in zip(splits, accumulate(splits))]

    def piece(tensor: Tensor, start: int, tokens: int, number: int) -> tuple[Tensor, int]:
        first, stop = (start + tokens * at // chunks for at in (number, number + 1))
        if first == stop:
            return tensor, 0
        return tensors.narrow(tensor, first * width, stop * width), stop - first

    return [[piece(*run, number) for run in runs] for number in range(chunks)]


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
