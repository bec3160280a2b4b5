from dataclasses import replace

import pytest

from harness.cost_model import CodecCost, Fleet, compressed_sync, stock_sync

GB = 1e-9
# 4 hosts of 2 ranks behind links of 1 GB/s. Nothing else takes time.
LINKS_ONLY = Fleet(4, 2, GB, GB, 2 * GB, inside=0, memory=0, gradient_buffer=0, weight_buffer=0)
INT8 = CodecCost(8, 0)


def test_stock_sends_48_bits_a_weight_around_a_ring():
    assert stock_sync(LINKS_ONLY, 8e9, 4) == pytest.approx((28, 14, 0))
    assert stock_sync(LINKS_ONLY, 8e9, 2).gradients == pytest.approx(14)


def test_a_gradient_leaves_its_host_once():
    assert compressed_sync(LINKS_ONLY, 8e9, 4, INT8, 2) == pytest.approx((6, 1.75, 0))
    assert compressed_sync(LINKS_ONLY, 8e9, 4, INT8, None).weights == pytest.approx(14)


@pytest.mark.parametrize(
    ("changes", "codec_seconds", "expected"),
    [({}, GB, 6), ({}, 2 * GB, 8), ({"inside": GB / 4}, GB, 8), ({"memory": GB / 8}, GB, 12)],
)
def test_work_counts_once_it_is_slower_than_the_link(changes, codec_seconds, expected):
    sync = compressed_sync(replace(LINKS_ONLY, **changes), 8e9, 4, CodecCost(8, codec_seconds), 2)
    assert sync.gradients == pytest.approx(expected)


def test_the_host_counts_for_each_buffer():
    fleet = replace(LINKS_ONLY, gradient_buffer=0.001, weight_buffer=0.002)
    assert compressed_sync(fleet, 7e9, 4, INT8, 2).host == pytest.approx(53 * 0.003)
    assert compressed_sync(fleet, 7e9, 4, INT8, None).host == pytest.approx(53 * 0.001)


def test_paddle_ops_add_their_passes_to_the_link():
    link_only = replace(LINKS_ONLY, has_kernels=False)
    with_memory = replace(link_only, memory=GB / 1000)
    link, both = (
        compressed_sync(fleet, 1e9, 4, CodecCost(8, 0), 2.5).weights
        for fleet in (link_only, with_memory)
    )
    assert link == pytest.approx(2.5 / 8 * 7 / 8)
    assert both - link == pytest.approx((38 + 94 * 7 / 8 + (64 + 135) / 8) / 1000)
