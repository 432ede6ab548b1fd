"""What ranks tell each other about their health, through the store.

No call here waits for another rank, and none raises when the store is gone.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from braidflow._tensor.comm import world

EXITED = "has exited"
T = TypeVar("T")


class Noticeboard:
    def __init__(self) -> None:
        # The rank's first connection is busy for as long as it waits for a key.
        self._store = world.connect()
        self._line = world.call_store()
        self.is_gone = False
        with contextlib.suppress(OSError):
            self.post(f"process/{world.get_rank()}", f"{host()} {os.getpid()}")

    def post(self, key: str, text: str) -> None:
        self._use(lambda: self._store.set(key, text), None)

    def claim(self, key: str, text: str) -> str:
        """Post unless another rank has been first, and return what stands."""
        return self._use(lambda: self._store.compare_set(key, "", text).decode(), text)

    def read(self, key: str) -> str:
        return self._use(
            lambda: self._store.get(key).decode() if self._store.check([key]) else "", ""
        )

    def news(self, add: int = 0) -> int:
        """Count the times that a rank has called for everyone's attention."""
        return self._use(lambda: self._store.add("news", add), 0)

    def fate(self, rank: int) -> str:
        """Say how a rank has ended, or nothing if it is not known to have."""
        if told := self.read(fate_key(rank)):
            return told
        if self.is_gone:
            return "has ended" if rank == 0 and not world.launcher_has_store() else ""
        place, _, process = self.read(f"process/{rank}").partition(" ")
        with contextlib.suppress(OSError):
            if process and place == host() and not _is_running(int(process)):
                return self.read(fate_key(rank)) or "was killed or has crashed"
        return ""

    def _use(self, action: Callable[[], T], otherwise: T) -> T:
        # An idle line shows that the store has closed, without a page of its C++ warnings.
        self.is_gone = self.is_gone or world.has_closed(self._line)
        if not self.is_gone:
            try:
                return action()
            except RuntimeError:
                self.is_gone = True
        return otherwise


def fate_key(rank: int) -> str:
    return f"fate/{rank}"


@functools.cache
def host() -> str:
    """Equal for processes that give the same meaning to a process id. Needs Linux."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/self/ns/pid')}"


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
