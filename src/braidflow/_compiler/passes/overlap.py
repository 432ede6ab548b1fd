"""Move communication earlier, so that it overlaps computation."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from braidflow._base.sizes import estimate
from braidflow._compiler.ir.analysis import producer_positions
from braidflow._compiler.ir.job import Bucket, Job, Op, Section, ToLayout
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.layout import B, Placement

GATHERS_AHEAD = 2
"""How many gathers are started early: a layer's weight and its bias."""
BUCKET_BYTES = 25 << 20

_BucketKey = tuple[tuple[int, ...], Placement, torch.dtype, str]
"""What all-reduces share if they can be sent as one: mesh axes, placement, dtype and reduction."""


def prefetch(job: Job) -> Job:
    """Start gathering each variable a little before it is needed."""
    variables = {feed.value for feed in job.feeds if feed.kind == "variable"}
    gathers: dict[Section, list[Op]] = defaultdict(list)
    for op in job.ops:
        if isinstance(op.action, ToLayout) and op.inputs[0] in variables:
            gathers[op.origin.section].append(op)
    # Each gather moves up to the position of an earlier one, and the first few to the first's.
    in_place_of: dict[Op, list[Op]] = {}
    for ops in gathers.values():
        in_place_of |= {op: ops[n + GATHERS_AHEAD :][:1] for n, op in enumerate(ops)}
        in_place_of[ops[0]] = ops[: GATHERS_AHEAD + 1]
    return job.rewritten(new for op in job.ops for new in in_place_of.get(op, [op]))


@dataclass
class _Bucket:
    """A bucket that is being filled."""

    ready: int
    """The position of the op after which every member exists."""
    deadline: int
    """The position of the first op that reads a member's result."""
    size: int = 0
    members: list[Op] = field(default_factory=list)


def bucket_all_reduces(job: Job) -> Job:
    """Join all-reduces into buckets, each started as soon as its last member exists."""
    made = producer_positions(job.ops)
    starts = {op.origin.section: at for at, op in reversed(list(enumerate(job.ops)))}

    def ready_at(op: Op) -> int:
        earliest = starts[op.origin.section] - 1 if job.order else -1
        return max(made.get(op.inputs[0], -1), earliest)

    first_read = {v: at for at, op in reversed(list(enumerate(job.ops))) for v in op.inputs}
    keys = {op: key for op in job.ops if (key := _bucket_key(op)) is not None}
    # An all-reduce of another's result stays where it is, since that other may move.
    results = {op.outputs[0] for op in keys}
    candidates = [op for op in keys if op.inputs[0] not in results]
    filling: dict[tuple[_BucketKey, Section | None], list[_Bucket]] = defaultdict(list)
    for op in sorted(candidates, key=ready_at):
        ready, size = ready_at(op), estimate(op.inputs[0].spec.nbytes)
        deadline = first_read.get(op.outputs[0], len(job.ops))
        buckets = filling[keys[op], op.origin.section if job.order else None]
        if not buckets or ready >= buckets[-1].deadline or buckets[-1].size + size > BUCKET_BYTES:
            buckets.append(_Bucket(ready, deadline))
        bucket = buckets[-1]
        bucket.members.append(op)
        bucket.ready, bucket.deadline = ready, min(bucket.deadline, deadline)
        bucket.size += size
    after: dict[int, list[Op]] = defaultdict(list)
    for ((axes, *_), _), buckets in filling.items():
        for bucket in buckets:
            inputs = tuple(op.inputs[0] for op in bucket.members)
            outputs = tuple(op.outputs[0] for op in bucket.members)
            after[bucket.ready].append(Op(Bucket(axes), inputs, outputs, bucket.members[-1].origin))
    for found in after.values():  # One section's buckets may be ready where the next one starts.
        found.sort(key=lambda op: starts[op.origin.section])
    moved = set(candidates)
    ops = list(after[-1])
    for position, op in enumerate(job.ops):
        ops += after[position] if op in moved else [op, *after[position]]
    return job.rewritten(ops)


def _bucket_key(op: Op) -> _BucketKey | None:
    """Return the key of an op that is a plain all-reduce, and None for any other."""
    if not isinstance(op.action, ToLayout):
        return None
    (before,), (after,) = op.inputs, op.outputs
    if before.layout is None or after.layout is None:
        return None
    old, new = before.layout, after.layout
    if old.placement != new.placement:
        return None
    axes = tuple(a for a, size in enumerate(old.mesh) if size > 1 and old.sbp[a] != new.sbp[a])
    if not axes or not all(a in old.partial_axes and new.sbp[a] == B for a in axes):
        return None
    return axes, old.placement, before.spec.dtype, boxing_plan.reduction_of(old)
