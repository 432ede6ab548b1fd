"""Rewrite a recorded job so that the search can give each of its ops any layout."""

from __future__ import annotations

from dataclasses import replace

from braidflow._compiler.ir.job import Job, Op, ToLayout, Value
from braidflow._compiler.passes.decomposing import decomposed
from braidflow._compiler.passes.normalize import normalize
from braidflow._compiler.passes.simplify import simplify
from braidflow._tensor.layout.kinds import Split
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.registry import base_name


def searchable(job: Job, ignores_user_sbp: bool) -> Job:
    """Make the job pure, and take apart the means that have no rule for a split batch."""
    job, ops, renamed = simplify(normalize(job)), list[Op](), dict[Value, Value]()
    for recorded in job.ops:
        op = recorded.reading(renamed)
        if ignores_user_sbp and _only_changes_sbp(op):
            renamed[op.outputs[0]] = op.inputs[0]
        elif op.call is not None and _is_mean(op):
            as_split = {value: _split_by_rows(value) for value in op.inputs}
            parts = decomposed(op.call, [as_split[value] for value in op.inputs], op.origin)
            originals = {new: old for old, new in as_split.items()}
            ops += [part.reading(originals) for part in parts.ops] if parts else [op]
            renamed.update(zip(op.outputs, parts.outputs if parts else op.outputs, strict=True))
        else:
            ops.append(op)
    return simplify(job.rewritten(ops, renamed))


def _is_mean(op: Op) -> bool:
    assert op.call is not None
    is_global = all(value.layout or value.uniform for value in op.inputs)
    reduces = base_name(op.call.op) == "mean" or op.call.get("reduction") is not None
    return reduces and is_global and any(value.layout for value in op.inputs)


def _split_by_rows(value: Value) -> Value:
    if value.layout is None or not value.spec.shape:
        return value
    return replace(value, layout=Layout(value.layout.placement, [Split(0)] * len(value.layout.sbp)))


def _only_changes_sbp(op: Op) -> bool:
    if not isinstance(op.action, ToLayout) or op.origin.phase == "prepare":
        return False
    before, after = op.inputs[0].layout, op.outputs[0].layout
    return before is not None and after is not None and before.placement == after.placement
