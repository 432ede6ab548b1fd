"""Keep each attempt's keys apart, in a store that torchrun keeps through its restarts.

Its restart count will not do: a host counts only the failures of its own ranks. So the ranks keep
a roster, of an attempt's number, its size, and the ranks that have joined. A rank that finds itself
on it starts the next attempt. Any other joins once a member shows that it is alive. That needs no
time limit to be right, and no particular rank.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time

import torch.distributed as dist

_ROSTER = "braidflow/roster"
_POLL_SECONDS = 0.1


def keys_of(shared: dist.Store, attempt: int = 0) -> dist.Store:
    return dist.PrefixStore(f"braidflow/{attempt}", shared)


class Membership:
    """A rank's place in the running attempt. It uses the connection `shared` from a thread."""

    def __init__(self, shared: dist.Store, rank: int, size: int, seconds: float) -> None:
        """Join, or raise a TimeoutError if no member shows itself within `seconds`."""
        self.attempt = _join(shared, rank, size, time.monotonic() + seconds)
        self._keys, self._size, self._process = keys_of(shared, self.attempt), size, os.getpid()
        self._keys.add("joined", 1)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._pulse, name="braidflow-pulse", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        if os.getpid() == self._process:  # A child that the rank forked is no member.
            self._stopped.set()
            self._thread.join(2)

    def _pulse(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store is gone.
            while self._keys.add("joined", 0) < self._size:
                self._keys.add("pulse", 1)
                if self._stopped.wait(_POLL_SECONDS):
                    self._keys.add("left", 1)
                    return


def _join(shared: dist.Store, rank: int, size: int, deadline: float) -> int:
    roster = shared.compare_set(_ROSTER, "", "-1 0").decode()  # An attempt of no ranks.
    first_pulses: dict[int, int] = {}
    while True:
        attempt, its_size, *members = map(int, roster.split())
        keys = keys_of(shared, attempt)
        if rank in members or its_size != size or keys.add("left", 0) == len(members):
            fresh = f"{attempt + 1} {size} {rank}"
            if (roster := shared.compare_set(_ROSTER, roster, fresh).decode()) == fresh:
                return attempt + 1
            continue
        if first_pulses.setdefault(attempt, pulses := keys.add("pulse", 0)) != pulses:
            shared.append(_ROSTER, f" {rank}")  # type: ignore[attr-defined]
            return int(shared.get(_ROSTER).split()[0])
        if time.monotonic() > deadline:
            raise TimeoutError(", ".join(map(str, members)))
        time.sleep(_POLL_SECONDS)
        roster = shared.get(_ROSTER).decode()
