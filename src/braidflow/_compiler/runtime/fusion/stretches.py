"""Cut a plan into stretches, and put one call in the place of each.

A stretch ends at a collective, at a large matrix product, and at whatever else is not fusable. So
repeated layers make equal stretches, which are compiled once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from braidflow._compiler.ir.job import Job, Update
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.passes import plan_calls
from braidflow._compiler.runtime.fusion import inductor
from braidflow._compiler.runtime.fusion.fusable import is_fusable, is_view
from braidflow._compiler.runtime.fusion.kernels import Stretch
from braidflow._compiler.runtime.fusion.progress import Progress
from braidflow._compiler.runtime.fusion.updates import RULES
from braidflow._tensor.layout.calls import Operand

LONGEST_STRETCH = 256
"""Inductor's time grows faster than the number of ops."""


def fuser(job: Job) -> Callable[[Plan], Plan] | None:
    """Return the function that fuses a job's plan, or each of its sections, if any can be."""
    if not inductor.is_usable():
        return None
    updates = [op.action for op in job.ops if isinstance(op.action, Update)]
    numbers = frozenset(update.number for update in updates if update.algorithm in RULES)
    return functools.partial(_fuse, fusable_updates=numbers, progress=Progress(job.name))


def _fuse(plan: Plan, fusable_updates: frozenset[int], progress: Progress) -> Plan:
    views = {r: each for each in plan.instructions if is_view(each) for r in each.outputs}
    computing = [each for each in plan.instructions if not is_view(each)]
    runs = [
        _with_views(run, views, set())
        for run in _runs(computing, lambda each: is_fusable(each, fusable_updates))
    ]
    # A view costs nothing inside a kernel, so each run has its own. None is ever handed out.
    ending = _views_for(filter(None, plan.outputs), views, set())
    wanted = {*plan.outputs, *(register for each in ending for register in each.inputs)}
    parts: list[Instruction | Plan] = []
    for run in reversed(runs):
        own = [each for each in run if not is_view(each)]
        made = {register for each in run for register in each.outputs}
        feeds = tuple(dict.fromkeys(r for each in run for r in each.inputs if r not in made))
        if len(own) > 1 or _is_fused_update(own[0], fusable_updates):
            results = tuple(r for each in own for r in each.outputs if r in wanted)
            parts.append(Plan(plan.name, feeds, tuple(run), results))
        else:
            parts += own
        wanted.update(feeds)
    placed: set[Instruction] = set()
    calls = [_call(part, progress) if isinstance(part, Plan) else part for part in reversed(parts)]
    instructions = _with_views(calls, views, placed)
    instructions += _views_for(filter(None, plan.outputs), views, placed)
    return replace(plan, instructions=tuple(instructions))


def _runs(
    instructions: list[Instruction], fusable: Callable[[Instruction], bool]
) -> list[list[Instruction]]:
    runs: list[list[Instruction]] = [[]]
    for instruction in instructions:
        if fusable(instruction):
            if len(runs[-1]) == LONGEST_STRETCH:
                runs.append([])
            runs[-1].append(instruction)
        elif _only_makes_room(instruction):
            runs.insert(-1, [instruction])
        else:
            runs += [[instruction], []]
    return list(filter(None, runs))


def _only_makes_room(instruction: Instruction) -> bool:
    """A bucket and its parts can be made ahead of the stretch that fills them."""
    free = not instruction.inputs or instruction.function is torch.as_strided
    return free and not instruction.has_effect


def _is_fused_update(instruction: Instruction, fusable_updates: frozenset[int]) -> bool:
    return instruction.function is plan_calls.update and is_fusable(instruction, fusable_updates)


def _with_views(
    instructions: Iterable[Instruction],
    views: dict[Register, Instruction],
    placed: set[Instruction],
) -> list[Instruction]:
    return [new for old in instructions for new in (*_views_for(old.inputs, views, placed), old)]


def _views_for(
    registers: Iterable[Register], views: dict[Register, Instruction], placed: set[Instruction]
) -> list[Instruction]:
    """Return the views that lead to the registers and are not yet placed, and note them as such."""
    found = []
    for register in registers:
        if (view := views.get(register)) is not None and view not in placed:
            placed.add(view)
            found += [*_views_for(view.inputs, views, placed), view]
    return found


def _call(part: Plan, progress: Progress) -> Instruction:
    last = part.instructions[-1]
    outputs = tuple(filter(None, part.outputs))
    call = Instruction.calling(Stretch(part, progress), part.feeds, outputs, last.origin, True)
    return replace(call, returns=[*map(Operand, range(len(outputs)))])
