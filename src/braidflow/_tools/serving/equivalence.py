"""Whether one case of a saved model computes what all its others do.

An ONNX file has one program, and the server may join requests only if no size is special.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from braidflow._base.sizes import Symbols
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Op
from braidflow._tensor.layout.calls import Call
from braidflow._tools.serving.net import ADDRESSING, addresses
from braidflow._tools.serving.proving import region_of
from braidflow._tools.serving.size_rules import Axis, Case, Region, Sizes, along, corners

aten = torch.ops.aten
_COPIES = (aten.clone.default, *RESHAPES, aten.alias.default)
_VIEWS = (aten.as_strided.default, aten.expand.default, aten.slice.Tensor, aten.detach.default)
_MOST_COMPARISONS = 32


def general_case(axes: Sequence[Axis], jobs: Mapping[Case, Job], example: Sizes) -> Case | None:
    """Return a case that is right for the sizes of all. `jobs` has the part of each that runs."""
    lines = (along(axes, n, at) for at in (example, *corners(axes)) for n in range(len(axes)))
    served: dict[Case, list[Sizes]] = {case: [] for case in jobs}
    for sizes in sorted({sizes for line in lines for sizes in line}):
        if case := next((case for case in jobs if case.admits(sizes)), None):
            served[case].append(sizes)
    general, comparisons = max(served, key=lambda case: len(served[case])), 0
    for case, left in served.items():
        if not left:
            return None
        while left and case is not general:
            comparisons += 1
            if comparisons > _MOST_COMPARISONS or not (
                region := _where_alike(axes, {c: jobs[c] for c in (case, general)}, left)
            ):
                return None
            left = [sizes for sizes in left[:-1] if not region.admits(sizes)]
    return general


def _where_alike(
    axes: Sequence[Axis], jobs: Mapping[Case, Job], points: Sequence[Sizes]
) -> Region | None:
    """Compare two cases at the last of some points, on symbols for the sizes that vary."""
    sizes = points[-1]
    free = [n for n, size in enumerate(sizes) if size > 1 and any(p[n] != size for p in points)]
    symbols = Symbols([sizes[n] for n in free]) if free else None
    stand_ins = dict(zip(free, symbols.sizes if symbols else (), strict=True))
    at = tuple(stand_ins.get(n, size) for n, size in enumerate(sizes))
    try:
        one, other = (_output_hashes(case.job_at(job, axes, at)) for case, job in jobs.items())
        region = region_of(symbols, axes, sizes, free) if symbols else Region.point(sizes)
    except (RuntimeError, ValueError):
        return None
    return region if one == other else None


def _output_hashes(job: Job) -> list[int]:
    """Hash each output's expression, in which it does not count when a job copies and reshapes."""
    elements = {feed.value: hash(feed.name) for feed in job.feeds}
    for op in job.ops:
        assert op.call is not None
        call, operands = op.call, [(elements[v], repr(v.spec.shape)) for v in op.inputs]
        key: object = call.op, repr((call.args, call.kwargs)), *operands
        if call.op in _COPIES or _keeps_order(op):
            elements[op.outputs[0]] = elements[op.inputs[0]]
            continue
        # A linear layer is one op or two, depending on the strides of its input.
        if call.op is aten.mm.default:
            key = "matmul", *operands
        elif call.op is aten.addmm.default and _adds_bias(call, 0):
            key = "bias", hash((("matmul", *operands[1:]), 0)), operands[0]
        elif call.op is aten.add.Tensor and _adds_bias(call, 1):
            key = "bias", operands[0][0], operands[1]
        elif call.op in ADDRESSING:
            key = key, repr(addresses(call.inputs[0]))
        elements.update({value: hash((key, index)) for index, value in enumerate(op.outputs)})
    return [hash((elements[value], repr(value.spec.shape))) for value in job.outputs]


def _keeps_order(op: Op) -> bool:
    """Tell whether a view only moves, adds or removes axes of size one."""
    assert op.call is not None
    if op.call.op not in _VIEWS:
        return False
    before, after = op.call.inputs[0], op.call.outputs[0]
    sizes = [[size for size in spec.shape if size != 1] for spec in (before, after)]
    distinct = 0 not in addresses(before)[1:]
    return distinct and sizes[0] == sizes[1] and addresses(before) == addresses(after)


def _adds_bias(call: Call, position: int) -> bool:
    if call.kwargs or len(call.inputs) != len(call.args) or len(call.inputs) < 2:
        return False
    result = call.outputs[0].shape
    whole = position == 0 or call.inputs[0].shape == result
    return whole and call.inputs[position].shape == result[-1:]
