"""A run's nodes and ranks, and the store where their launchers meet and watch each other."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import ipaddress
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed import DistError, PrefixStore, Store, TCPStore

from braidflow._base.errors import LaunchError
from braidflow._tensor.comm import attempts, health, hosts, world
from braidflow._tools.launcher.processes import Failure, say

_LAST_PORT = 65535
_MOST_LOCAL_RANKS = 512
_LISTENING_ADVICE = {
    errno.EADDRINUSE: "another run may still hold the port; end it, or choose another port",
    errno.EADDRNOTAVAIL: "give an address of this machine, or start node 0 on that one",
    errno.EACCES: "choose a port above 1023",
}
_QUIET_SECONDS = 60  # After this long, a launcher says which nodes it is waiting for.
_LEAVE_SECONDS = 5
_SIOCGIFADDR = 0x8915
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

    def interface(self) -> str | None:
        """Name the interface by which Linux reaches this address, if it is one of IPv4."""
        family, ip = self.resolve()
        if sys.platform != "linux" or family != socket.AF_INET:
            return None
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect_ex((ip, self.port))  # This only picks the route.
            own = socket.inet_aton(probe.getsockname()[0])
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):  # It has no address.
                    request = name.encode().ljust(40, b"\0")
                    if fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24] == own:
                        return name
        return None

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
    fewest: int | None = None
    """Makes the run elastic: it goes on with any number of nodes from this to `nodes`."""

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
    def is_elastic(self) -> bool:
        return self.fewest is not None

    @property
    def own_ranks(self) -> range:
        return range(self.node * self.local_ranks, (self.node + 1) * self.local_ranks)

    def variables(
        self, rank: int, store: Address, restarts: int = 0, max_restarts: int = 0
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
        elif way := store.interface():  # For the program's own groups too.
            defaults.update(GLOO_SOCKET_IFNAME=way)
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
            "TORCHELASTIC_RUN_ID": world.RUN_ID,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": restarts,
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
    makes_room: bool = False
    """Whether the ranks were stopped to let a new node in."""


class Attempt(NamedTuple):
    store: Address
    """Where its ranks meet."""
    restarts: int
    """How many failures have come before it."""


class NodeLost(Exception):
    """Another launcher is gone, or has not come. Unless that is final, an elastic run goes on."""

    def __init__(self, message: str, is_final: bool = False) -> None:
        super().__init__(message)
        self.is_final = is_final


class Rendezvous:
    """A fixed set of nodes around a store on node 0, which the ranks use as well.

    PyTorch's own static rendezvous would listen on every interface. `place` is this node's place
    in the present attempt, and the methods number nodes as it does.
    """

    def __init__(self, topology: Topology, max_restarts: int) -> None:
        self._topology = self.place = topology
        self._max_restarts, self._attempts = max_restarts, 0
        self._first_node = f"node 0 at {topology.address}"
        self._members: list[tuple[int, str]] = []
        self._lost_nodes: list[int] = []
        self._connect()

    def _connect(self, is_returning: bool = False) -> None:
        topology = self._topology
        self._address = address = topology.address
        if topology.nodes > 1 and address.is_loopback and not world.means_loopback(address.host):
            say(
                f"{address.host} is a loopback address on this machine, so other machines cannot "
                "join: give them all an IP address to meet at"
            )
        if topology.node == 0:
            self._address, self._ranks_store = _host(address)
        self._connection = self._reach(is_returning)
        self._is_cut_off = False
        if topology.node:
            self._ranks_store = self._open(address)
        self._store = PrefixStore("braidflow/launcher", self._ranks_store)
        self._keys: Store = self._store  # Those of the present attempt, once there is one.
        self._own_address = self._connection.getsockname()[0]
        self._host = hosts.describe(socket.gethostname(), self._own_address)
        self._compare_settings()
        self._enrol()
        self._request(lambda: self._store.set(f"has come/{topology.node}", ""))

    def _reach(self, is_returning: bool) -> socket.socket:
        """Return an idle connection to node 0. A store would retry with a page of C++ warnings."""
        endpoint = (self._address.resolve()[1], self._address.port)
        connections: list[socket.socket] = []

        def answers() -> bool:
            try:
                connections.append(socket.create_connection(endpoint, timeout=2))
            except OSError as error:
                if is_returning and isinstance(error, ConnectionRefusedError):
                    raise NodeLost(f"the launcher of {self._first_node} has ended", True) from None
            return bool(connections)

        self._await(answers, lambda: "node 0", world.timeout())
        connections[0].setblocking(False)
        hosts.keep_alive(connections[0])
        return connections[0]

    def _open(self, address: Address) -> TCPStore:
        # It looks up names, which can be slow on a host that is well.
        return self._request(lambda: TCPStore(address.host, address.port), world.timeout())

    def _compare_settings(self) -> None:
        topology = self._topology
        settings = {
            "nodes": f"{topology.fewest}:" * topology.is_elastic + str(topology.nodes),
            "ranks a node": str(topology.local_ranks),
            "restarts": str(self._max_restarts),
        }
        if topology.node == 0:
            self._store.set("settings", json.dumps(settings))
            return
        for name, expected in json.loads(
            self._request(lambda: self._store.get("settings"))
        ).items():
            if expected != settings[name]:
                raise LaunchError(
                    f"node 0 was started for {expected} {name}, and this one for {settings[name]}"
                )

    def _enrol(self) -> None:
        node = self._topology.node
        if self._request(lambda: self._store.add(f"joined/{node}", 1)) > 1:
            raise LaunchError(f"another launcher has already joined as node {node}")

    def _meet(self) -> tuple[Topology, Store]:
        """Wait for an attempt's nodes. Return this one's place among them, and their keys."""

        def missing() -> str:
            absent = self._absent_nodes()
            return f"node{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"

        self._await(lambda: not self._absent_nodes(), missing, world.timeout())
        return self._topology, PrefixStore(str(self._attempts), self._store)

    def _absent_nodes(self) -> list[int]:
        nodes = range(self._topology.nodes)
        return self._request(lambda: [n for n in nodes if not self._store.check([f"has come/{n}"])])

    def _await(self, has_come: Callable[[], bool], who: Callable[[], str], seconds: float) -> None:
        if wait_until(has_come, min(seconds, _QUIET_SECONDS)):
            return
        advice = (
            "that is a loopback address, which other machines cannot reach"
            if self._address.is_loopback
            else "each needs its own launcher and node rank, and an open path to that port"
        )
        if seconds > _QUIET_SECONDS:
            say(f"still waiting for {who()} at {self._address}: {advice}")
            if wait_until(has_come, seconds - _QUIET_SECONDS):
                return
        raise NodeLost(
            f"waited {world.timeout():g} s for {who()} at {self._address} (--timeout or "
            f"{world.TIMEOUT_VARIABLE} sets this limit): {advice}",
            is_final=True,
        )

    def begin(self, restarts: int = 0) -> Attempt:
        """Start an attempt. All nodes take the first one's count of restarts."""
        self.place, self._keys = self._meet()
        self._heard: dict[int, tuple[int, float]] = {}
        self._members, self._lost_nodes = [], []
        member = json.dumps([self._topology.node, self._host])
        self._request(lambda: self._keys.set(f"member/{self.place.node}", member))
        # A restart gets a store with no stale keys.
        has_own_store = self._attempts > 0 or self._topology.is_elastic
        self._attempts += 1
        if self.place.node == 0:
            store = self._address
            if has_own_store:
                host = self._own_address if self._topology.node else store.host
                store, self._ranks_store = _host(Address(host))
            self._request(lambda: self._keys.set("attempt", json.dumps([str(store), restarts])))
        self._members = [tuple(self._hear(f"member/{node}")) for node in range(self.place.nodes)]
        if self._members[0][0] == 0 and self._members[0][1] != self._host:
            self._first_node = self.name(0)
        text, restarts = self._hear("attempt")
        store = Address.parse(text)
        if self.place.node and has_own_store:
            self._ranks_store = self._open(store)
        return Attempt(store, restarts)

    def _hear(self, key: str) -> Any:
        while (text := self._read(key)) is None:
            self.heartbeat()
            time.sleep(_POLL_SECONDS)
        return json.loads(text)

    def name(self, node: int) -> str:
        """Name a node by its `--node-rank`, and by its host if that is not this one."""
        number, host = self._members[node] if self._members else (node, self._host)
        return f"node {number}" + f" ({host})" * (host != self._host)

    def has_newcomers(self) -> bool:
        """Tell whether this node should end the attempt, to let others in."""
        return False

    def note_exit(self, rank: int) -> None:
        """Let the other ranks know that this one has succeeded, in case they wait for it."""
        store = attempts.keys_of(self._ranks_store)
        self._request(lambda: store.set(health.fate_key(rank), health.EXITED))

    def heartbeat(self) -> None:
        """Show that this launcher is alive, and raise if one has been silent for too long."""
        nodes, own = range(self.place.nodes), self.place.node
        beats = self._request(lambda: [self._keys.add(f"beats/{n}", int(n == own)) for n in nodes])
        now = time.monotonic()
        for node in nodes:
            if node not in self._heard or self._heard[node][0] != beats[node]:
                self._heard[node] = (beats[node], now)
        silent = [
            node
            for node in nodes
            if now - self._heard[node][1] > hosts.SILENCE_SECONDS
            and not (self.outcome_of(node) or Outcome()).signal  # It was told to leave.
        ]
        if silent:  # All nodes go by the first such verdict, even one that was only slow.
            self._request(lambda: self._keys.compare_set("lost", "", json.dumps(silent)))
        if lost := json.loads(self._read("lost") or "[]"):
            self._lost_nodes = [self._members[node][0] for node in lost if self._members]
            names = " and ".join(map(self.name, lost))
            raise NodeLost(f"no sign of {names} for {hosts.SILENCE_SECONDS} s")

    def raise_alarm(self, signal: int = 0) -> None:
        """Have every node stop its ranks: after a failure, or as if it had got the signal."""
        self._request(lambda: self._keys.compare_set("alarm", "", str(signal)))

    def alarm(self) -> int | None:
        """Return the signal of the first alarm, 0 if that was a failure, or else None."""
        text = self._read("alarm")
        return None if text is None else int(text)

    def share(self, outcome: Outcome) -> None:
        """Publish this node's outcome, so that all launchers take the same decision."""
        text = json.dumps(dataclasses.asdict(outcome))
        self._request(lambda: self._keys.set(f"outcome/{self.place.node}", text))

    def outcome_of(self, node: int) -> Outcome | None:
        if (text := self._read(f"outcome/{node}")) is None:
            return None
        fields = json.loads(text)
        return Outcome([Failure(**failure) for failure in fields.pop("failures")], **fields)

    def leave(self) -> None:
        """Leave the run. Node 0 hosts the store, so it waits for the others to leave."""
        staying = self.place.nodes - len(self._lost_nodes)
        with contextlib.suppress(NodeLost):
            self._request(lambda: self._keys.add("left", 1))
            if self._topology.node == 0:
                wait_until(lambda: self._keys.add("left", 0) >= staying, _LEAVE_SECONDS)

    def close(self) -> None:
        """Free the port, for a caller that lives on."""
        self._connection.close()
        if self._topology.node == 0:
            del self._store, self._ranks_store, self._keys

    def _read(self, key: str) -> bytes | None:
        return self._request(lambda: self._keys.get(key) if self._keys.check([key]) else None)

    def _request(self, request: Callable[[], _T], seconds: float = 0) -> _T:
        """Make a request to the store. A thread does it, since one to a lost machine hangs."""
        if self._topology.node == 0:
            return request()
        answers: list[_T] = []

        def send() -> None:
            with contextlib.suppress(DistError):
                answers.append(request())

        if not self._is_cut_off and not world.has_closed(self._connection):
            thread = threading.Thread(target=send, daemon=True)
            thread.start()
            deadline = time.monotonic() + max(seconds, hosts.SILENCE_SECONDS)
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(_POLL_SECONDS)
                if thread.is_alive() and world.has_closed(self._connection):
                    break
        if not answers:
            raise self._cut_off()
        return answers[0]

    def _cut_off(self) -> NodeLost:
        self._connection.close()
        self._is_cut_off = True
        return NodeLost(f"lost {self._first_node}")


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


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
