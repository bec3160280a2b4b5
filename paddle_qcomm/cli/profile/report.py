"""A job's profile, and how `qcomm profile` shows, saves and draws it. It needs no Paddle."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from ...config.names import ACTIVATION_KINDS

PROFILE_FILE = "profile"
"""Its name in the folder of notes, where a host's first rank keeps it up to date."""
FORMAT_VERSION = 1
INSIDE, BETWEEN = "inside a host", "between hosts"
_COMPRESSED = "gradients", "weights"


@dataclass
class Traffic:
    """One kind of traffic on one class of link, for one rank and one step."""

    kind: str
    link: str
    bytes: int
    seconds: float
    gbit: float


@dataclass
class Prediction:
    name: str
    config: dict[str, str]
    speed_up: float
    step_seconds: float
    worst_error: float | None
    """None if no rank held a whole, finite gradient at its update."""
    worst_parameter: str
    extra_bytes: int


@dataclass
class Profile:
    ranks: int
    hosts: int
    steps: int
    step_seconds: float
    compute_seconds: float
    waiting_seconds: float
    transfer_seconds: float
    slowest_rank: int
    traffic: list[Traffic]
    predictions: list[Prediction]
    recommended: str | None
    """The name of the prediction to follow."""
    sums_by_hand: bool
    """Whether the loop spends time in its own all-reduces of gradients."""

    @classmethod
    def read(cls, path: Path) -> Profile:
        data: dict[str, Any] = json.loads(path.read_text())
        data["traffic"] = [Traffic(**row) for row in data["traffic"]]
        data["predictions"] = [Prediction(**row) for row in data["predictions"]]
        return cls(**data)

    def show(self, words: Sequence[str]) -> None:
        """Print the report. `words` are what followed the options of `qcomm profile`."""
        hosts = "1 host" if self.hosts == 1 else f"{self.hosts} hosts"
        step, where = self.step_seconds, f"{self.ranks} ranks on {hosts}"
        print(f"\nAfter {self.steps} steps on {where}, a step takes {_ms(step)} ms:")
        for name, seconds in self._parts().items():
            print(f"  {_ms(seconds):>7} ms {seconds / step:4.0%}  {name}")
        traffic = _table("Traffic", "Link", "Sent by a rank", "ms", "Link's Gbit/s", texts=2)
        for row in self.traffic:
            figures = decimal(row.bytes), _ms(row.seconds), f"{row.gbit:.3g}"
            traffic.add_row(row.kind, row.link, *figures)
        configs = _table("With", "Step ms", "Speed-up", "Worst per-weight error", "Extra memory")
        for one in (one for one in self.predictions if one.extra_bytes):
            error = "not measured" if one.worst_error is None else f"{one.worst_error:.2g}"
            costs = error, decimal(one.extra_bytes)
            configs.add_row(one.name, _ms(one.step_seconds), f"{one.speed_up:.2f}x", *costs)
        for table in [traffic, configs] if configs.row_count else [traffic]:
            Console(width=100, markup=False, highlight=False).print(table)
        if self.recommended and "PADDLE_LOCAL_RANK" in os.environ:
            print("Under the same launcher:")
        print(self.advice(words), flush=True)

    def advice(self, words: Sequence[str]) -> str:
        """The command to run, or else the bottleneck."""
        for one in self.predictions:
            if one.name == self.recommended:
                setting = one.name if one.name == one.config["codec"] else json.dumps(one.config)
                return shlex.join(["qcomm", "run", "--qcomm", setting, *words])
        if self.sums_by_hand:
            return (
                "`qcomm run` will not help: the loop all-reduces its gradients itself. Put it "
                "inside `with paddle_qcomm.patch():`, or use GradSync."
            )
        causes = [(self.compute_seconds, "computation"), (self.waiting_seconds, self._waiting)]
        has_tokens = any("activations" in one.config for one in self.predictions)
        tried = (*_COMPRESSED, *ACTIVATION_KINDS) if has_tokens else _COMPRESSED
        for row in self.traffic:
            why = "encoding would not speed up" if row.kind in tried else "stays as it is"
            causes.append((row.seconds, f"the {row.kind} traffic, which {why}"))
        return f"Compression will not help: the bottleneck is {max(causes)[1]}."

    def write_json(self, path: Path) -> None:
        path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")

    def write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        names = ["today", *(one.name for one in self.predictions)]
        totals = [self.step_seconds, *(one.step_seconds for one in self.predictions)]
        figure = Figure(figsize=(8, 1.4 + 0.4 * len(names)), layout="constrained")
        axes, start = figure.subplots(), 0.0
        *fixed, (last, _) = self._parts().items()
        for name, seconds in fixed:
            axes.barh(names, seconds * 1e3, left=start * 1e3, label=name)
            start += seconds
        transfers = [max(0.0, total - start) * 1e3 for total in totals]
        bars = axes.barh(names, transfers, left=start * 1e3, label=last)
        axes.bar_label(bars, [f"{self.step_seconds / total:.2f}x" for total in totals], padding=4)
        axes.set(xlabel="Milliseconds in a step", xlim=(0, 1.12e3 * max(totals)))
        axes.invert_yaxis()
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path)

    @property
    def _waiting(self) -> str:
        return f"waiting for the slowest rank, {self.slowest_rank}"

    def _parts(self) -> dict[str, float]:
        return {
            "computation": self.compute_seconds,
            self._waiting: self.waiting_seconds,
            "transfer that nothing hides": self.transfer_seconds,
        }


def _table(*headers: str, texts: int = 1) -> Table:
    columns = [
        Column(header, justify="left" if at < texts else "right")
        for at, header in enumerate(headers)
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.01 else 1}f}"
