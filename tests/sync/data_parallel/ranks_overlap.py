"""Buckets that travel during the backward pass."""

import random
import threading
import time

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from support import WITH_FEEDBACK, as_numpy, assert_same_on_all_ranks, relative_error

import paddle_qcomm as qcomm
from harness.ranks import ON_DEVICE, RANK, WORLD, digest, draws
from paddle_qcomm.codecs.packers import Packer
from paddle_qcomm.compression.gradient_channel import GradientChannel
from paddle_qcomm.compression.parameters import gradient_of
from paddle_qcomm.paddle_compat import tensors

dist.init_parallel_env()
WIDTH, LAYERS = 32, 4
EACH_LAYER_A_BUCKET = {"bucket_mb": WIDTH * WIDTH * 4 / 2**20}
EXACT = {**EACH_LAYER_A_BUCKET, "codec": "none"}
STRAIGHT = (0, 1, 2, 3)
# Of all devices, only a GPU with our kernels overlaps.
pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["cuda" if ON_DEVICE else "numba"], indirect=True),
]


class InBackward(PyLayer):
    @staticmethod
    def forward(context, values, action):
        context.action = action
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        context.action()
        return gradient


class Chain(nn.Layer):
    """`path` names the layers to pass through, and may repeat or skip some."""

    def __init__(self, master=False):
        super().__init__()
        paddle.seed(0)
        self.layers = nn.LayerList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        if master:
            MixPrecisionLayer(self, "bfloat16")

    def backward(self, rank, seed, path=STRAIGHT, recomputes=False, action=lambda: None):
        values = paddle.to_tensor(draws(rank, (4, WIDTH), seed), stop_gradient=False)
        for number in path:
            layer, values = self.layers[number], InBackward.apply(values, action)
            values = (
                recompute(layer, values, preserve_rng_state=False) if recomputes else layer(values)
            )
        (values * values).sum().backward()

    def gradients(self):
        return [gradient_of(weight) for weight in self.parameters()]

    def clear(self):
        for weight in self.parameters():
            weight.clear_gradient(False)
            if hasattr(weight, "main_grad"):
                weight.main_grad = None


def assert_averaged(model, passes, limit=1e-5):
    """`passes` has each rank's (seed, path) pairs."""
    reference = Chain()
    for rank in range(WORLD):
        for seed, path in passes(rank):
            reference.backward(rank, seed, path)
    for got, total in zip(model.gradients(), reference.gradients()):
        assert (got is None) == (total is None)
        assert got is None or relative_error(as_numpy(got), as_numpy(total) / WORLD) < limit
    assert_same_on_all_ranks(*(one for one in model.gradients() if one is not None))


def after_a_step(config=EXACT, master=False, **options):
    model = Chain(master)
    sync = qcomm.GradSync(model, config)
    averager = sync._island._averager
    # A step that measures errors sends nothing early, and the tests are about one that does.
    while not sync.stats.steps or averager._samples_next:
        model.backward(RANK, 0, **options)
        sync.wait()
        model.clear()
    return model, sync


@pytest.fixture
def sums(monkeypatch):
    """The names in each sum that has begun."""
    begun, stock = [], GradientChannel.pack

    def noting(self, groups):
        begun.extend([[key for group in groups for key in group.keys]] if groups else [])
        return stock(self, groups)

    monkeypatch.setattr(GradientChannel, "pack", noting)
    return begun


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("recomputes", [False, True])
def test_only_the_last_micro_batch_sends_and_after_the_last_contribution(master, recomputes, sums):
    def has_sent():
        deadline = time.monotonic() + 20
        while len(sums) < 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        return len(sums) >= 2

    tied = {"path": (3, 0, 1, 2, 3), "recomputes": recomputes}
    model, sync = after_a_step(EACH_LAYER_A_BUCKET, master, **tied)
    sums.clear()
    with sync.no_sync():
        model.backward(RANK, 1, **tied)
    assert not sums
    layers_left, was_early = iter(range(4, -1, -1)), []
    model.backward(
        RANK, 2, **tied, action=lambda: next(layers_left) or was_early.append(has_sent())
    )
    sync.wait()
    names = [name for one in sums for name in one]
    assert was_early == [True] and names[-1].startswith("layers.3.")
    assert sorted(names) == sorted(dict(model.named_parameters()))
    assert_averaged(model, lambda rank: [(1, tied["path"]), (2, tied["path"])], 0.013)
    sync.close()


def test_collectives_in_the_backward_pass_and_random_delays():
    delays, totals = random.Random(RANK), []

    def action():
        time.sleep(delays.random() * 0.01)
        value = paddle.to_tensor([RANK + 1.0])
        dist.all_reduce(value)
        totals.append(float(value))

    model, sync = after_a_step(action=action)
    for seed in range(1, 6):
        model.backward(RANK, seed, action=action)
        action()
        sync.wait()
        assert_averaged(model, lambda rank, seed=seed: [(seed, STRAIGHT)])
        model.clear()
    assert set(totals) == {WORLD * (WORLD + 1) / 2}
    sync.close()


@pytest.mark.parametrize("master", [False, True])
def test_ranks_take_other_branches_than_before(master):
    model, sync = after_a_step(master=master, recomputes=True)
    paths = [STRAIGHT, (0, 1, 2), (3, 0, 1, 2, 3), (1, 2, 3), (2, 0, 1, 2, 2), (0,)]
    choices = random.Random(0)
    for seed in range(1, 12):
        by_rank = [choices.choice(paths) for _ in range(WORLD)]
        model.backward(RANK, seed, by_rank[RANK], recomputes=True)
        qcomm.any_rank(True)  # No rank may be stuck in its backward pass.
        sync.wait()
        assert_averaged(model, lambda rank, seed=seed, by_rank=by_rank: [(seed, by_rank[rank])])
        model.clear()
    sync.close()


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("passes", [0, 2])
def test_one_rank_runs_more_or_fewer_backward_passes(master, passes):
    def of(rank):
        return [(seed, (0, 1, 3)) for seed in range(passes)] if rank == 1 else [(5, STRAIGHT)]

    model, sync = after_a_step(master=master)
    for seed, path in of(RANK):
        model.backward(RANK, seed, path)
    sync.wait()
    assert_averaged(model, of)
    sync.close()


def test_a_rank_without_the_batch_that_others_discard_keeps_its_gradients():
    model, sync = after_a_step()
    if RANK != 1:
        model.backward(RANK, 1)
        model.clear()
    with sync.no_sync():
        model.backward(RANK, 2)
    sync.wait()
    assert_averaged(model, lambda rank: [(2, STRAIGHT)])
    sync.close()


@pytest.mark.parametrize("master", [False, True])
def test_a_further_backward_pass_adds_and_a_cleared_one_is_dropped(master):
    model, sync = after_a_step(master=master)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    model.backward(RANK, 1)
    (MixPrecisionOptimizer(optimizer) if master else optimizer).clear_grad()
    model.backward(RANK, 2)
    sync.wait()
    assert_averaged(model, lambda rank: [(2, STRAIGHT)])
    model.clear()
    for seed in (3, 4, 5):
        model.backward(RANK, seed)
    sync.wait()
    assert_averaged(model, lambda rank: [(seed, STRAIGHT) for seed in (3, 4, 5)])
    sync.close()


@pytest.mark.parametrize("clear", ["zero_grad", "none", "master"])
def test_a_discarded_batch_leaves_nothing_behind(clear):
    model, sync = after_a_step({**EACH_LAYER_A_BUCKET, **WITH_FEEDBACK}, clear == "master")
    hook = model.layers[3].register_forward_post_hook(lambda layer, given, made: made * np.nan)
    model.backward(RANK, 1)
    hook.remove()
    for weight in model.parameters() * (clear != "zero_grad"):
        setattr(weight, "main_grad" if clear == "master" else "grad", None)
    if clear == "zero_grad":
        model.zero_grad()
    model.backward(RANK, 2)
    sync.wait()
    assert sync._island._averager._overlap.cleared
    assert_averaged(model, lambda rank: [(2, STRAIGHT)], 0.25)
    sync.close()


def test_a_change_to_a_gradient_on_its_way_is_refused_on_all():
    model, sync = after_a_step()
    model.backward(RANK, 1)
    if RANK == 1:
        with paddle.no_grad():
            model.layers[3].weight.grad.scale_(2)
    with pytest.raises(RuntimeError, match="weight was changed while qcomm averaged it"):
        sync.wait()
    sync.close()


def test_a_clear_on_one_rank_is_refused_on_all():
    model, sync = after_a_step()
    model.backward(RANK, 1)
    if RANK == 1:
        model.clear_gradients()
    with pytest.raises(RuntimeError, match=r"only some ranks cleared the gradient of layers\.3"):
        sync.wait()
    sync.close()


def test_a_loop_that_changes_gradients_is_synced_after_the_backward_pass():
    model = Chain()
    sync = qcomm.GradSync(model, EXACT)
    with pytest.warns(UserWarning, match="syncs after the backward pass from now on"):
        for seed in range(3):
            model.clear()
            model.backward(RANK, seed)
            with paddle.no_grad():
                for gradient in model.gradients():
                    gradient.scale_(WORLD * (RANK == 0))
            sync.wait()
    reference = Chain()
    reference.backward(0, 2)
    for got, expected in zip(model.gradients(), reference.gradients()):
        np.testing.assert_allclose(as_numpy(got), as_numpy(expected), rtol=1e-5, atol=1e-7)
    sync.close()


def test_a_resumed_step_has_the_bits_of_an_overlapped_one():
    config = {**EACH_LAYER_A_BUCKET, **WITH_FEEDBACK}
    (first, sync), second = after_a_step(config), Chain()
    resumed = qcomm.GradSync(second, config)
    resumed.set_state_dict(sync.state_dict())
    assert (
        sync._island._averager._overlap.buckets and not resumed._island._averager._overlap.buckets
    )
    for model, one in [(first, sync), (second, resumed)]:
        model.backward(RANK, 1)
        one.wait()
        one.close()
    assert digest(*first.gradients()) == digest(*second.gradients())


def test_an_overflow_never_reaches_the_next_steps_early_buckets():
    model, sync = after_a_step({**EACH_LAYER_A_BUCKET, **WITH_FEEDBACK})
    hook = model.layers[3].weight.register_hook(lambda one: one * (np.inf if RANK else 1))
    model.backward(RANK, 1)
    sync.wait()
    assert not np.isfinite(as_numpy(model.layers[3].weight.grad)).any()
    hook.remove()
    model.clear()
    model.backward(RANK, 2)
    sync.wait()
    assert_averaged(model, lambda rank: [(2, STRAIGHT)], 0.25)
    sync.close()


def test_an_error_in_the_background_reaches_wait_and_no_thread_stays(monkeypatch):
    def failing(*args):
        raise MemoryError("no room")

    threads = threading.active_count()
    model, sync = after_a_step(EACH_LAYER_A_BUCKET)
    for packer in (Packer, *Packer.__subclasses__()):
        monkeypatch.setattr(packer, "encode", failing)
        monkeypatch.setattr(packer, "encode_into", failing)
    model.backward(RANK, 1)
    with pytest.raises(MemoryError, match="no room"):
        sync.wait()
    sync.close()
    assert threading.active_count() == threads
    assert all(one.shape[0] == WIDTH for one in model.gradients())


def test_turned_off_or_impossible():
    model, sync = after_a_step({**EXACT, "overlap": False})
    model.backward(RANK, 1)
    assert "overlap" not in str(sync) and all(one.shape[0] == WIDTH for one in model.gradients())
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        line = str(qcomm.GradSync(Chain(), {**EACH_LAYER_A_BUCKET, "codec": "adaptive"}))
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})
    assert "no overlap (FLAGS_use" in line or "no overlap (adaptive waits" in line


def test_a_custom_op_that_writes_after_the_hook_is_noticed_in_the_first_step():
    def write_unseen():  # As a fused kernel does, which counts no write.
        gradient = model.layers[3].weight.grad
        tensors.as_numpy(gradient)[:] = RANK

    def backward(seed, action):
        calls = iter([lambda: None] * (LAYERS - 1) + [action])
        model.backward(RANK, seed, action=lambda: next(calls)())

    model = Chain()
    sync, optimizer = qcomm.GradSync(model, EXACT), paddle.optimizer.SGD(0.0, model.parameters())
    with pytest.warns(UserWarning, match="layers.3.weight's gradient changed after"):
        for _ in range(3):
            optimizer.clear_grad(False)
            # Only the last micro-batch writes, as with XPU's `enable_accumulate_steps_opt`.
            for seed, action in enumerate([lambda: None, write_unseen]):
                backward(seed, action)
                sync.wait()
            assert (as_numpy(model.layers[3].weight.grad) == (WORLD - 1) / 2).all()
    sync.close()


@pytest.mark.skipif(not ON_DEVICE, reason="Gloo's groups may be called in any order")
@pytest.mark.parametrize("first_call", [0, 2])
def test_other_branches_beside_a_collective_in_the_backward_pass(first_call):
    """The launch fails if ranks order the collective and a bucket differently."""

    def path_of(rank):
        return (0, 1, 2) if rank == 1 and seed >= 2 else STRAIGHT

    def action():
        if next(left) == 0 and seed >= first_call:
            dist.all_reduce(paddle.ones([1]))

    model = Chain()
    sync = qcomm.GradSync(model, EXACT)
    with pytest.warns(UserWarning, match="that pass also runs collectives"):
        for seed in range(4):
            left = reversed(range(len(path_of(RANK))))
            model.backward(RANK, seed, path_of(RANK), action=action)
            sync.wait()
            assert_averaged(model, lambda rank, seed=seed: [(seed, path_of(rank))])
            model.clear()
    sync.close()


@pytest.mark.skipif(not ON_DEVICE, reason="Gloo's groups may be called in any order")
def test_of_two_models_in_one_backward_pass_only_the_later_overlaps():
    def loss_of(rank, models, seed):
        values = paddle.to_tensor(draws(rank, (4, WIDTH), seed))
        for model in models:
            for layer in model.layers[: 3 if rank == 1 and seed >= 2 else 4]:
                values = layer(values)
        return (values * values).sum()

    models = [Chain(), Chain()]
    syncs = [qcomm.GradSync(model, EXACT) for model in models]
    assert "no overlap (a later model" in str(syncs[0]) and str(syncs[1]).endswith(", overlap")
    for seed in range(4):
        loss_of(RANK, models, seed).backward()
        references = [Chain(), Chain()]
        for rank in range(WORLD):
            loss_of(rank, references, seed).backward()
        for sync, model, reference in zip(syncs, models, references):
            sync.wait()
            for got, total in zip(model.gradients(), reference.gradients()):
                assert relative_error(as_numpy(got), as_numpy(total) / WORLD) < 1e-5
            model.clear()
    syncs[1].close()
    assert str(syncs[0]).endswith(", overlap")
    syncs[0].close()


def test_one_rank_runs_a_further_pass_before_a_collective_of_the_loop():
    def of(rank):
        return [(seed, (0, 1, 2)) for seed in range(1 + (rank == 1))]

    model, sync = after_a_step()
    for seed, path in of(RANK):
        model.backward(RANK, seed, path)
    assert qcomm.any_rank(RANK == 1)
    sync.wait()
    assert_averaged(model, of)
    sync.close()


@pytest.mark.skipif(not ON_DEVICE, reason="Gloo's groups may be called in any order")
def test_a_layer_whose_kernels_call_the_library_rules_overlap_out():
    model = Chain()
    model.norm = nn.SyncBatchNorm(WIDTH)
    sync = qcomm.GradSync(model, EXACT)
    assert "no overlap (SyncBatchNorm runs collectives" in str(sync)
    sync.close()
