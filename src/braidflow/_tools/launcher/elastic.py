"""A set of nodes that changes between attempts, by torchrun's elastic rendezvous."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
import uuid
from concurrent.futures import Future
from datetime import timedelta

from torch.distributed import Store
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousInfo,
    dynamic_rendezvous,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from braidflow._base.errors import LaunchError
from braidflow._tensor.comm import world
from braidflow._tools.launcher.rendezvous import NodeLost, Rendezvous, Topology, wait_until

LAST_CALL_SECONDS = 5
"""How long an attempt that has enough nodes waits for more."""
_BEAT_SECONDS, _MISSED_BEATS = 2, 5
_MOST_SKEW_SECONDS = 4


class ElasticRendezvous(Rendezvous):
    """Node 0 holds the store throughout. Each attempt numbers its nodes by their node ranks."""

    def __init__(self, topology: Topology, max_restarts: int) -> None:
        # Otherwise the handler would open a store for the ranks, on every interface.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger(dynamic_rendezvous.__name__).setLevel(logging.ERROR)
        self._run = b""
        super().__init__(topology, max_restarts)

    def has_newcomers(self) -> bool:
        return self.place.node == 0 and self._request(self._handler.num_nodes_waiting) > 0

    def close(self) -> None:
        self._retire()
        super().close()

    def _enrol(self) -> None:
        run = self._request(lambda: self._store.compare_set("run", "", uuid.uuid4().hex))
        if self._run not in (b"", run):
            raise NodeLost(f"another run now listens at {self._address}", is_final=True)
        self._run = run
        if self._topology.node:
            self._compare_clocks()
        self._backend = _Backend(self._store, tells_time=self._topology.node == 0)
        self._handler = dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            world.RUN_ID,
            self._store,
            self._backend,
            self._topology.fewest or self._topology.nodes,
            self._topology.nodes,
            local_addr=f"{self._topology.node:09}",  # It is only a name, by which nodes are sorted.
            timeout=dynamic_rendezvous.RendezvousTimeout(
                join=timedelta(seconds=2 * world.timeout() + 60),  # Our own limit comes first.
                last_call=timedelta(seconds=LAST_CALL_SECONDS),
            ),
            keep_alive_interval=_BEAT_SECONDS,
            keep_alive_max_attempt=_MISSED_BEATS,
        )

    def _compare_clocks(self) -> None:
        """PyTorch's nodes judge each other's heartbeats by their own clocks."""
        told = self._read("clock")
        if told is None or abs(time.time() - float(told)) > _MOST_SKEW_SECONDS:
            if not wait_until(lambda: self._read("clock") != told, world.timeout()):
                raise NodeLost(f"lost {self._first_node}", is_final=True)
            skew = abs(time.time() - float(self._read("clock") or 0))
            if skew > _MOST_SKEW_SECONDS:
                raise LaunchError(
                    f"this machine's clock is {skew:.0f} s from that of node 0, and a range of "
                    f"nodes needs them within {_MOST_SKEW_SECONDS} s: synchronize them"
                )

    def _meet(self) -> tuple[Topology, Store]:
        if self._is_cut_off:
            self._retire()
            self._connect(is_returning=True)
        meeting: Future[RendezvousInfo] = Future()

        def meet() -> None:
            try:
                meeting.set_result(self._handler.next_rendezvous())
            except Exception as error:
                meeting.set_exception(error)

        def has_met() -> bool:
            self._request(lambda: self._store.check(["run"]))  # Raises if node 0 is lost.
            return meeting.done()

        def missing() -> str:
            absent = ", ".join(map(str, self._absent_nodes()))
            return f"{self._topology.fewest} nodes (absent: {absent or 'none'})"

        threading.Thread(target=meet, daemon=True).start()
        # The handler needs this long to drop a lost node, and to wait for more.
        settling = _BEAT_SECONDS * (_MISSED_BEATS + 2) + LAST_CALL_SECONDS
        self._await(has_met, missing, world.timeout() + settling)
        try:
            met = meeting.result()
        except RendezvousConnectionError:
            raise self._cut_off() from None
        return dataclasses.replace(self._topology, nodes=met.world_size, node=met.rank), met.store

    def _absent_nodes(self) -> list[int]:
        """Return the nodes that have never come, or were lost in the last attempt."""
        return sorted({*super()._absent_nodes(), *self._lost_nodes})

    def _retire(self) -> None:
        """Stop the handler's heartbeats, without ending the rendezvous for the other nodes."""
        self._backend.is_retired = True
        stopping = threading.Thread(target=self._handler.shutdown, daemon=True)
        stopping.start()
        stopping.join(1)  # It hangs while the store's host is silent.


class _Backend(C10dRendezvousBackend):
    def __init__(self, store: Store, tells_time: bool) -> None:
        super().__init__(store, world.RUN_ID)
        self.is_retired = False
        self._clock = store if tells_time else None

    def get_state(self) -> tuple[bytes, dynamic_rendezvous.Token] | None:
        self._before_request()
        return super().get_state()

    def set_state(
        self, state: bytes, token: dynamic_rendezvous.Token | None = None
    ) -> tuple[bytes, dynamic_rendezvous.Token, bool] | None:
        self._before_request()
        return super().set_state(state, token)

    def _before_request(self) -> None:
        if self.is_retired:
            raise RendezvousConnectionError("this launcher has left")
        if self._clock is not None:
            self._clock.set("clock", str(time.time()))
