import functools

import paddle
import paddle.distributed as dist
import pytest
from support import WITH_FEEDBACK

from harness.jobs.training import llama, train, weights
from harness.ranks import RANK, traced

dist.init_parallel_env()
SHORT = {"max_steps": 4, "per_device_train_batch_size": 1}
SAVING = {**SHORT, "save_strategy": "steps", "save_steps": 2}


def with_mask():
    model = llama()
    model.register_buffer("mask", paddle.to_tensor([RANK == 0]))
    return model


@functools.cache
def stock():
    return train("stock", **SHORT).watch


@pytest.mark.parametrize(
    ("door", "backend", "codec"),
    [("callback", "portable", "int8"), ("mixin", "cuda", "int8"), ("mixin", "cuda", WITH_FEEDBACK)],
    indirect=["backend"],
)
def test_training_and_resume_where_bool_is_refused(door, backend, codec):
    with traced() as calls:
        unbroken = train(door, codec, with_mask, **SAVING)
        resumed = train(
            door, codec, with_mask, resume=f"{unbroken.args.output_dir}/checkpoint-2", **SHORT
        )
    assert weights(resumed) == weights(unbroken) and resumed.model.mask.item()
    assert unbroken.watch.loss == pytest.approx(stock().loss, rel=0.01)
    assert unbroken.watch.bytes_per_step <= 0.28 * stock().bytes_per_step
    dtypes = {dtype for _, dtype, _ in calls}
    assert "uint8" in dtypes and "bool" not in dtypes
