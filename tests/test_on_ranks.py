"""Runs each file of on_ranks/ in pytest on every rank of a real job."""

import pytest
from launch import ON_RANKS, run_on_ranks

HELPERS = {"conftest", "main", "support", "training", "hybrid", "fleets", "sharded_checks"}
EVERYWHERE = "collectives one_way grad_sync every_codec feedback_and_rules"
# Ranks; files; and None for Gloo, or what the test device's CCL lacks.
JOBS = [
    (1, f"{EVERYWHERE} trainer_alone", None),
    (2, f"{EVERYWHERE} overlap diloco", None),
    (3, EVERYWHERE, None),
    (4, "collectives one_way grad_sync overlap hierarchy diloco", None),
    (2, "trainer trainer_codecs checkpoints real_loops auto_codec diloco_trainer", None),
    (2, "trainer_under_fleet", None),
    (3, f"{EVERYWHERE} device_ops overlap", "bool"),
    (2, "device_route device_trainer diloco precision sharding", "bool"),
    (4, "hierarchy sharding_on_four pipeline_and_data tensor_and_data", "bool"),
    (4, "device_route device_trainer", "bool all_to_all"),
    (3, "device_route", "bool all_to_all send reduce_scatter"),
]


def test_every_file_is_run():
    named = {name for _, names, _ in JOBS for name in names.split()}
    assert named == {file.stem for file in ON_RANKS.glob("*.py")} - HELPERS - {"formers"}


@pytest.mark.parametrize(("ranks", "names", "device_lacks"), JOBS)
def test_on_ranks(ranks, names, device_lacks, tmp_path):
    run_on_ranks(ranks, names, tmp_path, device_lacks)
