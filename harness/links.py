"""Run a script under fleetrun on several hosts, each behind a rate-limited link.

Hosts are network namespaces on a bridge. All of it lives inside one unnamed namespace, which has
no route out, needs no root and vanishes with the run.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # This file also builds the network, inside its namespace.
    sys.path.append(str(Path(__file__).parents[1]))
from harness.blas import let_mkl_use_avx2

INTERFACE = "eth0"
_REPORT = "QCOMM_BENCHMARK_REPORT"
_TOOLS = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "tc": "iproute2"}
_ISOLATED = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
_LAUNCHER = [sys.executable, "-m", "paddle.distributed.launch"]


@dataclass(frozen=True)
class Link:
    """Token-bucket settings for both directions of each host's link, in tc's units."""

    rate: str = "1gbit"
    burst: str = "512kb"


def add_link_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", default=Link.rate, help="speed of each link, as tc spells it")
    parser.add_argument("--burst", default=Link.burst, help="size of each link's token bucket")


def bytes_sent() -> int:
    """What this host has sent so far, by the kernel's counter for its interface."""
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == INTERFACE:
            return int(counters.split()[8])
    raise RuntimeError(f"this host has no interface named {INTERFACE}")


def results_of(hosts: int, link: Link, ranks_per_host: int = 1, timeout: float = 900) -> Any:
    """Run this very script on the hosts, with its arguments. Returns what it gave to `report`."""
    with tempfile.NamedTemporaryFile() as file:
        os.environ[_REPORT] = file.name
        command = [os.path.abspath(sys.argv[0]), *sys.argv[1:]]
        try:
            run_on_hosts(command, hosts, link, ranks_per_host, timeout)
        finally:
            del os.environ[_REPORT]
        return json.load(file)


def is_a_rank() -> bool:
    """Whether `results_of` started this process. If so, it joins the other ranks."""
    if _REPORT in os.environ:
        import paddle.distributed as dist

        dist.init_parallel_env()
    return _REPORT in os.environ


def report(results: Any) -> None:
    if os.environ["PADDLE_TRAINER_ID"] == "0":
        Path(os.environ[_REPORT]).write_text(json.dumps(results))


def why_no_links() -> str:
    """What keeps this system from simulating links, or nothing. It tries to build one."""
    environment = _environment()
    for tool, package in _TOOLS.items():
        if not shutil.which(tool, path=environment["PATH"]):
            return f"`{tool}` is missing, which is part of {package}"
    words = [*_ISOLATED, "1", Link.rate, Link.burst, "0"]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    problem = " ".join(done.stderr.split())
    if not done.returncode:
        return ""
    return f"the system allows no namespaces ({problem})" if "unshare:" in problem else problem


def run_on_hosts(
    command: Sequence[str], hosts: int, link: Link, ranks_per_host: int = 1, timeout: float = 900
) -> None:
    """Run `fleetrun COMMAND` on each host. Raises if one fails or the time runs out."""
    if problem := why_no_links():
        raise SystemExit(f"No link can be simulated here: {problem}.")
    settings = [str(hosts), link.rate, link.burst, str(timeout)]
    words = [*_ISOLATED, *settings, "--nproc_per_node", str(ranks_per_host), *command]
    with subprocess.Popen(words, env=_environment()) as network:
        try:
            network.wait()
        finally:
            network.terminate()
            network.wait()
    if network.returncode:
        raise SystemExit("The run failed, see above.")


def run_without_links(command: Sequence[str], ranks: int, timeout: float = 900) -> None:
    """Like `run_on_hosts`, but all ranks are on this host, and talk over its loopback."""
    environment = _rank_environment("lo", "127.0.0.1")
    if not _run([(_LAUNCHER, environment)], ["--nproc_per_node", str(ranks), *command], timeout):
        raise SystemExit("The run failed, see above.")


def _environment() -> dict[str, str]:
    """Ours, with the administrator's tools, and without proxies, to which no route leads."""
    let_mkl_use_avx2()
    kept = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    return {**kept, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}


def _rank_environment(interface: str, address: str) -> dict[str, str]:
    return {
        **_environment(),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": interface,
        "POD_IP": address,
        "QCOMM_HOST_ID": address,  # The namespaces share a host name and a kernel.
        "FLAGS_tcp_store_using_libuv": "0",  # With libuv, rank 0 sometimes aborts at exit.
        "OMP_NUM_THREADS": "1",
    }


def _address(number: int) -> str:
    return f"10.77.0.{number + 1}"


def _configure(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"`{command}` failed: {done.stderr.strip().rstrip('.')}")


def _add_host(number: int, link: Link, holder: int) -> list[str]:
    """Joins a process's namespace to the bridge. Returns the words that run a command in it."""
    inside, port = f"nsenter --target {holder} --net", f"port{number}"
    limit = f"root tbf rate {link.rate} burst {link.burst} latency 50ms"
    _configure(f"ip link add {port} up master hub type veth peer name {INTERFACE} netns {holder}")
    _configure(f"{inside} ip address add {_address(number)}/24 dev {INTERFACE}")
    _configure(f"{inside} ip link set {INTERFACE} up")
    _configure(f"{inside} ip link set lo up")
    _configure(f"tc qdisc add dev {port} {limit}")
    _configure(f"{inside} tc qdisc add dev {INTERFACE} {limit}")
    return inside.split()


def _new_namespace() -> subprocess.Popen[bytes]:
    """A process that holds one until we end. `ip netns` would mount, which containers forbid."""
    words = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
    holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if not (holder.stdout and holder.stdout.readline()):
        sys.exit(1)
    return holder


def _run(
    launchers: Sequence[tuple[Sequence[str], Mapping[str, str]]],
    command: Sequence[str],
    timeout: float,
) -> bool:
    """Runs the command under each launcher, and prints their output unless all succeed."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"host{number}.log") for number in range(len(launchers))]
        hosts = []
        try:
            for (launcher, environment), log in zip(launchers, logs):
                words = [*launcher, "--log_dir", str(log.with_suffix("")), *command]
                with log.open("w") as out:
                    hosts.append(subprocess.Popen(words, env=environment, stdout=out, stderr=out))
            if _all_succeed(hosts, timeout):
                return True
        finally:
            for host in hosts:
                host.terminate()  # fleetrun then stops its own ranks
            for host in hosts:
                host.wait()
        for log in logs:
            print(f"--- {log.stem}\n{log.read_text(errors='replace')[-3000:]}", file=sys.stderr)
    return False


def _all_succeed(hosts: Sequence[subprocess.Popen[bytes]], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [host.poll() for host in hosts]
        if any(codes) or None not in codes:
            return not any(codes)
        time.sleep(0.5)
    print(f"No result after {timeout:.0f} s.", file=sys.stderr)
    return False


def _main(count: str, rate: str, burst: str, timeout: str, *command: str) -> int:
    """Runs inside the outer namespace. Without a command, it only builds the network."""
    signal.signal(signal.SIGINT, lambda number, frame: None)  # Our parent sends SIGTERM for it.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    _configure("ip link add hub up type bridge")
    holders, launchers = [_new_namespace() for _ in range(int(count))], []
    for number, holder in enumerate(holders):
        words = [*_add_host(number, Link(rate, burst), holder.pid), *_LAUNCHER]
        words += ["--master", f"{_address(0)}:6170", "--host", _address(number)]
        words += ["--nnodes", count, "--rank", str(number)]
        launchers.append((words, _rank_environment(INTERFACE, _address(number))))
    return 0 if not command or _run(launchers, command, float(timeout)) else 1


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
