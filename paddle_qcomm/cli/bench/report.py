"""What `qcomm bench` shows and writes."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich.console import Console
from rich.table import Table

from ...compression.tuner import pays

STOCK = "Paddle"
FORMAT_VERSION = 1
_HARMLESS_ERROR, _USABLE_ERROR = 0.015, 0.2


@dataclass(frozen=True)
class Result:
    codec: str
    mib: int
    bits: float
    seconds: float
    speed_up: float
    error: float


@dataclass(frozen=True)
class Report:
    device: str
    backend: str
    ranks: int
    dtype: str
    results: list[Result]
    weights: list[Result] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"All-reduce of {self.dtype} on {self.ranks} ranks ({self.device}, {self.backend})"

    def recommendation(self) -> tuple[str, str]:
        """A value for `--qcomm`, and why. It goes by the largest size, as gradients are large."""
        mib = max(result.mib for result in self.results)
        useful = [one for one in self.results if one.mib == mib and pays(1, one.speed_up)]
        useful.sort(key=lambda one: one.seconds)
        safe = next((result for result in useful if result.error <= _HARMLESS_ERROR), None)
        coarse = next((result for result in useful if result.error <= _USABLE_ERROR), None)
        if coarse is None:
            return "off", f"No codec with a usable error is clearly faster at {mib} MiB."
        first = safe or coarse
        why = f"At {mib} MiB it is {first.speed_up:.1f}x as fast, "
        why += f"with an error of {first.error:.2g}."
        if safe is None:
            why += " Watch `qcomm/worst_error`, and compare the loss with stock."
        elif pays(coarse.seconds, safe.seconds):
            why += f" With a larger error, {coarse.codec} reaches {coarse.speed_up:.1f}x."
        return first.codec, why

    def show(self) -> None:
        Console().print(_table(self.results, self.title))
        Console().print(_table(self.weights, "Sharding's bf16 weights, at a learning rate of 1e-5"))
        print("Recommended: --qcomm {}. {}".format(*self.recommendation()), flush=True)

    def write_json(self, path: Path) -> None:
        data = {"version": FORMAT_VERSION, **asdict(self), "recommended": self.recommendation()[0]}
        path.write_text(json.dumps(data, indent=2) + "\n")

    def write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 4.5), layout="constrained")
        by_size, by_error = figure.subplots(1, 2, sharey=True)
        sizes = sorted({result.mib for result in self.results})
        codecs = dict.fromkeys(result.codec for result in self.results if result.codec != STOCK)
        for number, codec in enumerate(codecs):
            rows = [result for result in self.results if result.codec == codec]
            style = {"marker": "os"[number // 10 % 2], "color": f"C{number % 10}"}
            by_size.plot(sizes, [result.speed_up for result in rows], label=codec, **style)
            by_error.plot(max(rows[-1].error, 1e-7), rows[-1].speed_up, **style)
        by_size.set(xscale="log", xlabel="MiB", ylabel="Speed-up over Paddle")
        by_size.set_xticks(sizes, map(str, sizes))
        by_size.minorticks_off()
        by_error.set(xscale="log", xlabel=f"Relative error at {sizes[-1]} MiB")
        for axes in (by_size, by_error):
            axes.axhline(1, color="gray", linestyle="--")
        figure.suptitle(self.title)
        figure.legend(loc="outside right center")
        figure.savefig(path)


def _table(results: list[Result], title: str) -> Table:
    table = Table("MiB", "Codec", "Bits", "ms", "Speed-up", "Error", title=title)
    for result in results:
        costs = f"{result.bits:.2f}", f"{result.seconds * 1e3:.2f}", f"{result.speed_up:.2f}x"
        table.add_row(str(result.mib), result.codec, *costs, f"{result.error:.2g}")
    return table
