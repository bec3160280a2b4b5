"""Gradient compression in a training loop of your own, under fleet, with accumulation.

fleetrun --devices 0,1 examples/plain_loop.py int8
PADDLE_DISTRI_BACKEND=gloo fleetrun --nproc_per_node 2 examples/plain_loop.py int8

The argument is any config. With configs/diloco.yaml, ranks sync only every 30 steps.
"""

import sys
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet

import paddle_qcomm as qcomm

CONTEXT, BATCH, MICRO_BATCHES, STEPS = 4, 64, 2, 100


def main() -> None:
    fleet.init(is_collective=True)
    # Predicts each byte of Python's language reference from the four before it.
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int64)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    random = np.random.default_rng(fleet.worker_index())
    layers = [nn.Embedding(256, 128), nn.Flatten(), nn.Linear(CONTEXT * 128, 256), nn.GELU()]
    network = nn.Sequential(*layers, nn.Linear(256, 256))
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=network.parameters())
    model = fleet.distributed_model(network)

    config = sys.argv[1] if len(sys.argv) > 1 else "int8"
    sync = qcomm.GradSync(model, config, optimizer=optimizer)
    for step in range(1, STEPS + 1):
        for _ in range(MICRO_BATCHES):
            batch = paddle.to_tensor(windows[random.integers(len(windows), size=BATCH)])
            loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
            (loss / MICRO_BATCHES).backward()
        sync.wait()
        optimizer.step()
        optimizer.clear_grad()
        sync.step()  # This, `finish` and `optimizer=` matter only with DiLoCo.
        if step % 20 == 0 and fleet.is_first_worker():
            print(f"step {step}: loss {loss.item():.3f}, {sync.stats.ratio:.2f}x fewer bytes")
    sync.finish()


if __name__ == "__main__":
    main()
