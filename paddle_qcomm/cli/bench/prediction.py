"""What `qcomm bench --params` says of a job's step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from ...compression.tuner import pays
from .cost_model import CodecCost, Fleet, Sync, compressed_sync, stock_sync

_TOLERANCE = 1.2  # The model may be off by this factor.


class Job(NamedTuple):
    params: float
    step_seconds: float  # Without qcomm.


@dataclass(frozen=True)
class Step:
    codec: str
    gradient_seconds: float
    weight_seconds: float
    host_seconds: float
    seconds: float
    speed_up: float
    speed_up_with_stock_weights: float


@dataclass(frozen=True)
class Prediction:
    params: float
    step_seconds: float
    compute_seconds: float
    fleet: Fleet
    steps: list[Step]  # Stock's comes first.

    def show(self, usable: Collection[str]) -> None:
        title = f"Predicted step of {self.params:.3g} bf16 weights, sharded with split_param"
        columns = "Gradients s", "Weights s", "Host s", "Step s", "Speed-up", "With stock's weights"
        table = Table(Column("Codec", no_wrap=True), *columns, title=title)
        for step in self.steps:
            times = step.gradient_seconds, step.weight_seconds, step.host_seconds, step.seconds
            gains = step.speed_up, step.speed_up_with_stock_weights
            table.add_row(step.codec, *map("{:.3g}".format, times), *map("{:.2f}x".format, gains))
        Console().print(table)
        print(self.verdict(usable), flush=True)

    def verdict(self, usable: Collection[str]) -> str:
        """The sentences under the table, which name the fastest of the `usable` codecs."""
        stock, *others = self.steps
        sync = stock.seconds - self.compute_seconds
        text = f"Of your step's {self.step_seconds:g} s, about {sync:.3g} s is sync."
        if self.compute_seconds == self.step_seconds:
            text = (
                f"Stock's sync alone takes {sync:.3g} s on these links, so a step cannot take "
                f"{self.step_seconds:g} s here. The table takes that as the computation alone."
            )
        elif _TOLERANCE * sync > self.step_seconds:
            text += (
                " That leaves so little for the computation that your job may overlap the two, "
                "and then it gains much less than this."
            )
        ways = (self._better_way(step) for step in others if step.codec in usable)
        ours, choice = min(ways, default=(sync, ""))
        if not pays(ours, sync, self.compute_seconds):
            return f"{text} No codec with a usable error would make it faster."
        seconds = self.compute_seconds + ours
        return (
            f"{text} With {choice}, a step would take about {seconds:.3g} s in place "
            f"of {stock.seconds:.3g} s, which is {stock.seconds / seconds:.2f}x as fast."
        )

    def _better_way(self, step: Step) -> tuple[float, str]:
        """The seconds of sync with the better way to send weights, and how to ask for it."""
        ours = step.seconds - self.compute_seconds
        plain = self.steps[0].seconds / step.speed_up_with_stock_weights - self.compute_seconds
        if pays(plain, ours, self.compute_seconds):
            return plain, f"{step.codec} and `weights: none`"
        return ours, step.codec


def predict(
    job: Job,
    fleet: Fleet,
    gradient_bytes: int,
    codecs: Mapping[str, CodecCost],
    lossless_bits: float | None,
    stock_name: str,
) -> Prediction:
    """Predict a step with each codec. Without `lossless_bits`, weights travel as in stock."""
    stock = stock_sync(fleet, job.params, gradient_bytes)
    compute = max(0.0, job.step_seconds - stock.seconds)
    if stock.seconds > _TOLERANCE * job.step_seconds:
        compute = job.step_seconds

    def step(name: str, sync: Sync, with_stock_weights: Sync) -> Step:
        before, after = compute + stock.seconds, compute + sync.seconds
        gain_with_stock_weights = before / (compute + with_stock_weights.seconds)
        return Step(name, *sync, after, before / after, gain_with_stock_weights)

    steps = [step(stock_name, stock, stock)]
    for name, cost in codecs.items():
        sync_with = partial(compressed_sync, fleet, job.params, gradient_bytes, cost)
        steps.append(step(name, sync_with(lossless_bits), sync_with(None)))
    return Prediction(*job, compute, fleet, steps)
