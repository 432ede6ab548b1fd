"""A run's nodes and ranks, and the store where their launchers meet and watch each other."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import ipaddress
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
from torch.distributed import DistError, PrefixStore, TCPStore

from braidflow._base.errors import LaunchError
from braidflow._tensor.comm import health, world
from braidflow._tools.launcher.processes import Failure, say

_LAST_PORT = 65535
_MOST_LOCAL_RANKS = 512
_LISTENING_ADVICE = {
    errno.EADDRINUSE: "another run may still hold the port; end it, or choose another port",
    errno.EADDRNOTAVAIL: "give an address of this machine, or start node 0 on that one",
    errno.EACCES: "choose a port above 1023",
}
_JOIN_SECONDS = 600
_QUIET_SECONDS = 60  # After this long, a launcher says which nodes it is waiting for.
_SILENCE_SECONDS = 7  # A launcher not heard from for this long is taken for dead.
_LEAVE_SECONDS = 5
_POLL_SECONDS = 0.1
_T = TypeVar("_T")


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
        """Return a socket that listens on this address alone, not on every interface."""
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
            "PYTHONHASHSEED": "0",  # So a loop over a set of strings has one order on all ranks.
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


@dataclass(frozen=True)
class Outcome:
    """How an attempt has ended on one node."""

    failures: list[Failure] = field(default_factory=list)
    signal: int = 0
    """The signal that told the launcher to stop, or 0."""


class NodeLost(Exception):
    """Another launcher is gone, so the run can neither go on nor restart."""


class Rendezvous:
    """A fixed set of nodes around a store on node 0, which the ranks use as well.

    PyTorch's own static rendezvous would listen on every interface.
    """

    def __init__(self, topology: Topology, max_restarts: int) -> None:
        self._topology = topology
        self._address, store = _host(topology.address) if topology.node == 0 else _join(topology)
        self._store = PrefixStore("braidflow/launcher", store)
        self._ranks_store = store
        self._others = [node for node in range(topology.nodes) if node != topology.node]
        self._connection = socket.create_connection((self._address.host, self._address.port))
        self._connection.setblocking(False)
        self._attempt = 0
        self._heard: dict[int, tuple[int, float]] = {}
        self._wait_for_everyone(max_restarts)

    def _wait_for_everyone(self, max_restarts: int) -> None:
        node, nodes = self._topology.node, self._topology.nodes
        settings = {
            "nodes": nodes,
            "ranks a node": self._topology.local_ranks,
            "restarts": max_restarts,
        }
        for name, count in settings.items():
            if node == 0:
                self._store.set(name, str(count))
            if (expected := int(self._store.get(name))) != count:
                raise LaunchError(
                    f"node 0 was started for {expected} {name}, and this one for {count}"
                )
        if self._store.add(f"joined/{node}", 1) > 1:
            raise LaunchError(f"another launcher has already joined as node {node}")

        def missing() -> list[int]:
            return [n for n in range(nodes) if not self._store.check([f"joined/{n}"])]

        try:
            if not _await_nodes(lambda: not missing(), missing, self._address):
                raise LaunchError(f"nodes {missing()} did not join within {_JOIN_SECONDS} s")
        except DistError:
            raise LaunchError(f"lost node 0 at {self._address}") from None

    def begin(self, attempt: int) -> Address:
        """Return where this attempt's ranks meet. A restart gets a store with no stale keys."""
        self._attempt, key = attempt, f"{attempt}/port"
        if attempt == 0:
            return self._address
        if self._topology.node == 0:
            address, self._ranks_store = _host(Address(self._address.host))
            self._request(lambda: self._store.set(key, str(address.port)))
            return address
        while not self._request(lambda: self._store.check([key])):
            self.heartbeat()
            time.sleep(_POLL_SECONDS)
        address = Address(self._address.host, int(self._request(lambda: self._store.get(key))))
        self._ranks_store = self._request(lambda: TCPStore(address.host, address.port))
        return address

    def note_exit(self, rank: int) -> None:
        """Let the other ranks know that this one has succeeded, in case they wait for it."""
        store = world.of_attempt(self._ranks_store, self._attempt)
        self._request(lambda: store.set(health.fate_key(rank), health.EXITED))

    def heartbeat(self) -> None:
        """Show that this launcher is alive, and raise if another has been silent for too long."""
        beats = self._request(
            lambda: [
                self._store.add(f"heartbeat/{node}", int(node == self._topology.node))
                for node in range(self._topology.nodes)
            ]
        )
        now = time.monotonic()
        for node in self._others:
            if node not in self._heard or self._heard[node][0] != beats[node]:
                self._heard[node] = (beats[node], now)
            elif now - self._heard[node][1] > _SILENCE_SECONDS:
                outcome = self.outcome_of(node)
                if outcome is None or not outcome.signal:  # Otherwise it was told to leave.
                    raise NodeLost(f"no sign of node {node} for {_SILENCE_SECONDS} s")

    def raise_alarm(self, signal: int = 0) -> None:
        """Have every node stop its ranks: after a failure, or as if it had got the signal."""
        self._request(lambda: self._store.compare_set(f"{self._attempt}/alarm", "", str(signal)))

    def alarm(self) -> int | None:
        """Return the signal of the first alarm, 0 if that was a failure, or else None."""
        text = self._read(f"{self._attempt}/alarm")
        return None if text is None else int(text)

    def share(self, outcome: Outcome) -> None:
        """Publish this node's outcome, so that all launchers take the same decision."""
        text = json.dumps(dataclasses.asdict(outcome))
        self._request(
            lambda: self._store.set(f"{self._attempt}/outcome/{self._topology.node}", text)
        )

    def outcome_of(self, node: int) -> Outcome | None:
        if (text := self._read(f"{self._attempt}/outcome/{node}")) is None:
            return None
        fields = json.loads(text)
        return Outcome([Failure(**failure) for failure in fields["failures"]], fields["signal"])

    def shutdown(self) -> None:
        """Leave the run. Node 0 hosts the store, so it waits for the others to leave."""
        with contextlib.suppress(NodeLost):
            self._request(lambda: self._store.add("left", 1))
            if self._topology.node == 0:
                nodes = self._topology.nodes
                _wait_until(lambda: self._store.add("left", 0) == nodes, _LEAVE_SECONDS)

    def close(self) -> None:
        """Free the port, for a caller that lives on."""
        self._connection.close()
        del self._store, self._ranks_store

    def _read(self, key: str) -> bytes | None:
        return self._request(lambda: self._store.get(key) if self._store.check([key]) else None)

    def _request(self, request: Callable[[], _T]) -> _T:
        """Make a request to the store. A thread does it, since one to a lost machine hangs."""
        if self._topology.node == 0:
            return request()
        answers: list[_T] = []

        def send() -> None:
            with contextlib.suppress(DistError):
                answers.append(request())

        if not world.has_closed(self._connection):
            thread = threading.Thread(target=send, daemon=True)
            thread.start()
            thread.join(_SILENCE_SECONDS)
        if not answers:
            self._connection.close()
            raise NodeLost(f"lost node 0 at {self._address}")
        return answers[0]


def _host(address: Address) -> tuple[Address, TCPStore]:
    listener = address.listen()
    port = listener.getsockname()[1]
    store = TCPStore(
        address.host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return Address(address.host, port), store


def _join(topology: Topology) -> tuple[Address, TCPStore]:
    address = topology.address

    # The store would retry by itself, but with a page of C++ warnings for each attempt.
    def answers() -> bool:
        with contextlib.suppress(OSError), socket.create_connection(endpoint, timeout=5):
            return True
        return False

    endpoint = (address.resolve()[1], address.port)
    if not _await_nodes(answers, lambda: [0], address):
        raise LaunchError(f"node 0 did not answer at {address} within {_JOIN_SECONDS} s")
    return address, TCPStore(address.host, address.port, timeout=timedelta(seconds=_JOIN_SECONDS))


def _await_nodes(
    have_come: Callable[[], bool], missing: Callable[[], list[int]], address: Address
) -> bool:
    if _wait_until(have_come, _QUIET_SECONDS):
        return True
    advice = (
        "that is a loopback address, which other machines cannot reach"
        if address.is_loopback
        else "each needs its own launcher and node rank, and an open path to that port"
    )
    say(f"still waiting for nodes {missing()} at {address}: {advice}")
    return _wait_until(have_come, _JOIN_SECONDS - _QUIET_SECONDS)


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
