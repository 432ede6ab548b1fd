"""Put a recorded job's ops into the order that another rank has, if both compute the same.

A loop over a set of strings runs in another order in each process. So each feed and op gets a mark
that says what it computes and what is computed from it, but not when.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.ir.job import Job, Op, Value, arguments_text, op_type


def marks(job: Job, captured: Mapping[Value, object]) -> list[str]:
    """Mark the feeds, and then the ops. `captured` tells apart the feeds that have no name."""
    forward = _forward_marks(job, captured)
    uses: dict[Value, list[str]] = defaultdict(list)
    both = dict[object, str]()
    for op in reversed(job.ops):
        both[op] = _mark(forward[op], *(sorted(uses[value]) for value in op.outputs))
        for position, value in enumerate(op.inputs):
            uses[value].append(_mark(both[op], position))
    feeds = [_mark(forward[feed.value], sorted(uses[feed.value])) for feed in job.feeds]
    return feeds + [both[op] for op in job.ops]


def in_order(job: Job, captured: Mapping[Value, object], wanted: Sequence[str]) -> Job | None:
    """Return the job with its marks in the wanted order, or None if it cannot have that."""
    own = marks(job, captured)
    if sorted(own) != sorted(wanted):
        return None
    positions: dict[str, list[int]] = defaultdict(list)
    for position, mark in reversed(list(enumerate(own))):
        positions[mark].append(position)
    order, count = [positions[mark].pop() for mark in wanted], len(job.feeds)
    feeds = tuple(job.feeds[position] for position in order[:count])
    ops = tuple(job.ops[position - count] for position in order[count:])
    try:  # Every op must still read what it did, which equal marks alone do not promise.
        new = replace(job, feeds=feeds, ops=ops)
        is_same = _forward_marks(new, captured) == _forward_marks(job, captured)
    except KeyError:
        return None
    gradients = {f.value: job.gradients[f.value] for f in feeds if f.value in job.gradients}
    return replace(new, gradients=gradients) if is_same else None


def _forward_marks(job: Job, captured: Mapping[Value, object]) -> dict[Op | Value, str]:
    """Mark each op and value by what it is computed from, earlier writes to that included."""
    found: dict[Op | Value, str] = {
        f.value: _mark(f.kind, captured.get(f.value, f.name), str(f.value.spec), f.value.layout)
        for f in job.feeds
    }
    owners = {feed.value: feed.value for feed in job.feeds}
    last_writes: dict[Value, str] = {}
    for op in job.ops:
        names = {v: _mark(found[v], last_writes.get(owners[v])) for v in op.inputs}
        layouts = [value.layout for value in op.outputs]
        found[op] = _mark(op_type(op), arguments_text(op, names), layouts, op.origin.scope.name)
        written = [owners[op.inputs[index]] for index in op.call.written] if op.call else []
        last_writes.update(dict.fromkeys(written, found[op]))
        is_view = op.call is not None and shares_memory(op.call)
        shared = written or ([owners[op.inputs[0]]] if is_view else [])
        for position, value in enumerate(op.outputs):
            found[value] = _mark(found[op], position)
            owners[value] = shared[min(position, len(shared) - 1)] if shared else value
    return found


def _mark(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
