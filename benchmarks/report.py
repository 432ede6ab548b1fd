"""Print a race as a Markdown table."""

from __future__ import annotations

import os
import platform
import re
import textwrap
from importlib.metadata import version
from pathlib import Path

from benchmarks.race import Entry, fastest_peer, speedup
from benchmarks.works import Work

LEGEND = """\
step: the median over rounds of each round's median warm step, with the range over rounds.
ratio: the fastest peer's step over this one's, so higher is faster; (*) is not counted as a peer.
first step: from the start of the process, in the slowest round. torch.compile keeps its disk cache.
memory: the largest resident size of any rank."""


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*:\s*(.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def machine() -> str:
    software = f"torch {version('torch')}, Python {platform.python_version()}"
    return f"{cpu_name()}, {os.cpu_count()} logical cores, one thread a rank; {software}"


def table(work: Work, entries: list[Entry]) -> str:
    peer = fastest_peer(entries)
    rows = [["contestant", "step (ms)", "ratio", "first step (s)", "memory (MB)", "loss"]]
    rows += [_row(entry, peer) for entry in entries if not entry.failure]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"{work.name} on {cpu_name()}", ""]
    lines += [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    for entry in entries:
        if entry.failure:
            reason = textwrap.indent(entry.failure, "    ")
            lines += ["", f"{entry.contestant.name} does not count:", reason]
    return "\n".join(lines)


def _row(entry: Entry, peer: Entry | None) -> list[str]:
    times = [1000 * run.step_seconds for run in entry.runs]
    return [
        entry.contestant.name + ("" if entry.contestant.is_peer else " (*)"),
        f"{1000 * entry.step_seconds:.4g} ({min(times):.4g} to {max(times):.4g})",
        "{:.2f}x ({:.2f} to {:.2f})".format(*speedup(entry, peer)) if peer else "no peer",
        f"{entry.first_step_seconds:.1f}",
        f"{max(run.peak_bytes for run in entry.runs) / 1e6:.0f}",
        f"{entry.runs[0].loss:.5f}",
    ]
