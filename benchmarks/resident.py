"""The peak resident memory of a rank, with that of the processes that it starts."""

from __future__ import annotations

import re
import resource
import sys
from pathlib import Path


def own_peak() -> int:
    """Not `ru_maxrss` where there is a choice: that starts at the parent's size, despite exec."""
    if sys.platform == "linux":
        return _bytes("self/status", "VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


def family_peak(pid: int) -> int:
    """A running rank's peak so far, plus what its compilers and other children hold now.

    Children count by their share of each page, so libraries that the rank has loaded too are not
    charged twice in full. Without /proc this is 0.
    """
    children = sum(_bytes(f"{child}/smaps_rollup", "Pss") for child in _descendants(pid))
    return _bytes(f"{pid}/status", "VmHWM") + children


def _descendants(pid: int) -> list[int]:
    try:
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # It has just ended.
        return []
    children = [int(child) for text in lists for child in text.split()]
    return [*children, *(each for child in children for each in _descendants(child))]


def _bytes(file: str, field: str) -> int:
    try:
        found = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0
