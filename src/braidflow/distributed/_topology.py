"""How many processes a run has, on how many machines, and where they meet."""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
from dataclasses import dataclass

from braidflow.errors import LaunchError

_LAST_PORT = 65535


@dataclass(frozen=True)
class Address:
    """Where node 0 listens. Port 0 stands for any free one."""

    host: str = "127.0.0.1"
    port: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.port <= _LAST_PORT:
            raise LaunchError(f"a port is at most {_LAST_PORT} and not negative, got {self.port}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Address:
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal():
            raise LaunchError(f"the rendezvous address must be HOST:PORT, got {text!r}")
        return cls(host.strip("[]"), int(port))

    def resolve(self) -> tuple[socket.AddressFamily, str]:
        try:
            family, *_, endpoint = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise LaunchError(f"cannot resolve the host {self.host!r}: {error}") from None
        return family, str(endpoint[0])

    def listen(self) -> socket.socket:
        """A socket that listens on this address alone, not on every interface."""
        family, ip = self.resolve()
        try:
            return socket.create_server((ip, self.port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise LaunchError(f"cannot listen on {self}: {os.strerror(error.errno or 0)}") from None

    def confine_transports(self) -> None:
        """If the run meets on loopback, keep the listeners of gloo and NCCL there too."""
        if ipaddress.ip_address(self.resolve()[1]).is_loopback:
            interface = "lo" if sys.platform == "linux" else "lo0"
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


@dataclass(frozen=True)
class Topology:
    """A run as one launcher sees it. A node is one launcher, usually one machine."""

    local_ranks: int
    nodes: int
    node: int
    address: Address

    def __post_init__(self) -> None:
        if self.local_ranks < 1:
            raise LaunchError(f"the number of ranks must be at least 1, got {self.local_ranks}")
        if self.nodes < 1:
            raise LaunchError(f"the number of nodes must be at least 1, got {self.nodes}")
        if not 0 <= self.node < self.nodes:
            raise LaunchError(f"the node rank must be from 0 to {self.nodes - 1}, got {self.node}")
        if self.nodes > 1 and self.address.port == 0:
            raise LaunchError("several nodes need a fixed port to meet at, got 0")
