"""Starts ranks without a launcher: each has its own command, and none is ended for another."""

import os
import socket
import subprocess
import time

from harness.builds import cuda_driver_folder, device_folder
from harness.launcher import ENVIRONMENT


def run_lone_ranks(commands, folder, awaited, on_device=False, timeout=100, **environment):
    """Returns the exit code and the output of each rank in `awaited`, and kills the others."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoints = [f"127.0.0.1:{port + rank}" for rank in range(len(commands))]
    shared = {**os.environ, **ENVIRONMENT, **environment, "PADDLE_MASTER": endpoints[0]}
    shared.update(PADDLE_TRAINERS_NUM=str(len(commands)))
    shared.update(PADDLE_TRAINER_ENDPOINTS=",".join(endpoints))
    if on_device:
        shared.update(CUSTOM_DEVICE_ROOT=str(device_folder()), PADDLE_DISTRI_BACKEND="xccl")
        shared.update(LD_LIBRARY_PATH=str(cuda_driver_folder()), PADDLE_XCCL_BACKEND="testdev")
    logs, ranks = [folder / f"rank{rank}.log" for rank in range(len(commands))], []
    try:
        for rank, command in enumerate(commands):
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoints[rank]}
            own.update(FLAGS_selected_testdevs=str(rank))
            with logs[rank].open("w") as log:
                options = {"env": shared | own, "cwd": folder, "stdout": log, "stderr": log}
                ranks.append(subprocess.Popen(list(map(str, command)), **options))
        deadline = time.monotonic() + timeout
        codes = [ranks[rank].wait(max(0, deadline - time.monotonic())) for rank in awaited]
    finally:
        for rank, log in zip(ranks, logs):
            rank.kill()
            rank.wait()
            print(f"----- {log.name}\n{log.read_text(errors='replace')[-3000:]}")
    return [(code, logs[rank].read_text(errors="replace")) for code, rank in zip(codes, awaited)]
