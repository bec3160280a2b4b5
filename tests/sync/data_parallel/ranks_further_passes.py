"""`qcomm.DataParallel` in loops that run several backward passes for one update."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.optimizer import SGD
from support import as_numpy, assert_same_on_all_ranks, relative_error, silence

import paddle_qcomm as qcomm
from harness.ranks import ON_DEVICE, RANK, WORLD, draws, gather

dist.init_parallel_env()
WIDTH = 32
CONFIG = {"codec": "none", "bucket_mb": WIDTH * WIDTH * 4 / 2**20}
pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["cuda" if ON_DEVICE else "numba"], indirect=True),
]


class TwoHeads(nn.Layer):
    def __init__(self, shares_trunk=False):
        super().__init__()
        paddle.seed(0)
        self.trunk, self.actor, self.critic = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.shares_trunk = shares_trunk

    def forward(self, seed, rank=RANK):
        hidden = self.trunk(paddle.to_tensor(draws(rank, (4, WIDTH), seed))).tanh()
        value = self.critic(hidden if self.shares_trunk else hidden.detach())
        return {"actor": self.actor(hidden).square().mean(), "critic": value.square().mean()}


def two_heads(model, seed, rank=RANK):
    for loss in model(seed, rank).values():
        loss.backward(retain_graph=getattr(model, "_layers", model).shares_trunk)


def two_batches(model, seed, rank=RANK):
    for losses in [model(seed, rank), model(seed + 50, rank)]:
        sum(losses.values()).backward()


def two_heads_on_one_rank(model, seed, rank=RANK):
    if rank == 0:
        return two_heads(model, seed, rank)
    sum(model(seed, rank).values()).backward()


def one_head_on_one_rank(model, seed, rank=RANK):
    losses = model(seed, rank)
    (losses["actor"] if rank == 0 else sum(losses.values())).backward()
    return losses


def mean_gradients(passes, seed, shares_trunk=False):
    reference = TwoHeads(shares_trunk)
    for rank in range(WORLD):
        passes(reference, seed, rank)
    return [as_numpy(weight.grad) / WORLD for weight in reference.parameters()]


@pytest.mark.parametrize(
    ("passes", "shares_trunk"),
    [(two_heads, False), (two_heads, True), (two_batches, False), (one_head_on_one_rank, False)],
)
def test_gradients_are_averaged_when_the_last_pass_returns(passes, shares_trunk):
    model = qcomm.DataParallel(TwoHeads(shares_trunk), qcomm=CONFIG)
    for seed in range(3):
        kept = passes(model, seed)
        assert_same_on_all_ranks(*(weight.grad for weight in model.parameters()))
        for weight, mean in zip(model.parameters(), mean_gradients(passes, seed, shares_trunk)):
            assert relative_error(as_numpy(weight.grad), mean) < 1e-5
        model.clear_gradients(False)
    del kept


def test_ranks_split_their_passes_differently():
    model = qcomm.DataParallel(TwoHeads(), qcomm=CONFIG)
    optimizer = SGD(0.0, model.parameters())
    for seed in range(3):
        two_heads_on_one_rank(model, seed)
        assert gather(seed) == [seed] * WORLD  # A collective of the loop's own.
        optimizer.step()
        for weight, mean in zip(model.parameters(), mean_gradients(two_heads, seed)):
            assert relative_error(as_numpy(weight.grad), mean) < 1e-5
        optimizer.clear_grad(False)


@dataclass
class Losses:
    actor: paddle.Tensor
    critic: paddle.Tensor
    only_logged: paddle.Tensor


class WithObjects(TwoHeads):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, seed):
        losses = super().forward(seed)
        return self.kind(**losses, only_logged=losses["actor"].exp())


@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("kind", [Losses, SimpleNamespace])
@pytest.mark.parametrize("splitting", [[0], range(WORLD)], ids=["one rank", "all ranks"])
def test_outputs_in_an_object_of_which_one_is_never_used(splitting, kind, retains):
    model = qcomm.DataParallel(WithObjects(kind), qcomm=CONFIG)
    optimizer = SGD(0.0, model.parameters())
    for seed in range(3):
        out = model(seed)
        for loss in [out.actor, out.critic] if RANK in splitting else [out.actor + out.critic]:
            loss.backward(retain_graph=retains)
        assert gather(seed) == [seed] * WORLD  # A collective of the loop's own.
        optimizer.step()
        for weight, mean in zip(model.parameters(), mean_gradients(two_heads, seed)):
            assert relative_error(as_numpy(weight.grad), mean) < 1e-5
        optimizer.clear_grad(False)


def test_the_next_pass_adds_to_an_average_that_came_from_other_ranks():
    model = qcomm.DataParallel(TwoHeads(), qcomm=CONFIG)
    two_heads(model, 0)
    model.clear_gradients()  # Paddle now takes the zeros for no gradient at all.
    one_head_on_one_rank(model, 1)
    two_heads(model, 2)
    means = zip(mean_gradients(one_head_on_one_rank, 1), mean_gradients(two_heads, 2))
    for weight, (first, second) in zip(model.parameters(), means):
        assert relative_error(as_numpy(weight.grad), first + second) < 1e-5


def test_each_head_has_its_own_pass_and_optimizer():
    net = TwoHeads()
    model = qcomm.DataParallel(net, qcomm=CONFIG)
    actor = SGD(0.1, [*net.trunk.parameters(), *net.actor.parameters()])
    critic, start = SGD(0.1, net.critic.parameters()), net.critic.weight.numpy()
    for seed in range(3):
        for loss, optimizer in zip(model(seed).values(), (actor, critic)):
            loss.backward()
            optimizer.step()
            optimizer.clear_grad(False)
    assert_same_on_all_ranks(*net.parameters())
    assert not np.array_equal(net.critic.weight.numpy(), start)


@pytest.mark.skipif(not ON_DEVICE, reason="on a CPU the scaler is off")
def test_an_overflow_in_one_ranks_further_pass_skips_the_step_on_all():
    model = qcomm.DataParallel(TwoHeads(), qcomm=CONFIG)
    scaler = paddle.amp.GradScaler(init_loss_scaling=4, decr_every_n_nan_or_inf=1)
    optimizer, start = SGD(0.1, model.parameters()), model.parameters()[0].numpy()
    actor, critic = model(0).values()
    for loss in [actor, critic * math.inf] if RANK == 0 else [actor + critic]:
        with paddle.amp.auto_cast(dtype="float16"):  # Or the scaler turns itself off.
            loss = scaler.scale(loss)
        loss.backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.state_dict()["scale"] == 2
    assert np.array_equal(model.parameters()[0].numpy(), start)


def test_an_update_by_hand_after_uneven_passes_raises_on_all():
    model = qcomm.DataParallel(TwoHeads(), qcomm=CONFIG)
    two_heads_on_one_rank(model, 0)
    for weight in (weight for weight in model.parameters() if weight.grad is not None):
        weight.set_value(weight - weight.grad)
    model.clear_gradients()
    with pytest.raises(RuntimeError, match=r"have trained apart.*critic\.weight"):
        sum(model(1).values()).backward()


def test_a_discarded_pass_of_one_rank_is_no_error():
    model = qcomm.DataParallel(TwoHeads(), qcomm=CONFIG)
    optimizer = SGD(0.1, model.parameters())
    for seed in range(3):
        loss = sum(model(seed).values())
        loss.backward(retain_graph=True)
        optimizer.step()
        if RANK == 0:
            loss.backward()
        optimizer.clear_grad()
    assert_same_on_all_ranks(*model.parameters())


def by_optimizer(model):
    optimizer = SGD(0.01, model.parameters())
    return lambda: (optimizer.step(), optimizer.clear_grad())


def by_hand(clear):
    return lambda model: lambda: [clear(weight) for weight in model.parameters()]


@pytest.mark.parametrize(
    "ending",
    [
        by_optimizer,
        by_hand(lambda weight: weight.clear_gradient()),
        by_hand(lambda weight: paddle.no_grad()(weight.grad.zero_)()),
        by_hand(lambda weight: setattr(weight, "grad", None)),
    ],
    ids=["optimizer", "clear_gradient", "zero_", "None"],
)
@pytest.mark.parametrize("door", ["DataParallel", "GradSync"])
def test_the_warm_up_and_the_statistics_count_optimizer_steps(door, ending):
    # Without an optimizer, only the first clearing shows how many syncs a step has.
    exact_steps = 2 if ending is by_optimizer else 4
    config, model, sync = {**CONFIG, "codec": "int8", "warmup_steps": exact_steps}, TwoHeads(), None
    if door == "DataParallel":
        model = qcomm.DataParallel(model, qcomm=config)
    else:
        sync = qcomm.GradSync(model, config)
    end_step, ratios, sent, stock = ending(model), [], 0, 0
    for step in range(6):
        for seed in range(3):
            sum(model(3 * step + seed).values()).backward()
            if sync:
                sync.wait()
            stats = sync.stats if sync else model.qcomm_stats
            ratios.append(round((stats.stock_bytes - stock) / (stats.bytes_sent - sent)))
            sent, stock = stats.bytes_sent, stats.stock_bytes
        end_step()
    assert ratios == [1] * 3 * exact_steps + [4] * 3 * (6 - exact_steps) and stats.steps == 6
    if sync:
        sync.close()


def test_batch_statistics_are_no_different_weights():
    model = qcomm.DataParallel(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1D(WIDTH)))
    loss = model(paddle.to_tensor(draws(RANK, (4, WIDTH)))).square().mean()
    with silence():
        loss.backward()
    assert len(set(gather(model._layers[1]._mean.numpy().tobytes()))) == WORLD
