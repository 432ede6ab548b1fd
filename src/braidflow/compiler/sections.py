"""Sort a job into sections: the ops of one phase and stage, which a schedule runs as one task."""

from __future__ import annotations

import warnings
from dataclasses import replace

from braidflow.compiler.options import Options
from braidflow.compiler.schedules import SCHEDULES, one_by_one, timeline
from braidflow.errors import GraphSetupError
from braidflow.job.flow import ancestors
from braidflow.job.ir import Job, Op, Order, Section, Value

_PHASES = ("prepare", "count", "forward", "backward", "weights", "update")


def sort_sections(job: Job, options: Options) -> Job:
    """An op that needs a later section joins it, so any stage ids give the right numbers."""
    if options.micro_batches == 1:
        return job
    ops: list[Op] = []
    made: dict[Value, Section] = {}
    for op in job.ops:
        sections = [op.origin.section, *(made[value] for value in op.inputs if value in made)]
        section = max(sections, key=_position)
        made.update(dict.fromkeys(op.outputs, section))
        ops.append(replace(op, origin=replace(op.origin, phase=section[0], stage=section[1])))
    if options.schedule == "zero_bubble":
        ops = _with_weight_gradients_apart(ops, job)
    ops.sort(key=lambda op: _position(op.origin.section))
    return replace(job, ops=tuple(ops), order=_order(ops, job, options))


def _position(section: Section) -> tuple[int, int]:
    phase, stage = section
    return _PHASES.index(phase), -stage if phase in ("backward", "weights") else stage


def _with_weight_gradients_apart(ops: list[Op], job: Job) -> list[Op]:
    """Put off the part of backward that no earlier stage waits for."""
    stages = {value: op.origin.stage for op in ops for value in op.outputs}
    urgent = [*job.writes.values()]
    for op in ops:
        if op.origin.phase == "backward":
            urgent += [value for value in op.inputs if stages.get(value, -1) > op.origin.stage]
    needed = ancestors(ops, urgent)
    return [
        replace(op, origin=op.origin.during("weights"))
        # A transfer that is put off would hold up its sender.
        if op.origin.phase == "backward" and op not in needed and not _receives(op, stages)
        else op
        for op in ops
    ]


def _receives(op: Op, stages: dict[Value, int]) -> bool:
    return op.call is None and all(stages.get(v, -1) > op.origin.stage for v in op.inputs)


def _order(ops: list[Op], job: Job, options: Options) -> Order:
    count, stages = options.micro_batches, 1 + max(op.origin.stage for op in ops)
    homes = {op.origin.stage: op.origin.scope.placement for op in ops if op.origin.scope.placement}
    asked = SCHEDULES[options.schedule]([homes.get(stage) for stage in range(stages)], count)
    for schedule in (asked, one_by_one(stages, count)):
        order: Order = (
            (("prepare", 0), 0),
            *((("count", 0), micro_batch) for micro_batch in range(count)),
            *(((t.phase, t.stage), t.micro_batch) for _, t in timeline(schedule, stages, count)),
            (("update", 0), 0),
        )
        if (name := _read_too_early(order, ops, job)) is None:
            return order
        problem = f"a micro-batch reads {name} before the one ahead of it has written it"
        if schedule is asked:
            warnings.warn(f"{job.name} runs its micro-batches one by one: {problem}", stacklevel=2)
    raise GraphSetupError(f"{job.name} cannot count its labels first: {problem}")


def _read_too_early(order: Order, ops: list[Op], job: Job) -> str | None:
    times = {entry: time for time, entry in enumerate(order)}
    made = {value: op.origin.section for op in ops for value in op.outputs}
    last = max(micro_batch for _, micro_batch in order)
    for op in ops:
        for target in op.inputs:
            writer, reader = made.get(job.writes.get(target, target)), op.origin.section
            if (
                target not in job.writes
                or (writer, last) not in times
                or (reader, last) not in times
            ):
                continue
            assert writer is not None
            if any(times[writer, i] > times[reader, i + 1] for i in range(last)):
                return next(feed.name for feed in job.feeds if feed.value is target)
    return None
