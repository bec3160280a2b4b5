import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
from codec_limits import ERROR_LIMITS, EVERY_CODEC
from hypothesis import given
from hypothesis import strategies as st

from paddle_qcomm import pack, unpack
from paddle_qcomm.config import names as codec_names

GOLDEN = Path(__file__).parents[1] / "golden" / "pack_v1.safetensors"
WEIGHT = np.sin(np.arange(3000) ** 2).astype(np.float32).reshape(30, 100)
PLAIN = {"step": 7, "lr": 1e-3, "best": math.inf, 3: None, "tags": ["a", (True, b"\x00")], "e": {}}
GOLDEN_CONFIG = {"codec": "adaptive", "bits": 5, "rules": [{"match": "*.half", "codec": "int8"}]}


def golden_state():
    layer = {"weight": WEIGHT, "half": WEIGHT.astype(ml_dtypes.bfloat16)}
    return {"layer": layer, "ids": np.arange(5), "count": np.int32(2), **PLAIN}


def error(got, expected=WEIGHT):
    got = got.astype("float32").numpy() if paddle.is_tensor(got) else got.astype(np.float32)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("codec", EVERY_CODEC)
def test_every_codec_from_paddle_and_from_numpy(codec):
    data = pack({"weight": WEIGHT}, codec=codec)
    assert data == pack({"weight": paddle.to_tensor(WEIGHT)}, codec=codec)
    tensor, array = unpack(data)["weight"], unpack(data, "numpy")["weight"]
    assert paddle.is_tensor(tensor) and (tensor.numpy() == array).all() and array.flags.writeable
    assert error(array) <= ERROR_LIMITS[codec] and (len(data) < WEIGHT.nbytes) == (codec != "none")


@pytest.mark.parametrize("codec", ["int8", "none"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_floats_keep_their_dtype_both_ways(codec, dtype):
    name = np.dtype(dtype).name
    for value in (WEIGHT.astype(dtype), paddle.to_tensor(WEIGHT).astype(name)):
        data = pack({"w": value}, codec=codec)
        tensor, array = unpack(data, "paddle")["w"], unpack(data, "numpy")["w"]
        assert (tensor.dtype, array.dtype) == (getattr(paddle, name), dtype)
        assert error(tensor) == error(array) < 0.009


@pytest.mark.parametrize(
    "array",
    [
        np.arange(2000) + 2**60,
        np.arange(2000, dtype=np.uint16),
        np.arange(2000, dtype=">i4"),
        np.arange(2000).reshape(40, 50).T,
        np.arange(2000) % 2 == 0,
        WEIGHT.astype(np.float64),
        WEIGHT * np.complex64(1j),
        WEIGHT.astype(ml_dtypes.float8_e4m3fn),
        np.zeros((0, 3), np.float32),
        np.array(0.1, np.float32),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_what_is_not_quantized_comes_back_unchanged(array):
    data = pack({"a": array}, codec="int4")
    got = unpack(data, "numpy")["a"]
    assert (got.dtype.name, got.shape) == (array.dtype.name, array.shape) and (got == array).all()
    if array.dtype == np.uint16:  # Paddle would read it as bf16.
        with pytest.raises(TypeError, match="a: Paddle has no uint16"):
            unpack(data)
    else:
        assert pack(unpack(data), codec="int4") == data


@pytest.mark.parametrize("form", ["paddle", "numpy", "raw"])
def test_plain_values_and_nesting(form):
    state = unpack(pack({"outer": {"inner": PLAIN}, "nan": math.nan, "f": np.float32(0.1)}), form)
    assert state["outer"] == {"inner": PLAIN} and math.isnan(state["nan"])
    assert type(state["f"]) is np.float32 and state["f"] == np.float32(0.1)


def test_a_model_and_its_optimizer():
    model = paddle.nn.Linear(64, 64)
    optimizer = paddle.optimizer.AdamW(
        paddle.optimizer.lr.NoamDecay(64, 10), parameters=model.parameters()
    )
    model(paddle.ones([2, 64])).sum().backward()
    optimizer.step()
    config = {"rules": [{"match": "optimizer.*", "codec": "none"}]}
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    restored, weight = unpack(pack(state, config)), model.weight.numpy()
    assert pack(restored["optimizer"], "none") == pack(state["optimizer"], "none")
    model.set_state_dict(restored["model"])
    assert 0 < error(model.weight, weight) < 0.008


def test_raw_is_not_quantized_twice():
    data = pack(golden_state(), GOLDEN_CONFIG)
    raw = unpack(data, "raw")
    weight = raw["layer"]["weight"]
    assert (weight.codec, weight.dtype, weight.shape) == ("adaptive", "float32", (30, 100))
    assert weight.payload.dtype == np.uint8 and raw["ids"].tolist() == [0, 1, 2, 3, 4]
    assert pack(raw, codec="int4") == data


def test_raw_needs_no_codec_and_the_others_name_it(monkeypatch):
    data = pack({"w": WEIGHT}, "linear8")
    monkeypatch.delitem(codec_names.USER_CODECS, "linear8")
    assert pack(unpack(data, "raw")) == data
    with pytest.raises(ValueError, match=r"w: unknown codec 'linear8'.*must be registered"):
        unpack(data)


def test_golden_file():
    state = unpack(GOLDEN.read_bytes(), "numpy")
    layer = state.pop("layer")
    assert 0 < error(layer["weight"]) < 0.07 and 0 < error(layer["half"]) < 0.009
    assert layer["half"].dtype == ml_dtypes.bfloat16
    assert state.pop("ids").tolist() == [0, 1, 2, 3, 4] and state == {"count": 2, **PLAIN}
    with safetensors.safe_open(GOLDEN, "numpy") as file:
        assert json.loads(file.metadata()["paddle_qcomm"])["version"] == 1


def test_golden_file_with_zeros():
    state = unpack(GOLDEN.with_name("pack_v2.safetensors").read_bytes(), "numpy")
    for name, limit in [("int8", 0.009), ("int4", 0.15), ("adaptive", 0.25)]:
        assert not state[name][state["exact"] == 0].any()
        assert np.linalg.norm(state[name] - state["exact"]) < limit * np.linalg.norm(state["exact"])


@pytest.mark.parametrize(("codec", "version"), [("int8", 2), ("fp8", 1), ("none", 1)])
def test_only_what_older_releases_would_misread_has_a_newer_version(codec, version):
    assert rb"version\": %d" % version in pack({"w": WEIGHT}, codec)


@given(st.floats(0, 1, exclude_max=True))
def test_truncated(fraction):
    data = GOLDEN.read_bytes()
    with pytest.raises(ValueError, match="truncated"):
        unpack(data[: int(len(data) * fraction)])


def test_no_altered_byte_goes_unnoticed():
    data = GOLDEN.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for at in [*range(start), *range(start, len(data), 97)]:
        # In the header, a changed size or version reads as missing bytes or a newer format.
        with pytest.raises(
            ValueError, match="altered|truncated|newer" if at < start else "altered"
        ):
            unpack(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
    with pytest.raises(ValueError, match="altered"):
        unpack(data + b"\0")


def test_newer_and_foreign_data():
    with pytest.raises(ValueError, match="version 3, which is newer"):
        unpack(GOLDEN.read_bytes().replace(rb"version\": 1", rb"version\": 3"))
    for foreign in (safetensors.numpy.save({"w": WEIGHT}), b"\x80\x04 a pickle, say"):
        with pytest.raises(ValueError, match=r"not written by paddle_qcomm\.pack"):
            unpack(foreign)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"a\.b: pack takes tensors.*not set"):
        pack({"a": {"b": {1}}})
    with pytest.raises(TypeError, match="a: pack takes arrays of numbers"):
        pack({"a": np.array([object()])})
    with pytest.raises(TypeError, match="a: pack takes dense tensors"):
        pack({"a": paddle.eye(3).to_sparse_coo(2)})
    with pytest.raises(TypeError, match="mask"):
        pack({"a": np.ma.masked_less(WEIGHT, 0)})
    with pytest.raises(TypeError, match="takes a dict"):
        pack(WEIGHT)
    with pytest.raises(TypeError, match="takes the bytes"):
        unpack("model.safetensors")
    with pytest.raises(ValueError, match="Did you mean 'numpy'"):
        unpack(GOLDEN.read_bytes(), "nunpy")
    with pytest.warns(UserWarning, match="matches nothing.*weight"):
        pack({"weight": WEIGHT}, {"rules": [{"match": "wieght", "codec": "none"}]})
