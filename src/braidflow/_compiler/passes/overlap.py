"""Join communication into buckets, and move it earlier, so that it overlaps computation."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from braidflow._base.sizes import estimate, symbols_in
from braidflow._compiler.ir.analysis import producer_positions
from braidflow._compiler.ir.job import (
    Accumulate,
    Bucket,
    InBucket,
    Job,
    Op,
    Section,
    Sharded,
    ToLayout,
    Value,
)
from braidflow._compiler.passes.label_counts import drop_unread_counts, send_counts_late
from braidflow._compiler.passes.lookups import send_rows
from braidflow._tensor.comm import rings
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.boxing_plan import AllReduce, Exchange
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import B, Layout, Placement
from braidflow._tensor.layout.regions import size_of

TYPICAL_LINKS = {"cpu": (6e-5, 3e9), "cuda": (3e-5, 2.5e10)}
"""The cost model's furthest link: the seconds of a message, and a rank's bytes in a second."""
BUCKET_BYTES = 25 << 20
SMALLEST_BUCKET_BYTES = 1 << 20
"""The bounds of the limit for all-reduces."""
SHARDED_BUCKET_BYTES = {"cuda": BUCKET_BYTES, "cpu": 1 << 19}
"""The limit for gathers and reduce-scatters. On a CPU, to pack more costs more than a message."""
_FEWEST_SHARDED_BUCKETS = 4
"""So that even a small model's weights, or its gradients, are never all whole at once."""


class _Kind(NamedTuple):
    """What conversions share if they can be sent as one."""

    axes: tuple[int, ...]
    placement: Placement
    dtype: torch.dtype
    section: Section | None
    detail: object
    """The reduction of an all-reduce, or the axes that a reduce-scatter leaves partial."""


class _Member(NamedTuple):
    kind: _Kind
    size: int
    """Its bytes in a bucket."""


def prefetch(job: Job) -> Job:
    """Gather the variables in buckets, and start each when the one before it is first needed."""
    variables = {feed.value for feed in job.feeds if feed.kind == "variable"}
    job, casts = _with_casts_first(job, variables)
    gathers: dict[Section, list[Op]] = defaultdict(list)
    for op in job.ops:
        if isinstance(op.action, ToLayout) and (op.inputs[0] in variables or op in casts):
            gathers[op.origin.section].append(op)
    in_place_of: dict[Op, list[Op]] = {cast: [] for cast in casts.values()}
    numbers = itertools.count()
    for ops in gathers.values():
        members = {op: member for op in ops if (member := _ring_member(job, op, gathers=True))}
        buckets = _filled(ops, members, _sharded_limits(members))
        first, *later = (
            [*(casts[op] for op in bucket if op in casts), *_as_one(bucket, "all_gather", numbers)]
            for bucket in buckets
        )
        in_place_of |= {op: [] for op in ops}
        in_place_of |= {bucket[0]: ahead for bucket, ahead in zip(buckets, later, strict=False)}
        in_place_of[ops[0]] = first + in_place_of[ops[0]]
    return job.rewritten(new for op in job.ops for new in in_place_of.get(op, [op]))


def bucket_reductions(job: Job) -> Job:
    """Join reductions into buckets, each started as soon as its last member exists."""
    job = send_rows(drop_unread_counts(send_counts_late(job)))
    job = job.rewritten(new for op in job.ops for new in _in_single_steps(op))
    return _bucket_all_reduces(_bucket_reduce_scatters(job))


def _with_casts_first(job: Job, variables: set[Value]) -> tuple[Job, dict[Op, Op]]:
    """Where a gathered variable is only cast to a narrower dtype, cast its shards instead.

    Also return the new casts, by the gathers that follow them.
    """
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in job.ops:
        for value in op.inputs:
            readers[value].append(op)
    results, casts = set(job.results), dict[Op, Op]()
    replaced: dict[Op, list[Op]] = {}
    renamed: dict[Value, Value] = {}
    for op in job.ops:
        if variables.isdisjoint(op.inputs) or not _ring_member(job, op, gathers=True):
            continue
        (stored,), (whole,), found = op.inputs, op.outputs, readers[op.outputs[0]]
        if not found or whole in results or not all(map(_narrows, found)):
            continue
        narrow = [cast.outputs[0] for cast in found]
        if len({value.spec for value in narrow}) > 1 or not results.isdisjoint(narrow):
            continue
        assert stored.layout is not None and found[0].call is not None
        action = Sharded(found[0].call, Choice(*[(stored.layout,)] * 3))
        shard = Value(narrow[0].spec, stored.layout)
        gather = replace(op, inputs=(shard,), outputs=(narrow[0],))
        casts[gather] = Op(action, (stored,), (shard,), op.origin)
        replaced |= {op: [casts[gather], gather]} | {cast: [] for cast in found}
        renamed |= dict.fromkeys(narrow, narrow[0])
    ops = (new for op in job.ops for new in replaced.get(op, [op.reading(renamed)]))
    return job.rewritten(ops), casts


def _narrows(op: Op) -> bool:
    if op.call is None or op.call.op is not torch.ops.aten._to_copy.default:
        return False
    (before,), (after,) = op.inputs, op.outputs
    is_narrower = after.spec.dtype.itemsize < before.spec.dtype.itemsize
    return is_narrower and after.layout is before.layout


def _bucket_all_reduces(job: Job) -> Job:
    members = {op: member for op in job.ops if (member := _all_reduce_member(job, op))}
    ops = []
    for item in _hoisted(job, members, _all_reduce_limits(members), {}):
        if isinstance(item, Op):
            ops.append(item)
        else:
            inputs, outputs = zip(*((*op.inputs, *op.outputs) for op in item), strict=True)
            ops.append(Op(Bucket(members[item[0]].kind.axes), inputs, outputs, item[-1].origin))
    return job.rewritten(ops)


def _bucket_reduce_scatters(job: Job) -> Job:
    """What only carries on with a result, such as adding it to a total, waits for the next bucket.

    Otherwise each gradient would be awaited as soon as it was sent.
    """
    members: dict[Op, _Member] = {}
    leaders: dict[Op, Op] = {}
    sources: dict[Value, Op] = {}
    for op in job.ops:
        if (source := next(map(sources.get, op.inputs), None)) is None:
            if member := _ring_member(job, op, gathers=False):
                members[op], sources[op.outputs[0]] = member, op
        elif _section(job, op) == _section(job, source) and (
            isinstance(op.action, Accumulate) or _all_reduce_member(job, op)
        ):
            leaders[op] = sources[op.outputs[0]] = source
    followers: dict[Op, list[Op]] = defaultdict(list)
    for follower, leader in leaders.items():
        followers[leader].append(follower)
    numbers, ops, waiting = itertools.count(), list[Op](), list[Op]()
    for item in _hoisted(job, members, _sharded_limits(members), leaders):
        op = item if isinstance(item, Op) else item[0]
        if any(w.outputs[0] in op.inputs or _section(job, w) != _section(job, op) for w in waiting):
            ops, waiting = ops + waiting, []
        if isinstance(item, Op):
            ops.append(item)
        else:
            ops += [*_as_one(item, "reduce_scatter", numbers), *waiting]
            waiting = [follower for member in item for follower in followers[member]]
    return job.rewritten(ops + waiting)


def _hoisted(
    job: Job,
    members: Mapping[Op, _Member],
    limit: Callable[[_Kind], int],
    leaders: Mapping[Op, Op],
) -> Iterator[Op | list[Op]]:
    """Yield the ops, but the members in buckets, each right after the last of its inputs.

    An op in `leaders` is left out, and what reads its result counts as reading its leader's.
    """
    made = producer_positions(job.ops)
    starts = {op.origin.section: at for at, op in reversed(list(enumerate(job.ops)))}
    results = {op.outputs[0]: leaders.get(op, op) for op in (*members, *leaders)}
    deadlines = {
        results[value]: at
        for at, op in reversed(list(enumerate(job.ops)))
        for value in op.inputs
        if value in results and op not in leaders
    }
    # A reduction of another's result stays where it is, since that other may move.
    ready = {
        op: max(made.get(op.inputs[0], -1), starts[op.origin.section] - 1 if job.order else -1)
        for op in members
        if op.inputs[0] not in results
    }

    def is_in_time(bucket: list[Op], op: Op) -> bool:
        return all(ready[op] < deadlines.get(member, len(job.ops)) for member in bucket)

    after: dict[int, list[list[Op]]] = defaultdict(list)
    buckets = _filled(sorted(ready, key=ready.__getitem__), members, limit, is_in_time)
    # One section's buckets may be ready where the next one starts.
    for bucket in sorted(buckets, key=lambda bucket: starts[bucket[-1].origin.section]):
        after[ready[bucket[-1]]].append(bucket)
    yield from after[-1]
    for position, op in enumerate(job.ops):
        if op not in ready and op not in leaders:
            yield op
        yield from after[position]


def _filled(
    ops: Iterable[Op],
    members: Mapping[Op, _Member],
    limit: Callable[[_Kind], int],
    may_join: Callable[[list[Op], Op], bool] = lambda bucket, op: True,
) -> list[list[Op]]:
    """Put the ops into buckets, in order. A large one goes alone, and so is not copied."""
    buckets: list[list[Op]] = []
    filling: dict[_Kind, list[Op]] = {}
    room: dict[_Kind, int] = {}
    for op in ops:
        if op not in members or 2 * members[op].size > limit(members[op].kind):
            buckets.append([op])
            continue
        kind, size = members[op]
        if kind not in filling or size > room[kind] or not may_join(filling[kind], op):
            filling[kind], room[kind] = [], limit(kind)
            buckets.append(filling[kind])
        filling[kind].append(op)
        room[kind] -= size
    return buckets


def _all_reduce_limits(members: Mapping[Op, _Member]) -> Callable[[_Kind], int]:
    """Each bucket costs a message, and the last one's transfer has nothing left to overlap.

    The sum of the two is least at a square root, which a link of another speed hardly changes. So
    the typical link serves all, and no rank's buckets depend on what it measures or is told.
    """
    totals = Counter[_Kind]()
    for kind, size in members.values():
        totals[kind] += size

    def limit(kind: _Kind) -> int:
        if kind.section is not None and kind.section[0] == "update":
            return BUCKET_BYTES  # All micro-batches are over, and so is backward.
        latency, bandwidth = TYPICAL_LINKS[kind.placement.type]
        ranks = math.prod(kind.placement._mesh[axis] for axis in kind.axes)
        best = math.sqrt(totals[kind] * latency * math.log2(ranks) * bandwidth)
        return min(BUCKET_BYTES, max(SMALLEST_BUCKET_BYTES, round(best)))

    return limit


def _sharded_limits(members: Mapping[Op, _Member]) -> Callable[[_Kind], int]:
    totals = Counter[Section | None]()
    for kind, size in members.values():
        totals[kind.section] += size
    return lambda kind: min(
        SHARDED_BUCKET_BYTES[kind.placement.type], totals[kind.section] // _FEWEST_SHARDED_BUCKETS
    )


def _as_one(bucket: list[Op], collective: str, numbers: Iterator[int]) -> list[Op]:
    if len(bucket) == 1:
        return bucket
    action = InBucket(collective=collective, number=next(numbers))
    return [replace(op, action=action) for op in bucket]


def _section(job: Job, op: Op) -> Section | None:
    return op.origin.section if job.order else None


def _layouts(op: Op) -> tuple[Layout, Layout] | None:
    """Return the old and the new layout, if the op is a conversion within one placement."""
    if not isinstance(op.action, ToLayout):
        return None
    old, new = op.inputs[0].layout, op.outputs[0].layout
    return None if old is None or new is None or old.placement != new.placement else (old, new)


def _steps(op: Op) -> tuple[boxing_plan.Step, ...]:
    """Return the steps of a conversion within one placement, if its sizes are fixed."""
    if (layouts := _layouts(op)) is None:
        return ()
    (old, new), spec = layouts, op.outputs[0].spec
    return () if symbols_in((spec, old.sbp, new.sbp)) else boxing_plan.plan(spec.shape, old, new)


def _in_single_steps(op: Op) -> list[Op]:
    """Divide a reduce-scatter with an all-reduce after it, so that each can join a bucket."""
    match _steps(op):
        case Exchange(kind="reduce_scatter", target=layout), AllReduce():
            middle = (Value(op.outputs[0].spec, layout),)
            return [replace(op, outputs=middle), replace(op, inputs=middle)]
    return [op]


def _ring_member(job: Job, op: Op, gathers: bool) -> _Member | None:
    """Describe an op that is a plain gather, or else a plain reduce-scatter."""
    match _steps(op):
        case [Exchange(ring=ring, axes=axes) as step] if ring and axes and ring.gathers == gathers:
            dtype, longest = op.outputs[0].spec.dtype, max(map(size_of, ring.parts.values()))
            if rings.can_carry(step, dtype):
                target = step.target
                kind = _Kind(axes, target.placement, dtype, _section(job, op), target.partial_axes)
                ranks = len(target.peers(target.members[0], axes))
                return _Member(kind, ranks * longest * dtype.itemsize)
    return None


def _all_reduce_member(job: Job, op: Op) -> _Member | None:
    """Describe an op that is a plain all-reduce."""
    if (layouts := _layouts(op)) is None:
        return None
    (old, new), (before,) = layouts, op.inputs
    axes = tuple(a for a, size in enumerate(old.mesh) if size > 1 and old.sbp[a] != new.sbp[a])
    if not axes or not all(a in old.partial_axes and new.sbp[a] == B for a in axes):
        return None
    reduction = boxing_plan.reduction_of(old)
    kind = _Kind(axes, old.placement, before.spec.dtype, _section(job, op), reduction)
    return _Member(kind, estimate(before.spec.nbytes))
