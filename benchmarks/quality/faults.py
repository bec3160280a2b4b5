"""Kill one rank at seeded moments, start the job again, and compare it with an unbroken run.

No launcher watches the ranks, so the survivor has to notice and exit by itself. The job runs on the
trainer that is installed, with its default format of checkpoints unless a setup names another.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

RANKS, STEPS, SAVE_STEPS, TIMEOUT = 2, 8, 2, 150
SETUPS: dict[str, dict[str, Any]] = {
    "plain": {"save_total_limit": 1},
    "hosts": {"save_total_limit": 1},
    "sharded": {"save_total_limit": 1, "sharding": "stage1"},
    "unified": {"save_total_limit": 1, "unified_checkpoint": True},
    "async": {
        "save_total_limit": 1,
        "unified_checkpoint": True,
        "unified_checkpoint_config": "async_save",
    },
    "unlimited": {},
}
"""With `hosts`, each rank has a disk of its own. With `sharded`, two hosts share one."""


class Moment(NamedTuple):
    rank: int
    phase: str
    event: int


class Job:
    def __init__(self, setup: str, folder: Path) -> None:
        self.setup, self.folder = setup, folder
        self.disks = [folder / f"disk{rank * (setup == 'hosts')}" for rank in range(RANKS)]
        folder.mkdir(parents=True)

    def run(self, moment: Moment | None = None) -> list[str]:
        """Each rank's output. Raises if one hangs, or exits in a way that it should not."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        logs = [self.folder / f"rank{rank}.log" for rank in range(RANKS)]
        ranks = [self._start(rank, port, moment, logs[rank]) for rank in range(RANKS)]
        deadline = time.monotonic() + TIMEOUT
        try:
            codes = [rank.wait(max(0, deadline - time.monotonic())) for rank in ranks]
        except subprocess.TimeoutExpired:
            codes = []
        finally:
            for rank in ranks:
                if rank.poll() is None:
                    os.killpg(rank.pid, signal.SIGKILL)  # With the processes that it has started.
        outputs = [log.read_text(errors="replace") for log in logs]
        died_right = moment and all(codes) and codes and codes[moment.rank] == -signal.SIGKILL
        if not (died_right or (not moment and codes == [0] * RANKS)):
            tails = "\n".join(output[-2500:] for output in outputs)
            raise SystemExit(f"{self.setup}, {moment}: exit codes {codes or 'missing'}\n{tails}")
        return outputs

    def newest_whole_step(self) -> int:
        def is_whole(step: int, rank: int) -> bool:
            name = f"checkpoint-{step}/qcomm_rank{rank}_of_{RANKS}.safetensors"
            return (self.disks[rank] / name).exists()

        steps = range(SAVE_STEPS, STEPS + 1, SAVE_STEPS)
        return max((at for at in steps if all(is_whole(at, r) for r in range(RANKS))), default=0)

    def _start(
        self, rank: int, port: int, moment: Moment | None, log: Path
    ) -> subprocess.Popen[bytes]:
        settings = {
            **SETUPS[self.setup],
            "output_dir": str(self.disks[rank]),
            "max_steps": STEPS + 1,
            "save_steps": SAVE_STEPS,
            "per_device_train_batch_size": 2,
            "learning_rate": 1e-3,
        }
        endpoints = [f"127.0.0.1:{port + number}" for number in range(RANKS)]
        environment = {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(RANKS),
            "PADDLE_RANK_IN_NODE": str(rank * (self.setup not in ("hosts", "sharded"))),
            "QCOMM_HOST_ID": str(rank * (self.setup in ("hosts", "sharded"))),
            "PADDLE_MASTER": endpoints[0],
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_DISTRI_BACKEND": "gloo",
            "GLOO_SOCKET_IFNAME": "lo",
            "FLAGS_tcp_store_using_libuv": "0",
            "OMP_NUM_THREADS": "1",
        }
        own_moment = moment[1:] if moment and moment.rank == rank else None
        script = Path(__file__).with_name("fault_job.py")
        with log.open("w") as file:
            return subprocess.Popen(
                [sys.executable, script, json.dumps(settings), json.dumps(own_moment)],
                env={**os.environ, **environment},
                cwd=self.folder,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )


def results_in(outputs: Sequence[str]) -> list[Any]:
    """Each rank's digest of its weights, and its number of events in each phase."""
    return [json.loads(re.findall(r"^RESULT (.*)", output, re.MULTILINE)[0]) for output in outputs]


def choose_moments(seed: int, kills: int, unbroken: Sequence[Any]) -> list[Moment]:
    """In rising order, at most one between two saves. Two in three are during a save."""
    chance, moments = random.Random(seed), []
    for step in sorted(chance.sample(range(SAVE_STEPS, STEPS + 1, SAVE_STEPS), kills)):
        rank, phase = chance.randrange(RANKS), f"{chance.choice(['step', 'save', 'save'])} {step}"
        moments.append(Moment(rank, phase, chance.randint(1, unbroken[rank][1][phase])))
    return moments


def survives(job: Job, moments: Sequence[Moment], digest: str) -> bool:
    expected = 0
    for moment in [*moments, None]:
        outputs = job.run(moment)
        if not all(f"FIRST STEP {expected}\n" in output for output in outputs):
            print(f"{job.setup}: did not resume from step {expected}")
            return False
        expected = job.newest_whole_step()
        if moment:
            told = "killed rank {} in {} at event {}".format(*moment)
            print(f"{job.setup}: {told}; step {expected} is whole")
            under_way = 2 if job.setup == "async" else 1
            if expected < int(moment.phase.split()[1]) - under_way * SAVE_STEPS:
                print(f"{job.setup}: a finished checkpoint was lost")
                return False
    is_same = [result[0] for result in results_in(outputs)] == [digest] * RANKS
    print(
        f"{job.setup}: resumed, and ended {'bit-identical' if is_same else 'DIFFERENT'}", flush=True
    )
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", default=list(SETUPS), choices=SETUPS)
    parser.add_argument("--runs", type=int, default=4, help="for each setup")
    parser.add_argument("--kills", type=int, default=1, choices=range(1, 5), help="in each run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes: list[bool] = []
    with tempfile.TemporaryDirectory() as folder:
        for setup in options.setups:
            unbroken = results_in(Job(setup, Path(folder, setup)).run())
            for _ in range(options.runs):
                seed = 1000 * options.seed + len(outcomes)
                moments = choose_moments(seed, options.kills, unbroken)
                outcomes.append(
                    survives(Job(setup, Path(folder, str(seed))), moments, unbroken[0][0])
                )
    print(f"{sum(outcomes)} of {len(outcomes)} runs survived {options.kills} kills each")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
