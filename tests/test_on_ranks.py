"""Runs each `ranks_*.py` file in pytest on every rank of a real job.

A test here stands for a job. Each test that the job runs is then reported under its own name.
"""

import pytest
from launch import RANK_FILES, run_on_ranks

from harness.launcher import fleetrun

EVERYWHERE = "collectives one_way grad_sync every_codec feedback_and_rules"
TRAINER = "trainer trainer_codecs checkpoints saves real_loops auto_codec diloco_trainer"
TRAINER += " trainer_on_some"
DILOCO = "diloco diloco_lag"
RARER_CODECS = "float4 or uniform8bit or quantile8bit or fp8"
ON_FOUR = (
    "hierarchy sharding_on_four weights_on_four other_groups pipeline_and_data tensor_and_data"
    " diloco_sharded experts"
)
VARIANTS = "abab or abca or (quarter and sharding_on_four and (data or overlap))"
VARIANTS += " or (diloco_sharded and (fusion or overlapped))"
# Other jobs run the rest of these files. They come first, as they must run before `fleet.init`.
NEED_FOUR = """
    collectives::test_subgroup
    one_way::test_dst_is_a_global_rank
    device_route::test_a_way_that_fails_on_one_rank_is_dropped_by_all
    diloco::test_islands
    diloco::test_the_warm_up_is_exact_data_parallel
    diloco::test_ranks_that_become_one_island_start_from_the_anchor
    diloco::test_a_wait_for_each_micro_batch_counts_no_step
    diloco::test_islands_that_the_config_leaves_out_are_named
    diloco_lag::test_lag_delays_the_others_and_changes_nothing
    grad_sync::test_a_sharded_model_is_refused
"""
ON_THE_DEVICE = f"device_itself device_route device_ops overlap second_stream {DILOCO}"
ON_THE_DEVICE += (
    " differing_configs mistakes wrapper further_passes check_steps device_trainer zeros"
    " qcomm_on_some trainer_on_some"
)
MEMORY = "any_bucket_size device_memory"
MORE_OF_MEMORY = "(holds_no_more and not (aabb and numba)) or (portable and not (no_bit and aaaa))"
MORE_OF_MEMORY += " or (no_bit and bfloat16 and not aabb) or (just_fits and aaab)"
MORE_OF_ACTIVATIONS = "portable or as_stock_does or stays_exact or auto_compresses"
# Ranks; files; None for Gloo, or what the test device's CCL lacks; and which tests to take.
JOBS = [
    (1, f"{EVERYWHERE} trainer_alone", None, f"not ({RARER_CODECS})"),
    (
        2,
        f"{EVERYWHERE} overlap {DILOCO} differing_configs mistakes check_steps wrapper report"
        " further_passes own_state qcomm_on_some protection uneven_scales token_chunks",
        None,
        f"not ({RARER_CODECS})",
    ),
    (3, "collectives one_way diloco_resize token_chunks", None, ""),
    (2, TRAINER, None, f"not ({RARER_CODECS})"),
    (2, "trainer_under_fleet", None, ""),
    (2, "background_saves", "bool", "not use_async_save"),
    (2, ON_THE_DEVICE, "bool", ""),
    (2, "precision sharding weights muon strategies released_state", "bool", ""),
    (4, f"{NEED_FOUR} {ON_FOUR} released_state", "bool", f"test_islands or not ({VARIANTS})"),
    (2, "protection protected_shards plain_loops random_loops", "bool", "not its_codec_back"),
    (2, "exchanges activations_in_trainer", "bool", ""),
    (4, "exchanges activations_in_trainer", "bool", f"not ({MORE_OF_ACTIVATIONS})"),
    (4, MEMORY, "bool", f"not ({MORE_OF_MEMORY})"),
    (3, "device_route", "bool all_to_all send reduce_scatter", ""),
]
# The same tests on further sizes, codecs and back ends, for which CI has no time.
THOROUGH_JOBS = [
    (2, "every_codec feedback_and_rules trainer_codecs", None, RARER_CODECS),
    (2, "background_saves", "bool", "use_async_save"),
    (3, "grad_sync every_codec feedback_and_rules", None, ""),
    (4, f"{EVERYWHERE} overlap hierarchy {DILOCO}", None, ""),
    (3, f"{EVERYWHERE} device_ops overlap", "bool", ""),
    (4, ON_FOUR, "bool", VARIANTS),
    (4, MEMORY, "bool", MORE_OF_MEMORY),
    (4, "exchanges activations_in_trainer", "bool", MORE_OF_ACTIVATIONS),
    (4, "protection protected_shards", "bool", "not its_codec_back"),
    (2, "uneven_scales", "bool", ""),
    (4, "device_route device_trainer", "bool all_to_all", ""),
]
FEW = """
    device_route::test_payloads_are_bytes_and_a_quarter_of_stock
    feedback_and_rules::test_feedback_is_state_and_does_not_depend_on_buckets
    check_steps::test_without_a_fault_all_pass_and_fleet_is_as_before
    strategies::test_it_resumes_bit_for_bit
    strategies::test_nothing_stays_patched
"""


def test_every_file_is_run():
    named = {name for _, names, *_ in JOBS for name in names.split() if "::" not in name}
    with_their_own_launch = {"formers", "formers_exchanges", "takeover"}
    assert named == set(RANK_FILES) - with_their_own_launch


def test_a_launch_fails_if_ranks_order_their_calls_differently(tmp_path):
    tmp_path.joinpath("job.py").write_text(
        """if True:
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        for group in groups + groups[:: 1 if dist.get_rank() else -1]:
            dist.all_reduce(paddle.ones([1]), group=group)
        """
    )
    with pytest.raises(AssertionError, match="ranks 0 and 1 order their calls differently"):
        fleetrun(2, ["job.py"], tmp_path, timeout=100, device_lacks="bool")


@pytest.mark.thorough  # `make test-fast` runs it, and the jobs below hold all of its tests.
def test_a_few_tests_of_each_layer(tmp_path):
    run_on_ranks(2, FEW, tmp_path, "bool", "not (portable or interrupted)")


@pytest.mark.thorough
def test_zeros_after_fifty_steps(tmp_path):
    run_on_ranks(2, "zeros", tmp_path, "bool", ZERO_STEPS="50")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["plain", "unified"])
def test_checkpoints_and_every_moment_of_a_save(name, tmp_path):
    run_on_ranks(2, "checkpoints saves", tmp_path, CHECKPOINT_FORMAT=name, EVERY_MOMENT="1")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ranks", "device_lacks", "seeds"),
    [(2, "bool", "49 349"), (3, "bool", "0 90"), (2, None, "0 70")],
)
def test_more_random_loops(ranks, device_lacks, seeds, tmp_path):
    run_on_ranks(ranks, "random_loops", tmp_path, device_lacks, LOOPS=seeds)


@pytest.mark.thorough
def test_a_rank_lags_by_a_minute(tmp_path):
    run_on_ranks(4, "diloco_lag", tmp_path, None, "lag_delays", LAG_SECONDS="60")


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_lossless_weights_after_fifty_steps(ranks, tmp_path):
    names = "weights weights_on_four" if ranks == 4 else "weights"
    run_on_ranks(ranks, names, tmp_path, "bool", "stocks_transfer or skipped", WEIGHT_STEPS="50")


@pytest.mark.parametrize(
    ("ranks", "names", "device_lacks", "selection"),
    [*JOBS, *(pytest.param(*job, marks=pytest.mark.thorough) for job in THOROUGH_JOBS)],
)
def test_on_ranks(ranks, names, device_lacks, selection, tmp_path):
    run_on_ranks(ranks, names, tmp_path, device_lacks, selection)
