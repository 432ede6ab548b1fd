"""Print a race as Markdown."""

from __future__ import annotations

import os
import platform
import re
import textwrap
from importlib.metadata import version
from pathlib import Path

from benchmarks import targets
from benchmarks.contestants import DEFAULT_TIER, EAGER, FUSED, FUSED_ATEN
from benchmarks.results import Entry, Result, backend_gap
from benchmarks.workloads import WORKLOADS

_LEGEND = """\
- A ratio is the fastest peer's median step over ours, with its range over the rounds. Where
  a time is in seconds, it is that of a whole run, compiling included, with warm caches.
- A target is for the fused tier on any CPU. Where PyTorch's matmul backend is far from the fastest,
  braidflow also races held to it. That ratio leaves out JAX, which has its own backend.
- The first step counts from the start of the process, with warm caches. Eager is the layout's
  uncompiled PyTorch.
- Memory is the peak resident size of the largest rank, with the processes that it starts."""
_NONE = "-"


def cpu_name() -> str:
    """With the family's and the model's numbers, since a virtual CPU's name may tell little."""
    info = Path("/proc/cpuinfo")
    found = dict(re.findall(r"(.+?)\s*: (.+)", info.read_text())) if info.exists() else {}
    if not {"model name", "cpu family", "model"} <= found.keys():
        return platform.processor() or platform.machine()
    return f"{found['model name']} (family {found['cpu family']} model {found['model']})"


def machine() -> str:
    software = f"torch {version('torch')}, Python {platform.python_version()}"
    return f"{cpu_name()}, {os.cpu_count()} logical cores, one thread a rank; {software}"


def details(result: Result) -> str:
    """Every contestant and every target of one workload."""
    figure = "whole run (s)" if _is_whole_run(result) else "step (ms)"
    header = ["contestant", figure, "ratio", "first step (s)", "memory (MB)", "loss"]
    rows = [_contestant_row(result, entry) for entry in result.entries if not entry.failure]
    lines = [f"### {result.work}", "", table(header, rows), ""]
    lines += [f"- {verdict}" for verdict in targets.verdicts(result)]
    if absent := targets.absent_peers(result):
        lines.append(f"- no result from {', '.join(absent)}")
    for entry in result.entries:
        if entry.failure:
            lines += [
                "",
                f"{entry.name} does not count:",
                "",
                textwrap.indent(entry.failure, "    "),
            ]
    return "\n".join(lines)


def summary(results: list[Result]) -> str:
    """One row a workload, and where they were measured."""
    header = [
        "workload",
        "fastest peer",
        "default",
        "fused",
        "fused, PyTorch's matmul backend",
        "rounds",
        "target",
        "first step (s): default, fused, eager",
        "memory (MB): default, fused, leanest peer",
        "verdict",
    ]
    settings: dict[str, list[str]] = {}
    for result in results:
        settings.setdefault(f"{result.machine}. {_backends(result.rates)}", []).append(result.work)
    where = [
        setting if len(settings) == 1 else f"{', '.join(workloads)}: {setting}"
        for setting, workloads in settings.items()
    ]
    columns = zip(header, *map(_workload_row, results), strict=True)
    header, *rows = map(list, zip(*(c for c in columns if set(c[1:]) != {_NONE}), strict=True))
    return "\n\n".join([table(header, rows), _LEGEND, *where])


def _is_whole_run(result: Result) -> bool:
    return WORKLOADS[result.work].model.whole_run


def _backends(rates: dict[str, float]) -> str:
    each = ", ".join(f"{backend} {rate:.0f}" for backend, rate in rates.items())
    gap = backend_gap(rates)
    return f"Matmuls in GFLOP/s: {each}. The fastest is {gap:.2f}x PyTorch's own (ATen)."


def _workload_row(result: Result) -> list[str]:
    peer, tiers = result.fastest_peer, [result.counted(DEFAULT_TIER), result.counted(FUSED)]
    eager = result.counted(EAGER[WORKLOADS[result.work].layout])
    scale, unit = (1, "s") if _is_whole_run(result) else (1000, "ms")
    return [
        f"`{result.work}`",
        f"{peer.name}, {_short(scale * peer.step_seconds)} {unit}" if peer else _NONE,
        *(str(result.ratio(name) or _NONE) for name in (DEFAULT_TIER, FUSED, FUSED_ATEN)),
        str(len(tiers[1].runs)) if tiers[1] else _NONE,
        f"{goal}x" if (goal := targets.SPEEDUPS.get(result.work)) else _NONE,
        ", ".join(f"{e.first_step_seconds:.1f}" if e else _NONE for e in (*tiers, eager)),
        ", ".join(
            f"{e.peak_bytes / 1e6:.0f}" if e else _NONE for e in (*tiers, result.leanest_peer)
        ),
        _verdict(result),
    ]


def _verdict(result: Result) -> str:
    verdicts = targets.verdicts(result)
    parts = []
    for outcome in ("MISSED", "not measured"):
        if topics := [verdict.topic for verdict in verdicts if verdict.outcome == outcome]:
            parts.append(f"{outcome}: {', '.join(topics)}")
    return "; ".join(parts) or "all met"


def _contestant_row(result: Result, entry: Entry) -> list[str]:
    scale = 1 if _is_whole_run(result) else 1000
    times = [scale * run.step_seconds for run in entry.runs]
    spread, loss = f"({_short(min(times))} to {_short(max(times))})", entry.runs[0].loss
    return [
        entry.name,
        f"{_short(scale * entry.step_seconds)} {spread}{_cold(entry.cold_run_seconds)}",
        str(result.ratio(entry.name) or _NONE),
        f"{entry.first_step_seconds:.1f}{_cold(entry.cold_first_step_seconds)}",
        f"{entry.peak_bytes / 1e6:.0f}",
        _NONE if loss is None else f"{loss:.5f}",
    ]


def _short(time: float) -> str:
    return f"{time:.4g}" if time < 1000 else f"{time:.0f}"


def _cold(seconds: float | None) -> str:
    return "" if seconds is None else f" (cold: {seconds:.0f})"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
