"""Draw the README's chart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contestants import FUSED, on_pytorchs_backend
from benchmarks.results import Ratio, Result, has_wide_gap
from benchmarks.workloads import WORKLOADS

# Mid tones on no background, which can be read on white and on black.
_INK = "#7d8590"
_COMMON = "On a common CPU", "#3d8fd9"
_WIDE_GAP = "On a CPU where PyTorch's matmuls\nare slow, such as Zen 5", "#9aa4af"
_TICKS = (0.5, 1, 2, 3, 5, 10, 20, 50)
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


Bar = tuple[Result, str]
"""A race, and the contestant in it that is shown."""


def common_bars(results: list[Result]) -> dict[str, Bar]:
    """By workload. Where no common CPU has raced, braidflow held to PyTorch's backend stands in."""
    held = [(each, on_pytorchs_backend(WORKLOADS[each.work])) for each in results]
    return _by_workload([*held, *((r, FUSED) for r in results if not has_wide_gap(r.rates))])


def _by_workload(bars: Iterable[Bar]) -> dict[str, Bar]:
    return {result.work: (result, name) for result, name in bars if result.ratio(name)}


def draw(results: list[Result], path: Path) -> None:
    """The fused tier on a common CPU, and beside that on one with a wide gap, if any has raced."""
    works = list(dict.fromkeys(result.work for result in results))
    columns = {_COMMON: common_bars(results)}
    if apart := _by_workload((each, FUSED) for each in results if has_wide_gap(each.rates)):
        columns[_WIDE_GAP] = apart
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.5, 1.4 + 0.28 * len(works)), layout="constrained")
        (panels,) = figure.subplots(1, len(columns), sharex=True, sharey=True, squeeze=False)
        shown = [1.0]
        for axes, ((title, color), bars) in zip(panels, columns.items(), strict=True):
            ratios = {work: result.ratio(name) for work, (result, name) in bars.items()}
            sources = _sources(bars.values())
            _panel(axes, list(map(ratios.get, works)), f"{title}\n{sources}", color)
            shown += [end for ratio in ratios.values() if ratio for end in ratio]
        panels[0].set_xlim(0.95 * min(shown), 1.6 * max(shown))
        labels = [_row_label(work, columns.values()) for work in works]
        panels[0].set_yticks(range(len(works)), labels)
        panels[0].set_ylim(len(works) - 0.4, -0.6)
        caption = "training speed with kernel fusion over the fastest peer, with its range"
        figure.supxlabel(caption, size=10)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def _sources(bars: Iterable[Bar]) -> str:
    shown = [(result.machine.split(",")[0], name) for result, name in bars]
    held = {cpu for cpu, name in shown if name != FUSED}
    cpus = dict.fromkeys(cpu for cpu, _ in shown)
    return "\n".join(f"{cpu},\nheld to PyTorch's matmuls" if cpu in held else cpu for cpu in cpus)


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


def _row_label(work: str, columns: Iterable[dict[str, Bar]]) -> str:
    rivals = [result.rival(name) for result, name in filter(None, (c.get(work) for c in columns))]
    peers = dict.fromkeys(peer.name for peer in rivals if peer)
    work += " (whole run)" * WORKLOADS[work].model.whole_run
    return f"{work} over {' | '.join(peers)}" if peers else work
