"""Where the launchers of a run meet, and learn of each other's success or failure."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from torch.distributed import DistError, PrefixStore, TCPStore

from braidflow._base.errors import LaunchError
from braidflow._tensor.comm import health, world
from braidflow._tools.launcher.failures import Failure, say
from braidflow._tools.launcher.topology import Address, Topology

_JOIN_SECONDS = 600
_QUIET_SECONDS = 60
_SILENCE_SECONDS = 7  # A launcher not heard from for this long is taken for dead.
_FAREWELL_SECONDS = 5
_POLL_SECONDS = 0.1
T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """How an attempt has ended on one node."""

    failures: list[Failure] = field(default_factory=list)
    signal: int = 0
    """What the launcher got, if it was told to stop."""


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
        self._line = socket.create_connection((self._address.host, self._address.port))
        self._line.setblocking(False)
        self._attempt = 0
        self._heard: dict[int, tuple[int, float]] = {}
        self._wait_for_everyone(max_restarts)

    def _wait_for_everyone(self, max_restarts: int) -> None:
        node, nodes = self._topology.node, self._topology.nodes
        terms = {
            "nodes": nodes,
            "ranks a node": self._topology.local_ranks,
            "restarts": max_restarts,
        }
        for name, count in terms.items():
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
            self._ask(lambda: self._store.set(key, str(address.port)))
            return address
        while not self._ask(lambda: self._store.check([key])):
            self.pulse()
            time.sleep(_POLL_SECONDS)
        address = Address(self._address.host, int(self._ask(lambda: self._store.get(key))))
        self._ranks_store = self._ask(lambda: TCPStore(address.host, address.port))
        return address

    def note_exit(self, rank: int) -> None:
        """Let the other ranks know that this one has succeeded, in case they wait for it."""
        store = world.of_attempt(self._ranks_store, self._attempt)
        self._ask(lambda: store.set(health.fate_key(rank), health.EXITED))

    def pulse(self) -> None:
        """Show a sign of life, and raise if another launcher has stopped showing any."""
        pulses = self._ask(
            lambda: [
                self._store.add(f"pulse/{node}", int(node == self._topology.node))
                for node in range(self._topology.nodes)
            ]
        )
        now = time.monotonic()
        for node in self._others:
            if node not in self._heard or self._heard[node][0] != pulses[node]:
                self._heard[node] = (pulses[node], now)
            elif now - self._heard[node][1] > _SILENCE_SECONDS:
                outcome = self.outcome_of(node)
                if outcome is None or not outcome.signal:  # Otherwise it was told to leave.
                    raise NodeLost(f"no sign of node {node} for {_SILENCE_SECONDS} s")

    def raise_alarm(self, signal: int = 0) -> None:
        """Have every node stop its ranks: after a failure, or as if it had got the signal."""
        self._ask(lambda: self._store.compare_set(f"{self._attempt}/alarm", "", str(signal)))

    def alarm(self) -> int | None:
        """Return the signal of the first alarm, 0 if that was a failure, or else None."""
        text = self._read(f"{self._attempt}/alarm")
        return None if text is None else int(text)

    def share(self, outcome: Outcome) -> None:
        """Tell the others, so that all launchers take the same decision."""
        text = json.dumps(dataclasses.asdict(outcome))
        self._ask(lambda: self._store.set(f"{self._attempt}/outcome/{self._topology.node}", text))

    def outcome_of(self, node: int) -> Outcome | None:
        if (text := self._read(f"{self._attempt}/outcome/{node}")) is None:
            return None
        told = json.loads(text)
        return Outcome([Failure(**failure) for failure in told["failures"]], told["signal"])

    def shutdown(self) -> None:
        """Node 0 takes the store with it, so it lets the others read the outcome first."""
        with contextlib.suppress(NodeLost):
            self._ask(lambda: self._store.add("left", 1))
            if self._topology.node == 0:
                nodes = self._topology.nodes
                _wait_until(lambda: self._store.add("left", 0) == nodes, _FAREWELL_SECONDS)

    def close(self) -> None:
        """Free the port, for a caller that lives on."""
        self._line.close()
        del self._store, self._ranks_store

    def _read(self, key: str) -> bytes | None:
        return self._ask(lambda: self._store.get(key) if self._store.check([key]) else None)

    def _ask(self, request: Callable[[], T]) -> T:
        """A request to a machine that has vanished never returns, so a thread makes it."""
        if self._topology.node == 0:
            return request()
        answers: list[T] = []

        def ask() -> None:
            with contextlib.suppress(DistError):
                answers.append(request())

        if not world.has_closed(self._line):
            thread = threading.Thread(target=ask, daemon=True)
            thread.start()
            thread.join(_SILENCE_SECONDS)
        if not answers:
            self._line.close()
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
