"""`qcomm.DataParallel`, held to `paddle.DataParallel`."""

import gc
import math

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from support import WITH_FEEDBACK, as_numpy, assert_same_on_all_ranks, relative_error

import paddle_qcomm as qcomm
from harness.ranks import OLD_PADDLE, ON_DEVICE, RANK, digest, draws
from paddle_qcomm.hooks.backward.end import BACKWARD_END

dist.init_parallel_env()
WIDTH = 64


class Net(nn.Layer):
    def __init__(self, seed, dtype="float32"):
        super().__init__()
        paddle.seed(RANK + seed)  # A missing broadcast would show.
        self.layers = nn.LayerList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gain = self.create_parameter([WIDTH], dtype=dtype)

    def forward(self, values, skip=(), recomputes=False):
        for number, layer in enumerate(self.layers):
            if number not in skip:
                values = recompute(layer, values) if recomputes and number else layer(values)
        return (values * self.gain.astype("float32")).tanh()


def batch(seed):
    return paddle.to_tensor(draws(RANK, (4, WIDTH), seed))


def plain(wrap, step):
    model = wrap(Net(0))
    for seed in range(3):
        model(batch(seed)).mean().backward()
        step(model)


def accumulation(wrap, step):
    model = wrap(Net(0))
    for seed in range(3):
        with model.no_sync():
            loss = model(batch(seed)).mean()
        loss.backward()  # What counts is where the forward pass ran.
        model(batch(seed + 10)).mean().backward()
        if seed:  # Also without no_sync().
            model(batch(seed + 20)).mean().backward()
        step(model)


def unused_parameters(wrap, step):
    model = wrap(Net(0), find_unused_parameters=True)
    for seed, skip in enumerate([(1,), (1, 2 * RANK), (), (RANK,)]):
        model(batch(seed), skip).mean().backward()
        step(model)


def recompute_with_a_manual_all_reduce(wrap, step):
    model = wrap(Net(0))
    for seed in range(3):
        with model.no_sync():
            model(batch(seed), recomputes=True).mean().backward()
        fused_allreduce_gradients(list(model.parameters()), None)
        step(model)


def two_models(wrap, step):
    first, second = wrap(Net(0)), wrap(Net(5))
    for seed in range(3):
        made = first(batch(seed))
        second(made.detach()).mean().backward()
        step(second)
        second(made).mean().backward()
        step(first, second)


def fp16_with_a_scaler(wrap, step):
    model = wrap(Net(0, "float16"))
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024, decr_every_n_nan_or_inf=1)
    optimizer = paddle.optimizer.SGD(
        0.0, [one for one in model.parameters() if one.dtype == paddle.float32]
    )
    for seed in range(4):
        loss = model(batch(seed)).mean() * (math.inf if (seed, RANK) == (1, 1) else 1)
        with paddle.amp.auto_cast(dtype="float16"):  # Or the scaler turns itself off.
            loss = scaler.scale(loss)
        loss.backward()
        scaler.step(optimizer)
        scaler.update()
        step(model, skips=seed == 1)
    assert scaler.state_dict()["scale"] == 512


LOOPS = [plain, accumulation, unused_parameters, two_models, fp16_with_a_scaler]
LOOPS.append(recompute_with_a_manual_all_reduce)


def gradients_in(loop, wrap):
    """As each step finds them. None for a parameter without one."""

    def step(*models, skips=False):
        for weight in (weight for model in models for weight in model.parameters()):
            seen.append(None if weight.grad is None or skips else weight.grad.clone())
            if seen[-1] is not None:
                moved = weight.astype("float32") - 0.5 / 1024 * weight.grad.astype("float32")
                weight.set_value(moved.astype(weight.dtype))
            weight.clear_gradient(False)

    seen = []
    loop(wrap, step)
    return seen


def ours(codec):
    return lambda model, **options: qcomm.DataParallel(model, **options, qcomm=codec)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_same_gradients_as_paddles_wrapper(loop):
    if loop is fp16_with_a_scaler and not ON_DEVICE:
        pytest.skip("on a CPU the scaler is off, and Gloo cannot add fp16")
    stock, exact, rounded = (
        gradients_in(loop, wrap) for wrap in (paddle.DataParallel, ours("none"), ours("int8"))
    )
    assert [one is None for one in stock] == [one is None for one in exact]
    stock, exact, rounded = (
        [one for one in seen if one is not None] for seen in (stock, exact, rounded)
    )
    assert digest(*exact) == digest(*stock)
    assert_same_on_all_ranks(*rounded)
    assert (
        1e-4 < max(relative_error(as_numpy(a), as_numpy(b)) for a, b in zip(rounded, stock)) < 0.02
    )


@pytest.mark.skipif(OLD_PADDLE, reason="its CPU build cannot recompute")
def test_recompute_needs_no_manual_all_reduce():
    def loop(wrap, step):
        model = wrap(Net(0))
        for seed in range(3):
            model(batch(seed), recomputes=True).mean().backward()
            step(model)

    stock = gradients_in(recompute_with_a_manual_all_reduce, paddle.DataParallel)
    assert digest(*gradients_in(loop, ours("none"))) == digest(*stock)


def test_state_dicts_and_resume():
    def step(model, seed):
        model.clear_gradients(False)
        model(batch(seed)).mean().backward()
        return digest(*(weight.grad for weight in model.parameters()))

    first, second = (qcomm.DataParallel(Net(0), qcomm=WITH_FEEDBACK) for _ in range(2))
    assert isinstance(first, paddle.DataParallel)
    assert list(first.state_dict()) == list(paddle.DataParallel(Net(0)).state_dict())
    step(first, 0)
    second.set_qcomm_state_dict(qcomm.unpack(qcomm.pack(first.qcomm_state_dict())))
    assert step(second, 1) == step(first, 1) and second.qcomm_stats.steps == 2


def test_a_dropped_wrapper_leaves_no_hook():
    gc.collect()
    before, net = len(BACKWARD_END.listeners), Net(0)
    wrapper = qcomm.DataParallel(net)
    assert len(BACKWARD_END.listeners) > before
    del wrapper
    gc.collect()
    assert len(BACKWARD_END.listeners) == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("int4" if RANK else "int8", "same setup on all ranks"),
        ({"diloco": True}, "needs a Trainer"),
    ],
    ids=["differing", "diloco"],
)
def test_bad_configs_raise_on_every_rank(config, message):
    with pytest.raises(ValueError, match=message):
        qcomm.DataParallel(Net(0), qcomm=config)
