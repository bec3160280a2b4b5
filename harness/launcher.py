"""Starts real ranks under fleetrun."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from harness.builds import cuda_driver_folder, device_folder
from harness.call_order import first_conflict, logged_bytes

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


class CallOrderError(AssertionError):
    """Two ranks called their communicators in different orders."""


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
    if conflict:
        raise CallOrderError("\n".join([conflict, *(log[-3000:] for log in logs)]))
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
