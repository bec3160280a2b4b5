"""`codec: auto`. The links' speed is made up by delaying what is sent."""

import time
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest

import paddle_qcomm as qcomm
from harness.jobs.training import train, weights
from harness.ranks import RANK, gather
from paddle_qcomm.codecs.packers import FusedPacker
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression.tuner import cheapest
from paddle_qcomm.paddle_compat import tensors

dist.init_parallel_env()
OPTIONS = {"max_steps": 12, "logging_steps": 2, "per_device_train_batch_size": 1}


def slow_down(monkeypatch, seconds_for):
    def delayed(stock, place):
        def call(transport, *args, **kwargs):
            if RANK == 1 and tensors.count_of(args[place]) > 1000:
                time.sleep(seconds_for(args[place]))
            return stock(transport, *args, **kwargs)

        return call

    # Each with the place of the tensor that it sends among its arguments.
    for name, place in [("all_reduce", 0), ("start_gather", 1)]:
        monkeypatch.setattr(Transport, name, delayed(getattr(Transport, name), place))


def test_a_slow_link_gets_int8_and_a_resume_keeps_it(monkeypatch, capsys):
    config = {"codec": "auto", "warmup_steps": 1}
    slow_down(monkeypatch, lambda tensor: tensors.nbytes_of(tensor) / 4e6)
    unbroken = train("mixin", config, save_strategy="steps", save_steps=10, **OPTIONS)
    assert gather(unbroken.watch.logs[-1]["qcomm/ratio"]) == [pytest.approx(3.88, abs=0.01)] * 2
    assert RANK or "auto chose int8: a step's sync takes" in capsys.readouterr().out
    monkeypatch.undo()
    resumed = train(
        "callback", config, resume=f"{unbroken.args.output_dir}/checkpoint-10", **OPTIONS
    )
    assert weights(resumed) == weights(unbroken)
    assert RANK or "codec auto (int8)" in capsys.readouterr().out
    assert ["qcomm/error" in log for log in unbroken.watch.logs] == [True, *[False] * 4, True]
    checkpoint = Path(unbroken.args.output_dir, "checkpoint-10")
    if RANK == 1:
        (checkpoint / "qcomm_rank1_of_2.safetensors").unlink()
    assert weights(train("mixin", config, resume=str(checkpoint), **OPTIONS)) == weights(unbroken)


def test_feedback_survives_a_trial_and_not_the_choice_of_none(monkeypatch, recwarn):
    slow_down(monkeypatch, lambda tensor: 0.1 * (tensor.dtype == paddle.uint8))
    model = paddle.nn.Linear(128, 128)
    sync, kept = qcomm.GradSync(model, {"codec": "auto", "error_feedback": True}), []
    for step in range(12):
        model(paddle.randn([2, 128])).sum().backward()
        sync.wait()
        if step == 2:  # The trial starts again.
            sync.set_state_dict(sync.state_dict())
        kept.append(bool(sync.state_dict()["error_feedback"]))
    assert kept == [False, *[True] * 10, False]
    assert not [one for one in recwarn if "drops" in str(one.message)]


def test_int4_is_tried_only_if_the_config_allows_it(monkeypatch):
    def choice(config):
        model = paddle.nn.Linear(256, 256)
        sync = qcomm.GradSync(model, config)
        for _ in range(12):
            model(paddle.randn([8, 256])).square().sum().backward()
            sync.wait()
            model.clear_gradients()
        sync.close()
        return sync.state_dict()["chosen"]

    slow_down(monkeypatch, lambda tensor: tensors.nbytes_of(tensor) / 2e6)
    assert (choice("auto"), choice({"codec": "auto", "min_bits": 4})) == ("int8", "int4")
    with pytest.raises(ValueError, match="min_bits = 4 has no effect on int8"):
        qcomm.Config(min_bits=4)


def test_slow_codecs_get_none(monkeypatch):
    def slowly(packer, *args, encode=FusedPacker.encode_into):
        time.sleep(0.2 * RANK)
        return encode(packer, *args)

    monkeypatch.setattr(FusedPacker, "encode_into", slowly)
    assert gather(train("callback", "auto", **OPTIONS).watch.logs[-1]["qcomm/ratio"]) == [1, 1]


def test_a_coarser_codec_must_be_clearly_faster():
    assert cheapest({"none": 100, "bf16": 95, "int8": 92}) == "none"
    assert cheapest({"none": 100, "bf16": 60, "int8": 58}) == "bf16"
    assert cheapest({"none": 100, "bf16": 95, "int8": 80}) == "int8"


def test_it_needs_steps():
    for use in (
        lambda: qcomm.all_reduce(paddle.ones([4]), codec="auto"),
        lambda: qcomm.patch("auto").__enter__(),
        lambda: qcomm.get_codec("auto"),
        lambda: qcomm.pack({"a": 1}, codec="auto"),
        lambda: qcomm.Config(rules=[{"match": "*", "codec": "auto"}]),
    ):
        with pytest.raises(ValueError, match="times training steps"):
            use()
