"""Which host this rank is on, and the address at which other ranks reach it."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


def host_id() -> str:
    """What NCCL tells hosts apart by, unless `QCOMM_HOST_ID` is set.

    A name alone repeats across containers on several machines. An address is worse: Debian gives
    every host 127.0.1.1, and one host may have many.
    """
    if given := os.environ.get("QCOMM_HOST_ID") or os.environ.get("NCCL_HOSTID"):
        return given
    try:
        return f"{socket.gethostname()} {_BOOT_ID.read_text().strip()}"
    except OSError:  # NCCL, too, then goes by the name.
        return socket.gethostname()


def store_address() -> str | None:
    """Where the other ranks of a Gloo group reach a server on this one. None if there is no way.

    A loopback endpoint would lead each rank to its own host. The address that Gloo listens on
    is one that they reach already, so it is loopback only if they all share that interface.
    """
    endpoint = _resolved(os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0])
    if endpoint and not endpoint.startswith(("127.", "0.")):
        return endpoint
    return gloo_address()


def gloo_address() -> str | None:
    """The address that Gloo listens on. None if it is no IPv4 address."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if len(interface) > 1:  # Paddle ignores a shorter name.
        return _address_of(interface)
    return _own_named_address()


def _resolved(name: str) -> str | None:
    try:
        return socket.gethostbyname(name) if name else None
    except OSError:
        return None


def _address_of(interface: str) -> str | None:
    import fcntl  # Windows has neither this nor Gloo.

    with socket.socket(type=socket.SOCK_DGRAM) as handle, suppress(OSError):
        answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        return socket.inet_ntoa(answer[20:24])
    return None


def _own_named_address() -> str:
    """The first address that the host's name has and can listen on, as Paddle chooses for Gloo."""
    with suppress(OSError):
        for address in socket.gethostbyname_ex(socket.gethostname())[2]:
            with socket.socket() as probe, suppress(OSError):
                probe.bind((address, 0))
                return address
    return "127.0.0.1"
