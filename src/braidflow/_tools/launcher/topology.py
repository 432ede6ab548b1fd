"""How many processes a run has, on how many machines, and where they meet."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import sys
from dataclasses import dataclass

import torch

from braidflow._base.errors import LaunchError

_LAST_PORT = 65535
_MOST_LOCAL_RANKS = 512
_LISTENING_ADVICE = {
    errno.EADDRINUSE: "another run may still hold the port; end it, or choose another port",
    errno.EADDRNOTAVAIL: "give an address of this machine, or start node 0 on that one",
    errno.EACCES: "choose a port above 1023",
}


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
            number = error.errno or 0
            advice = f" ({_LISTENING_ADVICE[number]})" if number in _LISTENING_ADVICE else ""
            raise LaunchError(f"cannot listen on {self}: {os.strerror(number)}{advice}") from None

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolve()[1]).is_loopback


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
        if self.local_ranks > _MOST_LOCAL_RANKS:
            raise LaunchError(
                f"a machine takes at most {_MOST_LOCAL_RANKS} ranks, got {self.local_ranks}: "
                "each is a process, so start one for each GPU, or at most one for each core"
            )
        if self.nodes < 1:
            raise LaunchError(f"the number of nodes must be at least 1, got {self.nodes}")
        if not 0 <= self.node < self.nodes:
            raise LaunchError(f"the node rank must be from 0 to {self.nodes - 1}, got {self.node}")
        if self.nodes > 1 and self.address.port == 0:
            raise LaunchError("several nodes need a fixed port to meet at, got 0")

    @property
    def own_ranks(self) -> range:
        return range(self.node * self.local_ranks, (self.node + 1) * self.local_ranks)

    def variables(
        self, rank: int, store: Address, attempt: int = 0, max_restarts: int = 0
    ) -> dict[str, str]:
        """Return what to add to a rank's environment: torchrun's variables, and defaults."""
        defaults = {
            "OMP_NUM_THREADS": str(max(1, _usable_cores() // self.local_ranks)),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        }
        if store.is_loopback:  # Keep the listeners of gloo and NCCL there too.
            interface = "lo" if sys.platform == "linux" else "lo0"
            defaults.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        variables = {
            **{name: value for name, value in defaults.items() if name not in os.environ},
            "RANK": rank,
            "WORLD_SIZE": self.nodes * self.local_ranks,
            "LOCAL_RANK": self.own_ranks.index(rank),
            "LOCAL_WORLD_SIZE": self.local_ranks,
            "GROUP_RANK": self.node,
            "GROUP_WORLD_SIZE": self.nodes,
            "MASTER_ADDR": store.host,
            "MASTER_PORT": store.port,
            "TORCHELASTIC_RUN_ID": "braidflow",
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        }
        return {name: str(value) for name, value in variables.items()}


def _usable_cores() -> int:
    # PyTorch's default counts physical cores, but can overlook the affinity mask.
    cores = torch.get_num_threads()
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
