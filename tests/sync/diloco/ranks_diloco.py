"""DiLoCo in a plain loop."""

import warnings
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from ranks_grad_sync import SHAPES, Weights, of_rank
from support import as_numpy, assert_same_on_all_ranks, cpu_only, on_hosts, relative_error, silence

import paddle_qcomm as qcomm
from harness.ranks import RANK, WORLD, digest, draws, gather, wire_bytes

dist.init_parallel_env()
on_four = pytest.mark.skipif(WORLD != 4, reason="needs four ranks")
GOLDEN = Path(__file__).parents[2] / "golden" / "diloco_state_v1.safetensors"


class Job:
    """The loss pulls the weights towards a target that changes with the rank and the step."""

    def __init__(self, config, shapes=SHAPES, adam=False, dtype="float32", **options):
        self.model = Weights(shapes, dtype)
        weights, self.steps = self.model.parameters(), 0
        kind = paddle.optimizer.Adam if adam else paddle.optimizer.SGD
        self.optimizer = kind(0.1, parameters=weights)
        self.sync = qcomm.GradSync(self.model, config, optimizer=self.optimizer, **options)

    def run(self, steps, spoil=1.0):
        for _ in range(steps):
            for weight in self.model.parameters():
                target = paddle.to_tensor(draws(RANK, weight.shape, self.steps))
                (((weight - target) ** 2).sum() * (spoil / 2)).backward()
            self.sync.wait()
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.sync.step()
            self.steps += 1
        return self

    def end(self):
        self.sync.finish()
        self.sync.close()
        assert_same_on_all_ranks(*self.model.parameters())
        return self


def diloco(codec="none", **settings):
    outer = {"local_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.9}
    return {"codec": codec, "diloco": {**outer, **settings}}


def in_numpy(shape, steps, first=4, delay=0, islands=None, warm_up=0):
    """One weight, whose outer steps start at the step `first` and then come every 4 steps."""
    local, anchor, momentum = np.ones((WORLD, *shape)), np.ones(shape), 0
    for step in range(1, steps + 1):
        gradients = local - [draws(rank, shape, step - 1) for rank in range(WORLD)]
        for ranks in [list(range(WORLD))] if step <= warm_up else islands or []:
            gradients[ranks] = gradients[ranks].mean(axis=0)
        local = local - 0.1 * gradients
        if step == warm_up:
            anchor = local[0]
        if step >= first and (step - first) % 4 == 0:
            departed = local
        if step >= first + delay and (step - first - delay) % 4 == 0:
            pseudo_gradient = anchor - departed.mean(axis=0)
            momentum = 0.9 * momentum + pseudo_gradient
            anchor = anchor - 0.7 * (pseudo_gradient + 0.9 * momentum)
            local = anchor + local - departed
    return local


def test_one_local_step_without_momentum_is_data_parallel():
    ours = Job(diloco(local_steps=1, outer_lr=1, outer_momentum=0)).run(5).end()
    stock = Job("none").run(5).end()
    for got, expected in zip(ours.model.parameters(), stock.model.parameters()):
        np.testing.assert_allclose(as_numpy(got), as_numpy(expected), atol=1e-6)


@pytest.mark.parametrize("offload", [False, True])
def test_the_outer_step_and_the_closing_average(offload):
    job, expected = Job(diloco(offload=offload)).run(10), in_numpy(SHAPES["big"], 10)
    np.testing.assert_allclose(as_numpy(job.model.big), expected[RANK], atol=2e-6)
    np.testing.assert_allclose(as_numpy(job.end().model.big), expected.mean(axis=0), atol=2e-6)
    outer = job.sync._strategy.outer
    kept = [*outer._anchors.kept.values(), *outer._momenta.kept.values()]
    assert {one.place.is_cpu_place() for one in kept} == {
        offload or job.model.big.place.is_cpu_place()
    }


def test_fragments_take_turns_and_land_later():
    shapes = {"first": (500,), "second": (20, 25)}
    job = Job(diloco(fragments=2, delay=1), shapes).run(11)
    for name, first in [("first", 2), ("second", 4)]:
        expected = in_numpy(shapes[name], 11, first, delay=1)[RANK]
        np.testing.assert_allclose(as_numpy(getattr(job.model, name)), expected, atol=2e-6)
    job.end()


@on_four
@pytest.mark.parametrize(
    ("island", "layout", "islands"),
    [(2, "aaaa", [[0, 1], [2, 3]]), ("host", "abbb", [[0], [1, 2, 3]]), (1, "aabb", [])],
)
def test_islands(island, layout, islands):
    with on_hosts(layout) as group:
        job = Job(diloco("int8", island=island), group=group).run(6)
    expected = in_numpy(SHAPES["big"], 6, islands=islands)
    assert relative_error(as_numpy(job.model.big), expected[RANK]) < 0.02
    assert len(set(gather(digest(job.model.big)))) == (len(islands) or 4)
    assert f"between 2 {'islands' if island == 2 else 'hosts'}" in str(job.end().sync)


@pytest.mark.parametrize("island", [1, pytest.param(2, marks=on_four)])
def test_the_warm_up_is_exact_data_parallel(island):
    inside = {"island_codec": "int4"} if island > 1 else {}
    job = Job({**diloco("int8", island=island, **inside), "warmup_steps": 3}).run(3)
    assert_same_on_all_ranks(*job.model.parameters())
    exact = in_numpy(SHAPES["big"], 3, first=7, warm_up=3)
    np.testing.assert_allclose(as_numpy(job.model.big), exact[RANK], atol=2e-6)
    assert job.sync.stats.ratio == 1 and "after 3 exact steps" in str(job.sync)
    with silence():
        job.run(5)
    islands = [[0, 1], [2, 3]] * (island > 1)
    expected = in_numpy(SHAPES["big"], 8, first=7, islands=islands, warm_up=3)
    error = relative_error(as_numpy(job.model.big) - exact[RANK], (expected - exact)[RANK])
    assert 1e-4 < error < (0.15 if island > 1 else 0.02)
    assert 2 < job.end().sync.stats.ratio < 8 / 3


@pytest.mark.parametrize("stop", [2, 3, 5])
def test_a_resume_in_or_after_the_warm_up(stop):
    assert_resumes({**diloco("int4", fragments=2), "warmup_steps": 3}, stop)


def test_a_warm_up_that_is_dropped_on_resuming_has_ended():
    expected = Job({**diloco(), "warmup_steps": 2}).run(7).end()
    saved, job = Job({**diloco(), "warmup_steps": 100}).run(2), Job(diloco())
    job.sync.set_state_dict(saved.sync.state_dict())
    job.steps = 2
    assert digest(*job.run(5).end().model.parameters()) == digest(*expected.model.parameters())


def test_ranks_that_drift_in_the_warm_up_go_on_from_the_first_ranks_weights():
    job = Job({**diloco(), "warmup_steps": 5}).run(4)
    job.model.big.set_value(job.model.big + 1e-3 * RANK)
    with pytest.warns(UserWarning, match="starts anew, from the first rank's weights"):
        assert_same_on_all_ranks(*job.run(1).model.parameters())
    assert_same_on_all_ranks(*job.run(4).model.parameters())
    job.end()


def test_a_longer_warm_up_does_not_begin_again():
    saved = Job(diloco("int8")).run(2)
    job = Job({**diloco("int8"), "warmup_steps": 100})
    job.sync.set_state_dict(saved.sync.state_dict())
    job.steps = 2
    assert digest(*job.run(3).end().model.parameters()) == digest(
        *saved.run(3).end().model.parameters()
    )


@on_four
def test_ranks_that_become_one_island_start_from_the_anchor():
    saved, job = Job(diloco(), adam=True).run(6), Job(diloco(island=2), adam=True)
    job.sync.set_state_dict(state := saved.sync.state_dict())
    saved.end()
    with pytest.warns(UserWarning, match="starts ranks 0, 1, 2, 3 from the anchor"):
        job.sync.wait()
    assert digest(job.model.big) == digest(state["diloco"]["anchors"]["big"])
    bits = gather(digest(*job.run(1).model.parameters()))
    assert bits[0] == bits[1] != bits[2] == bits[3]
    job.end()


@on_four
def test_islands_that_the_config_leaves_out_are_named():
    saved = Job(diloco(island=2)).run(2)
    with pytest.warns(UserWarning, match="saved run had island = 2, and this one has island = 1"):
        resumed(saved, True).run(1).end()
    saved.end()


@pytest.mark.parametrize("island", ["host", WORLD, 100])
def test_a_single_island_is_refused(island):
    with pytest.raises(ValueError, match=f"all {WORLD} ranks are one island"):
        Job(diloco(island=island))


@pytest.mark.parametrize("fragments", [1, 2])
@pytest.mark.parametrize("stop", [4, 6])
def test_a_resume_is_bit_identical(fragments, stop):
    assert_resumes(diloco("int4", fragments=fragments), stop)


def assert_resumes(config, stop):
    unbroken = Job(config, adam=True).run(stop)
    saved, job = qcomm.pack(unbroken.sync.state_dict(), "none"), Job(config, adam=True)
    job.sync.set_state_dict(qcomm.unpack(saved))
    job.steps = stop
    assert_same_end(unbroken, job, 11 - stop)
    assert job.sync.stats.bytes_sent == unbroken.sync.stats.bytes_sent


def resumed(saved, given, state=None):
    """A job that goes on from another, with only these keys under `diloco`."""
    job = Job({"codec": "none", "diloco": given})
    if state is None:
        state = saved.sync.state_dict()
    if state:
        job.sync.set_state_dict(qcomm.unpack(qcomm.pack(state, "none")))
    job.steps = saved.steps
    return job


def assert_same_end(job, other, steps=9):
    ends = [digest(*one.run(steps).end().model.parameters()) for one in (job, other)]
    assert ends[0] == ends[1]


@pytest.mark.parametrize("more", [{}, {"fragments": 2, "delay": 2, "offload": True, "timeout": 99}])
def test_a_resumed_run_keeps_the_settings_that_its_config_leaves_out(more):
    saved = Job(diloco(outer_lr=0.5, **more)).run(5)
    job = resumed(saved, True)
    assert job.sync.config == saved.sync.config
    assert_same_end(job, saved)
    assert str(job.sync) == str(saved.sync)
    assert job.sync._strategy.outer.roll_call.seconds == more.get("timeout", 1800)


def test_a_key_that_the_config_sets_wins_also_at_its_default():
    saved, default = Job(diloco(outer_lr=0.5)).run(2), qcomm.Config(diloco=True).diloco.outer_lr
    job = resumed(saved, {"outer_lr": default})
    assert_same_end(job, Job(diloco(outer_lr=default)).run(2))
    with pytest.raises(ValueError, match=r"saved run's settings.* 5 fragments cannot take turns"):
        resumed(saved, {"fragments": 5})
    job = resumed(saved, {"outer_lr": default} if RANK else {})
    with pytest.raises(ValueError, match=r"rank 0: outer_lr = 0\.5; ranks? 1"):
        job.run(1)


def test_a_rank_without_a_state_takes_the_saved_settings_too():
    saved = Job(diloco(outer_lr=0.5, fragments=2, delay=0)).run(4)
    job = resumed(saved, True, {} if RANK else None)
    with pytest.warns(UserWarning, match="from the anchor"):
        job.run(4)
    assert_same_on_all_ranks(job.model.square)
    assert job.end().sync.state_dict()["diloco"]["settings"]["outer_lr"] == 0.5


@pytest.mark.parametrize("given", [{}, {"fragments": 2, "delay": 40}])
def test_a_state_without_settings_keeps_the_defaults_of_its_time(given):
    saved = Job(diloco(local_steps=100, **given)).run(98)
    state = saved.sync.state_dict()
    del state["diloco"]["settings"]
    state["diloco"]["version"] = 2
    assert_same_end(resumed(saved, given, state), saved, steps=3)


@pytest.mark.parametrize("island", [1, pytest.param(2, marks=on_four)])
def test_a_wait_for_each_micro_batch_counts_no_step(island):
    inside = {"island_codec": "int4"} if island > 1 else {}
    job = Job({**diloco(island=island, **inside), "warmup_steps": 2})
    for step in range(2):
        for _ in range(5):
            target = paddle.to_tensor(draws(RANK, SHAPES["big"], step))
            (((job.model.big - target) ** 2).sum() / 10).backward()
            job.sync.wait()
        job.optimizer.step()
        job.optimizer.clear_grad()
        job.sync.step()
    exact = in_numpy(SHAPES["big"], 2, first=6, warm_up=2)
    np.testing.assert_allclose(as_numpy(job.end().model.big), exact[RANK], atol=2e-6)


def test_weights_that_are_loaded_late_or_differ_become_one_anchor():
    job = Job(diloco())
    job.model.big.set_value(np.full(SHAPES["big"], 10.0 + RANK, np.float32))
    with pytest.warns(UserWarning, match="starts anew, from the first rank's weights"):
        job.run(4, spoil=0)
    assert (job.end().model.big == 10).all()


def test_the_golden_state():
    job = Job(diloco("int4", fragments=2), {"first": (200,), "second": (200,)}, adam=True)
    state = qcomm.unpack(GOLDEN.read_bytes(), "numpy")
    job.sync.set_state_dict(state)
    loaded = job.sync.state_dict()["diloco"]
    assert loaded["island"].pop("protection")["records"] == []
    kept = {key: loaded[key] for key in state["diloco"]} | {"version": 1}
    assert qcomm.pack(kept, "none") == qcomm.pack(state["diloco"], "none")
    assert state["diloco"]["due"] == 7 and job.run(2).end().sync.stats.steps == 8
    with pytest.raises(ValueError, match="other trainable weights: see big"):
        Job(diloco()).sync.set_state_dict({**state, "error_feedback": {}})


@pytest.mark.parametrize(
    ("version", "given"), [(2, {"local_steps": 4, "fragments": 2}), (3, {})], ids=["2", "3"]
)
def test_the_golden_state_of_version(version, given):
    config = {**diloco("int4", fragments=2), "warmup_steps": 1}
    job = Job({**config, "diloco": given}, {"first": (200,), "second": (200,)}, adam=True)
    state = qcomm.unpack(GOLDEN.with_stem(f"diloco_state_v{version}").read_bytes(), "numpy")
    job.sync.set_state_dict(state)
    loaded = qcomm.unpack(qcomm.pack(job.sync.state_dict()["diloco"], "none"), "numpy")
    assert loaded["island"].pop("protection")["records"] == []
    settings = qcomm.Config(**config).diloco.model_dump()
    saved = {"settings": settings, **state["diloco"], "ranks": WORLD, "island_number": RANK}
    saved["version"] = 3
    if state["diloco"]["ranks"] > RANK:
        np.testing.assert_equal(loaded, saved)
    else:  # A new island, which starts from the anchor.
        for key in ("anchors", "momenta", "averages", "steps"):
            np.testing.assert_equal(loaded[key], saved[key])
    assert (saved["started_at"], saved["in_flight"], saved["due"]) == (1, ["first"], 8)
    assert job.run(2).end().sync.stats.steps == 9


@pytest.mark.parametrize("fragments", [1, 2])
def test_non_finite_weights_never_reach_the_anchor(fragments):
    job = Job(diloco("int4", fragments=fragments), adam=True).run(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job.run(1, spoil=np.nan if RANK == 1 else 1).run(9).end()
    told = [one for one in caught if "rank 1 has non-finite weights" in str(one.message)]
    assert len(told) == (RANK == 1)
    assert all((abs(as_numpy(weight)) < 0.99).mean() > 0.9 for weight in job.model.parameters())


def test_a_sum_that_overflows_is_dropped():
    job = Job(diloco("fp16", local_steps=1))
    with pytest.warns(UserWarning, match="its sum overflowed"):
        job.run(1, spoil=1e9)
    assert (job.end().model.big == 1).all()


def test_master_weights_take_the_outer_step():
    model = Weights(dtype="bfloat16")
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    sync = qcomm.GradSync(model, diloco(local_steps=1, outer_momentum=0), optimizer=optimizer)
    # The CPU build has no update for bf16. This move is too small for bf16 to show.
    master = optimizer._create_master_weight(model.big)
    master.set_value(1 + 1e-4 * of_rank(RANK)["big"])
    optimizer._create_master_weight(model.odd).set_value(np.full(131, 2, np.float32))
    sync.step()
    moved = 0.7e-4 * np.mean([of_rank(rank)["big"] for rank in range(WORLD)], axis=0)
    assert relative_error(as_numpy(master) - 1, moved) < 0.01 and (as_numpy(model.big) == 1).all()
    assert as_numpy(model.odd) == pytest.approx(1.7, rel=0.004)
    fresh = Job(diloco(), dtype="bfloat16")
    fresh.sync.set_state_dict(qcomm.unpack(qcomm.pack(sync.state_dict(), "none"), "numpy"))
    assert digest(fresh.optimizer._master_weights[fresh.model.big.name]) == digest(master)


@cpu_only
@pytest.mark.parametrize("fragments", [1, 2])
def test_a_hundredth_of_the_bytes(fragments):
    shapes, sent = {"first": (20_000,), "second": (20_000,)}, []
    stock = paddle.zeros([40_000])
    job = Job(diloco("int8", local_steps=50, fragments=fragments), shapes)
    for work in (lambda: job.run(200).sync.finish(), lambda: dist.all_reduce(stock)):
        start = wire_bytes()
        work()
        sent.append(wire_bytes() - start)
    assert 100 < 200 * sent[1] / sent[0] < job.end().sync.stats.ratio * 1.1


def test_mistakes_in_the_loop_are_named():
    with pytest.raises(TypeError, match="pass the optimizer"):
        qcomm.GradSync(Weights(), diloco())
    with pytest.raises(RuntimeError, match=r"with `warmup_steps`, call sync\.wait\(\)"):
        Job({**diloco(), "warmup_steps": 1}).sync.step()
    job = Job(diloco())
    job.sync.wait()
    job.model.big.set_value(job.model.big + 1)
    with pytest.raises(RuntimeError, match=r"call sync\.step\(\) after each optimizer step"):
        job.sync.finish()
    model = Weights()
    model.big.stop_gradient = True
    sync = qcomm.GradSync(model, diloco(), optimizer=paddle.optimizer.SGD(1.0, model.parameters()))
    model.big.stop_gradient, model.odd.stop_gradient = False, True
    with pytest.raises(RuntimeError, match="has no anchor for it"):
        sync.step()
    with pytest.warns(UserWarning, match=r"finish\(\) was not called"):
        Job(diloco()).run(1).sync.close()
