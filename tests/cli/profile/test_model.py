"""The profile of given records."""

import pytest

from paddle_qcomm.cli.profile.model import Cost, Links, Moved, RankRecord, TokenCost, make_profile
from paddle_qcomm.paddle_compat.collective_calls import kind_of_caller
from paddle_qcomm.sync.traffic import Lane
from paddle_qcomm.sync.turns import Turns

GRADIENTS, WEIGHTS = (Lane(kind, (0, 1), "shards") for kind in ("gradients", "weights"))
GBIT = 8e-9


def profile_of(step, moved_by_rank, costs=()):
    records = [RankRecord([step] * 3, [0.0] * 3, [moved] * 3, costs) for moved in moved_by_rank]
    return make_profile(records, [[0], [1]], Links(0, GBIT), 9)


def costs(bf16, int8, int4, lossless=None):
    ways = {"bf16": bf16, "int8": int8, "int4": int4}
    found = [Cost(GRADIENTS, way, seconds, 1, 1, 5e7) for way, seconds in ways.items()]
    return found if lossless is None else [*found, Cost(WEIGHTS, "lossless", lossless, 1, 1, 2.5e7)]


def test_only_the_last_ranks_time_is_transfer():
    found = profile_of(1.0, [[Moved(GRADIENTS, 5e7, 0.4)], [Moved(GRADIENTS, 5e7, 0.7)]])
    parts = found.compute_seconds, found.waiting_seconds, found.transfer_seconds
    assert parts == pytest.approx((0.3, 0.3, 0.4)) and found.slowest_rank == 0
    assert vars(found.traffic[0]) == pytest.approx(
        {"kind": "gradients", "link": "between hosts", "bytes": 5e7, "seconds": 0.4, "gbit": 1}
    )


def test_a_pipelines_bubble_is_no_transfer():
    moved = [Moved(Lane("pipeline", (0, 1), "send"), 1e6, 0.5)]
    assert profile_of(1.0, [moved, moved]).transfer_seconds == pytest.approx(2e6 * GBIT)


@pytest.mark.parametrize(
    ("ours", "line"),
    [
        (costs(0.2, 0.1, 0.05, 0.02), "qcomm run --qcomm int4 -- train 'a b'"),
        (costs(0.2, 0.1, 0.07, 0.02), "qcomm run --qcomm int8 -- train 'a b'"),
        (costs(0.2, 0.1, 0.1, 0.9), """--qcomm '{"codec": "int8", "weights": "none"}' --"""),
        (costs(0.5, 0.39, 0.6, 0.2), "bottleneck is the gradients traffic, which encoding would"),
    ],
)
def test_the_last_line(ours, line):
    moved = [Moved(GRADIENTS, 5e7, 0.4), Moved(WEIGHTS, 2.5e7, 0.2)]
    found = profile_of(0.9, [moved, moved], ours)
    assert line in found.advice(["--", "train", "a b"])
    (int8,) = (one for one in found.predictions if one.name == "int8")
    assert int8.speed_up == pytest.approx(0.9 / (0.3 + ours[1].seconds + ours[3].seconds))


@pytest.mark.parametrize(
    ("gradients", "factor", "line", "seconds"),
    [
        (costs(0.2, 0.1, 0.1), 0.5, """'{"codec": "int8", "activations": "int8"}'""", 0.45),
        (costs(0.5, 0.5, 0.5), 0.5, """'{"codec": "none", "activations": "int8"}'""", 0.75),
        (costs(0.2, 0.1, 0.1), 0.95, "--qcomm int8", 0.675),
        (costs(0.5, 0.5, 0.5), 1.2, "the experts traffic, which encoding would not speed up", 1.1),
    ],
)
def test_activations_are_recommended_where_they_pay(gradients, factor, line, seconds):
    experts = Lane("experts", (0, 1), "all-to-all")
    moved = [Moved(GRADIENTS, 5e7, 0.4), Moved(experts, 6e7, 0.5)]
    record = RankRecord([1.0], [0.0], [moved], gradients, [TokenCost(experts, factor, 1)])
    found = make_profile([record] * 2, [[0], [1]], Links(0, GBIT), 9)
    assert line in found.advice([]) and found.predictions[-1].step_seconds == pytest.approx(seconds)


def test_a_rehearsal_is_scaled_to_the_typical_step():
    moved = [Moved(GRADIENTS, 3 * 5e7, 1.2)]
    int8 = profile_of(1.5, [moved, moved], costs(0.2, 0.1, 0.1)).predictions[1]
    assert int8.step_seconds == pytest.approx(0.3 + 3 * 0.1) and int8.worst_error is None


def test_a_users_folders_do_not_name_the_traffic():
    code = compile("kind_of_caller()", "/data/moe/sequence_parallel/train.py", "eval")
    modules = "__main__", "paddleformers.nn.moe.all_to_all"
    kinds = [eval(code, {"__name__": one, "kind_of_caller": kind_of_caller}) for one in modules]
    assert kinds == ["", "experts"]


def test_a_loop_that_sums_by_hand_is_told_of_patch():
    moved = [Moved(Lane("gradients", (0, 1), "by hand"), 5e7, 0.4)]
    assert "paddle_qcomm.patch()" in profile_of(0.5, [moved, moved]).advice([])


@pytest.mark.parametrize(
    ("updates", "turns"), [("a" * 9, 9), ("dg" * 9, 9), ("gddddd" * 9, 9), ("ab" + "b" * 30, 12)]
)
def test_a_turn_updates_each_model_that_is_still_trained(updates, turns):
    counter = Turns()
    assert sum(map(counter.note_update, updates)) == counter.count == turns
