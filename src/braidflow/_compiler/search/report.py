"""What `explain` says of a compiled job, as plain data and as text."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.analysis import producers
from braidflow._compiler.ir.job import Op, Value, op_type
from braidflow._compiler.search.costs import Cluster, traffic
from braidflow._compiler.search.prediction import Lane, Prediction
from braidflow._tensor.layout.layout import Layout, Placement, short_name
from braidflow._tensor.layout.signatures import rule_for

_CURVE_POINTS = 400


class Report:
    """`print` it for tables. `data` is the same as plain dicts and lists."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, one self-contained page or text, as the suffix says."""
        forms = {".json": lambda d: json.dumps(d, indent=1), ".html": as_page, ".txt": as_text}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise PlanningError(f"a report is saved as {', '.join(forms)}, not as {path}")
        Path(path).write_text(form(self.data) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        return as_text(self.data)

    __repr__ = __str__


def describe(prediction: Prediction, cluster: Cluster, settings: dict[str, Any]) -> Report:
    job = prediction.job
    repeats = Counter(section for section, _ in job.order)
    modules: dict[str, dict[str, Any]] = defaultdict(
        lambda: {"source": "", "seconds": 0.0, "variables": {}, "collectives": [], "fallbacks": []}
    )
    readers = {value: op for op in reversed(job.ops) for value in op.inputs}
    makers = producers(job.ops)
    variables = {feed.value: feed.name for feed in job.feeds if feed.kind == "variable"}
    for op in job.ops:
        module, times = modules[op.origin.scope.name], repeats[op.origin.section] or 1
        module["source"] = module["source"] or "".join(op.origin.source[:1])
        module["seconds"] += prediction.op_seconds[op] * times
        if op.origin.phase == "forward" and op.call is not None and op.outputs:
            module["output"] = _tensor(op.outputs[0])
        if isinstance(op.action, (ir.ToLayout, ir.Bucket)):
            for old, new in zip(op.inputs, op.outputs, strict=True):
                assert new.layout is not None
                if (sent := traffic(old.spec, old.layout, new.layout, cluster)).kind:
                    # A bucket gathers the gradients of many modules.
                    owner = (
                        makers.get(old, op)
                        if op.origin.phase == "update" or len(op.inputs) > 1
                        else op
                    )
                    entry = {"kind": sent.kind, "bytes": round(sent.bytes), "times": times}
                    entry |= {
                        "phase": op.origin.phase,
                        "tensor": _tensor(old),
                        "to": _sbp(new.layout),
                    }
                    entry["cause"] = _cause(old, readers.get(new), makers, variables)
                    entry["source"] = "".join(owner.origin.source[:1])
                    modules[owner.origin.scope.name]["collectives"].append(entry)
        elif _fell_back(op, makers):
            module["fallbacks"].append({"op": op_type(op), "source": "".join(op.origin.source[:1])})
    for value, name in variables.items():
        modules[name.rpartition(".")[0]]["variables"][name.rpartition(".")[2]] = _tensor(value)
    return Report(
        {
            "version": 1,
            "job": job.name,
            "settings": settings,
            "predicted_seconds": prediction.seconds,
            "peak_bytes": prediction.peak_bytes,
            "stages": [_stage(lane) for lane in prediction.lanes],
            "modules": dict(modules),
        }
    )


def _cause(
    value: Value, reader: Op | None, makers: dict[Value, Op], names: dict[Value, str]
) -> str:
    if reader is None:
        return "a result of the step"
    if isinstance(reader.action, ir.Update) or reader.origin.phase == "update":
        return "a gradient, for the update"
    source = names.get(value) or (
        f"the result of {_name(makers[value])}" if value in makers else "an input"
    )
    return f"{_name(reader)} reads {source}"


def _name(op: Op) -> str:
    return "to_global" if isinstance(op.action, ir.ToLayout) else op_type(op)


def _fell_back(op: Op, makers: dict[Value, Op]) -> bool:
    """Tell whether an op without a rule has had an operand gathered or reduced for it."""
    if not isinstance(op.action, ir.Sharded):
        return False
    call = op.action.call
    if (rule := rule_for(call.op)) is not None and rule.describe(call) is not None:
        return False
    sources = [m.inputs[0].layout for v in op.inputs if (m := makers.get(v)) and m.call is None]
    return any(layout and (layout.split_dims or layout.partial_axes) for layout in sources)


def _stage(lane: Lane) -> dict[str, Any]:
    step = max(1, len(lane.curve) // _CURVE_POINTS)
    runs = (lane.curve[at : at + step] for at in range(0, len(lane.curve), step))
    return {
        "ranks": _ranks(lane.placement),
        "peak_bytes": lane.peak_total,
        "peak_by_kind": {kind: size for kind, size in lane.peak.items() if size},
        "memory": [max(run, key=lambda point: point[1]) for run in runs],
        "tasks": [
            {"phase": phase, "stage": stage, "micro_batch": number, "start": start, "end": end}
            for ((phase, stage, _), number), (start, end) in lane.tasks.items()
        ],
    }


def _ranks(placement: Placement | None) -> str:
    if placement is None:
        return "each"
    members = placement._members
    in_a_row = members == tuple(range(members[0], members[-1] + 1)) and len(members) > 2
    return f"{members[0]}-{members[-1]}" if in_a_row else ",".join(map(str, members))


def _tensor(value: Value) -> str:
    return f"{value.spec} {_sbp(value.layout)}"


def _sbp(layout: Layout | None) -> str:
    return "local" if layout is None else ",".join(map(short_name, layout.plain().sbp))


def as_text(data: dict[str, Any]) -> str:
    modules = data["modules"].items()
    layouts = [
        [name, tensor, layout, module["source"]]
        for name, module in modules
        for tensor, layout in {**module["variables"], "(output)": module.get("output")}.items()
        if layout is not None
    ]
    collectives = [
        [
            name,
            c["phase"],
            c["kind"],
            size(c["bytes"]),
            f"{c['tensor']} -> {c['to']}",
            c["cause"],
            c["source"],
        ]
        for name, module in modules
        for c in module["collectives"]
    ]
    fallbacks = [[name, f["op"], f["source"]] for name, m in modules for f in m["fallbacks"]]
    times: dict[str, float] = {}
    for name, module in modules:
        times[_folded(name)] = times.get(_folded(name), 0) + module["seconds"]
    kinds = list(dict.fromkeys(kind for stage in data["stages"] for kind in stage["peak_by_kind"]))
    memory = [
        [s["ranks"], size(s["peak_bytes"]), *(size(s["peak_by_kind"].get(k, 0)) for k in kinds)]
        for s in data["stages"]
    ]
    parts = [
        _table("Layouts", ["module", "tensor", "layout", "source"], _once(layouts)),
        _table(
            "Collectives",
            ["module", "phase", "kind", "sent", "tensor", "cause", "source"],
            _once(collectives),
        ),
        _table(
            "Ops without a rule, run on whole tensors", ["module", "op", "source"], _once(fallbacks)
        ),
        _table(
            "Time", ["module", "its own ops"], [[n, duration(s)] for n, s in times.items() if s]
        ),
        _table("Peak memory of a rank", ["ranks", "total", *kinds], memory),
    ]
    return "\n\n".join([*filter(None, parts), headline(data)])


def headline(data: dict[str, Any]) -> str:
    settings = "".join(f"; {name} {value}" for name, value in data["settings"].items())
    return (
        f"{data['job']}: predicted {duration(data['predicted_seconds'])} a step and "
        f"{size(data['peak_bytes'])} a rank{settings}"
    )


def size(count: float) -> str:
    unit = next((u for u in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= u[0]), None)
    return f"{count / unit[0]:.1f} {unit[1]}" if unit else f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _folded(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _once(rows: list[list[str]]) -> list[list[str]]:
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for row in rows:
        alike.setdefault(tuple(map(_folded, row)), []).append(row)
    return [
        same[0] if len(same) == 1 else [f"{key[0]} (x{len(same)})", *key[1:]]
        for key, same in alike.items()
    ]


def _table(title: str, heads: Sequence[str], rows: list[list[str]]) -> str:
    # Names are the user's, and must not steer the terminal.
    cells = [[c if c.isprintable() else ascii(c)[1:-1] for c in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([title, *lines]) if rows else ""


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
