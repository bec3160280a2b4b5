"""Held-out loss under Muon, which gives a gradient's small directions as much weight as its large.

Run it under fleetrun. Runs with the same seed have the same start and the same batches.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from tiny_gpt import TinyGPT, python_source

import paddle_qcomm as qcomm

sys.path.append(str(Path(__file__).parents[2]))
from harness.blas import let_mkl_use_avx2

WIDTH, BATCH, HELD_OUT, MOMENTUM = 128, 4, 512, 0.95
MUON_RATE, ADAM_RATE = 0.02, 3e-3
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
"""The coefficients of Muon's five iterations, as Keller Jordan published them."""


def orthogonalized(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide, (first, third, fifth) = matrix.T if is_tall else matrix, NEWTON_SCHULZ
    wide = wide / (wide.norm() + 1e-7)
    for _ in range(5):
        gram = wide @ wide.T
        wide = first * wide + (third * gram + fifth * gram @ gram) @ wide
    return wide.T if is_tall else wide


def loss_of(model: TinyGPT, windows: np.ndarray) -> Tensor:
    batch = paddle.to_tensor(windows)
    return paddle.nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, 1:])


def train(codec: str, batches: np.ndarray) -> TinyGPT:
    """Muon for the blocks' matrices, and Adam for the rest."""
    model = TinyGPT(WIDTH)
    matrices, others = (
        model.blocks.parameters(),
        [model.tokens.weight, model.positions, model.lm_head.weight],
    )
    adam, momenta = paddle.optimizer.Adam(parameters=others), list(map(paddle.zeros_like, matrices))
    with closing(qcomm.GradSync(model, {"codec": codec, "overlap": False})) as sync:
        for batch, share in zip(batches, np.linspace(1, 0.05, len(batches)).tolist()):
            loss_of(model, batch[dist.get_rank()]).backward()
            sync.wait()
            with paddle.no_grad():
                for matrix, momentum in zip(matrices, momenta):
                    ahead = matrix.grad + MOMENTUM * momentum.scale_(MOMENTUM).add_(matrix.grad)
                    matrix.subtract_(share * MUON_RATE * orthogonalized(ahead))
            adam.set_lr(share * ADAM_RATE)
            adam.step()
            model.clear_gradients()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    let_mkl_use_avx2()
    dist.init_parallel_env()
    held_out, samples = np.split(python_source(), [HELD_OUT])
    shape, losses = (options.steps, dist.get_world_size(), BATCH), {}
    for codec in ["none", *options.codecs]:
        for seed in range(options.seeds):
            paddle.seed(seed)
            order = np.random.default_rng(seed).permutation(len(samples))
            losses[codec, seed] = float(
                loss_of(train(codec, samples[np.resize(order, shape)]), held_out)
            )
        own, exact = (
            np.array([losses[name, seed] for seed in range(options.seeds)])
            for name in (codec, "none")
        )
        if dist.get_rank() == 0:
            each = ", ".join(map("{:+.2%}".format, own / exact - 1))
            print(
                f"{codec}: loss {own.mean():.4f}, {(own / exact - 1).mean():+.2%} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
