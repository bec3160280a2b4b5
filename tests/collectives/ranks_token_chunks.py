"""On Gloo, a large exchange of activations travels in chunks."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import as_numpy

from harness.all_to_all import give_gloo_an_all_to_all
from harness.ranks import RANK, WORLD, draws
from paddle_qcomm.codecs.tokens import token_codec
from paddle_qcomm.collectives import tokens
from paddle_qcomm.collectives.tokens import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER, Exchange
from paddle_qcomm.comm.transport import Transport

dist.init_parallel_env()


@pytest.mark.parametrize("operation", [*tokens.OPERATIONS, "uneven"])
def test_chunks_give_the_same_bits(operation, monkeypatch):
    def result_of(run):
        source, target = paddle.to_tensor(draws(RANK, (given, 200))), paddle.zeros([arriving, 200])
        exchange = Exchange(operation, [(source, given)], [(target, arriving)], *splits)
        run(exchange, token_codec("int8", 200), Transport.of())
        return as_numpy(target)

    given, splits, kind = 7 * WORLD, (), paddle.base.core.ProcessGroup
    arriving = {ALL_GATHER: given * WORLD, REDUCE_SCATTER: 7}.get(operation, given)
    if operation in (ALL_TO_ALL, "uneven"):
        if WORLD != 2:
            pytest.skip("the all-to-all that stands in for Gloo's is for two ranks")
        monkeypatch.setattr(kind, "all_to_all_single", kind.all_to_all_single)
        give_gloo_an_all_to_all()
    if operation == "uneven":
        counts = np.array([[0, 30], [2, 1]])
        operation, splits = ALL_TO_ALL, (counts[RANK].tolist(), counts[:, RANK].tolist())
        given, arriving = map(sum, splits)
    whole = result_of(lambda *call: tokens.finish(tokens.job_for(*call)))
    monkeypatch.setattr(tokens, "_CHUNK_BYTES", 400)
    assert whole.any(axis=1).all() and np.array_equal(result_of(tokens.run_in_chunks), whole)
