"""Activation checkpointing: backward recomputes a block's inner values instead of keeping them."""

from __future__ import annotations

from dataclasses import replace

import torch

from braidflow._compiler.ir.job import Job, Op, Origin, Value
from braidflow._compiler.ir.scope import ROOT
from braidflow._compiler.passes.normalize import prune
from braidflow._tensor.layout.calls import Call, Operand

aten = torch.ops.aten

SINGLE_OPS = ROOT.child("repeated", checkpointing=True)
"""The block of the ops that are repeated one by one, whichever ops read their results."""


def marked_to_repeat(origin: Origin) -> Origin:
    scope = origin.scope
    marked = SINGLE_OPS.child(scope.name, stage=scope.stage, placement=scope.placement)
    return replace(origin, scope=marked)


def recompute(job: Job) -> Job:
    """Repeat each checkpointed op right before the first backward op that needs its result."""
    inner = _inner_values(job)
    if not inner:
        return job
    positions = {value: position for position, op in enumerate(job.ops) for value in op.outputs}
    recomputed: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in job.ops:
        if op.origin.phase != "backward":
            ops.append(op)
            continue
        missing = _missing(op, inner, recomputed)
        for original in sorted(missing, key=lambda each: positions[each.outputs[0]]):
            outputs = tuple(replace(value) for value in original.outputs)
            origin = replace(original.origin, phase="backward")
            ops.append(replace(original.reading(recomputed), outputs=outputs, origin=origin))
            recomputed.update(zip(original.outputs, outputs, strict=True))
        ops.append(op.reading(recomputed))
    return prune(job.rewritten(ops))


def _inner_values(job: Job) -> dict[Value, Op]:
    """Map each value that no forward op outside its checkpointed block reads to its op.

    Random ops are left out, so that backward sees the forward's masks. So are the job's results, so
    that a buffer is written once.
    """
    inner: dict[Value, Op] = {}
    for op in job.ops:
        if op.origin.phase != "forward":
            continue
        block = op.origin.scope.checkpointed_block
        for value in op.inputs:
            if value in inner and not _may_read(op, inner[value]):
                del inner[value]
        if block is not None and op.is_per_micro_batch and (again := repetition(op)):
            inner.update(dict.fromkeys(again.outputs, again))
    for value in job.results:
        inner.pop(value, None)
    return inner


def _may_read(reader: Op, producer: Op) -> bool:
    """Tell whether a forward op may read a value that is not kept."""
    if (block := producer.origin.scope.checkpointed_block) is SINGLE_OPS:
        return reader.origin.section == producer.origin.section
    return reader.origin.scope.checkpointed_block is block


def repetition(op: Op) -> Op | None:
    """Return an op that gives the same results again, if there is one."""
    if not op.has_effect:
        return op
    if (call := op.call) is None or call.op is not aten.native_dropout.default:
        return None
    # CUDA's dropout draws its mask and applies it in one op. Only the mask has to be kept.
    (x,), (result, mask), keep = op.inputs, op.outputs, 1 - call["p"]
    args, specs = (Operand(0), Operand(1), 1 / keep if keep else 0.0), (x.spec, mask.spec)
    masking = Call(
        aten.native_dropout_backward.default, args, {}, specs, (result.spec,), Operand(0)
    )
    return Op(masking, (x, mask), (result,), replace(op.origin, draw=None))


def _missing(op: Op, inner: dict[Value, Op], recomputed: dict[Value, Value]) -> set[Op]:
    """Return the forward ops that must run again before `op` can."""
    found: set[Op] = set()
    pending = list(op.inputs)
    while pending:
        value = pending.pop()
        if value in inner and value not in recomputed and inner[value] not in found:
            found.add(inner[value])
            pending.extend(inner[value].inputs)
    return found
