"""Find and apply the rule that each integer argument of a job is `a * batch + c`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Job, Op, Value, op_type
from braidflow._tensor.layout.calls import Call
from braidflow._tools.serving.replay import ADDRESSING, addresses

aten = torch.ops.aten
Slopes = Mapping[Op, Mapping[int, int]]
"""What a further row adds to an op's arguments, by their position among the flattened ones."""
_COPIES = (aten.clone.default, *RESHAPES, aten.alias.default)
_VIEWS = (aten.as_strided.default, aten.expand.default, aten.slice.Tensor, aten.detach.default)


def leaves(call: Call | None) -> list[Any]:
    assert call is not None
    return torch_internals.tree_flatten((call.args, call.kwargs))[0]


def fit(job: Job, next_job: Job) -> Slopes:
    """Take recordings one row apart. Only `difference` can tell whether the result holds."""
    slopes: dict[Op, dict[int, int]] = {}
    for op, other in zip(job.ops, next_job.ops, strict=False):
        for position, (a, b) in enumerate(zip(leaves(op.call), leaves(other.call), strict=False)):
            if type(a) is type(b) is int and a != b:
                slopes.setdefault(op, {})[position] = b - a
    return slopes


def shifted(op: Op, slopes: Slopes, rows: Any) -> tuple[Any, Any]:
    """Return the op's arguments for a batch that has `rows` more rows."""
    assert op.call is not None
    if op not in slopes:
        return op.call.args, op.call.kwargs
    values, structure = torch_internals.tree_flatten((op.call.args, op.call.kwargs))
    for position, per_row in slopes[op].items():
        values[position] += per_row * rows
    return torch_internals.tree_unflatten(values, structure)


def difference(job: Job, slopes: Slopes, rows: int, recorded: Job) -> str | None:
    """Say how a recording differs from what the slopes predict for it."""
    lines = _lines(job, slopes, rows), _lines(recorded, {}, 0)
    for predicted, found in itertools.zip_longest(*lines, fillvalue=("nothing", "")):
        if predicted != found:
            return f"it has {found[0]} where {predicted[0]} is expected"
    return None


def computes_alike(job: Job, other: Job) -> bool:
    """Tell whether two jobs of one batch size differ at most in when they copy and reshape."""
    return _essence(job) == _essence(other)


def _lines(job: Job, slopes: Slopes, rows: int) -> list[tuple[str, Any]]:
    numbers: dict[Value, Any] = {feed.value: feed.name for feed in job.feeds}
    lines: list[tuple[str, Any]] = [(f"the tensor {feed.name}", None) for feed in job.feeds]
    for number, op in enumerate(job.ops):
        assert op.call is not None
        args, kwargs = shifted(op, slopes, rows)
        text = f"{op_type(op)}{args}{kwargs or ''}".replace("Operand(index=", "tensor(")
        lines.append((text, (op.call.op, [numbers[value] for value in op.inputs])))
        numbers.update({value: (number, index) for index, value in enumerate(op.outputs)})
    return [*lines, ("its outputs", [numbers[value] for value in job.outputs])]


def _essence(job: Job) -> list[int]:
    """Hash each output's expression, in which a value is its elements in order and its shape."""
    elements = {feed.value: hash(feed.name) for feed in job.feeds}
    for op in job.ops:
        assert op.call is not None
        call, operands = op.call, [(elements[value], value.spec.shape) for value in op.inputs]
        key: Any = call.op, repr((call.args, call.kwargs)), *operands
        if call.op in _COPIES or _keeps_order(op):
            elements[op.outputs[0]] = elements[op.inputs[0]]
            continue
        # A linear layer is one op or two, depending on the strides of its input.
        if call.op is aten.mm.default:
            key = "product", *operands
        elif call.op is aten.addmm.default and _adds_bias(call, 0):
            key = "bias", hash((("product", *operands[1:]), 0)), operands[0]
        elif call.op is aten.add.Tensor and _adds_bias(call, 1):
            key = "bias", operands[0][0], operands[1]
        elif call.op in ADDRESSING:
            key = key, addresses(call.inputs[0])
        elements.update({value: hash((key, index)) for index, value in enumerate(op.outputs)})
    return [hash((elements[value], value.spec.shape)) for value in job.outputs]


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
