"""Questions that the passes, the search and the runtime ask about a job.

A job lists its ops in an order in which they can run, so each answer takes one walk over them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from braidflow._compiler.ir.job import Gradient, Job, Op, Sharded, ToLayout, Value
from braidflow._compiler.ir.scope import ROOT
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.layout import Layout, Placement, Split, moved
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten

_T = TypeVar("_T")

OPTIMIZER = ROOT.child("optimizer")
"""The scope of the ops that complete the gradients and apply them."""
RESHAPES = (aten.view.default, aten._unsafe_view.default)
"""The ops that give the same elements in the same order, under another shape."""

# These return views, though their schemas hide that from autograd.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_REARRANGING = (aten._to_copy.default, aten._unsafe_view.default)
_SUMMING = (aten.add.Tensor, aten._to_copy.default, aten.clone.default)


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    """Map each value to the op that computes it. Feeds have none."""
    return {value: op for op in ops for value in op.outputs}


def producer_positions(ops: Iterable[Op]) -> dict[Value, int]:
    """Map each value to the position of the op that computes it."""
    return {value: position for position, op in enumerate(ops) for value in op.outputs}


def descendants(ops: Sequence[Op], sources: Iterable[Value]) -> set[Value]:
    """Return the sources and every value that is computed from one."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def ancestors(ops: Sequence[Op], results: Iterable[Value]) -> set[Op]:
    """Return the ops that the results need."""
    needed = trace_back(ops, results, lambda op: op.inputs)
    return {op for op in ops if any(value in needed for value in op.outputs)}


def trace_back(
    ops: Sequence[Op], results: Iterable[Value], through: Callable[[Op], Iterable[Value]]
) -> set[Value]:
    """Walk backward from the results, going on from each op to the inputs that `through` picks.

    Returns every value reached, the results included.
    """
    reached = set(results)
    for op in reversed(ops):
        if not reached.isdisjoint(op.outputs):
            reached.update(through(op))
    return reached


def fold_back(
    value: Value,
    operands_of: Callable[[Value], Sequence[Value]],
    combine: Callable[[Value, list[_T]], _T],
) -> _T:
    """Combine a value with the results for its operands, and those with theirs.

    It does not recurse, since a recurrent model's gradient is a sum of thousands of terms.
    """
    results, pending = dict[Value, _T](), [value]
    while pending:
        operands = operands_of(last := pending[-1])
        if missing := [operand for operand in operands if operand not in results]:
            pending += missing
        else:
            results[pending.pop()] = combine(last, [results[operand] for operand in operands])
    return results[value]


def first_equal_values(job: Job) -> dict[Value, Value]:
    """Map what is computed again, as under `torch.utils.checkpoint`, to what was computed first."""
    firsts: dict[Value, Value] = {}
    ops: dict[object, Op] = {}
    for op in job.ops:
        if op.call is not None and op.call.op.namespace == "aten" and not op.has_effect:
            first = ops.setdefault((op.call, *(firsts.get(v, v) for v in op.inputs)), op)
            firsts.update(zip(op.outputs, first.outputs, strict=True))
    return firsts


def inserted_early(ops: Sequence[Op], added: Sequence[Op]) -> list[Op]:
    """Return the ops, with each added op right after the one that computes its last input."""
    made_at = producer_positions(ops)
    after: dict[int, list[Op]] = defaultdict(list)
    for op in added:
        position = max((made_at.get(value, -1) for value in op.inputs), default=-1)
        made_at.update(dict.fromkeys(op.outputs, position))
        after[position].append(op)
    return [*after[-1], *(new for at, op in enumerate(ops) for new in (op, *after[at]))]


def shares_memory(call: Call) -> bool:
    """Tell whether a call's results are views of its first operand."""
    return call.op.is_view or base_name(call.op) in _UNDECLARED_VIEWS


def only_rearranges(op: Op) -> bool:
    """Tell whether an op is a view or a cast. Applied to a weight, it still gives a weight."""
    return op.call is not None and (op.call.op.is_view or op.call.op in _REARRANGING)


def ranks_of(job: Job) -> list[int]:
    """Return the ranks that hold a part of any global value."""
    layouts = {value.layout for value in job.values if value.layout is not None}
    return sorted({rank for layout in layouts for rank in layout.members})


def device_type_of(job: Job) -> str:
    """Return "cuda" if any feed is on a GPU, and else "cpu"."""
    return "cuda" if any(feed.value.spec.device.type == "cuda" for feed in job.feeds) else "cpu"


def data_axes(job: Job, placement: Placement) -> set[int]:
    """Return the mesh axes of a placement along which its ranks get different data."""
    inputs = {feed.value for feed in job.feeds if feed.kind == "input"}
    for op in job.ops:
        # Many programs take a whole batch, or each rank its own, and lay it out in `build`.
        if not inputs.isdisjoint(op.inputs) and (op.call is None or only_rearranges(op)):
            inputs.update(op.outputs)
    layouts = {moved(value.layout, placement) for value in inputs if value.layout}
    return {axis for each in layouts for axis, sbp in enumerate(each.sbp) if isinstance(sbp, Split)}


def sharing_ranks(variable: Value, share: Layout, rank: int) -> tuple[int, ...]:
    """Return the ranks that share out the update of a variable with this one, itself included."""
    assert variable.layout is not None
    pairs = enumerate(zip(variable.layout.sbp, share.sbp, strict=True))
    return share.peers(rank, tuple(axis for axis, (whole, own) in pairs if whole != own))


def adopted_values(ops: Sequence[Op]) -> set[Value]:
    """Return the local values that flow into global ones, and so must be equal on all ranks."""
    adopted: set[Value] = set()
    for op in reversed(ops):
        if isinstance(op.action, (Sharded, ToLayout)) or not adopted.isdisjoint(op.outputs):
            adopted.update(value for value in op.inputs if value.layout is None)
    return adopted


def from_whole_gradients(job: Job) -> set[Value]:
    """Return the results of the `Gradient` ops, and everything that is computed from them."""
    gradients = (op.outputs[0] for op in job.ops if isinstance(op.action, Gradient))
    return descendants(job.ops, gradients)


def gradient_layouts(job: Job) -> dict[Value, Layout]:
    """Map each term of a weight's gradient to the layout that it will be converted to."""
    wanted: dict[Value, Layout] = {}
    for op in reversed(job.ops):  # So the earliest op decides for a term of several gradients.
        if len(op.outputs) != 1:
            continue
        (result,), adds = op.outputs, op.call is None or op.call.op in _SUMMING
        if isinstance(op.action, ToLayout) and op.origin.scope is OPTIMIZER and result.layout:
            wanted[op.inputs[0]] = result.layout
        elif result in wanted and adds:
            terms = [value for value in op.inputs if value.spec.shape == result.spec.shape]
            wanted.update(dict.fromkeys(terms, wanted[result]))
    return wanted
