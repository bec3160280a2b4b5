"""Splits a step into computation, waiting and transfer, and predicts it under each config."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from ...compression.tuner import pays
from ...config.names import LOSSLESS
from ...sync.traffic import Lane
from .report import BETWEEN, INSIDE, Prediction, Profile, Traffic

CODECS = "bf16", "int8", "int4"
"""The codecs worth trying, from the finest to the coarsest."""
_HIDING_SHARE = 0.7
"""The share of a backward pass behind which our buckets travel. The first waits for its layers."""
_WORTH_NAMING = 0.05


class Moved(NamedTuple):
    """A lane's bytes in one step on one rank, and the seconds that the step waited for it."""

    lane: Lane
    sent: float
    seconds: float


class Cost(NamedTuple):
    """What a lane would cost a rank in a step, with one codec or with lossless weights."""

    lane: Lane
    way: str
    seconds: float
    sent: float
    memory: float
    stock_sent: float
    """What stock Paddle sent in the step that was rehearsed."""
    worst_error: float = 0.0
    worst_parameter: str = ""
    idle_share: float = 1.0
    """The share of those seconds in which the processor that computes is free."""


class TokenCost(NamedTuple):
    """What `activations: int8` would make of a lane."""

    lane: Lane
    factor: float
    """Its seconds, over stock's."""
    memory: float


class Links(NamedTuple):
    """The seconds that a byte takes on each class of link. 0 where the job has none such."""

    inside: float
    between: float


class RankRecord(NamedTuple):
    """One rank's recent steps. All ranks have timed the same ones."""

    step_seconds: list[float]
    backward_seconds: list[float]
    moved: list[list[Moved]]
    costs: list[Cost]
    token_costs: Sequence[TokenCost] = ()

    @classmethod
    def parse(cls, told: Sequence[Any]) -> RankRecord:
        """From the lists that JSON makes of it."""
        steps, backward, moved, costs, token_costs = told
        moved = [[Moved(Lane.parse(first), *rest) for first, *rest in step] for step in moved]
        costs = [Cost(Lane.parse(first), *rest) for first, *rest in costs]
        token_costs = [TokenCost(Lane.parse(first), *rest) for first, *rest in token_costs]
        return cls(steps, backward, moved, costs, token_costs)


def is_compressible(lane: Lane) -> bool:
    """Whether `qcomm run` would take the lane over."""
    return lane.kind in ("gradients", "weights") and lane.route not in ("by hand", "layers")


class _Job:
    """All ranks' records, with each lane's time split into transfer and waiting."""

    def __init__(self, records: Sequence[RankRecord], hosts: list[list[int]], links: Links) -> None:
        self.records, self.links, self.steps = records, links, len(records[0].moved)
        self._host_of = {rank: number for number, ranks in enumerate(hosts) for rank in ranks}
        self._moved: dict[Lane, list[dict[int, Moved]]] = defaultdict(
            lambda: [{} for _ in range(self.steps)]
        )
        for rank, record in enumerate(records):
            for step, lanes in enumerate(record.moved):
                for moved in lanes:
                    self._moved[moved.lane][step][rank] = moved
        self.transfers = {lane: self._transfer(lane) for lane in self._moved}
        """The seconds that a step waits for each lane, once all its ranks have come."""

    def link_of(self, lane: Lane) -> str:
        return BETWEEN if len({self._host_of[rank] for rank in lane.ranks}) > 1 else INSIDE

    def seconds_per_byte(self, lane: Lane) -> float:
        return self.links.between if self.link_of(lane) == BETWEEN else self.links.inside

    def sent(self, lane: Lane) -> float:
        """The bytes that all its ranks send in a step. A median leaves out evaluations."""
        return median(sum(one.sent for one in step.values()) for step in self._moved[lane])

    def on_busiest_rank(self, seconds_of: Callable[[int, Lane], float]) -> float:
        """The largest sum over one rank's lanes, since the other ranks' run beside those."""
        totals: dict[int, float] = defaultdict(float)
        for lane in self._moved:
            for rank in lane.ranks:
                totals[rank] += seconds_of(rank, lane)
        return max(totals.values(), default=0.0)

    def _transfer(self, lane: Lane) -> float:
        """The rank that comes last waits for no other, so its time is the transfer's own."""
        times = []
        for step in self._moved[lane]:
            is_whole = len(step) == len(lane.ranks)
            seconds = min(moved.seconds for moved in step.values()) if is_whole else 0.0
            if lane.route == "send":  # A pipeline's stages take turns to wait for each other.
                nbytes = sum(moved.sent for moved in step.values())
                seconds = min(seconds, nbytes * self.seconds_per_byte(lane))
            times.append(seconds)
        return median(times)


def make_profile(
    records: Sequence[RankRecord], hosts: list[list[int]], links: Links, steps: int
) -> Profile:
    job = _Job(records, hosts, links)
    step = max(median(record.step_seconds) for record in records)
    blocked = [median(sum(one.seconds for one in at) for at in own.moved) for own in records]
    transfer = min(step, job.on_busiest_rank(lambda _, lane: job.transfers[lane]))
    # As the typical rank sees it. Of two, that is the one that waits.
    waiting = min(step - transfer, max(0.0, sorted(blocked)[len(blocked) // 2] - transfer))
    traffic = _traffic(job)
    stock_sync = job.on_busiest_rank(
        lambda _, lane: job.transfers[lane] if is_compressible(lane) else 0.0
    )
    rest = max(0.0, step - stock_sync)
    predictions = _predictions(job, step, rest)
    recommended, sync = None, stock_sync
    for prediction in predictions:
        ours = prediction.step_seconds - rest
        # Ten times `int8`'s error has to buy its tenth of the whole step, and not only of the sync.
        kept = rest if prediction.config["codec"] == "int4" else 0.0
        if pays(ours + kept, sync + kept, rest - kept):
            recommended, sync = prediction.name, ours
    if any(record.token_costs for record in records):
        base = next((one for one in predictions if one.name == recommended), None)
        prediction, is_worth_it = _with_activations(job, base, step)
        predictions.append(prediction)
        recommended = prediction.name if is_worth_it else recommended
    return Profile(
        ranks=len(records),
        hosts=len(hosts),
        steps=steps,
        step_seconds=step,
        compute_seconds=step - transfer - waiting,
        waiting_seconds=waiting,
        transfer_seconds=transfer,
        slowest_rank=blocked.index(min(blocked)),
        traffic=traffic,
        predictions=predictions,
        recommended=recommended,
        sums_by_hand=any(
            lane.route == "by hand" and seconds > _WORTH_NAMING * step
            for lane, seconds in job.transfers.items()
        ),
    )


def _traffic(job: _Job) -> list[Traffic]:
    rows: dict[tuple[str, str], set[Lane]] = defaultdict(set)
    for lane in job.transfers:
        rows[lane.kind, job.link_of(lane)].add(lane)
    traffic = []
    for (kind, link), lanes in rows.items():
        nbytes = round(sum(map(job.sent, lanes)) / len(job.records))
        times = {lane: job.transfers[lane] for lane in lanes}
        seconds = job.on_busiest_rank(lambda _, one: times.get(one, 0.0))  # noqa: B023
        if nbytes:
            gbit = 8e-9 / job.seconds_per_byte(next(iter(lanes)))
            traffic.append(Traffic(kind, link, nbytes, seconds, gbit))
    return sorted(traffic, key=lambda row: -row.bytes)


def _predictions(job: _Job, step: float, rest: float) -> list[Prediction]:
    """One for each codec, with whichever way to send weights is faster. `int8` has the default."""
    predictions = []
    for codec in CODECS:
        usual = _predict(job, codec, {codec, LOSSLESS}, step, rest)
        plain = _predict(job, codec, {codec}, step, rest)
        is_better = pays(plain.step_seconds - rest, usual.step_seconds - rest, rest)
        plain.name, plain.config = f"{codec}, weights: none", {"codec": codec, "weights": "none"}
        if codec == "int8" or not is_better:
            predictions.append(usual)
        if is_better:
            predictions.append(plain)
    return predictions


def _with_activations(job: _Job, base: Prediction | None, step: float) -> tuple[Prediction, bool]:
    """The recommended config, or else exact gradients, with `activations`; and if those pay."""
    costs = [cost for record in job.records for cost in record.token_costs]
    factors = {cost.lane: cost.factor for cost in sorted(costs, key=lambda cost: cost.factor)}
    stock = job.on_busiest_rank(lambda _, lane: job.transfers[lane] if lane in factors else 0.0)
    ours = job.on_busiest_rank(lambda _, lane: job.transfers[lane] * factors.get(lane, 0.0))
    base = base or Prediction("none", {"codec": "none"}, 1.0, step, None, "", 0)
    rest = max(0.0, base.step_seconds - stock)
    prediction = replace(
        base,
        name=f"{base.name}, activations: int8",
        config={**base.config, "activations": "int8"},
        speed_up=step / (rest + ours),
        step_seconds=rest + ours,
        extra_bytes=base.extra_bytes + round(max(cost.memory for cost in costs)),
    )
    return prediction, pays(ours, stock, rest)


def _predict(job: _Job, codec: str, ways: set[str], step: float, rest: float) -> Prediction:
    costs = {
        (rank, cost.lane): cost
        for rank, record in enumerate(job.records)
        for cost in record.costs
        if cost.way in ways
    }

    def waited_for(rank: int, lane: Lane) -> float:
        stock = job.transfers[lane] if is_compressible(lane) else 0.0
        if (cost := costs.get((rank, lane))) is None:
            return stock
        speed, hidden = job.seconds_per_byte(lane), 0.0
        if lane.route == "reducer":
            record = job.records[rank]
            in_reducer = (
                sum(one.seconds for one in moved if one.lane.route == "reducer")
                for moved in record.moved
            )
            computing = [whole - part for whole, part in zip(record.backward_seconds, in_reducer)]
            hidden = _HIDING_SHARE * max(0.0, median(computing))
        elif lane.kind == "gradients":  # What Paddle's overlap hides today, it will hide again.
            hidden = max(0.0, job.sent(lane) / len(lane.ranks) * speed - stock)
        # The rehearsed step may not be a typical one, as when a GAN's critic starts alone.
        scale = job.sent(lane) / len(lane.ranks) / cost.stock_sent
        on_the_link = min(cost.seconds * cost.idle_share, cost.sent * speed)
        return scale * cost.seconds - min(hidden, scale * on_the_link)

    seconds = rest + job.on_busiest_rank(waited_for)
    errors = ((cost.worst_error, cost.worst_parameter) for cost in costs.values())
    memory: dict[tuple[int, str], float] = defaultdict(float)
    for (rank, lane), cost in costs.items():  # A kind's lanes take turns with its buffers.
        memory[rank, lane.kind] = max(memory[rank, lane.kind], cost.memory)
    extra = max(
        (memory[rank, "gradients"] + memory[rank, "weights"] for rank, _ in costs), default=0
    )
    error, worst = max(errors, default=(0.0, ""))
    measured = error if worst else None
    return Prediction(
        codec, {"codec": codec}, step / seconds, seconds, measured, worst, round(extra)
    )
