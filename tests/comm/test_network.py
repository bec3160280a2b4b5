"""How a rank names its host, and where other hosts reach it."""

import socket
import subprocess
import sys

import pytest

from harness import ROOT
from paddle_qcomm.comm import network
from paddle_qcomm.comm.network import host_id, store_address

TWO_HOSTS = """
import os
from harness.links import Link, is_a_rank, report, results_of

if is_a_rank():
    import paddle
    import paddle_qcomm as qcomm

    os.environ["PADDLE_CURRENT_ENDPOINT"] = "127.0.1.1:6000"
    model = paddle.nn.Linear(256, 256)
    sync = qcomm.GradSync(model, {"bucket_mb": 0.1})  # Overlap makes a group of its own.
    (model.weight.sum() * paddle.distributed.get_rank()).backward()
    sync.wait()
    report(f"{sync}: {model.weight.grad.mean().item():.2f}")
else:
    print(results_of(2, Link(), timeout=60))
"""


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in ("QCOMM_HOST_ID", "NCCL_HOSTID", "GLOO_SOCKET_IFNAME", "PADDLE_CURRENT_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)


def test_a_host_is_its_name_and_its_boot(monkeypatch, tmp_path):
    found = {host_id()}
    monkeypatch.setattr(network, "_BOOT_ID", tmp_path / "boot_id")
    assert host_id() == socket.gethostname()
    for name, boot in ["a1", "a2", "b1", "a1"]:
        (tmp_path / "boot_id").write_text(boot)
        monkeypatch.setattr(socket, "gethostname", lambda name=name: name)
        found.add(host_id())
    assert len(found) == 4


def test_our_variable_comes_before_nccls(monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "theirs")
    monkeypatch.setenv("QCOMM_HOST_ID", "")
    assert host_id() == "theirs"
    monkeypatch.setenv("QCOMM_HOST_ID", "ours")
    assert host_id() == "ours"


@pytest.mark.parametrize(
    ("endpoint", "interface", "expected"),
    [
        ("192.0.2.7:6000", "lo", "192.0.2.7"),
        ("127.0.1.1:6000", "lo", "127.0.0.1"),
        ("0.0.0.0:6000", "lo", "127.0.0.1"),
        ("", "lo", "127.0.0.1"),
        ("127.0.1.1:6000", "missing0", None),
        ("localhost:6000", "missing0", None),
    ],
)
def test_a_loopback_endpoint_gives_way_to_gloos_address(endpoint, interface, expected, monkeypatch):
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", endpoint)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    assert store_address() == expected


@pytest.mark.parametrize(("name", "expected"), [("127.0.0.9",) * 2, ("192.0.2.7", "127.0.0.1")])
def test_without_an_interface_gloo_goes_by_the_hosts_name(name, expected, monkeypatch):
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", "127.0.1.1:6000")
    monkeypatch.setattr(socket, "gethostbyname_ex", lambda host: (host, [], [name]))
    assert store_address() == expected


@pytest.mark.thorough
def test_two_hosts_whose_endpoints_are_the_same_loopback_address(tmp_path, monkeypatch):
    """Each host is a network namespace, in which 127.0.1.1 does not lead to the other."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (script := tmp_path / "job.py").write_text(TWO_HOSTS)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert "2 ranks on 2 hosts (1 on each), overlap: 0.50" in done.stdout, done.stderr
