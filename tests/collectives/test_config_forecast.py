import pytest

from paddle_qcomm.collectives.config_forecast import CALLS_UNTIL_SETTLED, ConfigForecast


@pytest.mark.parametrize("loop", ["a", "ab", "abc", "aaab", "aabaaaaab", "a" * 50 + "b"])
def test_a_loop_is_learned(loop):
    forecast = ConfigForecast()
    for codec in loop * 12:
        forecast.note((codec,))
    for codec in loop * 2:
        assert forecast.expected == (codec,)
        forecast.note((codec,))


def test_nothing_is_expected_for_a_while_after_a_surprise():
    forecast = ConfigForecast()
    for codec in "a" * 20 + "b":
        forecast.note((codec,))
    for _ in range(CALLS_UNTIL_SETTLED):
        assert forecast.expected is None
        forecast.note(("b",))
    assert forecast.expected == ("b",)
