"""Predict a compiled job's time and memory by walking through its step, without running it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.analysis import only_rearranges, shares_memory
from braidflow._compiler.ir.job import Job, Op, Section, Value
from braidflow._compiler.runtime.binding import may_overwrite
from braidflow._compiler.search.costs import (
    Cluster,
    Traffic,
    layout_fraction,
    op_seconds,
    shard_fraction,
    traffic,
    travel,
    update_seconds,
)
from braidflow._tensor.layout.layout import Placement

Instance = tuple[Value, int]
"""A value in one micro-batch."""
_Execution = tuple[Op, int, list[Instance], list[Instance]]
"""An op in one micro-batch, with its inputs and outputs."""


@dataclass(eq=False)
class StageTimeline:
    """The time and memory of the busiest rank of one stage, as the step goes on."""

    placement: Placement | None
    clock: float = 0.0
    held: Counter[str] = field(default_factory=Counter)
    """The bytes in use now, by kind of tensor."""
    total: int = 0
    peak: dict[str, int] = field(default_factory=dict)
    """The bytes of each kind when their sum is greatest."""
    peak_total: int = -1
    curve: list[tuple[float, int]] = field(default_factory=list)
    """The time and the bytes in use after each op."""
    tasks: dict[tuple[Section, int], list[float]] = field(default_factory=dict)
    """When each section of each micro-batch starts and ends."""

    def hold(self, kind: str, size: int) -> None:
        self.held[kind] += size
        self.total += size
        if self.total > self.peak_total:
            self.peak, self.peak_total = dict(self.held), self.total


class Prediction:
    """The predicted time and memory of each stage of a compiled job.

    `slots` says how many tensors the optimizer keeps for each variable, by name.
    """

    def __init__(self, job: Job, slots: Mapping[str, int], cluster: Cluster) -> None:
        self.job, self._cluster = job, cluster
        self._slots = {feed: slots.get(feed.name, 0) for feed in job.feeds}
        self.timelines = list(map(StageTimeline, _stage_placements(job))) or [StageTimeline(None)]
        self._timelines_of = functools.cache(self._find_timelines)
        self._shards = functools.cache(self._find_shards)
        self._first_in_bucket = {
            op.action: op for op in reversed(job.ops) if isinstance(op.action, ir.InBucket)
        }
        self.op_seconds = {op: self._seconds(op) for op in job.ops}
        self._walk()

    @property
    def seconds(self) -> float:
        return max(timeline.clock for timeline in self.timelines)

    @property
    def peak_bytes(self) -> int:
        return max(timeline.peak_total for timeline in self.timelines)

    def traffic(self, op: Op) -> list[Traffic]:
        """Estimate what a conversion, or a bucket of all-reduces, sends for each of its inputs."""
        is_first = not isinstance(op.action, ir.InBucket) or self._first_in_bucket[op.action] is op
        bucketed = isinstance(op.action, (ir.Bucket, ir.InBucket))
        return [
            traffic(old.spec, old.layout, new.layout, self._cluster, bucketed, is_first and not at)
            for at, (old, new) in enumerate(zip(op.inputs, op.outputs, strict=True))
            if new.layout is not None
        ]

    def gather(self, feed: ir.Feed) -> Traffic:
        """Estimate the gather that follows a shared-out update."""
        assert feed.value.layout is not None
        return traffic(feed.value.spec, feed.share, feed.value.layout, self._cluster)

    def travel(self, op: Op, action: ir.Routed) -> Traffic:
        """Estimate the step that counts an op's rows, takes them to their experts, or back."""
        routing, rows = action.routing, (op.outputs if action.step == "collect" else op.inputs)[0]
        size = routing.count * 8 if action.step == "route" else _shard_bytes(rows)
        placement = routing.rows and routing.rows.placement
        lines = [self._cluster.line_along(placement, a) for a in routing.travel_axes if placement]
        return travel(size, lines, self._cluster)

    def _seconds(self, op: Op) -> float:
        cluster, values = self._cluster, (*op.inputs, *op.outputs)
        if (call := op.call) is not None:
            work = 1.0
            layouts = [(value.spec, value.layout) for value in values if value.layout]
            for axis, ranks in enumerate(layouts[0][1].mesh if layouts else ()):
                work *= min(
                    shard_fraction(spec, layout.sbp[axis], ranks) for spec, layout in layouts
                )
            fractions = [layout_fraction(value.spec, value.layout) for value in values]
            return op_seconds(call, fractions, work, cluster)
        if isinstance(op.action, ir.Routed):
            return self.travel(op, op.action).seconds
        if isinstance(op.action, (ir.ToLayout, ir.Bucket)):
            packed = 2 * _shard_bytes(op.inputs[0]) if isinstance(op.action, ir.InBucket) else 0
            return (
                sum(sent.seconds for sent in self.traffic(op)) + packed / cluster.memory_bandwidth
            )
        moved = 3 * _shard_bytes(op.outputs[0]) if isinstance(op.action, ir.Accumulate) else 0
        return cluster.op_seconds + moved / cluster.memory_bandwidth

    def _walk(self) -> None:
        """Go through the step in order, advancing the clocks and allocating and freeing tensors."""
        for feed in self.job.feeds:
            self._hold(feed.value, "variables" if feed.kind == "variable" else "inputs", 1)
            self._hold(feed.updated, "optimizer", self._slots[feed])
        steps = list(self._steps())
        variables = {feed.value for feed in self.job.feeds if feed.kind == "variable"}
        casts = (op for op in self.job.ops if only_rearranges(op) and op.inputs[0] in variables)
        variables |= {op.outputs[0] for op in casts}
        owners, ends = self._lifetimes(steps)
        ready: dict[Instance, float] = {}
        kinds: dict[Instance, str] = {}
        for position, (op, micro_batch, inputs, outputs) in enumerate(steps):
            used = dict.fromkeys(owners[each] for each in (*inputs, *outputs) if each in owners)
            dying = [owner for owner in used if ends[owner] == position]
            if op.call is not None and may_overwrite(op.call.op) and owners.get(inputs[0]) in dying:
                # The result is written over the first operand.
                dying.remove(first := owners[inputs[0]])
                self._hold(first[0], kinds.pop(first), -1)
            for output in outputs:
                if owners.get(output) == output and output not in kinds:
                    kinds[output] = _kind(op, variables)
                    self._hold(output[0], kinds[output], 1)
            start = max((ready.get(instance, 0.0) for instance in inputs), default=0.0)
            ready.update(dict.fromkeys(outputs, self._run(op, micro_batch, start)))
            for owner in dying:
                self._hold(owner[0], kinds.pop(owner), -1)
        # Updates come last, in one op for all stages.
        updated = {v for op in self.job.ops if isinstance(op.action, ir.Update) for v in op.inputs}
        for feed, slots in self._slots.items():
            size, timelines = self._shards(feed.updated)
            for timeline in timelines if slots or feed.value in updated else ():
                timeline.clock += update_seconds(size, slots, self._cluster)
                timeline.clock += self.gather(feed).seconds if feed.share else 0

    def _steps(self) -> Iterator[_Execution]:
        """Yield the ops in the order in which they run, once for each micro-batch."""
        job = self.job
        sections: dict[Section, list[Op]] = {}
        for op in job.ops:
            section: Section = op.origin.section if job.order else ("forward", 0, 0)
            sections.setdefault(section, []).append(op)
        repeated = {v: op.origin for op in job.ops if op.is_per_micro_batch for v in op.outputs}
        last = dict(job.order)

        def instance(value: Value, user: Op, micro_batch: int) -> int:
            if (made := repeated.get(value)) is None:
                return 0
            same_sweep = user.origin.is_repeated and user.origin.sweep == made.sweep
            return micro_batch if same_sweep else last.get(made.section, 0)

        for section, micro_batch in job.order or [(key, 0) for key in sections]:
            for op in sections.get(section, []):
                inputs, outputs = (
                    [(value, instance(value, op, micro_batch)) for value in side]
                    for side in (op.inputs, op.outputs)
                )
                yield op, micro_batch, inputs, outputs

    def _lifetimes(
        self, steps: list[_Execution]
    ) -> tuple[dict[Instance, Instance], dict[Instance, int]]:
        """Return the owner of each value's memory, and the position of each owner's last use.

        Feeds and their views are left out, since they live through the whole step.
        """
        owners: dict[Instance, Instance] = {}
        ends: dict[Instance, int] = {}
        aliasing = {op for op in self.job.ops if self._aliases(op)}
        for position, (op, _, inputs, outputs) in enumerate(steps):
            for index, output in enumerate(outputs):
                at = -1 if isinstance(op.action, ir.Accumulate) else 0
                at = index if isinstance(op.action, ir.Bucket) else at
                source = inputs[at] if inputs else None
                if op not in aliasing:
                    owners[output] = output
                elif source in owners:
                    owners[output] = owners[source]
            ends.update({owners[i]: position for i in (*inputs, *outputs) if i in owners})
        kept = [(value, 0) for value in self.job.results]
        return owners, ends | {owners[i]: len(steps) for i in kept if i in owners}

    def _aliases(self, op: Op) -> bool:
        if isinstance(op.action, ir.ToLayout):
            return not self.op_seconds[op]
        if op.call is not None:
            return shares_memory(op.call)
        if isinstance(op.action, ir.Accumulate):
            return len(op.inputs) > 1
        return isinstance(op.action, (ir.Bucket, ir.Cut, ir.ToLocal))

    def _run(self, op: Op, micro_batch: int, earliest: float) -> float:
        """Advance the clocks of the stages that run an op, and return when it ends."""
        first, end = next(iter(op.outputs or op.inputs), None), earliest
        for timeline in self._shards(first)[1] if first else ():
            start = max(timeline.clock, earliest)
            end = timeline.clock = start + self.op_seconds[op]
            timeline.curve.append((end, timeline.total))
            if (first and first.layout) or len(self.timelines) == 1:
                timeline.tasks.setdefault((op.origin.section, micro_batch), [start, end])[1] = end
        return end

    def _hold(self, value: Value, kind: str, copies: int) -> None:
        size, timelines = self._shards(value)
        for timeline in timelines:
            timeline.hold(kind, copies * size)

    def _find_shards(self, value: Value) -> tuple[int, list[StageTimeline]]:
        return _shard_bytes(value), self._timelines_of(value.layout and value.layout.placement)

    def _find_timelines(self, placement: Placement | None) -> list[StageTimeline]:
        return [
            timeline
            for timeline in self.timelines
            if not (placement and timeline.placement)
            or timeline.placement._members[0] in placement._coordinates
        ]


def _stage_placements(job: Job) -> list[Placement]:
    """Return the placements that compute, without those that contain another."""
    values = (v for op in job.ops if op.call is not None for v in op.outputs)
    found = {v.layout.placement: None for v in values if v.layout}
    members = {placement: set(placement._members) for placement in found}
    least = [p for p in found if not any(other < members[p] for other in members.values())]
    return sorted(least, key=lambda placement: placement._members)


def _shard_bytes(value: Value) -> int:
    return round(value.spec.nbytes * layout_fraction(value.spec, value.layout))


def _kind(op: Op, variables: set[Value]) -> str:
    """Name the kind of tensor that an op produces, for the memory table."""
    if isinstance(op.action, ir.ToLayout) and op.inputs[0] in variables:
        return "gathered"
    return "activations" if op.origin.phase in ("prepare", "forward") else "gradients"
