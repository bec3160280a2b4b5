"""fp16 and bf16 on the test device, where Paddle's GradScaler is on. It computes in fp32."""

import functools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddlenlp.trainer import TrainerCallback
from sharded_checks import Given, mode, noise, run
from support import WITH_FEEDBACK, as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.jobs.fleets import leave_fleet
from harness.jobs.training import HalfModel, build, finish, weights
from harness.ranks import RANK, gather, traced

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
DATA_PARALLEL = {"max_steps": 3, "logging_steps": 3, "per_device_train_batch_size": 1}
MODES = {
    "data parallel": DATA_PARALLEL,
    "master gradients": {**DATA_PARALLEL, "amp_master_grad": True, "fp16_opt_level": "O2"},
    "stage 1": mode(1, gradient_accumulation_steps=1),
    "stage 2": mode(2, gradient_accumulation_steps=1),
    "stage 3": mode(3, gradient_accumulation_steps=1),
}


@pytest.fixture(autouse=True)
def sgd_for_any_dtype(monkeypatch):
    def apply(optimizer, loss, startup_program, params_grads, **kwargs):
        for weight, gradient in params_grads * (not optimizer._get_auxiliary_var("found_inf")):
            moved = weight.astype("float32") - gradient.astype("float32")
            paddle.assign(moved.astype(weight.dtype), weight)

    monkeypatch.setattr(paddle.optimizer.SGD, "_apply_optimize", apply)
    yield
    leave_fleet()


class Scales(TrainerCallback):
    """Notes each step's loss scale, and can set the next."""

    def __init__(self, factors=()):
        self.seen, self.factors = [], iter(factors)

    def on_optimizer_end(self, args, state, control, scaler, **kwargs):
        scaler._scale = scaler._scale * next(self.factors, 1)
        self.seen.append(float(scaler._scale))


def in_fp16(name, config, gradient, scales, model=Given, resume=None, **changes):
    options = {**MODES[name], "fp16": True, "scale_loss": 16.0, **changes}
    options["make_model"] = functools.partial(model, gradient)
    return run("callback", config, options, resume, sgd=1.0, callbacks=[scales])


@pytest.mark.parametrize("name", MODES)
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(name, backend):
    def gradient(call, shape):
        is_large = (call, RANK, shape[0]) in {(2, 1, 70), (3, 1, 70)}
        return noise(call, shape) * np.float32(1e37 if is_large else 1)

    with traced() as calls:
        trainer = in_fp16(name, WITH_FEEDBACK, gradient, scales := Scales(), max_steps=4)
    assert gather(scales.seen) == [[16, 8, 4, 4]] * 2
    shapes = [weight.shape for weight in Given(noise).parameters()]
    steps = [
        [noise(call, shape, rank).ravel() for shape in shapes] for call in (1, 4) for rank in (0, 1)
    ]
    assert relative_error(-trainer.weights, sum(map(np.concatenate, steps)) / 2) < 0.1
    assert "bool" not in {dtype for _, dtype, _ in calls}


def test_an_overflow_in_one_ranks_expert(backend):
    def with_an_expert(gradient):
        model = Given(gradient)
        model.kept.no_sync = True
        return model

    def gradient(call, shape):
        return noise(call, shape) * np.float32(1e37 if (call, RANK, shape[0]) == (2, 1, 40) else 1)

    scales = Scales()
    in_fp16("data parallel", "int8", gradient, scales, with_an_expert, use_expert_parallel=True)
    assert gather(scales.seen) == [[16, 8, 8]] * 2


@pytest.mark.parametrize("name", MODES)
def test_error_feedback_and_maxima_do_not_depend_on_the_scale(name, backend):
    config = {**WITH_FEEDBACK, "rules": [{"match": "kept", "codec": "fp32_max_grad"}]}
    steady, changing = (
        in_fp16(name, config, noise, Scales(factors), max_steps=4)
        for factors in ([], [16, 2**-7, 8])
    )
    assert relative_error(changing.weights[2016:], steady.weights[2016:]) < 0.005
    # This model's maxima are gradients, so they carry the scale, and no scaler may take it out.
    maxima = [np.maximum(*(noise(call, [40, 50], rank) for rank in (0, 1))) for call in range(1, 5)]
    assert relative_error(-steady.weights[16:2016], 16 * sum(maxima).ravel()) < 0.001


def test_real_fp16_gradients_overflow_and_resume(backend):
    class ByInput(Given):
        def forward(self, input_ids, labels):
            self.calls = int(input_ids.sum())
            return super().forward(input_ids, labels)

    def gradient(call, shape):
        return noise(call, shape) * np.float32(4 if RANK else 1)

    options = {"max_steps": 5, "scale_loss": 8192.0, "save_strategy": "steps", "save_steps": 3}
    first = in_fp16(
        "master gradients", WITH_FEEDBACK, gradient, scales := Scales(), ByInput, **options
    )
    assert first.model.a.dtype == paddle.float16 and scales.seen == [4096, *[2048] * 4]
    checkpoint = f"{first.args.output_dir}/checkpoint-3"
    again = in_fp16(
        "master gradients", WITH_FEEDBACK, gradient, Scales(), ByInput, checkpoint, **options
    )
    assert first.weights.any() and np.array_equal(again.weights, first.weights)


def test_a_loop_of_ones_own_with_a_scaler(backend):
    def summed(factors):
        model, scaler = Given(noise), paddle.amp.GradScaler(init_loss_scaling=8.0)
        optimizer = paddle.optimizer.SGD(1.0, model.parameters())
        sync = qcomm.GradSync(model, WITH_FEEDBACK, scaler=scaler)
        for factor in factors:
            with paddle.amp.auto_cast(dtype="float16"):
                loss = model(None, None)
            scaler.scale(loss).backward()
            sync.wait()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            scaler._scale = scaler._scale * factor
        sync.close()
        assert "_unscale" not in vars(scaler)
        return as_numpy(model.a)

    assert relative_error(summed([64, 2**-9, 8]), summed([1, 1, 1])) < 0.005


@pytest.mark.parametrize(
    "options",
    [{}, {"fp16_opt_level": "O2"}, {"fp16_opt_level": "O2", "amp_master_grad": True}],
    ids=["O1", "O2", "master gradients"],
)
def test_bf16_never_uses_the_scaler_even_if_a_checkpoint_has_one(options, backend, monkeypatch):
    def trained(resume=None, **changes):
        trainer = build(
            "mixin", WITH_FEEDBACK, HalfModel, bf16=True, max_steps=4, **options, **changes
        )
        trainer.optimizer = paddle.optimizer.SGD(1.0, trainer.model.parameters())
        trainer.do_grad_scaling = bool(resume)  # As older subclasses have it.
        return finish(trainer, resume)

    for name in ("scale", "_unscale", "step", "update"):
        monkeypatch.setattr(paddle.amp.GradScaler, name, None)
    unbroken = trained(save_strategy="steps", save_steps=2)
    checkpoint = f"{unbroken.args.output_dir}/checkpoint-2"
    if RANK == 0:
        paddle.save(paddle.amp.GradScaler().state_dict(), f"{checkpoint}/scaler.pdparams")
    dist.barrier()
    assert weights(trained(checkpoint)) == weights(unbroken)


def test_under_diloco_a_rank_skips_alone_and_stays_in_step(backend):
    def gradient(call, shape):
        return noise(call, shape) * np.float32(1e37 if (call, RANK) == (2, 1) else 1)

    config = {"codec": "none", "diloco": {"local_steps": 2, "outer_lr": 1, "outer_momentum": 0}}
    trainer = in_fp16("data parallel", config, gradient, scales := Scales(), max_steps=4)
    assert gather(scales.seen) == [[16] * 4, [16, 8, 8, 8]]
    taken = [(call, rank) for call in range(1, 5) for rank in (0, 1) if (call, rank) != (2, 1)]
    shapes = [weight.shape for weight in Given(noise).parameters()]
    steps = [[noise(call, shape, rank).ravel() for shape in shapes] for call, rank in taken]
    assert relative_error(-trainer.weights, sum(map(np.concatenate, steps)) / 2) < 1e-5
    assert gather(trainer.lr_scheduler.last_epoch) == [4, 4]


def test_diloco_is_refused_under_stage_2(backend):
    with pytest.raises(NotImplementedError, match="cannot be used with sharding stage 2"):
        in_fp16("stage 2", {"diloco": True}, noise, Scales())
