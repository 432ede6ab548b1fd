"""Sort a job into sections: the ops of one phase and stage, which a schedule runs as one task."""

from __future__ import annotations

import warnings
from dataclasses import replace

from braidflow._base.errors import GraphSetupError, JobError
from braidflow._compiler.ir.flow import ancestors
from braidflow._compiler.ir.job import (
    ONCE_A_STEP,
    Accumulate,
    Cut,
    Job,
    Join,
    Op,
    Order,
    Section,
    Value,
)
from braidflow._compiler.ir.options import Options
from braidflow._compiler.ir.text import op_type
from braidflow._compiler.passes.schedules import (
    SCHEDULES,
    Schedule,
    one_by_one,
    one_f_one_b,
    timeline,
)

_PHASES = ("prepare", "forward", "backward", "weights", "update")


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
        phase, stage, sweep = section
        leaves_its_loop = phase in ONCE_A_STEP or sweep != op.origin.sweep
        if leaves_its_loop and isinstance(op.action, (Cut, Join, Accumulate)):
            raise JobError(f"{op_type(op)} in sweep {op.origin.sweep} needs a later sweep's value")
        ops.append(replace(op, origin=replace(op.origin, phase=phase, stage=stage, sweep=sweep)))
    if options.schedule == "zero_bubble":
        ops = _with_weight_gradients_apart(ops, job)
    ops.sort(key=lambda op: _position(op.origin.section))
    return replace(job, ops=tuple(ops), order=_order(ops, job, options))


def _position(section: Section) -> tuple[bool, int, int, int]:
    phase, stage, sweep = section
    stage = -stage if phase in ("backward", "weights") else stage
    return phase == "update", sweep, _PHASES.index(phase), stage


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
    counts, stages = (
        options.sweeps or (options.micro_batches,),
        1 + max(op.origin.stage for op in ops),
    )
    found = {op.origin.stage: op.origin.scope.placement for op in ops if op.origin.scope.placement}
    homes = [found.get(stage) for stage in range(stages)]
    asked = {options.micro_batches: SCHEDULES[options.schedule](homes, options.micro_batches)}
    for count in set(counts) - set(asked):
        try:
            asked[count] = SCHEDULES[options.schedule](homes, count)
        except GraphSetupError:  # An uneven batch may leave a number that the schedule cannot take.
            asked[count] = one_f_one_b(homes, count)

    def following(schedules: list[Schedule]) -> Order:
        order: list[tuple[Section, int]] = []
        for sweep, (schedule, count) in enumerate(zip(schedules, counts, strict=True)):
            tasks = (task for _, task in timeline(schedule, stages, count))
            order.append((("prepare", 0, sweep), 0))
            order += [((task.phase, task.stage, sweep), task.micro_batch) for task in tasks]
        return (*order, (("update", 0, 0), 0))

    order = following([asked[count] for count in counts])
    if (name := _read_too_early(order, ops, job)) is None:
        return order
    problem = f"a micro-batch reads {name} before the one ahead of it has written it"
    warnings.warn(f"{job.name} runs its micro-batches one by one: {problem}", stacklevel=2)
    return following([one_by_one(stages, count) for count in counts])


def _read_too_early(order: Order, ops: list[Op], job: Job) -> str | None:
    """Return a buffer that passes from micro-batch to micro-batch, and that the order breaks."""
    times = {entry: time for time, entry in enumerate(order)}
    made = {value: op.origin.section for op in ops if op.is_per_micro_batch for value in op.outputs}
    last = max(micro_batch for _, micro_batch in order)
    for op in (op for op in ops if op.origin.is_repeated):
        for target in (value for value in op.inputs if value in job.writes):
            writer, reader = made.get(job.writes[target]), op.origin.section
            if writer and any(times[writer, i] > times[reader, i + 1] for i in range(last)):
                return next(feed.name for feed in job.feeds if feed.value is target)
    return None
