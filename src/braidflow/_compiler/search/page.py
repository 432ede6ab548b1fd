"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from html import escape
from typing import Any

from braidflow._compiler.search.tables import duration, headline, size

_WIDTH, _LEFT, _ROW, _CHART = 900, 90, 26, 160
_STYLE = """
body { font: 14px system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
details details { margin-left: 1.4em } summary { cursor: pointer; padding: 2px 0 }
small, .source { color: #666 } li { overflow-wrap: anywhere } .fallback { color: #b3261e }
svg { width: 100% } svg text { font-size: 11px } polyline { fill: none; stroke-width: 1.5 }
rect { fill: #bbb; stroke: #fff } .forward { fill: #6aa6e0 } .backward { fill: #f0a35e }
.weights { fill: #8fc98f } td, th { text-align: left; padding-right: 1.5em }
"""
_COLOURS = ("#1f6fb5", "#c8641b", "#2e8540", "#8a4fb5")


def as_page(data: dict[str, Any]) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(data["job"])}</title><style>{_STYLE}</style>
<h1>{escape(data["job"])}</h1><p>{escape(headline(data))}</p>
<h2>Timeline</h2><p><small>Forward is blue, backward orange, weight gradients green, and the rest
grey. Numbers are micro-batches.</small></p>{_timeline(data)}
<h2>Memory over the step</h2>{_memory(data)}
<h2>Modules</h2><div id="modules">{_tree(data["modules"])}</div></html>"""


def _x(seconds: float, data: dict[str, Any]) -> float:
    return round(_LEFT + (_WIDTH - _LEFT) * seconds / (data["predicted_seconds"] or 1), 1)


def _timeline(data: dict[str, Any]) -> str:
    shapes = []
    for row, stage in enumerate(data["stages"]):
        top = row * _ROW
        shapes.append(f'<text y="{top + 16}">ranks {escape(stage["ranks"])}</text>')
        for task in stage["tasks"]:
            left, right = _x(task["start"], data), _x(task["end"], data)
            label = (
                f"{task['phase']} {task['micro_batch']}: {duration(task['end'] - task['start'])}"
            )
            shapes.append(
                f'<rect class="{task["phase"]}" x="{left}" y="{top}" width="{right - left:.1f}" '
                f'height="{_ROW - 2}"><title>{label}</title></rect>'
            )
            if right - left > 16 and task["phase"] in ("forward", "backward", "weights"):
                shapes.append(f'<text x="{left + 3}" y="{top + 16}">{task["micro_batch"]}</text>')
    height = len(data["stages"]) * _ROW
    return f'<svg id="timeline" viewBox="0 0 {_WIDTH} {height}">{"".join(shapes)}</svg>'


def _memory(data: dict[str, Any]) -> str:
    peak, rows = data["peak_bytes"] or 1, []
    shapes = [f'<text y="14">{size(peak)}</text><text y="{_CHART}">0</text>']
    for index, stage in enumerate(data["stages"]):
        colour = _COLOURS[index % len(_COLOURS)]
        points = (
            f"{_x(t, data)},{_CHART - (_CHART - 10) * n / peak:.1f}" for t, n in stage["memory"]
        )
        shapes.append(f'<polyline stroke="{colour}" points="{" ".join(points)}"/>')
        kinds = ", ".join(f"{kind} {size(n)}" for kind, n in stage["peak_by_kind"].items())
        rows.append(
            f'<tr><td style="color: {colour}">{escape(stage["ranks"])}'
            f"<td>{size(stage['peak_bytes'])}<td>{kinds}"
        )
    return (
        f'<svg id="memory" viewBox="0 0 {_WIDTH} {_CHART + 4}">{"".join(shapes)}</svg>'
        f"<table><tr><th>ranks<th>peak<th>made of{''.join(rows)}</table>"
    )


def _tree(modules: dict[str, Any]) -> str:
    root: dict[str, Any] = {}
    for name in modules:
        branch = root
        for part in name.split("."):
            branch = branch.setdefault(part, {})

    def show(path: str, name: str, children: dict[str, Any]) -> tuple[str, float]:
        module = modules.get(path, {})
        inner = [show(f"{path}.{part}", part, below) for part, below in children.items()]
        seconds = module.get("seconds", 0) + sum(time for _, time in inner)
        body = _facts(module) + "".join(text for text, _ in inner)
        summary = f"<summary><b>{escape(name)}</b> <small>{duration(seconds)}</small></summary>"
        return f"<details{' open' * (path == name)}>{summary}{body}</details>", seconds

    return "".join(show(name, name, children)[0] for name, children in root.items())


def _facts(module: dict[str, Any]) -> str:
    lines = [("", f"{name}: {layout}", "") for name, layout in module.get("variables", {}).items()]
    if "output" in module:
        lines.append(("", f"output: {module['output']}", module["source"]))
    for c in module.get("collectives", []):
        text = f"{c['phase']} {c['kind']}, {size(c['bytes'])} x {c['times']}: {c['tensor']}"
        lines.append(("", f"{text} to {c['to']}; {c['cause']}", c["source"]))
    for entry in module.get("fallbacks", []):
        lines.append(("fallback", f"{entry['op']} has no rule, and runs whole", entry["source"]))
    items = (
        f'<li class="{kind}">{escape(text)} <span class="source">{escape(source)}</span>'
        for kind, text, source in lines
    )
    return f"<ul>{''.join(items)}</ul>" if lines else ""
