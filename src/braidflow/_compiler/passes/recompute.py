"""Activation checkpointing: backward recomputes a block's inner values instead of keeping them."""

from __future__ import annotations

from dataclasses import replace

from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._compiler.passes.normalize import prune


def recompute(job: Job) -> Job:
    inner = _inner_values(job)
    if not inner:
        return job
    positions = {op: position for position, op in enumerate(job.ops)}
    again: dict[Value, Value] = {}
    ops = []
    for op in job.ops:
        if op.origin.phase != "backward":
            ops.append(op)
            continue
        for original in sorted(_missing(op, inner, again), key=positions.__getitem__):
            outputs = tuple(replace(value) for value in original.outputs)
            origin = replace(original.origin, phase="backward")
            ops.append(replace(original.reading(again), outputs=outputs, origin=origin))
            again.update(zip(original.outputs, outputs, strict=True))
        ops.append(op.reading(again))
    return prune(job.rewritten(ops))


def _inner_values(job: Job) -> dict[Value, Op]:
    """Map the values that only their own checkpointed block reads, going forward, to their ops.

    Random draws are kept and not repeated, so backward sees the forward's masks. Writes to
    buffers stay with the forward's values, and so happen once.
    """
    inner: dict[Value, Op] = {}
    for op in job.ops:
        if op.origin.phase != "forward":
            continue
        block = op.origin.scope.checkpointed_block
        for value in op.inputs:
            if value in inner and inner[value].origin.scope.checkpointed_block is not block:
                del inner[value]
        if block is not None and not op.has_effect and op.is_per_micro_batch:
            inner.update(dict.fromkeys(op.outputs, op))
    for value in job.results:
        inner.pop(value, None)
    return inner


def _missing(op: Op, inner: dict[Value, Op], again: dict[Value, Value]) -> set[Op]:
    """Return the forward ops that must run again before `op` can."""
    found: set[Op] = set()
    pending = list(op.inputs)
    while pending:
        value = pending.pop()
        if value in inner and value not in again and inner[value] not in found:
            found.add(inner[value])
            pending.extend(inner[value].inputs)
    return found
