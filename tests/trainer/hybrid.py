"""Checks of data parallel beside pipeline or tensor parallel, on four ranks."""

import functools

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

from harness.jobs.training import build, finish
from harness.ranks import digest, gather


def local_weights(trainer):
    """The digest of this rank's part, which its data-parallel peer must share."""
    mine = digest(*trainer.model.parameters())
    every = gather(mine)
    assert {
        every[rank] for rank in fleet.get_hybrid_communicate_group().get_data_parallel_group().ranks
    } == {mine}
    return mine


class Checks:
    """A subclass gives `options`, `tied`, and `is_copy` for weights that other data groups hold."""

    def run(self, door, config="int8", resume=None, **changes):
        return finish(build(door, config, **{**self.options, **changes}), resume)

    @functools.cached_property
    def stock(self):
        return self.run("stock")

    @pytest.mark.parametrize("backend", ["cuda"], indirect=True)
    def test_none_matches_stock_and_int8_sends_a_quarter_of_the_gradient_bytes(self, backend):
        exact, ours = self.run("callback", "none"), self.run("mixin")
        for got, expected in zip(exact.model.parameters(), self.stock.model.parameters()):
            np.testing.assert_allclose(got.numpy(), expected.numpy(), atol=2e-5)
        assert ours.watch.loss == pytest.approx(self.stock.watch.loss, rel=0.01)
        assert local_weights(ours) != local_weights(exact)
        # On two ranks, an all-reduce sends a tensor's size. All other traffic must be as in stock.
        gradients = 4 * sum(int(weight.size) for weight in ours.model.parameters())
        gradients = sum(gather(gradients))
        other = self.stock.watch.bytes_per_step - gradients
        assert 0.25 < (ours.watch.bytes_per_step - other) / gradients <= 0.28
        print("total bytes / stock", ours.watch.bytes_per_step / self.stock.watch.bytes_per_step)

    def test_only_the_data_group_carries_payloads(self, monkeypatch):
        def noting(whole, part, group=None, *args, **kwargs):
            if part.dtype == paddle.uint8 and part.size > 10_000:
                groups.add(tuple(group.ranks))
            return all_gather(whole, part, group, *args, **kwargs)

        all_gather, groups = paddle.distributed.stream.all_gather, set()
        trainer = build("mixin", **{**self.options, "max_steps": 1})
        monkeypatch.setattr(paddle.distributed.stream, "all_gather", noting)
        finish(trainer)
        assert groups == {tuple(trainer.dp_group.ranks)}

    @pytest.mark.parametrize("backend", ["cuda"], indirect=True)
    def test_resume_is_bit_identical_and_copies_stay_equal(self, backend):
        unbroken = self.run(
            "callback", "adaptive", save_strategy="steps", save_steps=2, **self.tied
        )
        checkpoint = f"{unbroken.args.output_dir}/checkpoint-2"
        resumed = self.run("callback", "adaptive", resume=checkpoint, **self.tied)
        assert local_weights(resumed) == local_weights(unbroken)
        copies = [
            weight for weight in unbroken.model.parameters() if self.is_copy(weight, unbroken.model)
        ]
        assert copies and len(set(gather(digest(*copies)))) == 1
