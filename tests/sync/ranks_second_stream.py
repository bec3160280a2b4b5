"""A device's second stream gives the results of the first, or is not used."""

import paddle.distributed as dist
import pytest
from ranks_diloco import Job, diloco
from ranks_overlap import EACH_LAYER_A_BUCKET, Chain
from support import OLD_PADDLE, RANK, as_numpy, relative_error

import paddle_qcomm as qcomm

dist.init_parallel_env()
CASES = pytest.mark.parametrize(
    ("backend", "codec", "reason"),
    [
        ("gpu ops", "int8", "int8 runs on Paddle ops"),
        ("portable", "int4", "int4 runs on Paddle ops"),
        ("cuda", "uniform8bit", "uniform8bit runs on Paddle ops"),
        ("cuda", "int4", "Paddle 2.6 reuses memory" * OLD_PADDLE),
    ],
    indirect=["backend"],
)


def assert_close(got, expected):
    for one, other in zip(got, expected):
        assert relative_error(as_numpy(one), as_numpy(other)) < 1e-3


@CASES
def test_overlap(backend, codec, reason):
    def run(overlap):
        model = Chain()
        config = {**EACH_LAYER_A_BUCKET, "codec": codec, "overlap": overlap}
        sync = qcomm.GradSync(model, config)
        for seed in range(3):
            model.clear()
            sync._strategy.channel.meter.is_requested = True
            model.backward(RANK, seed)
            sync.wait()
        sync.close()
        return model.gradients(), str(sync)

    (got, line), (expected, _) = run(True), run(False)
    assert_close(got, expected)
    assert (f"no overlap ({reason}" if reason else ", overlap") in line


@CASES
def test_streaming_diloco(backend, codec, reason, monkeypatch):
    config = diloco(codec, fragments=2, delay=1)
    job = Job(config).run(9).end()
    monkeypatch.setattr(
        "paddle_qcomm.sync.diloco.outer_loop.why_no_background", lambda *args: "a test says"
    )
    assert_close(job.model.parameters(), Job(config).run(9).end().model.parameters())
    assert reason in str(job.sync) and ("wait for each" in str(job.sync)) == bool(reason)
