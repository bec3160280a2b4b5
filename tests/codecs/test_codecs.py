"""Properties that every codec must have, on its kernels and in its portable version."""

from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from codec_limits import ERROR_LIMITS, EVERY_CODEC
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from paddle_qcomm import Codec, Config, get_codec, register_codec
from paddle_qcomm.codecs.base import FlatCodec
from paddle_qcomm.codecs.formats import rotation
from paddle_qcomm.config import names as codec_names
from paddle_qcomm.kernels.formats import MARKING_FORMATS

ROUNDING = {"float32": 1e-6, "float16": 5e-4, "bfloat16": 4e-3}
GOLDEN = Path(__file__).parents[1] / "golden"

every_codec = pytest.mark.parametrize("name", EVERY_CODEC)
both_versions = pytest.mark.parametrize("portable", [False, True], ids=["kernels", "portable"])
counts, seeds = st.integers(1, 9000), st.integers(0, 1000)


def gaussian(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count).astype(np.float32)


def encode(name, values, portable):
    codec, tensor = get_codec(name), paddle.to_tensor(values)
    return codec.encode_portable(tensor) if portable else codec.encode(tensor)


def decode(name, payload, count, portable):
    codec = get_codec(name)
    decoded = codec.decode_portable(payload, count) if portable else codec.decode(payload, [count])
    return decoded.numpy()


def round_trip(name, values, portable):
    return decode(name, encode(name, values, portable), len(values), portable)


def distance(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@every_codec
@given(counts, seeds, st.sampled_from(list(ROUNDING)))
def test_sizes_and_dtypes(name, count, seed, dtype):
    codec, tensor = get_codec(name), paddle.to_tensor(gaussian(count, seed)).astype(dtype)
    payload = codec.encode(tensor)
    assert (payload.dtype, payload.shape) == (paddle.uint8, [codec.nbytes(count)])
    decoded = codec.decode(payload, [1, count], dtype)
    assert (decoded.dtype, decoded.shape) == (tensor.dtype, [1, count])
    got, expected = (one.astype("float32").numpy().ravel() for one in (decoded, tensor))
    assert distance(got, expected) <= ERROR_LIMITS[name] + ROUNDING[dtype]
    assert (payload == codec.encode(tensor.astype("float32"))).all()


@every_codec
@given(counts, seeds)
def test_kernels_and_portable_version_share_a_format(name, count, seed):
    values = gaussian(count, seed)
    payloads = [encode(name, values, portable) for portable in (False, True)]
    results = [decode(name, one, count, portable) for one in payloads for portable in (False, True)]
    assert distance(results[0], results[1]) < 1e-6 and distance(results[2], results[3]) < 1e-6
    # The encoders may round a value that lies on a boundary to either side.
    # In a short tensor, two of scaled-fp16's largest steps outweigh that codec's share.
    two_steps = 2 * 2**-9 / count**0.5 if name == "scaled-fp16" and count else 0
    assert distance(results[0], results[2]) <= max(0.25 * ERROR_LIMITS[name], two_steps)


@every_codec
@both_versions
@given(st.integers(-30, 37), seeds)
def test_any_magnitude(name, portable, exponent, seed):
    values = gaussian(1000, seed) * np.float32(
        10.0 ** (exponent % 4 if name == "fp16" else exponent)
    )
    assert distance(round_trip(name, values, portable), values) <= ERROR_LIMITS[name]


@every_codec
@both_versions
@given(counts, st.sampled_from([0.0, 1.0, -3.25, 1e-30, 3e38]))
def test_zeros_and_constants(name, portable, count, constant):
    if name == "fp16" and constant:
        constant = np.sign(constant) * np.clip(abs(constant), 1e-4, 65504)
    values = np.full(count, constant, np.float32)
    decoded = round_trip(name, values, portable)
    assert distance(decoded, values) <= ERROR_LIMITS[name] if constant else not decoded.any()


@every_codec
@both_versions
@given(counts, seeds, st.sampled_from([np.inf, -np.inf, np.nan]))
def test_non_finite_values_are_never_clamped(name, portable, count, seed, bad):
    values = gaussian(count, seed)
    values[seed % count] = bad
    assert not np.isfinite(round_trip(name, values, portable)[seed % count])


@every_codec
@both_versions
def test_zeros_beside_other_blocks_stay_zero(name, portable):
    values = gaussian(1024) + 3
    values[256:512] = 0
    assert not round_trip(name, values, portable)[256:512].any()


@pytest.mark.parametrize("name", sorted(set(codec_names.BUILT_IN) - {"scaled-fp16"}))
@both_versions
@given(counts, seeds, st.sampled_from([0.01, 0.5, 0.99]))
def test_zeros_among_other_values_stay_zero(name, portable, count, seed, share):
    values = gaussian(count + 999, seed) * (
        np.random.default_rng(seed + 1).random(count + 999) > share
    )
    payload = encode(name, values, portable)
    decoded = decode(name, payload, len(values), portable)
    assert not decoded[values == 0].any()
    other = decode(name, payload, len(values), not portable)
    assert not other[values == 0].any() and distance(other, decoded) < 1e-6
    if name in MARKING_FORMATS:
        assert distance(decoded, values) <= 1.25 * ERROR_LIMITS[name]


@pytest.mark.parametrize("name", MARKING_FORMATS)
def test_tiles_without_zeros_decode_to_the_bits_of_version_1(name):
    # Written by the release's encoder. The adaptive payload of payloads_v1 has other steps.
    golden = load_file(GOLDEN / "release_0.1.0/rotated_payloads.safetensors")
    values = golden["values"]
    dense = ~np.isin(np.arange(len(values)) // 128, np.flatnonzero(values == 0) // 128)
    old = decode(name, paddle.to_tensor(golden[name]), len(values), False)
    assert dense.sum() > 300 and np.array_equal(round_trip(name, values, False)[dense], old[dense])


@pytest.mark.parametrize("name", codec_names.BUILT_IN)
@pytest.mark.parametrize("has_kernels", [True, False], ids=["kernels", "portable"])
@pytest.mark.parametrize(("dtype", "largest"), [("float16", 65504), ("bfloat16", 3.38e38)])
def test_the_largest_values_stay_finite(name, has_kernels, dtype, largest, monkeypatch):
    if not has_kernels:
        monkeypatch.setattr(FlatCodec, "has_kernels", lambda self, tensor: False)
    codec, values = get_codec(name), np.sign(gaussian(4096)) * np.float32(largest)
    values[:2048] = abs(values[:2048])
    payload = codec.encode(paddle.to_tensor(values).astype(dtype))
    decoded = codec.decode(payload, [4096], dtype).astype("float32").numpy()
    assert np.isfinite(decoded).all() != (name == "fp16" and dtype == "bfloat16")


@pytest.mark.parametrize("name", ["int8", "int4", "bf16"])
def test_a_value_beyond_fp16_still_decodes_to_inf(name):
    codec = get_codec(name)
    decoded = codec.decode(codec.encode(paddle.full([128], 1e6)), [128], "float16")
    assert np.isposinf(decoded.numpy()).all()


@both_versions
def test_fp16_overflows_to_inf(portable):
    assert round_trip("fp16", np.float32([7e4, -1e9]), portable).tolist() == [np.inf, -np.inf]


@both_versions
def test_fp8_is_e4m3(portable):
    values = gaussian(12_800) * 10 ** np.random.default_rng(0).uniform(-4, 2, 12_800).astype("f4")
    values[::128] = 448
    expected = values.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert (round_trip("fp8", values, portable) == expected).all()


@both_versions
@given(st.floats(2, 8), st.integers(1, 60), seeds)
def test_adaptive_spends_its_budget_where_the_energy_is(portable, bits, tiles, seed):
    codec, sizes = get_codec("adaptive", bits=bits), 4.0 ** np.arange(tiles) % 1021
    values = (gaussian(tiles * 128, seed).reshape(tiles, 128) * sizes[:, None]).astype("f4").ravel()
    tensor = paddle.to_tensor(values)
    payload = codec.encode_portable(tensor) if portable else codec.encode(tensor)
    widths = payload.numpy()[:tiles].astype(int)
    spare = payload.shape[0] - (3 + 16 * widths).sum()
    assert payload.shape[0] * 8 <= bits * len(values) and widths.min() >= 1
    assert 0 <= spare < 16 or widths.min() == 8
    assert not ((sizes[:, None] > 8 * sizes) & (widths[:, None] < widths)).any()
    decoded = codec.decode(payload, [tiles, 128]).numpy()
    assert distance(codec.decode_portable(payload, len(values)), decoded.ravel()) < 1e-6
    for got, expected, width in zip(decoded, values.reshape(tiles, 128), widths):
        assert distance(got, expected) < 3 / 2**width


@both_versions
def test_int8_keeps_outliers_and_means_from_coarsening_a_block(portable):
    spiky, offset = gaussian(12_800), gaussian(12_800) * 0.05 + 1
    spiky[::128] = 100
    for values in (spiky, offset):
        assert distance(round_trip("int8", values, portable), values) < 0.005


@pytest.mark.parametrize("name", codec_names.BUILT_IN)
@both_versions
def test_golden_payload(name, portable):
    golden = load_file(GOLDEN / "payloads_v1.safetensors")
    values, payload = golden["values"], paddle.to_tensor(golden[name])
    decoded = decode(name, payload, len(values), portable)
    assert distance(decoded, golden[f"{name} decoded"]) < 1e-6
    assert distance(decoded, values) <= ERROR_LIMITS[name]


@pytest.mark.parametrize("name", MARKING_FORMATS)
def test_tiles_stay_apart_on_a_device_that_multiplies_in_fixed_point(name, monkeypatch):
    def fixed_point(left, right, product=paddle.matmul):
        unit = float(np.abs(left.numpy()).max()) / 32767 or 1.0
        return product(paddle.round(left / unit), right) * unit

    assert rotation.keeps_rows_apart(paddle.ones([1]))
    monkeypatch.setattr(rotation, "_ROWS_STAY_APART", {})
    monkeypatch.setattr(paddle, "matmul", fixed_point)
    sizes = np.float32([[1e-20], [1], [1e30], [1], [0]])
    values = gaussian(640).reshape(5, 128) * sizes
    values[3, 5], values[1, ::9] = np.inf, 0
    payload = encode(name, values.ravel(), portable=True)
    got = decode(name, payload, 640, portable=False).reshape(5, 128)
    assert np.isnan(got[3]).all() and not got[values == 0].any()
    limit = 0.6 if name == "adaptive" else 1.5 * ERROR_LIMITS[name]
    assert all(distance(got[row], values[row]) < limit for row in range(3))


@pytest.mark.parametrize("name", MARKING_FORMATS)
def test_a_nan_survives_a_clip_that_drops_it(name, monkeypatch):
    def clip_(tensor, min=-3.4e38, max=3.4e38):
        clipped = np.fmin(np.fmax(tensor.numpy(), np.float32(min)), np.float32(max))
        return paddle.assign(paddle.to_tensor(clipped), tensor)

    monkeypatch.setattr(paddle.Tensor, "clip_", clip_)
    values = gaussian(256)
    values[3] = np.nan
    got = round_trip(name, values, portable=True)
    assert np.isnan(got[:128]).all() and np.isfinite(got[128:]).all()


def test_strided_and_empty_tensors():
    codec, values = get_codec("int8"), gaussian(600).reshape(20, 30)
    view = paddle.to_tensor(values).T
    payload = codec.encode(view)
    assert (payload == codec.encode(paddle.to_tensor(values.T.copy()))).all()
    assert not view.is_contiguous()
    assert codec.decode(codec.encode(paddle.zeros([0, 4])), [0, 4]).shape == [0, 4]


def test_other_spellings():
    assert (get_codec("float16"), get_codec("Blockwise8")) == (
        get_codec("fp16"),
        get_codec("blockwise8bit"),
    )


def test_a_users_codec_is_checked(monkeypatch):
    class Short(Codec):
        name = "short"

        def nbytes(self, count):
            return count

        def encode(self, tensor):
            return tensor[1:].astype("uint8")

        def decode(self, payload, shape, dtype="float32"):
            return payload.numpy()

    monkeypatch.setattr(codec_names, "USER_CODECS", {})
    register_codec(Short())
    register_codec(Short())
    assert Config(codec="Short").codec == "short"
    with pytest.raises(ValueError, match=r"Short\.encode must return a tensor with 9 .* not 8"):
        get_codec("short").encode(paddle.ones([9]))
    with pytest.raises(ValueError, match=r"Short\.decode .* not ndarray"):
        get_codec("short").decode(paddle.ones([9], "uint8"), [9])
    for name, message in [("short", "taken"), ("int8", "taken"), ("a.b", "needs a `name`")]:
        with pytest.raises(ValueError, match=message):
            register_codec(type("Other", (Short,), {"name": name})())
    with pytest.raises(TypeError, match="an instance"):
        register_codec(Short)


def test_bad_input():
    with pytest.raises(ValueError, match="bit map does not fit"):
        get_codec("adaptive").decode(paddle.full([128], 8, "uint8"), [256])
    with pytest.raises(ValueError, match=r"bits = 0\.5"):
        get_codec("adaptive", bits=0.5)
    codec = get_codec("INT8")
    payload = codec.encode(paddle.ones([200]))
    with pytest.raises(ValueError, match=r"264 bytes does not fit the shape \[300\]"):
        codec.decode(payload, [300])
    with pytest.raises(TypeError, match="int64"):
        codec.encode(paddle.arange(5))
    with pytest.raises(TypeError, match="int32"):
        codec.decode(payload, [200], "int32")
    with pytest.raises(TypeError, match="uint8"):
        codec.decode(payload.numpy(), [200])
