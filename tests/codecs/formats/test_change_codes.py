"""The lossless changes of weights as codes of one width, which devices without kernels send."""

import hashlib
import json

import numpy as np
import paddle
import pytest

from harness import ROOT
from harness.cost_model import OPS_BYTES
from harness.weight_ops import passes, work_of
from paddle_qcomm.codecs.formats import change_codes
from paddle_qcomm.codecs.formats.change_codes import TILE, UNCHANGED, WHOLE, Plan
from paddle_qcomm.paddle_compat import tensors

DTYPES = {"bfloat16": np.uint16, "float16": np.float16, "float32": np.float32}
GOLDEN = ROOT / "tests/golden/change_codes_v1.json"


@pytest.fixture(autouse=True)
def plain_ops():
    with tensors.plain_ops():
        yield


def as_slices(slices, dtype):
    """Views of one buffer, from rows of int16 halves. The first starts at an odd place."""
    padding = np.zeros((1, slices[0].shape[1]), np.int16)
    buffer = tensors.to_device(np.concatenate([padding, *slices]).ravel().view(DTYPES[dtype]))
    return tensors.cut(buffer, [1, *map(len, slices)])[1:]


def send(olds, news, dtype, most=1 << 20, whole=False):
    """The plans and payloads, after a check of the receiver's bits and the owner's copies."""
    owner = as_slices(news, dtype)
    receiver = as_slices([~old for old in olds] if whole else olds, dtype)
    copies = as_slices([old[:, -1:] for old in olds], "float16")
    checksums, plans = change_codes.survey([*receiver, *copies], owner, copies, 3, most)
    assert (checksums[: len(olds)] == checksums[len(olds) :]) != whole
    plans = [Plan(WHOLE)] * len(plans) if whole else plans
    sizes = [plan.nbytes(len(new), 2 * new.shape[1]) for plan, new in zip(plans, news)]
    payloads = tensors.cut(paddle.zeros([sum(sizes)], "uint8"), sizes)
    change_codes.encode(owner, copies, plans, payloads, most)
    change_codes.decode(receiver, plans, payloads, most)
    for new, got, copy in zip(news, receiver, copies):
        assert got.numpy().tobytes() == new.tobytes()
        assert copy.numpy().tobytes() == new[:, -1].tobytes()
    return plans, [payload.numpy().tobytes() for payload in payloads]


def drawn(random, count, dtype, reach, far=0.02):
    """Old and new halves. Upper ones move by up to `reach`, and a share of them anywhere."""
    old, other = random.randint(-(1 << 15), 1 << 15, (2, count, 1 + (dtype == "float32")))
    upper = old[:, -1] + random.randint(-reach, reach + 1, count)
    other[:, -1] = np.where(random.rand(count) < far, other[:, -1], upper)
    return old.astype(np.int16), other.astype(np.int16)


def by_the_docs(old, new, plan):
    """The payload as docs/formats.md defines it, in NumPy."""
    sections = [new]
    if plan.width != WHOLE:
        sections = [new[:, :-1]]
    if plan.width not in (UNCHANGED, WHOLE):
        reach, change = 2 ** (plan.width - 1) - 1, new[:, -1].astype(int) - old[:, -1]
        padded = np.pad(change, (0, -len(change) % TILE))
        codes = np.where(abs(padded) > reach, 2**plan.width - 1, padded + reach)
        runs = codes.reshape(-1, 8 // plan.width, TILE * plan.width // 8)
        octets = (runs << np.arange(0, 8, plan.width)[:, None]).sum(axis=1)
        sections[:0] = [octets.astype(np.uint8), new[abs(change) > reach, -1]]
    payload = b"".join(section.tobytes() for section in sections)
    return payload.ljust(max(4, len(payload) + -len(payload) % 4), b"\0")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("most", [TILE, 5 * TILE, 1 << 20])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_arrives_in_the_documented_bytes_whatever_the_batch(dtype, most, whole):
    random = np.random.RandomState(0)
    moves = [(0, 0), (1, 0), (0, 0.02), (1, 0.02), (7, 0.02), (127, 0.02), (0, 1)]
    cases = [(count, *move) for count in (1, 101, TILE, 2 * TILE + 1) for move in moves]
    olds, news = zip(*(drawn(random, count, dtype, *move) for count, *move in cases))
    plans, payloads = send(olds, news, dtype, most, whole)
    assert payloads == list(map(by_the_docs, olds, news, plans))
    assert all(len(payload) <= new.nbytes + 2 for payload, new in zip(payloads, news))
    widths = [plan.width for plan, (count, *_) in zip(plans, cases) if count == TILE]
    assert widths == ([WHOLE] * 7 if whole else [UNCHANGED, 2, 2, 2, 4, 8, WHOLE])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [1, -7, 127])
def test_every_bit_pattern_moves_also_across_the_sign(step, dtype):
    old = np.arange(1 << 16).repeat(1 + (dtype == "float32")).reshape(1 << 16, -1)
    (plan,), _ = send([old.astype(np.int16)], [(old + step).astype(np.int16)], dtype)
    assert plan == Plan(abs(step).bit_length() + 1, abs(step))


def golden_cases(dtype):
    random = np.random.RandomState(1)
    moves = [(9, 0, 0), (TILE - 1, 1, 0.01), (TILE - 1, 7, 0.01), (TILE - 1, 127, 0.01), (9, 0, 1)]
    return zip(*(drawn(random, count, dtype, *move) for count, *move in moves))


def digests(dtype):
    plans, payloads = send(*golden_cases(dtype), dtype)
    return [[*plan, hashlib.sha256(one).hexdigest()] for plan, one in zip(plans, payloads)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_golden_payloads(dtype):
    assert digests(dtype) == json.loads(GOLDEN.read_text())[dtype]


def checksums_of(*bits, turn=0):
    held = as_slices([one.astype(np.int16)[:, None] for one in bits], "bfloat16")
    return change_codes.survey(held, [], [], turn, 1 << 20)[0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda bits: bits ^ (np.arange(len(bits)) == 4000),
        lambda bits: bits ^ 0x8000,
        lambda bits: np.roll(bits, TILE),
        lambda bits: bits + np.resize([1, -1], len(bits)),
        lambda bits: bits + np.repeat([1, -1], TILE),
    ],
    ids=["one unit", "all signs", "swapped tiles", "changes that cancel", "tiles that cancel"],
)
def test_the_checksum_sees(edit):
    bits = np.random.RandomState(0).randint(0, 1 << 16, 2 * TILE)
    first, edited, again = checksums_of(bits, edit(bits), bits)
    assert first == again != edited


def test_the_next_turn_sees_what_one_checksum_misses():
    # Among this many pairs of places, two have factors with the same sum.
    factors = change_codes._factors(0, TILE)
    pairs = np.transpose(np.triu_indices(TILE, 1))[:300_000]
    sums = factors[pairs].sum(axis=1)
    order = np.argsort(sums)
    at = np.flatnonzero(np.diff(sums[order]) == 0)[0]
    first, second = (np.bincount(pairs[order[one]], minlength=TILE) for one in (at, at + 1))
    assert len(set(checksums_of(first, second))) == 1
    assert len(set(checksums_of(first, second, turn=1))) == 2


@pytest.mark.parametrize("name", ["_changed", "_tile_sums"])
def test_ops_that_are_not_exact_fail_their_trial(name, monkeypatch):
    change_codes.check_round_trip(paddle.zeros([1]))
    exact = getattr(change_codes, name)
    monkeypatch.setattr(change_codes, name, lambda *args: exact(*args) // 2 * 2)
    with pytest.raises(RuntimeError, match="weights: none"):
        change_codes.check_round_trip(paddle.zeros([1]))


def test_the_cost_model_has_the_bytes_that_the_ops_move():
    found = {name: work_of(work).nbytes / 2**16 for name, work in passes(2, 2**15).items()}
    assert found == pytest.approx(OPS_BYTES, abs=0.7)
