"""Run PaddleClas' own tools/train.py on two CPU ranks, stock and through `qcomm run`.

Bytes are the kernel's count for the loopback interface. PaddleClas' requirements must be
installed, or on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.launcher import can_isolate, fleetrun

RANKS, BATCH, EPOCHS, CLASSES, PIXELS = 2, 8, 2, 8, 64
BYTES_LIMIT = 0.3
CONFIG = "ppcls/configs/quick_start/ResNet50_vd.yaml"
QCOMM_RUN = [Path(sys.executable).with_name("qcomm"), "run", "--qcomm", "int8", "--"]
CHANGES = {
    "Global.device": "cpu",
    "Global.eval_during_train": False,  # On several ranks, PaddleClas evaluates only on a GPU.
    "Global.epochs": EPOCHS,
    "Global.print_batch_step": 1,
    "Global.seed": 1,
    "DataLoader.Train.dataset.transform_ops.1.RandCropImage.size": PIXELS,
}
# Notes the interface's count at each optimizer step.
SITECUSTOMIZE = """
import os

if os.environ.get("PADDLE_TRAINER_ID") == "0":
    from paddle.optimizer import Momentum

    def marked(*args, stock=Momentum.step, **kwargs):
        with open("/proc/net/dev") as counters, open("counts", "a") as counts:
            print(counters.read().split("lo:")[1].split()[8], file=counts)
        return stock(*args, **kwargs)

    Momentum.step = marked
"""


class Result(NamedTuple):
    losses: list[str]
    step_bytes: float


def write_data(folder: Path, samples: int) -> dict[str, Any]:
    """Each class is a color under noise. Returns the settings that point PaddleClas at them."""
    random = np.random.default_rng(0)
    colors = random.integers(0, 192, (CLASSES, 3))
    folder.mkdir()
    for number in range(samples):
        pixels = colors[number % CLASSES] + random.integers(0, 64, (PIXELS, PIXELS, 3))
        Image.fromarray(pixels.astype("uint8")).save(folder / f"{number}.png")
    labels = folder / "labels.txt"
    labels.write_text("".join(f"{number}.png {number % CLASSES}\n" for number in range(samples)))
    loader = {
        "dataset.image_root": folder,
        "dataset.cls_label_path": labels,
        "sampler.batch_size": BATCH,
        "loader.num_workers": 2,
    }
    return {f"DataLoader.Train.{key}": value for key, value in loader.items()}


def train(command: list[Any], under: list[Any], folder: Path, timeout: int) -> Result:
    folder.mkdir()
    paths = os.pathsep.join(filter(None, [str(folder.parent), os.environ.get("PYTHONPATH")]))
    code, logs = fleetrun(RANKS, command, folder, timeout, under=under, PYTHONPATH=paths)
    if code:
        sys.exit("\n".join([*(log[-3000:] for log in logs), f"{folder.name}: exit code {code}"]))
    for line in re.findall(r"\[qcomm\].*", logs[0] + (folder / "launcher.err").read_text()):
        print(line)
    losses = re.findall(r"\[Train\].*\[Iter.* loss: ([^,]+),", logs[0])
    return Result(losses, float(np.median(np.diff(np.loadtxt(folder / "counts")))))


def compare(checkout: Path, folder: Path, steps: int, timeout: int) -> float:
    changes = {**CHANGES, **write_data(folder / "data", steps * RANKS * BATCH)}
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    command: list[Any] = [checkout / "tools/train.py", "-c", checkout / CONFIG]
    for key, value in changes.items():
        command += "-o", f"{key}={value}"
    stock = train(command, [], folder / "stock", timeout)
    ours = train(command, QCOMM_RUN, folder / "int8", timeout)
    table = Table("Run", "First loss", "Last epoch's mean loss", "MB a step", "Bytes / stock")
    for name, (losses, sent) in (("stock", stock), ("int8", ours)):
        table.add_row(
            name, losses[0], losses[-1], f"{sent / 1e6:.1f}", f"{sent / stock.step_bytes:.3f}"
        )
    Console().print(table)
    return ours.step_bytes / stock.step_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of PaddleClas")
    parser.add_argument("--steps", type=int, default=3, help=f"in each of {EPOCHS} epochs")
    parser.add_argument("--timeout", type=int, default=150, help="seconds for each run")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the inputs and logs in")
    options = parser.parse_args()
    if not (options.checkout / CONFIG).is_file():
        parser.error(f"{options.checkout} has no {CONFIG}")
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} already exists")
    if not can_isolate():
        sys.exit("Counting the job's own bytes needs Linux with user namespaces, and iproute2.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        share = compare(options.checkout.resolve(), folder, options.steps, options.timeout)
    if share > BYTES_LIMIT:
        sys.exit(f"Missed the limit of {BYTES_LIMIT} of stock's bytes")


if __name__ == "__main__":
    main()
