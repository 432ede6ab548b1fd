"""Activation checkpointing: backward recomputes a block's inner values instead of keeping them."""

from __future__ import annotations

from dataclasses import replace

from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._compiler.passes.normalize import prune


def recompute(job: Job) -> Job:
    """Repeat each checkpointed op right before the first backward op that needs its result."""
    inner = _inner_values(job)
    if not inner:
        return job
    positions = {op: position for position, op in enumerate(job.ops)}
    recomputed: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in job.ops:
        if op.origin.phase != "backward":
            ops.append(op)
            continue
        for original in sorted(_missing(op, inner, recomputed), key=positions.__getitem__):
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
            if value in inner and inner[value].origin.scope.checkpointed_block is not block:
                del inner[value]
        if block is not None and not op.has_effect and op.is_per_micro_batch:
            inner.update(dict.fromkeys(op.outputs, op))
    for value in job.results:
        inner.pop(value, None)
    return inner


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
