import paddle
import pytest

from paddle_qcomm import get_codec
from paddle_qcomm.codecs.packers import packer_for
from paddle_qcomm.codecs.pieces import TileRange
from paddle_qcomm.compression.meter import ErrorMeter


@pytest.mark.parametrize(("count", "read"), [(5000, 5000), (1 << 20, 1 << 18)])
def test_the_error_is_measured_on_a_bounded_sample(count, read, monkeypatch):
    def round_trip(piece):
        counts.append(piece.count)
        return stock(piece)

    paddle.seed(0)
    packer, meter = packer_for(get_codec("int8"), [paddle.randn([count])]), ErrorMeter(False, 3)
    stock, counts = packer.round_trip, []
    monkeypatch.setattr(packer, "round_trip", round_trip)
    for _ in range(4):
        meter(packer, [TileRange.whole(count)])
    assert counts == [read] * 2 and 0.006 < meter.relative_error() < 0.007
