"""The closing line's estimate, on a link whose speed and steps whose times are given."""

import logging
import re
from types import SimpleNamespace

import paddle.distributed as dist
import pytest
from paddle import nn

import paddle_qcomm as qcomm
from harness.ranks import RANK
from paddle_qcomm.sync import report

dist.init_parallel_env()


@pytest.mark.parametrize(
    ("seconds_per_byte", "verdict"),
    [
        (1e-6, "about 1100 ms, so this is 5.50x as fast"),
        (1e-8, "about 110 ms, so compression does not"),
    ],
)
def test_stocks_step_is_ours_with_stocks_bytes(seconds_per_byte, verdict, monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(report, "time", clock)
    monkeypatch.setattr(report, "seconds_per_byte", lambda *args: seconds_per_byte)
    monkeypatch.setattr(logging.getLogger("paddle_qcomm"), "handlers", [caplog.handler])
    sync = qcomm.GradSync(nn.Linear(4, 4))
    run, stats = report.RunReport(sync._strategy), sync.stats
    for seconds in [
        30,
        5,
        0.2,
        0.2,
        9,
        0.2,
    ]:  # Kernels compile first, and an evaluation comes later.
        clock.now += seconds
        for key, added in {"steps": 1, "timed_steps": 1, "seconds": 0.1}.items():
            vars(stats)[key] += added
        stats.bytes_sent, stats.stock_bytes = stats.steps * 250_000, stats.steps * 10**6
        run.end_step()
    run.close()
    sync.close()
    assert RANK or re.search(f"a step takes 200 ms, 50% of it in sync.*{verdict}", caplog.text)


def test_models_that_train_one_after_another_share_the_verdict(monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(report, "time", clock)
    monkeypatch.setattr(report, "seconds_per_byte", lambda *args: 1e-6)
    monkeypatch.setattr(logging.getLogger("paddle_qcomm"), "handlers", [caplog.handler])
    first, second = (qcomm.GradSync(nn.Linear(4, 4)) for _ in range(2))
    run = report.RunReport(first._strategy)
    run.add(second._strategy)
    added = {"steps": 1, "timed_steps": 1, "seconds": 0.05, "bytes_sent": 1, "stock_bytes": 10**6}
    for sync in [first] * 40 + [second] * 40:
        clock.now += 0.2
        for key, amount in added.items():
            vars(sync.stats)[key] += amount
        run.end_step(sync._strategy)
    for sync in (first, second):
        run.close(sync._strategy)
        sync.close()
    verdict = "over 80 steps.*a step takes 200 ms, 25% of it in sync"
    assert RANK or re.search(verdict, caplog.text, re.DOTALL)
