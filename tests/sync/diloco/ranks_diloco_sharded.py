"""DiLoCo with two sharded ranks in each island, on four ranks of the test device."""

import functools
import shutil
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cpu_stand_ins import MasterAdamW
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils
from paddlenlp.trainer import TrainerCallback
from sharded_checks import Given, mode, noise, run
from support import as_numpy, relative_error, silence
from weight_jobs import Small, job, of, train

import paddle_qcomm as qcomm
from harness.jobs.fleets import init_fleet, leave_fleet
from harness.ranks import RANK, SAMPLES, digest, gather

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
# Step 5 is saved between outer steps, while a fragment is on its way.
SETTINGS = {"max_steps": 7, "save_strategy": "steps", "save_steps": 5, "learning_rate": 1e-3}
SETTINGS.update(
    make_model=of(Small, odd=(), freezes=False), per_device_train_batch_size=1, logging_steps=7
)
TWO = {"sharding_parallel_degree": 2}
MODES = {
    "stage 1": [],
    "split_param": ["split_param"],
    "tensor fusion": ["enable_stage1_tensor_fusion"],
    "overlapped broadcasts": ["enable_stage1_broadcast_overlap"],
    "overlapped gathers": [
        "split_param",
        "enable_stage1_overlap",
        "enable_stage1_allgather_overlap",
    ],
}
STREAMING = {"local_steps": 4, "fragments": 2, "delay": 2}
CONFIGS = {
    "exact": {"codec": "none", "warmup_steps": 2, "diloco": STREAMING},
    "int4": {
        "codec": "int4",
        "weights": "int8",
        "diloco": {**STREAMING, "island": 2, "island_codec": "int4"},
    },
}


@pytest.fixture(autouse=True)
def without_fleet_afterwards():
    yield
    leave_fleet()


def options_for(name):
    return job(1, *MODES[name], **TWO, **SETTINGS)


@functools.cache
def sharded(name, config):
    return train(CONFIGS[config], options_for(name))


@functools.cache
def unsharded():
    leave_fleet()
    options = {key: value for key, value in options_for("stage 1").items() if "shard" not in key}
    return train({**CONFIGS["exact"], "diloco": {**STREAMING, "island": 2}}, options)


def checkpoint(trainer):
    return Path(trainer.args.output_dir, "checkpoint-5")


def file_of(trainer, rank=RANK):
    return checkpoint(trainer) / f"qcomm_rank{rank}_of_4.safetensors"


def saved(trainer, rank=RANK):
    return qcomm.unpack(file_of(trainer, rank).read_bytes(), "numpy")["diloco"]


@pytest.mark.parametrize("name", MODES)
def test_it_matches_the_unsharded_run_with_half_the_state(name, backend):
    ours, whole = sharded(name, "exact"), unsharded()
    assert len(set(gather(ours.weights.tobytes()))) == 1
    start = np.concatenate([as_numpy(weight).ravel() for weight in Small(odd=()).parameters()])
    error = relative_error(ours.weights - start, whole.weights - start)
    share = file_of(ours).stat().st_size / file_of(whole).stat().st_size
    print(f"RES {name}: the weights' moves differ by {error:.1e}, and the state is {share:.2f}")
    assert error < 1e-3
    shards, expected = [saved(ours, rank) for rank in (0, 1)], saved(whole, 0)
    for key, anchor in expected["anchors"].items():
        parts = [shard["anchors"][key].ravel() for shard in shards if key in shard["anchors"]]
        np.testing.assert_allclose(np.concatenate(parts), anchor.ravel(), atol=1e-6)
    assert 0.35 < share < 0.65


@pytest.mark.filterwarnings("error:qcomm drops", "error:DiLoCo")
@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, "exact") for name in MODES),
        ("split_param", "int4"),
        ("stage 1", "int4"),
    ],
)
def test_a_resume_with_a_fragment_in_flight_is_bit_identical(name, config, backend):
    unbroken = sharded(name, config)
    state = saved(unbroken)
    assert state["due"] == 6 and any(gather(bool(state["averages"])))
    resumed = train(CONFIGS[config], options_for(name), str(checkpoint(unbroken)))
    assert np.array_equal(resumed.weights, unbroken.weights)
    assert len(set(gather(resumed.weights.tobytes()))) == 1


def test_cut_weights_are_quantized_as_well_as_whole_ones(backend):
    config = {"codec": "int8", "diloco": {"local_steps": 2, "outer_lr": 1, "outer_momentum": 0}}
    options = mode(
        1, "split_param", **TWO, make_model=of(Given, gradient=noise), max_steps=2, logging_steps=2
    )
    stock, ours = (run(door, config, options, sgd=1.0) for door in ("stock", "mixin"))
    assert 1e-3 < relative_error(ours.weights, stock.weights) < 0.01
    assert ours.watch.logs[-1]["qcomm/ratio"] > 7


def test_nothing_crosses_between_the_islands_in_a_local_step(backend):
    """One island takes its third step while the other has not yet begun its second."""

    class Hold(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == (1 if RANK >= 2 else 3):
                dist.barrier()

    options = mode(1, **TWO, make_model=of(Given, gradient=noise), max_steps=4, logging_steps=4)
    options.update(fp16=True, scale_loss=16.0)
    config = {"codec": "none", "diloco": {"local_steps": 4, "outer_lr": 1, "outer_momentum": 0}}
    # The usual watch gathers from all ranks in every step.
    ours = run("mixin", config, options, None, 1.0, [Hold()], lambda t: t.remove_callback(t.watch))
    stock = run("stock", 0, options, None, 1.0)
    assert relative_error(ours.weights, stock.weights) < 1e-5


def test_an_overflow_skips_the_step_in_its_island_alone(backend):
    def gradient(call, shape):
        return noise(call, shape) * np.float32(1e37 if (call, RANK) == (2, 1) else 1)

    options = mode(1, **TWO, make_model=of(Given, gradient=gradient), gradient_accumulation_steps=1)
    config = {"codec": "none", "diloco": {"local_steps": 3, "outer_lr": 1, "outer_momentum": 0}}
    trainer = run("mixin", config, {**options, "fp16": True, "scale_loss": 16.0}, sgd=1.0)
    assert gather(float(trainer.scaler._scale)) == [8, 8, 16, 16]
    taken = [(call, rank) for call in (1, 2, 3) for rank in range(4) if call != 2 or rank > 1]
    shapes = [weight.shape for weight in Given(noise).parameters()]
    steps = [[noise(call, shape, rank).ravel() for shape in shapes] for call, rank in taken]
    assert relative_error(-trainer.weights, sum(map(np.concatenate, steps)) / 4) < 1e-5


def test_an_island_that_lacks_one_file_starts_from_the_anchor_as_a_whole(backend):
    def gradient(call, shape):
        return noise(call, shape) * np.float32(1e37 if (call, RANK) == (1, 1) else 1)

    options = mode(1, **TWO, gradient_accumulation_steps=1, fp16=True, scale_loss=16.0)
    config, saving = {"diloco": {"local_steps": 8}}, {"save_strategy": "steps", "save_steps": 2}
    saving["make_model"] = of(Given, gradient=gradient)
    first = run("mixin", config, {**options, **saving}, sgd=1.0)
    assert gather(float(first.scaler._scale)) == [8, 8, 16, 16]
    folder = Path(first.args.output_dir, "checkpoint-2")
    if RANK == 0:
        (folder / "qcomm_rank3_of_4.safetensors").unlink()
    dist.barrier()
    options["make_model"] = of(Given, gradient=noise)
    with pytest.warns(UserWarning, match="starts ranks 2, 3 from the anchor"):
        resumed = run("mixin", config, options, str(folder), sgd=1.0)
    assert gather(float(resumed.scaler._scale)) == [8] * 4


def test_a_state_of_other_shards_is_refused_on_every_rank(backend):
    ours, whole, folder = sharded("stage 1", "exact"), unsharded(), "with-another-state"
    if RANK == 0:
        shutil.copytree(checkpoint(ours), folder)
        shutil.copyfile(file_of(whole, 3), Path(folder, file_of(ours, 3).name))
    dist.barrier()
    with pytest.raises(
        ValueError, match=r"rank 3: .* is for the whole model, and this rank updates"
    ):
        train(CONFIGS["exact"], options_for("stage 1"), folder)


@pytest.mark.parametrize(
    ("options", "island", "message"),
    [
        ({}, 1, "all 4 ranks are one island, since they shard one model"),
        (TWO, "host", "with diloco.island = host, all 4 ranks are one island"),
    ],
)
def test_a_single_island_is_refused(options, island, message, backend):
    with pytest.raises(ValueError, match=message):
        train({"diloco": {"island": island}}, job(1, **options))


class Loop:
    """The stock job's optimizer, in a loop of its own."""

    def __init__(self, config):
        init_fleet(**mode(1, "split_param", **TWO))
        with paddle.utils.unique_name.guard():
            self.model = Small(odd=())
        mix_precision_utils.MixPrecisionLayer(self.model, "bfloat16")
        trainable = [weight for weight in self.model.parameters() if weight.trainable]
        optimizer = MasterAdamW(1e-3, parameters=trainable, multi_precision=True)
        self.wrapped = fleet.distributed_model(self.model)
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        self.optimizer = fleet.distributed_optimizer(optimizer)
        self.sync = qcomm.GradSync(self.wrapped, config, optimizer=self.optimizer)

    def load(self, state):
        with paddle.utils.unique_name.guard():  # Masters get the names of a new process.
            self.sync.set_state_dict(qcomm.unpack(state))

    def run(self, first, last, counts=True, spoil=1.0):
        for step in range(first, last):
            sample = {
                key: paddle.to_tensor(ids[None]) for key, ids in SAMPLES[4 * step + RANK].items()
            }
            (self.wrapped(**sample) * spoil).backward()
            with paddle.utils.unique_name.guard():
                self.optimizer.step()
            self.optimizer.clear_grad()
            if counts:
                self.sync.step()
        return self

    def end(self):
        self.sync.finish()
        self.sync.close()
        (only,) = set(gather(digest(*self.model.parameters())))
        return only


def test_a_loop_of_its_own_resumes_and_takes_in_a_new_island(backend):
    unbroken = Loop(CONFIGS["int4"]).run(0, 3)
    bits = gather(digest(*unbroken.model.parameters()))
    assert bits[0] == bits[1] != bits[2] == bits[3]
    state = qcomm.pack(unbroken.sync.state_dict(), "none")
    expected = unbroken.run(3, 6).end()
    resumed = Loop(CONFIGS["int4"])
    resumed.load(state)
    with silence():
        assert resumed.run(3, 6).end() == expected
    joined = Loop(CONFIGS["int4"])
    if RANK >= 2:
        joined.load(state)
    with pytest.warns(UserWarning, match="starts ranks 0, 1 from the anchor"):
        joined.run(3, 4, counts=False)
    anchors = joined.sync.state_dict()["diloco"]["anchors"]
    assert digest(*anchors.values()) == digest(*qcomm.unpack(state)["diloco"]["anchors"].values())
    with pytest.raises(RuntimeError, match=r"call sync\.step\(\) after each optimizer step"):
        joined.run(4, 7, counts=False)
    joined.end()


def test_non_finite_weights_set_a_whole_island_back(backend):
    loop = Loop({"diloco": {"local_steps": 2}}).run(0, 1)
    with pytest.warns(UserWarning) if RANK < 2 else silence():
        loop.run(1, 2, spoil=np.nan if RANK == 1 else 1.0)
    assert loop.run(2, 4).end()
    assert all(np.isfinite(as_numpy(weight)).all() for weight in loop.model.parameters())
