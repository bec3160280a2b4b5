"""What every strategy must do, in a Trainer on the test device."""

import functools
import logging
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddlenlp.trainer import TrainerCallback
from sharded_checks import SHORT, Given, mode, noise, run
from support import WITH_FEEDBACK, relative_error

import paddle_qcomm
from harness.jobs.fleets import leave_fleet
from harness.ranks import RANK, gather
from paddle_qcomm.compression import tuner
from paddle_qcomm.hooks.backward.end import BACKWARD_END
from paddle_qcomm.hooks.optimizers import OPTIMIZER_EVENTS
from paddle_qcomm.paddle_compat.frames import calling_trainer

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
# Its ranks' steps add up to data parallel's, since the gradients do not depend on the weights.
PLAIN_AVERAGE = {"local_steps": 2, "outer_lr": 1, "outer_momentum": 0}
STRATEGIES = {
    "data parallel": ({}, SHORT),
    "diloco": ({"diloco": PLAIN_AVERAGE}, SHORT),
    "stage 1": ({}, mode(1)),
    "split_param": ({}, mode(1, "split_param")),
    "stage 2": ({}, mode(2)),
    "stage 3": ({}, mode(3)),
}
each_strategy = pytest.mark.parametrize("name", STRATEGIES)


def train(name, door="callback", resume=None, gradient=noise, callbacks=(), **changes):
    def make_model():
        model = Given(gradient)
        model.calls = 6 if resume else 0
        return model

    config, options = STRATEGIES[name]
    options = {**options, "make_model": make_model, "max_steps": 5, "logging_steps": 5, **changes}
    leave_fleet()
    return run(door, {**WITH_FEEDBACK, **config}, options, resume, sgd=1.0, callbacks=callbacks)


@functools.cache
def unbroken(name):
    return train(name, save_strategy="steps", save_steps=3)


def our_replacements():
    """Where Paddle's modules and classes hold something of ours, found without a list of hooks."""
    modules = [module for name, module in sys.modules.items() if name.startswith("paddle.")]
    modules = [module for module in modules if hasattr(module, "__dict__")]
    members = [member for module in modules for member in vars(module).values()]
    owners = [*modules, *{id(kind): kind for kind in members if isinstance(kind, type)}.values()]
    return {
        (owner.__name__, name)
        for owner in owners
        for name, value in list(vars(owner).items())
        if is_ours(value)
    }


def is_ours(value):
    value = value.__func__ if type(value).__name__ == "method" else value
    if type(value).__name__ == "function":
        return value.__code__.co_filename.startswith(paddle_qcomm.__path__[0])
    return str(type(value).__module__).startswith("paddle_qcomm")


@each_strategy
def test_it_trains_as_stock_does_on_fewer_bytes(name, backend):
    ours, stock = unbroken(name), train(name, "stock")
    assert 1e-3 < relative_error(ours.weights, stock.weights) < 0.06
    assert len(set(gather(ours.weights.tobytes()))) == 1
    assert ours.watch.logs[-1]["qcomm/ratio"] > 7


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "diloco"])
def test_where_no_codec_pays_auto_makes_stocks_calls(name, backend, monkeypatch):
    def calls_after_the_first_step(door, resume=None, **changes):
        options = {**STRATEGIES[name][1], "make_model": lambda: Given(noise), **changes}
        leave_fleet()
        trainer = run(door, "auto", {**options, "logging_steps": 1}, resume, sgd=1.0)
        # Sharding goes on to agree on a few flags. The smallest calls are the tests' own.
        flags = "" if name == "data parallel" else "int32"
        calls = (call for call in trainer.calls if call[1] not in (flags, "-"))
        return trainer, [call for call in calls if call[1] != "uint8" or call[2] > 200]

    monkeypatch.setattr(tuner, "cheapest", lambda times: "none")
    _, stock = calls_after_the_first_step("stock", max_steps=2)
    saving = {"save_strategy": "steps", "save_steps": 10}
    ours, calls = calls_after_the_first_step("callback", max_steps=12, **saving)
    assert calls[-len(stock) :] == stock and any(dtype == "uint8" for _, dtype, _ in calls)
    assert ours.watch.logs[-1]["qcomm/ratio"] == 1
    assert len(set(gather(ours.weights.tobytes()))) == 1
    checkpoint = f"{ours.args.output_dir}/checkpoint-10"
    _, calls = calls_after_the_first_step("mixin", checkpoint, max_steps=12)
    assert calls == stock


class Thawing(Given):
    """Its last weight is frozen during the calls in `frozen`. Call 0 is its wrapping."""

    def __init__(self, frozen):
        super().__init__(noise)
        self.frozen, self.b.stop_gradient = frozen, 0 in frozen

    def forward(self, input_ids, labels):
        self.b.stop_gradient = self.calls + 1 in self.frozen
        return super().forward(input_ids, labels)


@pytest.mark.parametrize("frozen", [range(4, 12), range(5)], ids=["later", "at first"])
def test_auto_goes_on_syncing_a_weight_that_thaws(frozen, backend, monkeypatch):
    monkeypatch.setattr(tuner, "cheapest", lambda times: "none")
    leave_fleet()
    options = {"make_model": lambda: Thawing(frozen), "gradient_accumulation_steps": 1}
    options.update(max_steps=13, ddp_find_unused_parameters=True)
    trainer = run("callback", "auto", options, sgd=1.0)
    assert len(set(gather(trainer.weights.tobytes()))) == 1 and trainer.model.b.abs().sum() > 0


class SendsTokens(TrainerCallback):
    channel = None

    def on_step_begin(self, args, state, control, **kwargs):
        strategy = calling_trainer(self)[0].callback_handler.callbacks[0]._session._strategy
        self.channel = channel = self.channel or strategy.add_channel("experts")
        with channel.timed():
            tokens, codec = paddle.ones([1 << 20]), paddle_qcomm.get_codec("int8")
            channel.all_gather(tokens, codec, channel.transport)[1].wait()


@pytest.mark.parametrize(("name", "kinds"), [("diloco", ""), ("split_param", "weights and ")])
def test_a_new_kind_of_traffic_is_logged_by_itself(name, kinds, backend, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("paddle_qcomm"), "handlers", [caplog.handler])
    log = train(name, callbacks=[sender := SendsTokens()]).watch.logs[-1]
    assert log["qcomm/experts_ratio"] == pytest.approx(32 / 8.25, abs=0.001)
    assert log["qcomm/total_ratio"] < 0.9 * unbroken(name).watch.logs[-1]["qcomm/ratio"]
    assert sender.channel.stats.steps == 5 and sender.channel.stats.seconds > 0
    assert RANK or f"; with the {kinds}experts, " in caplog.text


@each_strategy
def test_it_resumes_bit_for_bit(name, backend):
    resumed = train(name, "mixin", f"{unbroken(name).args.output_dir}/checkpoint-3")
    assert np.array_equal(resumed.weights, unbroken(name).weights)


@each_strategy
@pytest.mark.parametrize("last_call", [4, None], ids=["interrupted", "finished"])
def test_nothing_stays_patched(name, last_call, backend):
    def gradient(call, shape):
        if call == 3 and not during:
            during.update(our_replacements())
        if call == last_call:
            raise KeyboardInterrupt
        return noise(call, shape)

    def listeners():
        return len(OPTIMIZER_EVENTS.listeners), len(BACKWARD_END.listeners)

    before, listening, during = our_replacements(), listeners(), set()
    if last_call:
        with pytest.raises(KeyboardInterrupt):
            train(name, gradient=gradient)
    else:
        trainer = train(name, gradient=gradient, max_steps=2)
        owners = trainer, trainer.optimizer, trainer.model_wrapped, *trainer.model.parameters()
        left = [key for owner in owners for key, value in vars(owner).items() if is_ours(value)]
        # These stay by design: one compresses a second run, and one builds Paddle's own reducer.
        assert left in (["train"], ["train", "_reducer"])
    assert during > before
    assert (our_replacements(), listeners()) == (before, listening)
