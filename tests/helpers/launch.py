"""Starts real ranks under fleetrun.

As a script, it runs test files on ranks: `python tests/helpers/launch.py 4 hierarchy`.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from builds import cuda_driver_folder, device_folder
from call_order import first_conflict, logged_bytes

ROOT = Path(__file__).parents[2]
RANK_FILES = {file.stem.removeprefix("ranks_"): file for file in ROOT.glob("tests/**/ranks_*.py")}
ENVIRONMENT = {
    "PADDLE_DISTRI_BACKEND": "gloo",
    "POD_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "FLAGS_tcp_store_using_libuv": "0",
    "OMP_NUM_THREADS": "1",
}
# A network namespace of its own keeps other programs' traffic out of the byte counters.
ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c"]
ISOLATE += ['PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "-"]


@functools.cache
def can_isolate():
    try:
        return subprocess.run([*ISOLATE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def fleetrun(ranks, command, folder, timeout=600, device_lacks=None, under=(), **environment):
    """Returns the exit code and each rank's output. With `device_lacks`, on the test device.

    `under` is a command that goes before the launcher.
    """
    launcher = [Path(sys.executable).with_name("fleetrun"), "--nproc_per_node", ranks]
    if device_lacks is not None:
        launcher[1:] = "--devices", ",".join(map(str, range(ranks)))
    words = [*under, *launcher, "--log_dir", folder / "log", *command]
    return run_launcher(ranks, words, folder, timeout, device_lacks, **environment)


def run_launcher(ranks, words, folder, timeout=600, device_lacks=None, **environment):
    """As `fleetrun`, for any command that starts ranks whose logs go to `folder / "log"`."""
    if device_lacks is not None:
        environment.update(
            CUSTOM_DEVICE_ROOT=str(device_folder()),
            # Without an entry from the start, a log line that was once skipped stays off.
            GLOG_vmodule="api=0",
            LD_LIBRARY_PATH=str(cuda_driver_folder()),
            PADDLE_DISTRI_BACKEND="xccl",
            PADDLE_XCCL_BACKEND="testdev",
            TESTDEV_LACKS=device_lacks,
            TESTDEV_TRACE=str(folder),
        )
    words = [*(ISOLATE if can_isolate() else []), *words]
    with (folder / "launcher.err").open("w+b") as output:
        job = subprocess.Popen(
            ["timeout", "--kill-after=10", str(timeout), *map(str, words)],
            env={**os.environ, **ENVIRONMENT, **environment},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=output,
        )
        conflict = _wait_for(job, folder)
        logs = [log.read_text(errors="replace") for log in sorted(folder.glob("log/workerlog.*"))]
        output.seek(0)
        assert len(logs) == ranks, output.read().decode()
    assert not conflict, "\n".join([conflict, *(log[-3000:] for log in logs)])
    return job.returncode, logs


def _wait_for(job, folder):
    """Returns any conflict in the ranks' order of calls, and ends a job that hangs on one."""
    progress = 0
    while True:
        try:
            job.wait(timeout=2)
            return first_conflict(folder)
        except subprocess.TimeoutExpired:
            earlier, progress = progress, logged_bytes(folder)
        if earlier == progress and (conflict := first_conflict(folder)):
            job.terminate()
            job.wait()
            return conflict


def run_on_ranks(ranks, names, folder, device_lacks=None, selection="", **environment):
    """Runs pytest on every rank, and expects it to pass. A name is `file` or `file::test`."""
    wanted = [name.partition("::") for name in names.split()]
    tests = [f"{RANK_FILES[file]}{colons}{test}" for file, colons, test in wanted]
    command = [Path(__file__).with_name("rank_main.py"), *tests, "-k", selection]
    code, logs = fleetrun(ranks, command, folder, device_lacks=device_lacks, **environment)
    for rank, log in enumerate(logs):
        print(f"----- rank {rank}\n{log[-7000:]}")
    assert code == 0
    assert all(re.search(r"^\d+ passed", log, re.MULTILINE) for log in logs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run files named ranks_*.py on real ranks.")
    parser.add_argument("ranks", type=int)
    parser.add_argument("files", nargs="+", help="each a path, or its name without `ranks_`")
    parser.add_argument("--device", action="store_true", help="the test device, and not Gloo")
    parser.add_argument("-k", default="", help="which tests, as pytest takes it")
    given = parser.parse_args()
    names = " ".join(re.sub(r"^(.*/)?ranks_|\.py", "", file) for file in given.files)
    folder = Path(tempfile.mkdtemp(prefix="qcomm-ranks-"))
    print(f"Each rank's whole output goes to {folder}/log", flush=True)
    run_on_ranks(given.ranks, names, folder, "bool" if given.device else None, given.k)
