from types import SimpleNamespace

import pytest

from paddle_qcomm.collectives.pipeline import InFlight


@pytest.mark.parametrize(("joins", "waits"), [(False, ["first"]), (True, [])])
def test_jobs_that_start_together_wait_for_nothing(joins, waits):
    def job(name):
        yield
        yield SimpleNamespace(wait=lambda: waited.append(name))

    waited, running = [], InFlight()
    running.start([job("first")])
    running.joins_last_start = joins
    running.start([job("second")])
    assert waited == waits
    running.start([job("third")])
    assert sorted(waited) == ["first", "second"]
