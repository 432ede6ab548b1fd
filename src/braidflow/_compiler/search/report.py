"""What `explain` says of a compiled job, as plain data and as text."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.flow import producers
from braidflow._compiler.ir.job import Op, Value
from braidflow._compiler.ir.text import op_type
from braidflow._compiler.search.cluster import Cluster
from braidflow._compiler.search.collectives import traffic
from braidflow._compiler.search.page import as_page
from braidflow._compiler.search.prediction import Lane, Prediction
from braidflow._compiler.search.tables import as_text
from braidflow._tensor.layout.kinds import short_name
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.placement import Placement
from braidflow._tensor.layout.registry import rule_for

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
