"""Pipeline schedules as data, and the pass that makes a job follow one.

A section is the ops of one phase and stage, and a task runs it for one micro-batch. A dry run of
the schedule gives one order of all tasks, which every rank follows.
"""

from __future__ import annotations

import heapq
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from braidflow._base.errors import GraphSetupError, JobError
from braidflow._compiler.ir.analysis import ancestors
from braidflow._compiler.ir.job import (
    ONCE_A_STEP,
    Accumulate,
    Cut,
    Job,
    Join,
    Op,
    Order,
    Phase,
    Section,
    Value,
    op_type,
)
from braidflow._compiler.ir.options import Options

_PHASES = ("prepare", "forward", "backward", "weights", "update")


class Task(NamedTuple):
    """One phase of one stage, for one micro-batch."""

    phase: Phase
    """"forward", "backward", or "weights" if the weights' gradients are made apart."""
    stage: int
    micro_batch: int

    def __repr__(self) -> str:
        return f"{self.stage}{self.phase[0].upper()}{self.micro_batch}"


Schedule = list[list[Task]]
"""The tasks of each lane, in order. A lane is a set of ranks that runs one stage, or several."""


def _tasks(phase: Phase, stage: int, count: int) -> list[Task]:
    return [Task(phase, stage, micro_batch) for micro_batch in range(count)]


def _alternating(forward: list[Task], backward: list[Task], ahead: int) -> list[Task]:
    """Run `ahead` forward tasks, and then a forward and a backward one by turns."""
    ahead = min(ahead, len(forward))
    steady = [task for pair in zip(forward[ahead:], backward, strict=False) for task in pair]
    return [*forward[:ahead], *steady, *backward[len(forward) - ahead :]]


def gpipe(placements: Sequence[Hashable], count: int) -> Schedule:
    """F0 F1 F2 F3 B0 B1 B2 B3: every micro-batch's activations are held at once."""
    return [
        _tasks("forward", s, count) + _tasks("backward", s, count) for s in range(len(placements))
    ]


def one_f_one_b(placements: Sequence[Hashable], count: int) -> Schedule:
    """F0 F1 B0 F2 B1 F3 B2 B3: a stage holds one micro-batch for each stage from it on."""
    return [
        _alternating(
            _tasks("forward", s, count), _tasks("backward", s, count), len(placements) - 1 - s
        )
        for s in range(len(placements))
    ]


def zero_bubble(placements: Sequence[Hashable], count: int) -> Schedule:
    """1F1B, in which stage `s` puts off `s` weight gradients to fill its idle time at the end."""
    schedule = []
    for stage, tasks in enumerate(one_f_one_b(placements, count)):
        lane = []
        for task in tasks:
            lane.append(task)
            if task.phase == "backward" and task.micro_batch >= stage:
                lane.append(Task("weights", stage, task.micro_batch - stage))
        schedule.append(lane + _tasks("weights", stage, count)[max(0, count - stage) :])
    return schedule


def interleaved(placements: Sequence[Hashable], count: int) -> Schedule:
    """1F1B for ranks that hold several stages each, which shortens the wait at both ends."""
    lanes = len(set(placements))
    is_dealt_in_turn = all(each == placements[s % lanes] for s, each in enumerate(placements))
    if len(placements) % lanes or not is_dealt_in_turn:
        raise GraphSetupError(
            f"the interleaved schedule needs the {len(placements)} stages dealt in turn to their "
            f"{lanes} placements: give stage s the placement of stage s % {lanes}"
        )
    if count % lanes:
        raise GraphSetupError(
            f"the interleaved schedule on {lanes} placements needs a multiple of {lanes} "
            f"micro-batches, not {count}: change set_gradient_accumulation_steps"
        )

    def in_rounds(phase: Phase, stages: Sequence[int]) -> list[Task]:
        return [
            Task(phase, stage, micro_batch)
            for first in range(0, count, lanes)
            for stage in stages
            for micro_batch in range(first, first + lanes)
        ]

    schedule = []
    for lane in range(lanes):
        stages = range(lane, len(placements), lanes)
        ahead = 2 * (lanes - 1 - lane) + (len(stages) - 1) * lanes
        schedule.append(
            _alternating(in_rounds("forward", stages), in_rounds("backward", stages[::-1]), ahead)
        )
    return schedule


SCHEDULES: dict[str, Callable[[Sequence[Hashable], int], Schedule]] = {
    "1f1b": one_f_one_b,
    "gpipe": gpipe,
    "interleaved": interleaved,
    "zero_bubble": zero_bubble,
}
"""Each takes the placement of every stage, and the number of micro-batches."""


def one_by_one(stages: int, count: int) -> Schedule:
    """No overlap: a micro-batch starts when the one before it has finished."""
    once = [Task("forward", s, 0) for s in range(stages)]
    for s in reversed(range(stages)):
        once += [Task("backward", s, 0), Task("weights", s, 0)]
    return [[task._replace(micro_batch=i) for i in range(count) for task in once]]


def timeline(schedule: Schedule, stages: int, count: int) -> list[tuple[int, Task]]:
    """Check a schedule by a dry run, and return its tasks by starting time.

    Every rank does its share of the tasks in this one order, so none can wait for another
    in a circle.
    """
    listed = sorted(task for lane in schedule for task in lane)
    phases: set[Phase] = {"forward", "backward", *(task.phase for task in listed)}
    if listed != sorted(t for p in phases for s in range(stages) for t in _tasks(p, s, count)):
        raise JobError(f"the schedule {schedule} does not run each task exactly once")
    lengths = {"forward": 1, "backward": 1 if "weights" in phases else 2, "weights": 1}
    ends: dict[Task | None, int] = {None: 0}
    waiting: dict[Task | None, list[tuple[int, int, int]]] = {}
    ready = [(0, lane, 0) for lane, tasks in enumerate(schedule) if tasks]
    started = []
    while ready:
        time, lane, position = entry = heapq.heappop(ready)
        task = schedule[lane][position]
        if (needed := _needs(task, stages)) not in ends:
            waiting.setdefault(needed, []).append(entry)
        elif ends[needed] > time:
            heapq.heappush(ready, (ends[needed], lane, position))
        else:
            started.append((time, task))
            ends[task] = time + lengths[task.phase]
            for resumed in waiting.pop(task, ()):
                heapq.heappush(ready, resumed)
            if position + 1 < len(schedule[lane]):
                heapq.heappush(ready, (ends[task], lane, position + 1))
    if waiting:
        stuck = {schedule[e[1]][e[2]]: needed for needed, found in waiting.items() for e in found}
        raise JobError(f"the schedule deadlocks; each of these tasks waits for another: {stuck}")
    # Micro-batches must keep their order, since each reads the totals and buffers of the last.
    turns = Counter[tuple[Phase, int]]()
    for _, task in started:
        if task.micro_batch != turns[task.phase, task.stage]:
            raise JobError(f"the schedule runs {task} ahead of an earlier micro-batch")
        turns[task.phase, task.stage] += 1
    return started


def _needs(task: Task, stages: int) -> Task | None:
    """Return the task whose results this one reads."""
    if task.phase == "forward":
        return task._replace(stage=task.stage - 1) if task.stage else None
    if task.phase == "weights":
        return task._replace(phase="backward")
    if task.stage == stages - 1:
        return task._replace(phase="forward")
    return task._replace(stage=task.stage + 1)


def sort_sections(job: Job, options: Options) -> Job:
    """Sort the ops by section, and set the job's order from the schedule.

    An op that reads a later section's value joins that section, so any stage ids are correct.
    """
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
    """The sort key of a section. Backward runs through the stages in reverse."""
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
    """Tell whether an op only brings in a value from a later stage."""
    return op.call is None and all(stages.get(v, -1) > op.origin.stage for v in op.inputs)


def _order(ops: list[Op], job: Job, options: Options) -> Order:
    counts = options.sweeps or (options.micro_batches,)
    stages = 1 + max(op.origin.stage for op in ops)
    scopes = (op.origin.scope for op in ops)  # An op may run in another stage than its scope's.
    found = {scope.stage or 0: scope.placement for scope in scopes if scope.placement}
    placements = [found.get(stage) for stage in range(stages)]
    asked = {options.micro_batches: SCHEDULES[options.schedule](placements, options.micro_batches)}
    for count in set(counts) - set(asked):
        try:
            asked[count] = SCHEDULES[options.schedule](placements, count)
        except GraphSetupError:  # An uneven batch may leave a number that the schedule cannot take.
            asked[count] = one_f_one_b(placements, count)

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
    """Name a buffer that, in this order, a micro-batch reads before the last has written it."""
    times = {entry: time for time, entry in enumerate(order)}
    made = {value: op.origin.section for op in ops if op.is_per_micro_batch for value in op.outputs}
    last = max(micro_batch for _, micro_batch in order)
    for op in (op for op in ops if op.origin.is_repeated):
        for target in (value for value in op.inputs if value in job.writes):
            writer, reader = made.get(job.writes[target]), op.origin.section
            if writer and any(times[writer, i] > times[reader, i + 1] for i in range(last)):
                return next(feed.name for feed in job.feeds if feed.value is target)
    return None
