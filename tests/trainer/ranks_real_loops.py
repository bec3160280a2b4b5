"""What real training loops do beyond the plain one. Each must train as the stock Trainer does."""

import functools
import threading

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddlenlp.trainer import EarlyStoppingCallback, TrainerCallback
from support import WITH_FEEDBACK, as_numpy, relative_error

from harness.jobs.training import build, finish, weights
from harness.ranks import SAMPLES, digest, gather
from paddle_qcomm.codecs.packers import FusedPacker

dist.init_parallel_env()


class Small(nn.Layer):
    def __init__(self, tied=False, frozen=False, sparse=False, dtype="float32", expert=False):
        super().__init__()
        paddle.seed(0)
        self.table = nn.Embedding(256, 128, sparse=sparse)
        self.middle = nn.Linear(128, 128)
        self.middle.weight.stop_gradient = frozen
        self.middle.weight.no_sync = expert
        self.gain = self.create_parameter([128, 128], dtype=dtype)
        self.head = None if tied else nn.Linear(128, 256)

    def forward(self, input_ids, labels):
        hidden = self.middle(self.table(input_ids)).tanh() @ self.gain.astype("float32")
        logits = self.head(hidden) if self.head else hidden @ self.table.weight.T
        return nn.functional.cross_entropy(logits, labels)


def prepared(door, config="int8", model=None, clip=None, samples=SAMPLES, **changes):
    """With plain SGD, since Adam would hide a wrong scale."""
    trainer = build(
        door, config, functools.partial(Small, **(model or {})), **{"max_steps": 4, **changes}
    )
    trainer.train_dataset = samples
    clip = clip and nn.ClipGradByGlobalNorm(clip)
    trainer.optimizer = paddle.optimizer.SGD(0.5, trainer.model.parameters(), grad_clip=clip)
    return trainer


def change_of(trainer):
    pairs = zip(trainer.model.parameters(), Small(**trainer.shape).parameters())
    return np.concatenate([(as_numpy(now) - as_numpy(before)).ravel() for now, before in pairs])


LOOPS = {
    "tied": {"model": {"tied": True}},
    "frozen": {"model": {"frozen": True}},
    "mixed dtypes": {"model": {"dtype": "bfloat16"}},
    "fp64 beside fp32": {"model": {"dtype": "float64"}},
    "sparse": {"model": {"sparse": True}},
    "clipped": {"clip": 0.01},
    "an epoch that ends within an accumulation": {
        "samples": SAMPLES[:20],
        "gradient_accumulation_steps": 2,
        "max_steps": 5,
    },
    "an epoch shorter than an accumulation": {
        "samples": SAMPLES[:8],
        "gradient_accumulation_steps": 3,
    },
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_same_updates_as_stock(name):
    def change(door, config=None):
        trainer = finish(prepared(door, config, **LOOPS[name]))
        trainer.shape = LOOPS[name].get("model", {})
        assert weights(trainer)
        return change_of(trainer)

    stock, rounding = change("stock"), 0.05 * (name == "mixed dtypes")
    assert relative_error(change("callback", "none"), stock) < 1e-4 + rounding
    assert 1e-4 < relative_error(change("mixin", "int8"), stock) < 0.01 + rounding


def test_a_sparse_gradient_is_refused_where_the_stock_reducer_would_crash():
    with pytest.raises(NotImplementedError, match="sparse gradient of table"):
        finish(prepared("add_callback", model={"sparse": True}))


def test_experts_stay_each_ranks_own():
    options = {"model": {"expert": True}, "use_expert_parallel": True}
    stock, ours = (finish(prepared(door, **options)).model for door in ("stock", "mixin"))
    assert len(set(gather(digest(ours.middle.weight)))) == 2
    assert len(set(gather(digest(ours.table.weight)))) == 1
    assert relative_error(as_numpy(ours.middle.weight), as_numpy(stock.middle.weight)) < 1e-3


@pytest.mark.parametrize("door", ["callback", "mixin"])
def test_a_second_train_call_is_compressed_too(door):
    stock, ours = prepared("stock"), prepared(door, WITH_FEEDBACK)
    for trainer in (stock, ours):
        finish(trainer).watch.counters.clear()
        finish(trainer)
    assert 0.12 < ours.watch.bytes_per_step / stock.watch.bytes_per_step < 0.16
    assert weights(ours) and ours.watch.loss == pytest.approx(stock.watch.loss, rel=0.01)


def test_early_stopping_ends_all_ranks_at_the_same_step():
    every = dict.fromkeys(["evaluation_strategy", "save_strategy"], "steps")
    options = {"eval_steps": 2, "save_steps": 2, "max_steps": 40, "save_total_limit": 1, **every}
    trainer = prepared("mixin", WITH_FEEDBACK, load_best_model_at_end=True, **options)
    trainer.model.forward = functools.partial(with_output, trainer.model.forward)
    trainer.add_callback(EarlyStoppingCallback(1, early_stopping_threshold=10))
    assert gather(finish(trainer).state.global_step) == [4, 4] and weights(trainer)


def with_output(forward, input_ids, labels):
    return forward(input_ids, labels), labels.astype("float32")


def test_an_error_in_the_worker_thread_reaches_the_loop(monkeypatch):
    class Sabotage(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            monkeypatch.setattr(FusedPacker, "decode", fail)

    def fail(*args):
        raise MemoryError(threading.current_thread().name)

    trainer = prepared("mixin", {"bucket_mb": 0.05})
    trainer.add_callback(Sabotage())
    with pytest.raises(MemoryError, match=r"^qcomm"):
        finish(trainer)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("qcomm")]


@pytest.mark.parametrize("recompute", [False, True])
def test_only_the_last_micro_batch_overlaps_also_after_an_epochs_leftover(recompute):
    def on_embedding_gradient(gradient):
        head = model.lm_head.weight.grad
        has_left.append(head is not None and head.shape == [1])

    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "recompute": recompute}
    trainer = build("callback", {"bucket_mb": 0.1}, **options)
    model, trainer.train_dataset, has_left = trainer.model, SAMPLES[:12], []
    model.llama.embed_tokens.weight.register_hook(on_embedding_gradient)
    assert weights(finish(trainer))
    assert has_left == [False, False, False, False, True, False, False, True]


def test_a_training_step_of_ones_own_may_read_the_gradients():
    def run(door):
        def training_step(*args):
            loss = stock(*args)
            if trainer.state.global_step == 2:
                shapes.extend(weight.grad.shape for weight in trainer.model.parameters())
            return loss

        trainer = build(door, {"bucket_mb": 0.05}, Small, max_steps=3)
        shapes, stock, trainer.training_step = [], trainer.training_step, training_step
        finish(trainer)
        return shapes

    assert run("callback") == run("stock") != []
