"""Where the launchers of a run meet, and learn of each other's success or failure."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from braidflow.distributed._topology import Address, Topology
from braidflow.errors import LaunchError

_JOIN_SECONDS = 600
_SILENCE_SECONDS = 120  # A launcher not heard from for this long is taken for dead.
_FAREWELL_SECONDS = 5
_POLL_SECONDS = 0.1


class OtherNodeFailed(Exception):
    """The run cannot go on, for a reason that lies on another node."""


class Rendezvous(RendezvousHandler):
    """A fixed set of nodes around a store on node 0, which the ranks use as well.

    PyTorch's own static rendezvous would listen on every interface.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._address, store = _host(topology.address) if topology.node == 0 else _join(topology)
        self._store = PrefixStore("braidflow/launcher", store)
        self._heard: dict[int, tuple[int, float]] = {}
        self._wait_for_everyone()

    def _wait_for_everyone(self) -> None:
        node, nodes = self._topology.node, self._topology.nodes
        if node == 0:
            self._store.set("nodes", str(nodes))
        if (expected := int(self._store.get("nodes"))) != nodes:
            raise LaunchError(f"node 0 was started for {expected} nodes, and this one for {nodes}")
        if self._store.add(f"joined/{node}", 1) > 1:
            raise LaunchError(f"another launcher has already joined as node {node}")

        def missing() -> list[int]:
            return [n for n in range(nodes) if not self._store.check([f"joined/{n}"])]

        try:
            if not _wait_until(lambda: not missing(), _JOIN_SECONDS):
                raise LaunchError(f"nodes {missing()} did not join within {_JOIN_SECONDS} s")
        except DistError:
            raise LaunchError(f"lost node 0 at {self._address}") from None

    def check_others(self) -> bool:
        """Show a sign of life, and raise if another node failed. Return whether all are done."""
        try:
            self._store.add(f"pulse/{self._topology.node}", 1)
            if self._store.check(["failure"]):
                raise OtherNodeFailed(self._store.get("failure").decode())
            others = set(range(self._topology.nodes)) - {self._topology.node}
            running = [node for node in others if not self._store.check([f"done/{node}"])]
            for node in running:
                self._check_pulse(node)
        except DistError:
            raise OtherNodeFailed(f"lost node 0 at {self._address}") from None
        return not running

    def _check_pulse(self, node: int) -> None:
        pulse, now = self._store.add(f"pulse/{node}", 0), time.monotonic()
        if node not in self._heard or self._heard[node][0] != pulse:
            self._heard[node] = (pulse, now)
        elif now - self._heard[node][1] > _SILENCE_SECONDS:
            raise OtherNodeFailed(f"no sign of node {node} for {_SILENCE_SECONDS} s")

    def finish(self) -> None:
        """Wait until every node's ranks have succeeded, so that all launchers agree."""
        with contextlib.suppress(DistError):  # check_others says what that means.
            self._store.set(f"done/{self._topology.node}", "")
        while not self.check_others():
            time.sleep(_POLL_SECONDS)

    def announce_failure(self, reason: str) -> None:
        """Tell the other launchers to stop. The first reason given is the one they show."""
        with contextlib.suppress(DistError):
            self._store.compare_set("failure", "", f"on node {self._topology.node}, {reason}")

    def shutdown(self) -> bool:
        """Leave. Node 0 takes the store with it, so it lets the others read the outcome first."""
        with contextlib.suppress(DistError):
            self._store.add("left", 1)
            if self._topology.node == 0:
                nodes = self._topology.nodes
                _wait_until(lambda: self._store.add("left", 0) == nodes, _FAREWELL_SECONDS)
        return True

    # The rest is what the agent asks of any rendezvous.

    def next_rendezvous(self) -> RendezvousInfo:
        for_ranks = RendezvousStoreInfo(self._address.host, self._address.port)
        return RendezvousInfo(self._store, self._topology.node, self._topology.nodes, for_ranks)

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "static"

    def get_run_id(self) -> str:
        return "braidflow"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """Nothing to close: no node can join after the start."""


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
    if not _wait_until(answers, _JOIN_SECONDS):
        raise LaunchError(f"node 0 did not answer at {address} within {_JOIN_SECONDS} s")
    return address, TCPStore(address.host, address.port, timeout=timedelta(seconds=_JOIN_SECONDS))


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
