"""Remove from a pure job the ops that do nothing, repeat an earlier one, or that nothing reads."""

from __future__ import annotations

import torch

from braidflow._compiler.ir.aliasing import RESHAPES, shares_memory
from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._compiler.ir.scope import STAGE
from braidflow._compiler.passes.weights import only_rearranges

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_REARRANGEMENTS = (*RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default)
_NARROWINGS = (aten.expand.default, aten.slice.Tensor)


def simplify(job: Job) -> Job:
    renamed: dict[Value, Value] = {}
    producers: dict[Value, Op] = {}
    firsts: dict[object, Op] = {}
    ops, escaping = [], _escaping(job)
    for recorded in job.ops:
        op = recorded.reading(renamed)
        shareable = _is_pure(op) and escaping.isdisjoint(op.outputs)
        first = firsts.setdefault((op.call, op.inputs, _reach(op)), op) if shareable else op
        if first is not op:
            renamed.update(
                {a: renamed.get(b, b) for a, b in zip(op.outputs, first.outputs, strict=True)}
            )
        elif (same := _same_as(op, producers)) is not None:
            renamed[op.outputs[0]] = same
        else:
            ops.append(op)
            producers.update(dict.fromkeys(op.outputs, op))
    return prune(job.rewritten(ops, renamed))


def prune(job: Job) -> Job:
    needed = set(job.results)
    kept = []
    for op in reversed(job.ops):
        if op.has_effect or not needed.isdisjoint(op.outputs):
            kept.append(op)
            needed.update(op.inputs)
    return job.rewritten(reversed(kept))


def _is_pure(op: Op) -> bool:
    return op.call is not None and op.call.op.namespace == "aten" and not op.has_effect


def _reach(op: Op) -> object:
    """Return what an equal op must have in common with this one, to use its results."""
    if all(value.uniform for value in op.outputs):
        return None  # Attention, for one, turns the same mask into floats in every layer.
    if op.call is None or shares_memory(op.call):
        return op  # A view costs nothing.
    scope = op.origin.scope
    return op.origin.section, scope.attributes.get(STAGE), scope.placement, scope.checkpointed_block


def _escaping(job: Job) -> set[Value]:
    """Return the values whose memory a result may share. Two results must not become one."""
    found = set(job.results)
    for op in reversed(job.ops):
        may_share = op.call is None or shares_memory(op.call) or only_rearranges(op)
        if may_share and not found.isdisjoint(op.outputs):
            found.update(op.inputs)
    return found


def _same_as(op: Op, producers: dict[Value, Op]) -> Value | None:
    """Return the earlier value, if there is one, that a chain of views has come back to."""
    if op.call is None or op.call.op not in (*_ALIASES, *_REARRANGEMENTS, *_NARROWINGS):
        return None
    (value,), (result,) = op.inputs, op.outputs
    # Views of one tensor with equal shapes, strides and offsets show the same elements.
    while value.spec != result.spec:
        earlier = producers.get(value)
        if earlier is None or earlier.call is None or earlier.call.op not in _REARRANGEMENTS:
            return None
        value = earlier.inputs[0]
    overlapping = any(n > 1 and not s for n, s in zip(*value.spec[:2], strict=True))
    return None if overlapping and value is not op.inputs[0] else value
