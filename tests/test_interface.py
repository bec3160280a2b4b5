"""The public interface may grow, but keeps all that the docs of release 0.1.0 showed."""

import pytest
from interface import breaks, describe, parameters, released


# ranks_formers.py has the part for PaddleFormers, and ranks_released_state.py the log keys.
@pytest.mark.parametrize("part", ["core", "paddlenlp"])
def test_the_released_interface_is_kept(part):
    assert breaks(released(part), describe(part)) == []


@pytest.mark.parametrize(
    ("changed", "is_allowed"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, d=3, c=2, **more: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, **more: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_a_signature_must_take_the_same_calls(changed, is_allowed):
    old = {"f": {"parameters": parameters(lambda a, b=1, *, c=2: 0)}}
    assert (not breaks(old, {"f": {"parameters": parameters(changed)}})) == is_allowed


@pytest.mark.parametrize(
    ("name", "change", "is_allowed"),
    [
        ("config weights", {"required": False}, True),
        ("config weights", {"required": True}, False),
        ("config bits", {"least": 1, "most": None}, True),
        ("config bits", {"least": 3}, False),
        ("diloco delay", {"most": 10}, False),
        ("config overlap", {"default": "False"}, False),
        ("codec float16", {"means": "bf16"}, False),
        ("qcomm bench --dtype", {"choices": ["float32", "bfloat16", "float16"]}, True),
        ("qcomm bench --dtype", {"choices": ["float32"]}, False),
        ("qcomm bench --json", {"required": True}, False),
        ("qcomm plan argument1", {"required": True}, True),
        ("paddle_qcomm.Codec", {"abstract": ["encode"]}, True),
        ("paddle_qcomm.Codec", {"abstract": ["decode", "encode", "nbytes", "role"]}, False),
    ],
)
def test_additions_pass_and_other_changes_are_named(name, change, is_allowed):
    old = released("core")
    found = breaks(old, {**old, name: {**old.get(name, {}), **change}})
    assert [one.startswith(name) for one in found] == [True] * (not is_allowed)


def test_a_removal_is_named():
    old, new = released("core"), released("core")
    del new["paddle_qcomm.GradSync.no_sync"], new["paddle_qcomm.pack"]["parameters"]
    gone, no_function = breaks(old, new)
    assert gone == "paddle_qcomm.GradSync.no_sync is gone" and "paddle_qcomm.pack" in no_function


def test_only_documented_names_are_held():
    held = released("core")
    assert {"GradSync().stats.ratio", "paddle_qcomm.DataParallel.qcomm_stats"} <= set(held)
    assert "GradSync().stats.timed_steps" not in held
