"""A training loop's mistakes are named, and the correct loops that look like them still run."""

import copy
from contextlib import ExitStack, closing

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from paddle.optimizer import SGD, Adam, AdamW, Optimizer
from support import assert_same_on_all_ranks, cpu_only, one_warning, silence

import paddle_qcomm as qcomm
from harness.as_gpu import as_gpu
from harness.ranks import ON_DEVICE, RANK, draws
from paddle_qcomm.hooks.optimizers import OPTIMIZER_EVENTS

dist.init_parallel_env()
WIDTH = 16
OVERLAPPED = {"codec": "none", "bucket_mb": WIDTH * WIDTH * 4 / 2**20}
DILOCO = {"codec": "none", "diloco": {"local_steps": 8}}
NOT_AVERAGED = r"gradient of 0\.weight that qcomm has not averaged.*GradSync\.wait\(\)"


@pytest.fixture
def synced():
    with ExitStack() as stack:
        if ON_DEVICE:  # Only a GPU with our kernels overlaps.
            stack.enter_context(as_gpu())
        yield lambda model, config=OVERLAPPED, **options: stack.enter_context(
            closing(qcomm.GradSync(model, config, **options))
        )


def chain():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def loss_of(model):
    return model(paddle.to_tensor(draws(RANK, (2, WIDTH)))).sum()


def train(model, sync, optimizer, steps=2):
    for _ in range(steps):
        loss_of(model).backward()
        sync.wait()
        optimizer.step()
        optimizer.clear_grad()


def sgd(model):
    return SGD(0.01, model.parameters())


def scaled(method):
    def step(optimizer, loss):
        scaler = paddle.amp.GradScaler()
        return scaler.step(optimizer) if method == "step" else scaler.minimize(optimizer, loss)

    return step


def plain(optimizer, loss):
    optimizer.step()


def in_groups(rate, parameters):
    return AdamW(rate, parameters=[{"params": parameters[:2]}, {"params": parameters[2:]}])


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        (SGD, plain),
        (Adam, plain),
        (AdamW, plain),
        (in_groups, plain),
        (SGD, lambda optimizer, loss: optimizer.minimize(loss)),
        (AdamW, scaled("step")),
        (AdamW, scaled("minimize")),
    ],
)
def test_a_step_without_wait_is_refused_before_it_moves_a_weight(kind, step, synced):
    model = chain()
    sync, optimizer = synced(model), kind(0.01, parameters=model.parameters())
    loss = loss_of(model)
    loss.backward()
    with pytest.raises(RuntimeError, match=NOT_AVERAGED):
        step(optimizer, loss)
    assert_same_on_all_ranks(*model.parameters())
    sync.wait()
    with silence():
        optimizer.step()


@pytest.mark.parametrize("master", [False, True])
def test_a_later_step_and_a_discarded_batch(master, synced):
    model = chain()
    optimizer = sgd(model)
    if master:
        MixPrecisionLayer(model, "bfloat16")
        optimizer = MixPrecisionOptimizer(optimizer)
    sync = synced(model)
    with silence():
        train(model, sync, optimizer, 3)
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match=NOT_AVERAGED):
        optimizer.step()
    with one_warning("was cleared before GradSync.wait()"):
        for _ in range(2):
            optimizer.clear_grad()
            optimizer.step()
            loss_of(model).backward()
        optimizer.clear_grad()
        train(model, sync, optimizer)
    assert_same_on_all_ranks(*model.parameters())


@pytest.mark.parametrize(
    "clear",
    [
        lambda model, optimizer: optimizer.clear_gradients(),
        lambda model, optimizer: model.clear_gradients(),
        lambda model, optimizer: model[3].weight.clear_grad(),
    ],
)
def test_a_loop_that_updates_by_hand_is_told_when_it_clears(clear, synced):
    model = chain()
    optimizer = sgd(model)
    synced(model)
    loss_of(model).backward()
    with one_warning("was cleared before GradSync.wait()"):
        clear(model, optimizer)


def test_local_steps(synced):
    model = chain()
    sync, optimizer = synced(model), sgd(model)
    with silence(), sync.no_sync():
        train(model, sync, optimizer)
    with one_warning("made inside no_sync()"):
        for _ in range(2):
            with sync.no_sync():
                loss_of(model).backward()
                sync.wait()
            optimizer.step()
            optimizer.clear_grad()


def test_gradients_that_no_optimizer_of_ours_takes_need_no_wait(synced):
    first, second, alone = chain(), chain(), chain()
    sync, _ = synced(first), synced(second)
    with silence():
        (second(first(paddle.ones([1, WIDTH]))).sum() + loss_of(alone)).backward()
        sync.wait()
        paddle.grad(loss_of(first), first.parameters())
        SGD(0.01, [*first.parameters(), *alone.parameters()]).step()
        duplicate = copy.deepcopy(first)
        loss_of(duplicate).backward()
        sgd(duplicate).step()


@cpu_only
def test_a_sparse_gradient_counts_as_averaged(synced):
    model = nn.Embedding(8, WIDTH, sparse=True)
    sync = synced(model)
    with silence():
        model(paddle.to_tensor([RANK])).sum().backward()
        sync.wait()
        sgd(model).step()


def test_a_weight_that_is_unfrozen_later_is_watched(synced):
    model = chain()
    model[0].weight.stop_gradient = True
    sync, optimizer = synced(model), SGD(0.01, [model[0].weight])
    model[0].weight.stop_gradient = False
    train(model, sync, optimizer, 1)
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match=NOT_AVERAGED):
        optimizer.step()


def test_close_puts_paddle_back_in_any_order(monkeypatch):
    def methods():
        clear = EagerParamBase.clear_gradient
        return Optimizer._apply_optimize, MixPrecisionOptimizer.clear_grad, clear

    # Other files of this job leave some open.
    monkeypatch.setattr(OPTIMIZER_EVENTS, "listeners", [])
    monkeypatch.setattr(OPTIMIZER_EVENTS, "_undo", ExitStack())
    before, models = methods(), [chain(), chain()]
    first, second = (qcomm.GradSync(model, "none") for model in models)
    for model in models:
        loss_of(model).backward()
    first.close()
    sgd(models[0]).step()
    with pytest.raises(RuntimeError, match=NOT_AVERAGED):
        sgd(models[1]).step()
    second.close()
    assert methods() == before


def test_diloco_without_its_step(synced):
    model = chain()
    optimizer = in_groups(0.01, model.parameters())
    sync = synced(model, DILOCO, optimizer=optimizer)
    with silence():
        for _ in range(5):  # Ranks that are alone have no need of wait().
            loss_of(model).backward()
            optimizer.step()
            optimizer.clear_grad()
            sync.step()
    with pytest.raises(RuntimeError, match=r"call sync\.step\(\) after each optimizer step"):
        train(model, sync, optimizer, 4)
    sync.finish()
    train(model, sync, optimizer, 4)


@pytest.mark.parametrize(
    ("config", "state", "told"),
    [
        ({"warmup_steps": 5}, {"step": 3}, "rank 0: 2 steps of warm-up left; rank 1: 5 steps"),
        ("auto", {"chosen": "int8"}, "has chosen int8; rank 1: 0 steps of warm-up left, auto has"),
    ],
)
def test_a_state_that_only_one_rank_loads(config, state, told, synced):
    model = chain()
    sync = synced(model, config)
    if RANK == 0:
        sync.set_state_dict({**sync.state_dict(), **state})
    loss_of(model).backward()
    with pytest.raises(ValueError, match=told):
        sync.wait()


def test_steps_may_differ_once_the_warm_up_is_over(synced):
    model = chain()
    sync = synced(model, {"codec": "none", "warmup_steps": 5})
    sync.set_state_dict({**sync.state_dict(), "step": 5 + RANK})
    with silence():
        train(model, sync, sgd(model))


def test_weights_that_only_one_rank_loads(synced):
    model = chain()
    sync = synced(model)
    if RANK == 0:
        model[2].weight.set_value(np.eye(WIDTH, dtype=np.float32))
    with one_warning("different weights, which averaged gradients never mend. 2.weight"):
        train(model, sync, sgd(model))


def test_parameters_that_join_the_model_later(synced):
    model = chain()
    sync = synced(model)
    for name in ("added", "expert", "synced"):
        model.add_sublayer(name, nn.Linear(WIDTH, WIDTH))
    for weight in model.expert.parameters():
        weight.no_sync = True
    other, optimizer = synced(model.synced), sgd(model)
    with one_warning("does not sync added.weight and 1 more, which joined"):
        for _ in range(2):
            loss_of(model).backward()
            sync.wait()
            other.wait()
            optimizer.step()


def test_a_second_open_sync_takes_over_from_one_that_overlaps(synced):
    model = chain()
    first, optimizer = synced(model), sgd(model)
    train(model, first, optimizer)
    line = str(first)
    with one_warning("another GradSync is still open"):
        second = synced(model)
        train(model, second, optimizer, 3)
    assert_same_on_all_ranks(*model.parameters())
    assert all(np.isfinite(weight.numpy()).all() for weight in model.parameters())
    assert ", overlap" not in str(second)
    first.close()
    loss_of(model).backward()
    second.wait()
    model.clear_gradients()
    loss_of(model).backward()
    assert str(second) == line and model[3].weight.grad.shape == [1]
    second.wait()


@cpu_only
def test_data_parallel_syncs_again_after_the_last_close(synced):
    wrapped = paddle.DataParallel(chain())
    first, second = synced(wrapped), synced(wrapped)
    first.close()
    assert not wrapped.grad_need_sync
    second.close()
    loss_of(wrapped).backward()
    assert_same_on_all_ranks(*(weight.grad for weight in wrapped.parameters()))
