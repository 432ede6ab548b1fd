"""Tell weights and their views from activations, and data axes from tensor axes."""

from __future__ import annotations

import torch

from braidflow._compiler.ir.job import Job, Op, ToLayout, Value
from braidflow._compiler.ir.scope import Scope
from braidflow._tensor.layout.layout import Layout, Placement, Split, moved

OPTIMIZER = Scope("optimizer")
"""The scope of the ops that complete gradients and apply them."""

_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default)
_SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


def only_rearranges(op: Op) -> bool:
    """Whether the op is a view or a cast, whose result is as much a weight as its operand."""
    return op.call is not None and (op.call.op.is_view or op.call.op in _COPIES)


def gradient_layouts(job: Job) -> dict[Value, Layout]:
    """Return the layout that each term of a weight's gradient will have to reach."""
    wanted: dict[Value, Layout] = {}
    for op in reversed(job.ops):
        if len(op.outputs) != 1:
            continue
        (result,), adds = op.outputs, op.call is None or op.call.op in _SUMS
        if isinstance(op.action, ToLayout) and op.origin.scope is OPTIMIZER and result.layout:
            wanted[op.inputs[0]] = result.layout
        elif result in wanted and adds:
            same = [value for value in op.inputs if value.spec.shape == result.spec.shape]
            wanted.update(dict.fromkeys(same, wanted[result]))
    return wanted


def data_axes(job: Job, placement: Placement) -> set[int]:
    """Return the axes of a placement along which its ranks see different data."""
    sources = [feed.value for feed in job.feeds if feed.kind == "input"]
    inputs = set(sources)
    for op in job.ops:
        # Many programs take a whole batch, or each rank its own, and lay it out in `build`.
        if not inputs.isdisjoint(op.inputs) and (op.call is None or only_rearranges(op)):
            inputs.update(op.outputs)
            sources += op.outputs
    layouts = {moved(value.layout, placement) for value in sources if value.layout}
    return {axis for a in layouts for axis, sbp in enumerate(a.sbp) if isinstance(sbp, Split)}
