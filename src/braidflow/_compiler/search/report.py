"""The report that `explain` returns: its data, and that data as text tables or an HTML page."""

from __future__ import annotations

import copy
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NotRequired, TypedDict

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.analysis import producers
from braidflow._compiler.ir.job import Op, Value, op_type
from braidflow._compiler.search.costs import Traffic
from braidflow._compiler.search.prediction import Prediction, StageTimeline
from braidflow._tensor.layout.layout import Layout, Placement, short_name
from braidflow._tensor.layout.signatures import rule_for

_CURVE_POINTS = 400
_WIDTH, _LEFT, _ROW, _CHART = 900, 90, 26, 160
_COLOURS = ("#1f6fb5", "#c8641b", "#2e8540", "#8a4fb5")
_STYLE = """
body { font: 14px system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
details details { margin-left: 1.4em } summary { cursor: pointer; padding: 2px 0 }
small, .source { color: #666 } li { overflow-wrap: anywhere } .fallback { color: #b3261e }
svg { width: 100% } svg text { font-size: 11px } polyline { fill: none; stroke-width: 1.5 }
rect { fill: #bbb; stroke: #fff } .forward { fill: #6aa6e0 } .backward { fill: #f0a35e }
.weights { fill: #8fc98f } td, th { text-align: left; padding-right: 1.5em }
"""
_TRIPS = {
    "route": "the ranks count each expert's rows",
    "dispatch": "rows go to their experts",
    "collect": "rows come back from their experts",
}
_NameTree = dict[str, "_NameTree"]


class Report:
    """A step's predicted time, memory, layouts and collectives.

    `print` it for tables. `data` is the same as plain dicts and lists.
    """

    def __init__(self, data: ReportData) -> None:
        self.data = data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json`, `.html` or `.txt` file, as the path's suffix says."""
        forms: dict[str, Callable[[ReportData], str]] = {
            ".json": lambda data: json.dumps(data, indent=1),
            ".html": _as_html,
            ".txt": _as_text,
        }
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise PlanningError(f"a report is saved as {', '.join(forms)}, not as {path}")
        Path(path).write_text(form(self.data) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        return _as_text(self.data)

    __repr__ = __str__


class ReportData(TypedDict):
    version: int
    job: str
    settings: Mapping[str, object]
    predicted_seconds: float
    peak_bytes: int
    stages: list[StageData]
    modules: dict[str, ModuleData]


class StageData(TypedDict):
    ranks: str
    peak_bytes: int
    peak_by_kind: dict[str, int]
    memory: list[tuple[float, int]]
    tasks: list[TaskData]


class TaskData(TypedDict):
    phase: str
    stage: int
    micro_batch: int
    start: float
    end: float


class ModuleData(TypedDict):
    source: str
    seconds: float
    variables: dict[str, str]
    collectives: list[CollectiveData]
    fallbacks: list[FallbackData]
    output: NotRequired[str]


class CollectiveData(TypedDict):
    kind: str
    way: str
    bytes: int
    times: int
    phase: str
    tensor: str
    to: str
    cause: str
    source: str


class FallbackData(TypedDict):
    op: str
    source: str


def build_report(prediction: Prediction, settings: Mapping[str, object]) -> Report:
    """Collect a prediction by module and by stage. `settings` are shown as they are."""
    return Report(
        {
            "version": 1,
            "job": prediction.job.name,
            "settings": settings,
            "predicted_seconds": prediction.seconds,
            "peak_bytes": prediction.peak_bytes,
            "stages": [_stage(timeline) for timeline in prediction.timelines],
            "modules": _modules(prediction),
        }
    )


def in_turn(first: Report, second: Report) -> Report:
    """Report two parts of a step as one. Each part's memory leaves out what only the other uses."""
    data, later = copy.deepcopy(first.data), second.data
    start, stages = data["predicted_seconds"], {stage["ranks"]: stage for stage in data["stages"]}
    for stage in later["stages"]:
        own = stages.setdefault(stage["ranks"], {**stage, "memory": [], "tasks": []})
        own["memory"] += [(start + time, size) for time, size in stage["memory"]]
        for task in stage["tasks"]:
            own["tasks"].append(
                {**task, "start": start + task["start"], "end": start + task["end"]}
            )
        if stage["peak_bytes"] > own["peak_bytes"]:
            own["peak_bytes"], own["peak_by_kind"] = stage["peak_bytes"], stage["peak_by_kind"]
    for name, module in later["modules"].items():
        if (known := data["modules"].setdefault(name, module)) is not module:
            known["seconds"] += module["seconds"]
            known["variables"] |= module["variables"]
            known["collectives"] += module["collectives"]
            known["fallbacks"] += module["fallbacks"]
    data["settings"] = {**later["settings"], **data["settings"]}
    data["stages"], data["predicted_seconds"] = (
        [*stages.values()],
        start + later["predicted_seconds"],
    )
    data["peak_bytes"] = max(data["peak_bytes"], later["peak_bytes"])
    return Report(data)


def _modules(prediction: Prediction) -> dict[str, ModuleData]:
    job = prediction.job
    repeats = Counter(section for section, _ in job.order)
    modules: dict[str, ModuleData] = defaultdict(_empty_module)
    readers = {value: op for op in reversed(job.ops) for value in op.inputs}
    makers = producers(job.ops)
    variables = {feed.value: feed.name for feed in job.feeds if feed.kind == "variable"}
    for op in job.ops:
        module, times = modules[op.origin.scope.name], repeats[op.origin.section] or 1
        module["source"] = module["source"] or op.origin.line
        module["seconds"] += prediction.op_seconds[op] * times
        if op.origin.phase == "forward" and op.call is not None and op.outputs:
            module["output"] = _tensor(op.outputs[0])
        if _fell_back(op, makers):
            module["fallbacks"].append({"op": op_type(op), "source": op.origin.line})
        if (
            isinstance(action := op.action, ir.Routed)
            and action.routing.travel_axes
            and not op.call
        ):
            module["collectives"].append(_trip(op, action, prediction.travel(op, action), times))
        if not isinstance(op.action, (ir.ToLayout, ir.Bucket)):
            continue
        # A reduction of gradients counts with the module that computed each of them.
        is_for_gradients = op.origin.phase == "update" or len(op.inputs) > 1
        is_shared = len(op.inputs) > 1 or isinstance(op.action, ir.InBucket)
        for old, new, sent in zip(op.inputs, op.outputs, prediction.traffic(op), strict=True):
            if sent.kind:
                owner = makers.get(old, op) if is_for_gradients else op
                modules[owner.origin.scope.name]["collectives"].append(
                    {
                        "kind": sent.kind,
                        "way": "bucket" if is_shared else sent.way,
                        "bytes": round(sent.bytes),
                        "times": times,
                        "phase": op.origin.phase,
                        "tensor": _tensor(old),
                        "to": _sbp(new.layout),
                        "cause": _cause(old, readers.get(new), makers, variables),
                        "source": owner.origin.line,
                    }
                )
    for feed in (feed for feed in job.feeds if feed.value in variables):
        path, _, leaf = feed.name.rpartition(".")
        modules[path]["variables"][leaf] = _tensor(feed.value)
        if feed.share:
            modules[path]["collectives"].append(_gather(feed, prediction.gather(feed)))
    return dict(modules)


def _gather(feed: ir.Feed, sent: Traffic) -> CollectiveData:
    return {
        "kind": sent.kind,
        "way": sent.way,
        "bytes": round(sent.bytes),
        "times": 1,
        "phase": "update",
        "tensor": _tensor(feed.updated),
        "to": _sbp(feed.value.layout),
        "cause": f"each rank updates a share of {feed.name}",
        "source": "",
    }


def _trip(op: Op, action: ir.Routed, sent: Traffic, times: int) -> CollectiveData:
    return {
        "kind": sent.kind,
        "way": sent.way,
        "bytes": round(sent.bytes),
        "times": times,
        "phase": op.origin.phase,
        "tensor": _tensor(op.inputs[0]),
        "to": _sbp(op.outputs[0].layout),
        "cause": _TRIPS[action.step],
        "source": op.origin.line,
    }


def _empty_module() -> ModuleData:
    return {"source": "", "seconds": 0.0, "variables": {}, "collectives": [], "fallbacks": []}


def _cause(
    value: Value, reader: Op | None, makers: dict[Value, Op], names: dict[Value, str]
) -> str:
    """Say why a value is converted."""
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


def _stage(timeline: StageTimeline) -> StageData:
    step = max(1, len(timeline.curve) // _CURVE_POINTS)
    runs = (timeline.curve[at : at + step] for at in range(0, len(timeline.curve), step))
    return {
        "ranks": _ranks(timeline.placement),
        "peak_bytes": timeline.peak_total,
        "peak_by_kind": {kind: size for kind, size in timeline.peak.items() if size},
        "memory": [max(run, key=lambda point: point[1]) for run in runs],
        "tasks": [
            {"phase": phase, "stage": stage, "micro_batch": number, "start": start, "end": end}
            for ((phase, stage, _), number), (start, end) in timeline.tasks.items()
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


def _as_text(data: ReportData) -> str:
    """Render tables for the terminal. Layers whose rows are alike are shown once."""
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
            c["way"],
            format_bytes(c["bytes"]),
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
        times[_without_numbers(name)] = times.get(_without_numbers(name), 0) + module["seconds"]
    kinds = list(dict.fromkeys(kind for stage in data["stages"] for kind in stage["peak_by_kind"]))
    memory = [
        [
            s["ranks"],
            format_bytes(s["peak_bytes"]),
            *(format_bytes(s["peak_by_kind"].get(k, 0)) for k in kinds),
        ]
        for s in data["stages"]
    ]
    parts = [
        _table("Layouts", ["module", "tensor", "layout", "source"], _without_repeats(layouts)),
        _table(
            "Collectives",
            ["module", "phase", "kind", "way", "sent", "tensor", "cause", "source"],
            _without_repeats(collectives),
        ),
        _table(
            "Ops without a rule, run on whole tensors",
            ["module", "op", "source"],
            _without_repeats(fallbacks),
        ),
        _table(
            "Time",
            ["module", "its own ops"],
            [[n, _format_seconds(s)] for n, s in times.items() if s],
        ),
        _table("Peak memory of a rank", ["ranks", "total", *kinds], memory),
    ]
    return "\n\n".join([*filter(None, parts), _headline(data)])


def _headline(data: ReportData) -> str:
    settings = "".join(f"; {name} {value}" for name, value in data["settings"].items())
    return (
        f"{data['job']}: predicted {_format_seconds(data['predicted_seconds'])} a step and "
        f"{format_bytes(data['peak_bytes'])} a rank{settings}"
    )


def format_bytes(count: float) -> str:
    unit = next((u for u in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= u[0]), None)
    return f"{count / unit[0]:.1f} {unit[1]}" if unit else f"{count:.0f} B"


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _without_repeats(rows: list[list[str]]) -> list[list[str]]:
    """Merge rows that differ only in their layer numbers, and count them."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for row in rows:
        alike.setdefault(tuple(map(_without_numbers, row)), []).append(row)
    return [
        same[0] if len(same) == 1 else [f"{key[0]} (x{len(same)})", *key[1:]]
        for key, same in alike.items()
    ]


def _table(title: str, heads: Sequence[str], rows: list[list[str]]) -> str:
    # Names are the user's, and must not send control codes to the terminal.
    cells = [[c if c.isprintable() else ascii(c)[1:-1] for c in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([title, *lines]) if rows else ""


def _as_html(data: ReportData) -> str:
    """Render one page, with no script and nothing to fetch."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(data["job"])}</title><style>{_STYLE}</style>
<h1>{escape(data["job"])}</h1><p>{escape(_headline(data))}</p>
<h2>Timeline</h2><p><small>Forward is blue, backward orange, weight gradients green, and the rest
grey. Numbers are micro-batches.</small></p>{_timeline_svg(data)}
<h2>Memory over the step</h2>{_memory_html(data)}
<h2>Modules</h2><div id="modules">{_module_tree_html(data["modules"])}</div></html>"""


def _x_of(seconds: float, data: ReportData) -> float:
    """Return the horizontal position of a time in the charts."""
    return round(_LEFT + (_WIDTH - _LEFT) * seconds / (data["predicted_seconds"] or 1), 1)


def _timeline_svg(data: ReportData) -> str:
    shapes = []
    for row, stage in enumerate(data["stages"]):
        top = row * _ROW
        shapes.append(f'<text y="{top + 16}">ranks {escape(stage["ranks"])}</text>')
        for task in stage["tasks"]:
            left, right = _x_of(task["start"], data), _x_of(task["end"], data)
            duration = _format_seconds(task["end"] - task["start"])
            label = f"{task['phase']} {task['micro_batch']}: {duration}"
            shapes.append(
                f'<rect class="{task["phase"]}" x="{left}" y="{top}" width="{right - left:.1f}" '
                f'height="{_ROW - 2}"><title>{label}</title></rect>'
            )
            if right - left > 16 and task["phase"] in ("forward", "backward", "weights"):
                shapes.append(f'<text x="{left + 3}" y="{top + 16}">{task["micro_batch"]}</text>')
    height = len(data["stages"]) * _ROW
    return f'<svg id="timeline" viewBox="0 0 {_WIDTH} {height}">{"".join(shapes)}</svg>'


def _memory_html(data: ReportData) -> str:
    peak, rows = data["peak_bytes"] or 1, []
    shapes = [f'<text y="14">{format_bytes(peak)}</text><text y="{_CHART}">0</text>']
    for index, stage in enumerate(data["stages"]):
        colour = _COLOURS[index % len(_COLOURS)]
        points = (
            f"{_x_of(t, data)},{_CHART - (_CHART - 10) * n / peak:.1f}" for t, n in stage["memory"]
        )
        shapes.append(f'<polyline stroke="{colour}" points="{" ".join(points)}"/>')
        kinds = ", ".join(f"{kind} {format_bytes(n)}" for kind, n in stage["peak_by_kind"].items())
        rows.append(
            f'<tr><td style="color: {colour}">{escape(stage["ranks"])}'
            f"<td>{format_bytes(stage['peak_bytes'])}<td>{kinds}"
        )
    return (
        f'<svg id="memory" viewBox="0 0 {_WIDTH} {_CHART + 4}">{"".join(shapes)}</svg>'
        f"<table><tr><th>ranks<th>peak<th>made of{''.join(rows)}</table>"
    )


def _module_tree_html(modules: dict[str, ModuleData]) -> str:
    root: _NameTree = {}
    for name in modules:
        branch = root
        for part in name.split("."):
            branch = branch.setdefault(part, {})

    def show(path: str, name: str, children: _NameTree) -> tuple[str, float]:
        module = modules.get(path) or _empty_module()
        inner = [show(f"{path}.{part}", part, below) for part, below in children.items()]
        seconds = module["seconds"] + sum(time for _, time in inner)
        body = _module_html(module) + "".join(text for text, _ in inner)
        summary = (
            f"<summary><b>{escape(name)}</b> <small>{_format_seconds(seconds)}</small></summary>"
        )
        return f"<details{' open' * (path == name)}>{summary}{body}</details>", seconds

    return "".join(show(name, name, children)[0] for name, children in root.items())


def _module_html(module: ModuleData) -> str:
    lines = [("", f"{name}: {layout}", "") for name, layout in module["variables"].items()]
    if "output" in module:
        lines.append(("", f"output: {module['output']}", module["source"]))
    for c in module["collectives"]:
        size = f"{format_bytes(c['bytes'])} x {c['times']}"
        text = f"{c['phase']} {c['kind']} ({c['way']}), {size}: {c['tensor']}"
        lines.append(("", f"{text} to {c['to']}; {c['cause']}", c["source"]))
    for entry in module["fallbacks"]:
        lines.append(("fallback", f"{entry['op']} has no rule, and runs whole", entry["source"]))
    items = (
        f'<li class="{kind}">{escape(text)} <span class="source">{escape(source)}</span>'
        for kind, text, source in lines
    )
    return f"<ul>{''.join(items)}</ul>" if lines else ""
