"""Parameters whose small gradients would drown get a finer codec, in plain loops."""

import re
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from ranks_grad_sync import Weights
from support import as_numpy, assert_same_on_all_ranks

import paddle_qcomm as qcomm
from harness.ranks import RANK, WORLD, digest, draws, gather
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression.protection.error_record import mean_over_ranks
from paddle_qcomm.compression.protection.ladder import ladder_for
from paddle_qcomm.compression.protection.weight_error import Estimate

dist.init_parallel_env()
GOLDEN = Path(__file__).parents[2] / "golden" / "protection_v1.safetensors"
SHAPES = {"even": (96, 256), "uneven": (96, 256), "vector": (1024,)}
ROUNDINGS = 1 if WORLD == 2 else 2


def sizes(name, factor):
    return np.where(np.arange(SHAPES[name][-1]) % 12, 1, 1 if name == "even" else factor)


def gradient(name, factor, step, rank):
    return (draws(rank, SHAPES[name], step) * sizes(name, factor)).astype(np.float32)


class Job:
    def __init__(self, config, steps=0):
        self.model, self.steps = Weights(SHAPES), steps
        self.sync = qcomm.GradSync(self.model, config)

    def step(self, factor=1e4):
        """Returns each parameter's true error of one rounding. `factor` may be a list, by rank."""
        factors = np.broadcast_to(factor, WORLD)
        self.model.clear_gradients()
        self.model.backward(
            **{name: gradient(name, factors[RANK], self.steps, RANK) for name in SHAPES}
        )
        self.sync.wait()
        errors = {}
        for name in SHAPES:
            every = [gradient(name, one, self.steps, rank) for rank, one in enumerate(factors)]
            lost = as_numpy(getattr(self.model, name).grad) - np.mean(every, axis=0)
            errors[name] = np.sqrt(
                WORLD / ROUNDINGS * np.mean((lost / sizes(name, factors.max())) ** 2)
            )
        self.steps += 1
        return errors

    def rungs(self):
        records = self.sync.state_dict()["protection"]["records"]
        return {record["name"]: record["rung"] for record in records}

    def bits(self):
        assert_same_on_all_ranks(*self.model.gradients())
        return digest(*self.model.gradients())


@pytest.mark.parametrize(
    ("codec", "factor", "stand_in"),
    [("int8", 1e4, "bf16"), ("int4", 20, "int8"), ("int4", 1e4, "bf16")],
)
def test_the_first_step_is_protected_and_says_so(codec, factor, stand_in, backend, capsys):
    job = Job(codec)
    errors, usual = job.step(factor), {"int8": 0.007, "int4": 0.11}[codec]
    assert errors["even"] == pytest.approx(usual, rel=0.3)
    assert max(errors["uneven"], errors["vector"]) < (0.005 if stand_in == "bf16" else 0.06)
    job.bits()
    for _ in range(4):
        job.step(factor)
    estimates, stats = job.sync.per_weight_errors(), job.sync.stats
    assert all(0.5 < estimates[name] / errors[name] < 2 for name in SHAPES), (estimates, errors)
    assert (stats.worst_parameter, stats.worst_error) == ("even", estimates["even"])
    job.sync.close()
    lines = capsys.readouterr().out.splitlines()
    if RANK == 0:
        (protected,) = [line for line in lines if "protected" in line]
        assert re.search(rf"of 2 parameters .* uneven \(\S+, now {stand_in}\)", protected)
        extra = 25600 * (qcomm.get_codec(stand_in).bits - qcomm.get_codec(codec).bits) / 8
        assert f"costs {extra / 1e3:.1f} kB in each sync" in protected
        assert re.search(r"largest per-weight error is \S+, in even$", lines[-1])


def test_data_parallel_tells_the_same():
    model = qcomm.DataParallel(Weights(SHAPES), qcomm="int8")
    model({name: gradient(name, 1e4, 0, RANK) for name in SHAPES}).backward()
    errors = model.qcomm_per_weight_errors()
    assert errors["uneven"] < 0.002 < errors["even"] == model.qcomm_stats.worst_error < 0.01


def test_auto_tells_the_error_of_its_trial_and_then_that_of_its_choice():
    job, told = Job("auto"), []
    while not job.sync.state_dict()["chosen"]:
        told.append(job.sync.stats.worst_error)
        job.step()
    assert any(0.004 < error < 0.01 for error in told), told  # That of `int8`.
    assert job.sync.stats.worst_error == max(job.sync.per_weight_errors().values(), default=0)


def test_a_rule_wins_and_its_error_is_still_shown():
    job = Job({"rules": [{"match": "uneven", "codec": "int8"}]})
    errors = job.step(100)
    assert errors["vector"] < 0.005 and errors["uneven"] > 0.1
    assert job.sync.stats.worst_parameter == "uneven"
    assert job.sync.stats.worst_error == pytest.approx(errors["uneven"], rel=0.2)


def test_ranks_decide_alike_if_only_one_has_large_values():
    job = Job("int8")
    assert job.step([1e4, *[1] * (WORLD - 1)])["uneven"] < 0.005
    assert gather(job.rungs()) == [{"even": 0, "uneven": 1, "vector": 1}] * WORLD


def test_a_parameter_is_measured_after_the_warm_up_and_once_it_has_a_gradient():
    job = Job({"warmup_steps": 2})
    job.step(1), job.step(1)
    job.model.clear_gradients()
    job.model.backward(uneven=np.zeros(SHAPES["uneven"], np.float32))
    job.sync.wait()
    assert job.sync.per_weight_errors() == {}
    assert job.step()["uneven"] < 0.005


@pytest.mark.parametrize("codec", ["int8", "int4"])
@pytest.mark.parametrize("bucket_mb", [25, 0.05], ids=["one bucket", "overlapped"])
def test_a_sudden_growth_sends_no_noise_and_is_protected_within_two_steps(
    codec, bucket_mb, backend
):
    job = Job({"codec": codec, "bucket_mb": bucket_mb})
    for _ in range(4):
        job.step(1)
    errors = [job.step(1e5)["uneven"] for _ in range(3)]
    # An error of 1 is that of a gradient left out. Unguarded, it would be in the hundreds.
    assert max(errors) < 1.5 and errors[-1] < 0.005, errors
    assert job.rungs()["even"] == 0
    job.bits()


def test_an_alarm_over_a_real_growth_does_not_delay_the_next():
    job = Job("int8")
    for _ in range(3):
        job.step(1)
    for _ in range(3):
        job.model.clear_gradients()
        job.model.backward(**{name: 20 * gradient(name, 1, 0, RANK) for name in SHAPES})
        job.sync.wait()
    assert [job.step(1e5)["uneven"] for _ in range(2)][-1] < 0.005


def test_overflows_do_not_put_the_first_sample_off():
    job = Job({"codec": "fp8"})  # It has no guard to ask for a sample.
    for _ in range(3):
        job.model.clear_gradients()
        job.model.backward(uneven=np.full(SHAPES["uneven"], np.inf, np.float32))
        job.sync.wait()
    job.step()
    assert "uneven" in job.sync.per_weight_errors()


def test_ranks_whose_limits_differ_choose_alike():
    ladder = ladder_for(qcomm.get_codec("int8"))._replace(limits=(0.04 + RANK / 100,))
    ((found, shared),) = mean_over_ranks([Estimate([0.042], 1.0)], [ladder], Transport.of())
    assert gather(shared.rung_for(found.errors)) == [0] * WORLD


def test_one_odd_batch_protects_for_a_few_steps_and_without_a_word(capsys):
    job, rungs = Job("int8"), []
    for factor in (30, 1, 1, 1, 1):
        job.step(factor)
        rungs.append(job.rungs()["uneven"])
    assert (rungs[0], rungs[-1]) == (1, 0) and "uneven" not in capsys.readouterr().out


def test_a_parameter_gets_its_codec_back():
    job = Job("int8")
    for _ in range(5):
        job.step(30)
    assert job.rungs()["uneven"] == 1
    for _ in range(160):
        job.step(1)
    assert job.rungs()["uneven"] == 0


@pytest.mark.parametrize("stop", [3, 4, 5, 10])
@pytest.mark.parametrize("bucket_mb", [25, 0.05], ids=["one bucket", "overlapped"])
def test_a_resume_gives_the_same_bits_also_during_an_alarm(stop, bucket_mb):
    def rest_of(job, last=13):
        return [(job.step(1 if job.steps < 3 else 1e4), job.bits()) for _ in range(job.steps, last)]

    config = {"codec": "int4", "bucket_mb": bucket_mb}
    rest_of(unbroken := Job(config), stop)
    saved, expected = qcomm.pack(unbroken.sync.state_dict()), rest_of(unbroken)
    unbroken.sync.close()
    resumed = Job(config, stop)
    resumed.sync.set_state_dict(qcomm.unpack(saved))
    assert rest_of(resumed) == expected


def test_a_rank_without_the_decisions_takes_the_others():
    (first := Job("int8")).step()
    state, second = first.sync.state_dict(), Job("int8")
    second.sync.set_state_dict({**state, "protection": None} if RANK else state)
    assert second.step(1)["uneven"] < 0.005
    second.bits()


def test_golden_state():
    job, state = Job("int4"), qcomm.unpack(GOLDEN.read_bytes())
    job.sync.set_state_dict(state)
    assert qcomm.pack(job.sync.state_dict()["protection"]) == qcomm.pack(state["protection"])
    errors = job.step(1)
    assert errors["uneven"] < 0.005 < 0.05 < errors["even"]
    state["protection"]["records"][0]["peak"] = -1.0
    with pytest.raises(ValueError, match=r"the protection.* damaged: records.0.peak"):
        job.sync.set_state_dict(state)


def test_dilocos_moves_are_protected(capsys):
    model, outer = Weights(SHAPES), {"local_steps": 2, "outer_lr": 1, "outer_momentum": 0}
    optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
    sync = qcomm.GradSync(model, {"diloco": outer}, optimizer=optimizer)
    for step in range(2):
        model.backward(**{name: gradient(name, 1e3, step, RANK) for name in SHAPES})
        sync.wait()
        optimizer.step()
        optimizer.clear_grad()
        sync.step()
    sync.finish()
    sync.close()
    every = [gradient("uneven", 1e3, step, rank) for step in range(2) for rank in range(WORLD)]
    lost = as_numpy(model.uneven) - (1 - np.sum(every, axis=0) / WORLD)
    assert np.sqrt(np.mean((lost / sizes("uneven", 1e3)) ** 2)) < 0.005
    assert RANK or "protected the moves of 2 parameters" in capsys.readouterr().out
