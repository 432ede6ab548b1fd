"""Draw the README's chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contestants import FUSED, on_pytorchs_backend
from benchmarks.results import Ratio, Result
from benchmarks.workloads import DEFAULT_WORKLOADS, WORKLOADS

# Mid tones on no background, which can be read on white and on black.
_INK = "#7d8590"
_COMMON = "On PyTorch's own matmul backend,\nas on most CPUs", "#3d8fd9"
_OWN = "On the backend that braidflow picks\nfor this CPU, with any gain from that", "#9aa4af"
_TICKS = (0.5, 1, 1.5, 2, 3, 5, 10, 20, 50)
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "speed",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    ),
}


def has_every_bar(result: Result) -> bool:
    return all(map(result.ratio, _contestants(result)))


def draw(results: list[Result], path: Path) -> None:
    """The fused tier in two panels: what any CPU gives, and what this one gives."""
    order = [*DEFAULT_WORKLOADS, *WORKLOADS]
    results = sorted(results, key=lambda result: order.index(result.work))
    rows = [list(map(result.ratio, _contestants(result))) for result in results]
    shown = [1, *(end for row in rows for ratio in row if ratio for end in ratio)]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.5, 1.4 + 0.28 * len(results)), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        columns = zip(*rows, strict=True)
        for axes, ratios, style in zip(panels, columns, (_COMMON, _OWN), strict=True):
            _panel(axes, ratios, *style)
        panels[0].set_xlim(0.95 * min(shown), 1.6 * max(shown))
        panels[0].set_yticks(range(len(results)), list(map(_row_label, results)))
        panels[0].set_ylim(len(results) - 0.4, -0.6)
        cpus = ", ".join(dict.fromkeys(result.machine.split(",")[0] for result in results))
        caption = (
            f"training speed with kernel fusion over the fastest peer, with its range ({cpus})"
        )
        figure.supxlabel(caption, size=10)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def _contestants(result: Result) -> tuple[str, str]:
    return on_pytorchs_backend(WORKLOADS[result.work]), FUSED


def _panel(axes: Axes, ratios: Sequence[Ratio | None], title: str, color: str) -> None:
    """Bars grow from 1x on a logarithmic axis, so a loss points to the left."""
    for y, ratio in enumerate(ratios):
        if ratio is not None:
            axes.barh(y, ratio.median - 1, 0.7, left=1, color=color)
            axes.hlines(y, ratio.least, ratio.most, color=_INK, linewidth=1.2)
        text = f"{ratio.median:.2f}\N{MULTIPLICATION SIGN}" if ratio else "not measured"
        axes.text(1.03 * max(ratio.most if ratio else 1, 1), y, text, va="center", size=9)
    axes.set_title(title, size=10)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in _TICKS])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)


def _row_label(result: Result) -> str:
    peers = dict.fromkeys(peer.name for peer in map(result.rival, _contestants(result)) if peer)
    work = result.work + " (whole run)" * WORKLOADS[result.work].model.whole_run
    return f"{work} over {' | '.join(peers)}" if peers else work
