"""Give a step's outputs their form under accumulation.

An output with rows comes back as the whole batch's. A scalar, or a reduction over the rows, comes
back with an entry for each micro-batch, joined along axis 0. The entries of a plain sum or count
add up to the whole batch's value. Those of a loss, or of anything else, have it as their mean.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from braidflow._compiler.ir import flow
from braidflow._compiler.ir.aliasing import shares_memory
from braidflow._compiler.ir.job import Job, Op, ToLayout, ToLocal, Value
from braidflow._compiler.passes.gradients import UPDATE
from braidflow._compiler.passes.rows import Content, Rows
from braidflow._tensor.conversion.relayout import relayout
from braidflow._tensor.layout.calls import Call, Operand, filled
from braidflow._tensor.layout.layout import P, Partial
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.wrapper import layout_of

Kind = Literal["whole", "sum", "mean"]

_SUMS = ("sum", "nansum", "count_nonzero")
_ADDITIVE = ("add", "sub", "rsub", "neg", "clone", "_to_copy")


def loss_outputs(job: Job, losses: Collection[Value]) -> set[int]:
    """Return the numbers of the outputs that are made from a loss, or from one of its addends."""
    addends = set(losses)
    for op in reversed(job.ops):
        name = base_name(op.call.op) if op.call else "clone"
        scales = name in ("mul", "view", "detach", "alias") and len(op.inputs) == 1
        if (scales or name in _ADDITIVE) and not addends.isdisjoint(op.outputs):
            addends.update(op.inputs)
    made = flow.descendants(job.ops, addends)
    return {number for number, value in enumerate(job.outputs) if value in made}


def output_kinds(rows: Rows, returned: int, losses: Collection[int]) -> list[Kind]:
    backward = (value for op in rows.ops if op.origin.phase == "backward" for value in op.outputs)
    sums, from_gradients = _plain_sums(rows), flow.descendants(rows.ops, backward)

    def kind(number: int, value: Value) -> Kind:
        is_reduction = rows.facts[value].content is Content.SUMS and value not in from_gradients
        if number >= returned or (value.spec.shape and not is_reduction):
            return "whole"
        return "sum" if value in sums and number not in losses else "mean"

    return [kind(number, value) for number, value in enumerate(rows.job.outputs)]


def reported(rows: Rows, kinds: Sequence[Kind], count: int) -> Job:
    """Return the job of `rows`, with `count` entries in each output that is not whole."""
    producers, outputs = flow.producers(rows.ops), []
    for value, kind in zip(rows.job.outputs, kinds, strict=True):
        if kind != "whole":
            parts = _entries(rows, value, kind, producers) if len(rows.sizes) == count else None
            origin = replace(producers[value].origin, node=None) if value in producers else UPDATE
            origin = origin.during("update")
            if parts is None:
                (parts,) = rows.record(functools.partial(_spread, kind, count), [value], origin)
            (value,) = rows.record(lambda x: x.flatten(0, 1) if x.ndim > 1 else x, [parts], origin)
        outputs.append(value)
    return replace(rows.job, outputs=tuple(outputs))


def _plain_sums(rows: Rows) -> set[Value]:
    """Return the sums over rows, and what is made of them without scaling."""
    found: set[Value] = set()
    for op, signature in rows.signatures.items():
        name = base_name(op.call.op) if op.call else ""
        varying = [value for value in op.inputs if not rows.facts[value].is_fixed]
        reads_rows = any(rows.facts[value].content is Content.ROWS for value in varying)
        for value, sbp in zip(op.outputs, signature.outputs, strict=True):
            if reads_rows:
                is_sum = sbp == P or (name in _SUMS and not value.spec.shape)
            else:
                keeps = name in (*_ADDITIVE, *_SUMS, "stack", "cat")
                keeps |= (
                    name == "mul" and len(varying) == 1 and not value.spec.dtype.is_floating_point
                )
                keeps |= (
                    shares_memory(op.call)
                    if op.call
                    else isinstance(op.action, (ToLayout, ToLocal))
                )
                is_sum = keeps and bool(varying) and found.issuperset(varying)
            found.update([value] * is_sum)
    return found


def _entries(rows: Rows, output: Value, kind: Kind, producers: dict[Value, Op]) -> Value | None:
    """Return the micro-batches' own shares of an output, if it is affine in their terms."""
    if kind == "sum":
        is_partial = rows.facts[output].sbp == P
        return rows.stacked(output, producers[output].origin) if is_partial else None
    chain, pending = set(), [output]
    while pending:
        op = producers.get(value := pending.pop())
        if op is not None and op not in chain and rows.facts[value].content is Content.SUMS:
            chain.add(op)
            pending += [] if isinstance(rows.facts[value].sbp, Partial) else _affine_operands(op)
    count, entries = len(rows.sizes), dict[Value, Value]()
    for op in [op for op in rows.ops if op in chain]:
        origin = replace(op.origin, phase="update", node=None)
        shares = [value for value in _affine_operands(op) if value in entries]
        for value in op.outputs:
            if rows.facts[value].sbp == P:
                terms = rows.stacked(value, op.origin)
                (entries[value],) = rows.record(lambda x: x * count, [terms], origin)
            elif shares and op.call is not None:
                # A product is affine in one factor at a time.
                used = shares if base_name(op.call.op) in _ADDITIVE else shares[:1]
                places = [op.inputs.index(v) for v in used] if len(used) < 2 else range(2)
                operands = [entries[v] if n in places else v for n, v in enumerate(op.inputs)]
                (entries[value],) = rows.record(
                    functools.partial(_on_entries, op.call), operands, origin
                )
    return entries.get(output)


def _affine_operands(op: Op) -> list[Value]:
    call = op.call
    if call is None or len(op.outputs) != 1 or not op.outputs[0].spec.dtype.is_floating_point:
        return []
    name, operands = base_name(call.op), op.inputs
    if name == "div" and not call.get("rounding_mode"):
        operands = operands[:1] if isinstance(call.args[0], Operand) else ()
    elif name not in (*_ADDITIVE, "mul"):
        return []
    return [value for value in operands if value.spec.shape == op.outputs[0].spec.shape]


def _on_entries(call: Call, *operands: Tensor) -> Tensor:
    result = call.op(*filled(call.args, operands), **filled(call.kwargs, operands))
    return result.to(call.outputs[0].dtype)


def _spread(kind: Kind, count: int, whole: Tensor) -> Tensor:
    rest = whole if kind == "mean" else torch.zeros_like(whole)
    entries = torch.stack([whole, *[rest] * (count - 1)])
    # A reduced loss can be read by one rank alone.
    return relayout(entries, layout.reduced()) if (layout := layout_of(entries)) else entries
