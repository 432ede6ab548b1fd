"""Draw the README's chart."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contestants import DEFAULT_TIER, FUSED
from benchmarks.results import Ratio, Result
from benchmarks.workloads import WORKLOADS

# Mid tones on no background, which can be read on white and on black.
_INK = "#7d8590"
_BARS = {DEFAULT_TIER: ("default", "#3d8fd9"), FUSED: ("with kernel fusion", "#e07b22")}
_BAR_HEIGHT = 0.38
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
    return all(result.ratio(name) for name in _BARS)


def draw(results: list[Result], path: Path) -> None:
    """Bars grow from 1x on a logarithmic axis, so a loss points to the left."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(7.5, 1.2 + 0.48 * len(results)), layout="constrained")
        axes, shown = figure.subplots(), []
        for offset, (name, (label, color)) in zip((-0.5, 0.5), _BARS.items(), strict=True):
            found = {
                row + offset * _BAR_HEIGHT: each.ratio(name) for row, each in enumerate(results)
            }
            if ratios := {y: ratio for y, ratio in found.items() if ratio}:
                _bars(axes, ratios, label, color)
                shown += ratios.values()
        axes.axvline(1, color=_INK, linewidth=1)
        axes.set_xscale("log")
        ticks = (0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50)
        axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
        axes.minorticks_off()
        axes.set_xlim(
            0.95 * min([1, *(r.least for r in shown)]), 1.3 * max([1, *(r.most for r in shown)])
        )
        axes.set_yticks(range(len(results)), list(map(_row_label, results)))
        axes.set_ylim(len(results) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        cpus = dict.fromkeys(result.machine.split(",")[0] for result in results)
        axes.set_xlabel(
            f"speed of a training step over the fastest peer, with its range ({', '.join(cpus)})"
        )
        if shown:
            figure.legend(loc="outside upper center", ncols=2, frameon=False)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def _bars(axes: Axes, ratios: dict[float, Ratio], label: str, color: str) -> None:
    lengths = [ratio.median - 1 for ratio in ratios.values()]
    axes.barh(list(ratios), lengths, 0.9 * _BAR_HEIGHT, left=1, color=color, label=label)
    for y, ratio in ratios.items():
        axes.hlines(y, ratio.least, ratio.most, color=_INK, linewidth=1.2)
        text = f"{ratio.median:.2f}\N{MULTIPLICATION SIGN}"
        axes.text(1.02 * max(ratio.most, 1), y, text, va="center", size=9)


def _row_label(result: Result) -> str:
    peer = result.fastest_peer
    work = result.work + " (whole run)" * WORKLOADS[result.work].model.whole_run
    return f"{work} over {peer.name}" if peer else work
