"""Run a script under fleetrun on several hosts, each behind a rate-limited link.

Hosts are network namespaces on a bridge. All of it lives inside one unnamed namespace, which has
no route out, needs no root and vanishes with the run.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blas import let_mkl_use_avx2

INTERFACE = "eth0"
_REPORT = "QCOMM_BENCHMARK_REPORT"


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


def run_on_hosts(
    command: Sequence[str], hosts: int, link: Link, ranks_per_host: int = 1, timeout: float = 900
) -> None:
    """Run `fleetrun COMMAND` on each host. Raises if one fails or the time runs out."""
    let_mkl_use_avx2()
    isolate = ["unshare", "--map-root-user", "--net", "--mount"]
    settings = [str(hosts), link.rate, link.burst, str(timeout)]
    command = ["--nproc_per_node", str(ranks_per_host), *command]
    if subprocess.run([*isolate, sys.executable, __file__, *settings, *command]).returncode:
        raise SystemExit(
            "The run failed, see above. It needs Linux with user namespaces, and iproute2."
        )


def _address(number: int) -> str:
    return f"10.77.0.{number + 1}"


def _build_network(count: int, link: Link) -> None:
    limit = f"root tbf rate {link.rate} burst {link.burst} latency 50ms"
    commands = ["mount -t tmpfs none /run", "ip link add hub up type bridge"]
    for number in range(count):
        host, port = f"host{number}", f"port{number}"
        commands += [
            f"ip netns add {host}",
            f"ip link add {port} up master hub type veth peer name {INTERFACE} netns {host}",
            f"ip -n {host} address add {_address(number)}/24 dev {INTERFACE}",
            f"ip -n {host} link set {INTERFACE} up",
            f"ip -n {host} link set lo up",
            f"tc qdisc add dev {port} {limit}",
            f"tc -n {host} qdisc add dev {INTERFACE} {limit}",
        ]
    for command in commands:
        subprocess.run(command.split(), check=True)


def _start_host(
    number: int, count: int, command: Sequence[str], logs: Path
) -> subprocess.Popen[bytes]:
    launch = (
        f"ip netns exec host{number} {sys.executable} -m paddle.distributed.launch"
        f" --master {_address(0)}:6170 --host {_address(number)} --nnodes {count} --rank {number}"
        " --log_dir"
    )
    environment = {
        **os.environ,
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "POD_IP": _address(number),
        "QCOMM_HOST_ID": f"host{number}",  # The namespaces share a host name and a kernel.
        "FLAGS_tcp_store_using_libuv": "0",
        "OMP_NUM_THREADS": "1",
    }
    with (logs / f"host{number}.log").open("w") as log:
        return subprocess.Popen(
            [*launch.split(), str(logs / str(number)), *command],
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )


def _run_hosts(count: int, timeout: float, command: Sequence[str], logs: Path) -> bool:
    hosts = [_start_host(number, count, command, logs) for number in range(count)]
    deadline = time.monotonic() + timeout
    try:
        while time.monotonic() < deadline:
            codes = [host.poll() for host in hosts]
            if any(codes) or None not in codes:
                return not any(codes)
            time.sleep(0.5)
        print(f"No result after {timeout:.0f} s.", file=sys.stderr)
        return False
    finally:
        for host in hosts:
            host.send_signal(signal.SIGTERM)  # fleetrun then stops its own ranks
        for host in hosts:
            host.wait()


def _main(count: str, rate: str, burst: str, timeout: str, *command: str) -> int:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    _build_network(int(count), Link(rate, burst))
    with tempfile.TemporaryDirectory() as folder:
        if _run_hosts(int(count), float(timeout), command, Path(folder)):
            return 0
        for log in sorted(Path(folder).glob("host*.log")):
            print(f"--- {log.stem}\n{log.read_text()[-3000:]}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
