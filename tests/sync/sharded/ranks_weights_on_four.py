"""Updated weights beside data, tensor and pipeline parallel, and stage 2's links."""

import functools

import paddle.distributed as dist
import pytest
from cpu_stand_ins import with_bf16_weights
from paddle import nn
from paddlenlp.trainer import TrainerCallback
from sharded_checks import Given, mode, noise, run
from support import relative_error
from weight_jobs import STEPS, check_lossless, job, train

from harness.jobs.fleets import halves, stages
from harness.ranks import RANK, digest, gather
from paddle_qcomm.compression.channel import Channel
from paddle_qcomm.paddle_compat.frames import calling_trainer

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
TWO = {"sharding_parallel_degree": 2}
TENSOR = {**TWO, "tensor_parallel_degree": 2, "make_model": halves}
PIPELINE = {**TWO, "pipeline_parallel_degree": 2, "make_model": lambda: with_bf16_weights(stages())}
MODES = {
    "split_param": job(1, "split_param"),
    "split_param x data": job(1, "split_param", **TWO),
    "stage 1 x pipeline": job(1, **PIPELINE, gradient_accumulation_steps=2),
    "stage 1 x tensor": job(1, **TENSOR, max_steps=max(6, STEPS - 2)),
}


@pytest.mark.parametrize("name", MODES)
def test_lossless_gives_the_bits_of_stocks_transfer(name, backend):
    check_lossless(MODES[name])


def test_int4_leaves_the_copies_of_tensor_parallel_exact(backend):
    def note(layer, inputs):
        copies = [weight for weight in model.parameters() if not weight.is_distributed]
        digests.append(digest(*copies))

    def make_model():
        nonlocal model
        model = halves()
        model.lm_head.register_forward_pre_hook(note)
        return model

    model, digests = None, []
    options = {**TENSOR, "make_model": make_model, "learning_rate": 1e-2}
    train({"weights": "int4"}, job(1, "split_param", **options, max_steps=4))
    assert len(set(digests)) == 4 and gather(digests) == [digests] * 4


class Layers(Given):
    def __init__(self, sizes):
        super().__init__(noise)
        for name in ("amax", "kept", "a", "b"):
            delattr(self, name)
        for number, size in enumerate(sizes):
            zeros = nn.initializer.Constant(0)
            setattr(self, f"w{number}", self.create_parameter([size], default_initializer=zeros))


@pytest.mark.parametrize(
    ("sizes", "bucket_mb", "options"),
    [
        ([70_000] * 8, 25, ""),
        ([70_000] * 8, 25, "enable_stage2_overlap"),
        ([300_000, 200_000, 250_000], 0.25, ""),
    ],
    ids=["batched", "batched with overlap", "too large to hold"],
)
def test_stage_2_keeps_every_link_below_stocks(sizes, bucket_mb, options, backend, monkeypatch):
    def alltoall_single(incoming, outgoing, received, sent, **kwargs):
        if stretches:
            stretches[-1][1].append(max(sum(sent) - sent[RANK], sum(received) - received[RANK]))
        return stock_call(incoming, outgoing, received, sent, **kwargs)

    def reduce_to_owners(channel, groups, *args):
        stretches.append(
            (sum(values.size for group in groups for values in group.packer.values), [])
        )
        stock(channel, groups, *args)

    options = mode(2, options, make_model=functools.partial(Layers, sizes), max_steps=1)
    exact = run("stock", None, options, sgd=1.0)
    run("callback", "none", options, sgd=1.0)  # The first use of a group tries out its calls.
    stock, stock_call, stretches = Channel.reduce_to_owners, dist.stream.alltoall_single, []
    monkeypatch.setattr(Channel, "reduce_to_owners", reduce_to_owners)
    monkeypatch.setattr(dist.stream, "alltoall_single", alltoall_single)
    ours = run("callback", {"weights": "none", "bucket_mb": bucket_mb}, options, sgd=1.0)
    monkeypatch.undo()
    assert 1e-3 < relative_error(ours.weights, exact.weights) < 0.01
    for by_rank in zip(*gather(stretches)):
        # A call lasts as long as its busiest link. A ring carries each bf16 value over each link.
        busiest = sum(map(max, zip(*(calls for _, calls in by_rank))))
        print(f"RES the busiest link carries {busiest / (2 * by_rank[0][0]):.3f} of stock's")
        assert 0.3 < busiest / (2 * by_rank[0][0]) <= 0.6


class TimeEachStep(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        session = calling_trainer(self)[0].callback_handler.callbacks[0]._session
        session._strategy.request_measurement()


def test_a_timed_step_has_the_bits_of_an_overlapped_one(backend):
    model = functools.partial(Layers, [70_000, 70_000, 40_000])
    options = mode(2, "enable_stage2_overlap", make_model=model, max_steps=2)
    rarely, always = (
        run("callback", {"bucket_mb": 0.13}, options, sgd=1.0, callbacks=callbacks)
        for callbacks in ([], [TimeEachStep()])
    )
    assert (rarely.weights == always.weights).all()
