"""Each codec's error on the gradients of a pretrained model, as a table and a plot."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import paddle
from rich.console import Console
from rich.table import Table

import paddle_qcomm as qcomm
from paddle_qcomm.config.names import BUILT_IN

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from finetune import Options, load_model, split

BUCKET = 25 << 18
BUDGETS = (2, 3, 4, 5, 6)


class Point(NamedTuple):
    codec: str
    bits: float
    error: float
    median_error: float


def gradients_of(model_name: str, batch: int = 0) -> dict[str, np.ndarray]:
    """For 4 samples of 128 tokens from Python's language reference, without dropout."""
    options = Options(model=model_name, from_hf_hub=True)
    model, ids = load_model(options, "\n".join(topics.values())[:60_000])
    model.eval()
    windows = paddle.to_tensor(split(ids, 128)[0].windows[4 * batch : 4 * batch + 4])
    model(input_ids=windows[:, :-1], labels=windows[:, 1:])[0].backward()
    return {name: weight.grad.numpy() for name, weight in model.named_parameters()}


def measure(name: str, budget: float, gradients: list[np.ndarray]) -> Point:
    codec = qcomm.get_codec(name, bits=budget)
    flat = np.concatenate([gradient.ravel() for gradient in gradients])
    ends = np.cumsum([gradient.size for gradient in gradients])
    # As in training, adaptive shares its budget over a bucket, and the others see each tensor.
    cuts = np.arange(BUCKET, len(flat), BUCKET) if name == "adaptive" else ends[:-1]
    nbytes, restored = 0, []
    for part in np.split(flat, cuts):
        payload = codec.encode(paddle.to_tensor(part))
        nbytes += payload.shape[0]
        restored.append(codec.decode(payload, part.shape).numpy())
    lost, total = (
        np.array([np.square(part, dtype=float).sum() for part in np.split(values, ends[:-1])])
        for values in (np.concatenate(restored) - flat, flat)
    )
    errors = np.sqrt(lost.sum() / total.sum()), np.median(np.sqrt(lost / total))
    return Point(name, 8 * nbytes / len(flat), *errors)


def plot(points: list[Point], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    curve = [point for point in points if point.codec == "adaptive"]
    axes.plot([one.bits for one in curve], [one.error for one in curve], "o-", color="C0")
    labels: dict[tuple[int, int], list[Point]] = {}
    for point in [curve[0], *(one for one in points if one.error and one not in curve)]:
        axes.plot(point.bits, point.error, "o", color="C0" if point in curve else "C1")
        labels.setdefault((round(point.bits / 2), round(np.log(point.error) * 2)), []).append(point)
    for near in labels.values():
        where = max(one.bits for one in near), near[0].error
        text = ", ".join(one.codec for one in near)
        axes.annotate(text, where, xytext=(6, -3), textcoords="offset points")
    axes.set(yscale="log", xlim=(1, 21), xticks=[2, 4, 6, 8, 12, 16], title=title)
    axes.set(xlabel="Bits for each value", ylabel="Relative L2 error")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name")
    parser.add_argument("--plot", help="a file for the plot; needs the extra `plot`")
    options = parser.parse_args()
    gradients = list(gradients_of(options.model).values())
    points = [
        measure(name, budget, gradients)
        for name in BUILT_IN
        for budget in (BUDGETS if name == "adaptive" else [4])
    ]
    title = f"Gradients of {options.model}"
    table = Table("Codec", "Bits", "Error", "Error of the median tensor", title=title)
    for point in points:
        table.add_row(point.codec, f"{point.bits:.2f}", *(f"{error:.3g}" for error in point[2:]))
    Console().print(table)
    if options.plot:
        plot(points, title, options.plot)


if __name__ == "__main__":
    main()
