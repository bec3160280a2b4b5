from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from ranks_grad_sync import SHAPES, Weights, of_rank
from support import WITH_FEEDBACK, as_numpy, assert_same_on_all_ranks, needs_peers, relative_error

import paddle_qcomm as qcomm
from harness.ranks import RANK, WORLD, digest, draws

dist.init_parallel_env()
GOLDEN = Path(__file__).parents[1] / "golden" / "grad_sync_v1.safetensors"
MEAN = sum(of_rank(rank)["big"] for rank in range(WORLD)) / WORLD


def step(sync, model, **changes):
    model.clear_gradients()
    model.backward(**{**of_rank(RANK), **changes})
    sync.wait()
    return as_numpy(model.big.grad)


def start(config):
    model = Weights()
    return qcomm.GradSync(model, config), model


@needs_peers
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "config",
    [
        WITH_FEEDBACK,
        {"codec": "adaptive", "bits": 3},
        {"codec": "normfloat4"},
        {"codec": "blockwise8bit", "error_feedback": True},
    ],
    ids=lambda config: config["codec"],
)
def test_feedback_makes_up_for_both_quantizations(config):
    job = start({**config, "bucket_mb": 0.05})
    results = [step(*job) for _ in range(8)]
    # Without it, or with it on one quantization only, this would be 1 or about 0.7.
    assert relative_error(np.mean(results, 0), MEAN) < 0.3 * relative_error(results[0], MEAN)
    assert_same_on_all_ranks(*job[1].gradients())


@needs_peers
@pytest.mark.parametrize(
    ("config", "names"),
    [
        (WITH_FEEDBACK, {"big", "odd", "square"}),
        ("int4", set()),
        ({"codec": "float4", "error_feedback": False}, set()),
        ({**WITH_FEEDBACK, "warmup_steps": 1}, set()),
        ("int8", set()),
        ({"rules": [{"match": "big", "codec": "float4"}]}, {"big"}),
        ({"error_feedback": True, "rules": [{"match": "[bs]*", "codec": "none"}]}, {"odd"}),
    ],
)
def test_where_feedback_is_on_and_that_it_takes_a_byte_for_each_value(config, names):
    sync, model = start(config)
    step(sync, model)
    stored = sync.state_dict()["error_feedback"]
    assert set(stored) == names
    for name, entry in stored.items():
        assert entry["residual"].dtype == paddle.uint8
        assert entry["residual"].size == -(-np.prod(SHAPES[name]) // 128) * 132


@needs_peers
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", ["odd", "tiny"], ids=["quantized", "exact"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_step_zeroes_the_feedback_on_every_rank(name, bad):
    sync, model = start(WITH_FEEDBACK)
    first, second = step(sync, model), step(sync, model)
    assert (first != second).any()
    broken = {name: np.full(SHAPES[name], bad if RANK == 1 else 1, np.float32)}
    step(sync, model, **broken)
    assert (step(sync, model) == first).all()
    step(sync, model, **broken)
    assert sync.state_dict()["error_feedback"] == {}


@needs_peers
@pytest.mark.parametrize("shape", [(200, 300), (300, 200)])
def test_a_heads_residual_that_was_saved_as_flat_values_is_kept(shape):
    """Release 0.1.0 saved it so, where it did not know the matrix for a head."""

    class LMHead(Weights):
        pass

    def second_step(second_kind):
        first, second = Weights({"big": shape}), second_kind({"big": shape})
        earlier, later = qcomm.GradSync(first, WITH_FEEDBACK), qcomm.GradSync(second, WITH_FEEDBACK)
        first.backward(big=draws(RANK, shape))
        earlier.wait()
        later.set_state_dict(earlier.state_dict())
        second.backward(big=np.full(shape, 1e-9, np.float32))  # So it sends only the residual.
        later.wait()
        return as_numpy(second.big.grad), later.state_dict()["error_feedback"]["big"]["matrix"]

    (got, by_token), (expected, flat) = second_step(LMHead), second_step(Weights)
    assert (by_token[0], flat[0]) == (300, 1)
    assert relative_error(got, expected) < 0.3


@needs_peers
def test_feedback_is_state_and_does_not_depend_on_buckets(backend):
    unbroken, resumed = start(WITH_FEEDBACK), start({**WITH_FEEDBACK, "bucket_mb": 0.01})
    step(*unbroken)
    state = unbroken[0].state_dict()
    expected = step(*unbroken)
    resumed[0].set_state_dict(qcomm.unpack(qcomm.pack(state)))
    assert (step(*resumed) == expected).all()
    with pytest.warns(UserWarning, match="drops the saved error feedback of 3 parameters"):
        start("int8")[0].set_state_dict(state)
    state["error_feedback"]["big"]["residual"] = paddle.zeros([5], "uint8")
    with pytest.raises(ValueError, match=r"damaged: error_feedback.big: .* 21780 values"):
        resumed[0].set_state_dict(state)


@needs_peers
def test_golden_state():
    sync, model = start({"codec": "int4", "warmup_steps": 2})
    sync.set_state_dict(qcomm.unpack(GOLDEN.read_bytes()))
    step(sync, model, odd=np.full(131, 1e-9, np.float32))
    assert 0.01 < relative_error(as_numpy(model.odd.grad), np.sin(np.arange(131) ** 2)) < 0.2
    assert sync.state_dict()["error_feedback"] == {}  # Without feedback, it is sent only once.


@needs_peers
def test_the_first_matching_rule_wins():
    rules = [{"match": "b?g", "codec": "none"}, {"match": "[bs]*", "codec": "int4"}]
    sync, model = start({"rules": rules})
    assert relative_error(step(sync, model), MEAN) < 1e-6 and "83% of the values exact" in str(sync)
    for name, low, high in [("square", 0.08, 0.2), ("odd", 0.003, 0.012)]:
        mean = sum(of_rank(rank)[name] for rank in range(WORLD)) / WORLD
        assert low < relative_error(as_numpy(getattr(model, name).grad), mean) < high


def test_rules_that_decide_nothing_get_a_warning(recwarn):
    model = nn.LayerDict({"embed": nn.Embedding(9, 4), "norm": nn.LayerNorm(4), "head": nn.Layer()})
    model["head"].weight = model["embed"].weight
    patterns = ["head.weight", "*nrom*", "*.bias", "norm.bias"]
    qcomm.GradSync(model, {"rules": [{"match": one, "codec": "none"} for one in patterns]})
    misspelt, shadowed = (str(one.message) for one in recwarn if "qcomm rule" in str(one.message))
    assert "'*nrom*' matches nothing" in misspelt and "nearest are: norm.weight" in misspelt
    assert "'norm.bias' has no effect" in shadowed


def test_a_table_too_narrow_to_compress_gets_a_warning():
    with pytest.warns(UserWarning, match="pads each token of weight from 32 to 128"):
        qcomm.GradSync(nn.Embedding(2048, 32))


MAX_RULE = {"codec": "int4", "rules": [{"match": "big", "codec": "fp32_max_grad"}]}


@pytest.mark.parametrize("master", ["no", "before", "after"])
@pytest.mark.parametrize("warmup_steps", [0, 5])
def test_max_across_ranks_and_micro_batches(master, warmup_steps):
    model = Weights()
    if master == "before":
        MixPrecisionLayer(model, "bfloat16")
    sync = qcomm.GradSync(model, {**MAX_RULE, "warmup_steps": warmup_steps})
    if master == "after":
        MixPrecisionLayer(model, "bfloat16")
    for seeds in ([0, 1, 2], [3, 4]):
        for seed in seeds:
            with sync.no_sync():
                model.backward(**of_rank(RANK, seed))
                sync.wait()
        sync.wait()
        gradient = model.big.grad if master == "no" else model.big.main_grad
        every = [of_rank(rank, seed)["big"] for rank in range(WORLD) for seed in seeds]
        assert (gradient.numpy() == np.max(every, axis=0)).all()
        once = digest(gradient)
        sync.wait()
        assert digest(gradient) == once
        gradient.detach().zero_()


@needs_peers
def test_max_ignores_ranks_without_a_gradient_and_keeps_non_finite_values():
    sync, model = start(MAX_RULE)
    values = -np.abs(draws(0, SHAPES["big"]))
    values[0, :3] = np.nan, -np.inf, np.inf
    for _ in range(2):  # In the second step, the other ranks have a gradient of zeros.
        model.clear_gradients()
        model.backward(**({"big": values} if RANK == 1 else {"odd": of_rank(RANK)["odd"]}))
        sync.wait()
        got = model.big.grad.numpy().ravel()
        assert not np.isfinite(got[:3]).any() and (got[3:] == values.ravel()[3:]).all()
