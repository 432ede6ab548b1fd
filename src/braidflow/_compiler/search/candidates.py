"""List the signatures that the search may give each op and feed, along one mesh axis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.job import Feed, Job, Op, Value
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.choice import same_shards, signatures
from braidflow._tensor.layout.kinds import B, Partial, Sbp, Split
from braidflow._tensor.layout.layout import Layout, moved
from braidflow._tensor.layout.placement import Placement
from braidflow._tensor.layout.registry import base_name
from braidflow._tensor.layout.signatures import Signature

Options = dict[Signature, None]


def candidates(
    job: Job, keys: Mapping[Op | Feed, str], home: Placement, axis: int
) -> dict[str, list[Signature]]:
    """Factored splits spread forward from the ops that make them, and back from those in need."""
    ranks = home._mesh[axis]
    found: dict[str, Options] = defaultdict(dict)
    made_by: dict[Value, tuple[str, int]] = {}
    wanted: dict[tuple[str, int], dict[Sbp, None]] = defaultdict(dict)
    tried: set[tuple[str, int, Sbp]] = set()

    def along(layout: Layout | None) -> Sbp:
        return B if layout is None else moved(layout, home).sbp[axis]

    def offer(key: str, call: Call, operand: int, sbp: Sbp) -> None:
        if (key, operand, sbp) not in tried:
            tried.add((key, operand, sbp))
            present = [sbp if index == operand else B for index in range(len(call.inputs))]
            specs = (*call.inputs, *call.outputs)
            for each in (*signatures(call, present), *across_classes(call)):
                if _fills(specs, (*each.inputs, *each.outputs), ranks):
                    found[key][each] = None

    free: dict[str, TensorSpec] = {}
    for feed in (feed for feed in job.feeds if feed.value.layout):
        sbp, spec = along(feed.value.layout), feed.value.spec
        found[keys[feed]][Signature((sbp,), (sbp,))] = None
        made_by[feed.value] = keys[feed], 0
        if feed.kind == "variable" and sbp == B and feed.stored is None:
            free[keys[feed]] = spec
    ops = [op for op in job.ops if any(value.layout for value in (*op.inputs, *op.outputs))]
    variables = {feed.name: keys[feed] for feed in job.feeds}
    for op in ops:
        if isinstance(op.action, ir.Gradient):  # It has the layout of its variable.
            made_by[op.outputs[0]] = variables[op.action.variable], 0
            continue
        made_by.update({v: (keys[op], index) for index, v in enumerate(op.outputs) if v.layout})
        if op.call is None:
            ends = op.action.layout if isinstance(op.action, ir.ToLocal) else op.outputs[0].layout
            sbp = B if isinstance(op.action, ir.Accumulate) else along(ends)
            found[keys[op]][Signature((sbp,), (sbp,))] = None
    calls = [(keys[op], op, op.call) for op in ops if op.call is not None]

    def spread_forward() -> None:
        for key, op, call in calls:
            for operand, value in enumerate(op.inputs):
                source, result = made_by.get(value, ("", 0))
                for sbp in [each.outputs[result] for each in found.get(source, ())] or [B]:
                    offer(key, call, operand, sbp if isinstance(sbp, Split) else B)

    spread_forward()
    for key, op, call in reversed(calls):
        for result, spec in enumerate(call.outputs):
            for split in _unusual(wanted[key, result], spec, ranks):
                for operand, given in enumerate(call.inputs):
                    for dim, length in enumerate(given.shape):
                        if length == spec.shape[split.dim]:
                            offer(key, call, operand, Split(dim, split.outer, split.inner))
        for operand, value in enumerate(op.inputs):
            if value in made_by:
                wanted[made_by[value]].update({each.inputs[operand]: None for each in found[key]})
    for key, spec in free.items():
        for split in (*map(Split, range(spec.ndim)), *_unusual(wanted[key, 0], spec, ranks)):
            if _fills([spec], [split], ranks):
                found[key][Signature((split,), (split,))] = None
    spread_forward()
    return {key: list(options) for key, options in found.items()}


def across_classes(call: Call) -> list[Signature]:
    """A log-softmax has no rule for a split of its own axis, but the compiler takes it apart."""
    if not base_name(call.op).startswith("_log_softmax") or not call.outputs[0].ndim:
        return []
    split = Split(call["dim"] % call.outputs[0].ndim)
    return [Signature((split,) * len(call.inputs), (split,))]


def plainest(spec: TensorSpec, sbp: Sbp, ranks: int) -> Sbp:
    """Return one SBP for all those that give each rank the same elements."""
    plain = Split(sbp.dim) if isinstance(sbp, Split) else sbp
    return plain if same_shards(spec.shape, sbp, plain, ranks) else sbp


def combine(spec: TensorSpec, sbp: Sbp, other: Sbp) -> bool:
    """Tell whether two mesh axes can lay one tensor out so, and leave no rank without a part."""
    if isinstance(sbp, Partial) and isinstance(other, Partial):
        return sbp == other
    if not (isinstance(sbp, Split) and isinstance(other, Split)) or sbp.dim != other.dim:
        return True
    first, second = sorted((sbp, other), key=lambda split: split.outer)
    return sbp == other or second.outer % (spec.shape[sbp.dim] // first.inner) == 0


def _unusual(sbps: Iterable[Sbp], spec: TensorSpec, ranks: int) -> list[Split]:
    splits = [sbp for sbp in sbps if isinstance(sbp, Split)]
    return [split for split in splits if plainest(spec, split, ranks) != Split(split.dim)]


def _fills(specs: Iterable[TensorSpec], sbps: Iterable[Sbp], ranks: int) -> bool:
    return all(
        spec.shape[sbp.dim] >= sbp.outer * sbp.inner * ranks
        for spec, sbp in zip(specs, sbps, strict=True)
        if isinstance(sbp, Split)
    )
