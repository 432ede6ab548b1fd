"""Where the other ranks are, and idle connections that show when their hosts are lost.

The kernels at both ends keep such a line alive, so a rank that is busy or frozen still counts as
there. No data crosses one, and none is ever accepted.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

SILENCE_SECONDS = 7
"""A host that has not answered for this long is taken for lost."""


class Entry(NamedTuple):
    """What a rank tells the ranks of other hosts. Its port is 0 if it cannot listen."""

    rank: int
    local_rank: int
    identity: str
    name: str
    address: str
    port: int

    @property
    def host(self) -> str:
        return describe(self.name, self.address)


def describe(name: str, address: str) -> str:
    return f"{name} at {address}"


@functools.cache
def identity() -> str:
    """Identify this host, with its namespaces of processes and of the network."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return "/".join([boot, *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))])
    except OSError:
        return ""  # As on any system but Linux.


def listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)


def keep_alive(connection: socket.socket) -> None:
    """Have an idle connection fail once the other host has been silent for too long."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS calls the first of these TCP_KEEPALIVE.
    options = {"IDLE": 1, "ALIVE": 1, "INTVL": 1, "CNT": SILENCE_SECONDS - 1}
    for name, value in options.items():
        if hasattr(socket, f"TCP_KEEP{name}"):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_KEEP{name}"), value)


class Line:
    """An idle connection. One that never gets through, as behind a firewall, shows nothing."""

    def __init__(self, address: str, port: int) -> None:
        self.state: Literal["connecting", "open", "closed", "silent"] = "connecting"
        self._socket = socket.socket(family_of(address))
        self._socket.setblocking(False)
        keep_alive(self._socket)
        self._socket.connect_ex((address, port))

    def update(self) -> None:
        if self.state == "connecting":
            with contextlib.suppress(OSError):
                self._socket.getpeername()
                self.state = "open"
        if self.state == "open":
            try:
                if not self._socket.recv(1):
                    self.state = "closed"
            except BlockingIOError:
                pass
            except OSError as error:
                self.state = "closed" if error.errno == errno.ECONNRESET else "silent"


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered))}"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
