"""Run in an environment with paddle26.txt. The short tests are CI's."""

import subprocess
import sys

import pytest
from launch import run_on_ranks

from harness import ROOT

# Paddle 2.6 has no strided kernels for a custom device.
NO_VIEWS = {"FLAGS_use_stride_kernel": "0"}
BEYOND_THE_CPU_BUILD = [
    "recompute",
    "other_branches",  # This and the next two recompute too.
    "early_stopping_ends",
    "last_micro_batch_sends",
    "discarded_batch",  # It has no zero_grad.
    "share_a_format",  # Its casts to 16 bits truncate, and our kernels round.
    "(zeros_and_constants and portable-scaled-fp16)",
    "master_weights_take",
    "sums_16_bit",
    "float8",
    "extra_memory",  # It cannot reset its peak.
    "skipped_steps",  # PaddleNLP 2.8.1 skips none.
]
BEYOND_THE_TEST_DEVICE = [
    "bf16",
    "(zeros and split_param)",  # It needs bf16 too.
    "fusion",
    "(overlapped and not 2-numba)",
    "(same_training and parameter and overlap)",  # PaddleNLP 2.8.1 lacks these options.
    "rank_does_not_use",  # Paddle 2.6 skips a missing gradient, so the ranks' calls differ.
]


def without(names):
    return " and ".join(f"not {name}" for name in names)


def test_short_data_parallel(tmp_path):
    wanted = "(quarter and (plain or master)) or (with_error_feedback and mixin-adaptive)"
    run_on_ranks(2, "trainer trainer_codecs", tmp_path, selection=wanted)


def test_short_streams_and_sharding(tmp_path):
    wanted = "rules_and_error_feedback or device_itself or (second_stream and (cuda-int4 or xpu))"
    run_on_ranks(2, "device_itself second_stream sharding", tmp_path, "bool", wanted, **NO_VIEWS)


def test_codecs_and_formats():
    files = [
        "tests/trainer",
        "tests/codecs",
        "tests/serialization",
        "tests/collectives/plans/test_plan.py",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-k", without(BEYOND_THE_CPU_BUILD), *files]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (3, "collectives one_way grad_sync every_codec feedback_and_rules"),
        (4, "overlap hierarchy diloco"),
        (2, "trainer trainer_codecs diloco_trainer checkpoints saves"),
    ],
)
def test_on_gloo(ranks, names, tmp_path):
    run_on_ranks(ranks, names, tmp_path, selection=without(BEYOND_THE_CPU_BUILD))


def test_background_saves(tmp_path):
    run_on_ranks(2, "background_saves", tmp_path, "bool", **NO_VIEWS)


def test_on_the_device(tmp_path):
    names = "device_itself device_route second_stream diloco device_trainer zeros sharding"
    names += " weights::test_fp32_weights"
    selection = without(BEYOND_THE_CPU_BUILD + BEYOND_THE_TEST_DEVICE)
    run_on_ranks(2, names, tmp_path, "bool", selection, **NO_VIEWS)
