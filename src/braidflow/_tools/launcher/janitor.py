"""Removes what the ranks leave behind, even if the launcher is killed outright.

The launcher runs this file as a script, so it imports only the standard library. Each line of
input lists the process groups that exist, and the input ends when the launcher does.
"""

from __future__ import annotations

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable

_SWEEP_SECONDS = 1


def signal_group(group: int, number: int) -> bool:
    """Send a signal to a process group, and return whether the group has members."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def sweep(groups: Iterable[int]) -> None:
    """End every process. SIGTERM comes first, so that multiprocessing frees its shared memory."""
    left = [group for group in groups if signal_group(group, signal.SIGTERM)]
    deadline = time.monotonic() + _SWEEP_SECONDS
    while left and time.monotonic() < deadline:
        time.sleep(0.02)
        left = [group for group in left if signal_group(group, 0)]
    for group in left:
        signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)  # A scheduler may signal every process of a job.
    newest = ["", *sys.stdin.readlines()][-1]
    sweep(map(int, newest.split()))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
