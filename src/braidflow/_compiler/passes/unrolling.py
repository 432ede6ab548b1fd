"""Run a plan's sections by its schedule. Each section's code exists once, however often it runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from braidflow._compiler.ir.job import ONCE_A_STEP, Origin, Section
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._tensor.layout.calls import Operand


def unroll(plan: Plan, function_of: Callable[[Plan], Callable[..., Any]]) -> Plan:
    """Return a plan whose instructions call the functions made of the sections' plans."""
    sections = _sections(plan)
    functions = {key: function_of(section) for key, section in sections.items()}
    registers = _Registers(plan, sections)
    instructions = []
    for key, micro_batch in plan.order:
        if (section := sections.get(key)) is None:
            continue
        origin, box = section.instructions[0].origin, Register()
        sources = [registers.source(register, key, micro_batch) for register in section.feeds]
        outputs = tuple(registers.made(register, key, micro_batch) for register in section.outputs)
        # The section empties the box, so that it can free each operand at its last use.
        instructions.append(_boxing(sources, box, origin))
        returns = [*map(Operand, range(len(outputs)))]
        instructions.append(
            Instruction(functions[key], (Operand(0),), (box,), outputs, origin, returns=returns)
        )
    results = tuple(r and registers.source(r, ("update", 0, 0), 0) for r in plan.outputs)
    return replace(plan, instructions=tuple(instructions), outputs=results)


def _sections(plan: Plan) -> dict[Section, Plan]:
    grouped: dict[Section, list[Instruction]] = defaultdict(list)
    for instruction in plan.instructions:
        grouped[instruction.origin.section].append(instruction)
    made = {key: [r for i in found for r in i.outputs] for key, found in grouped.items()}
    feeds = {}
    for key, found in grouped.items():
        own = set(made[key])
        feeds[key] = tuple(dict.fromkeys(r for i in found for r in i.inputs if r not in own))
    shared = {*plan.outputs, *plan.carried.values(), *plan.totals.values()}
    shared.update(register for registers in feeds.values() for register in registers)
    return {
        key: Plan(plan.name, feeds[key], tuple(found), tuple(r for r in made[key] if r in shared))
        for key, found in grouped.items()
    }


class _Registers:
    """A register of a repeated section stands for one register in each micro-batch."""

    def __init__(self, plan: Plan, sections: dict[Section, Plan]) -> None:
        self._plan, self._fed = plan, set(plan.feeds)
        self._last = dict(plan.order)
        self._repeated = {
            r: key for key, s in sections.items() if key[0] not in ONCE_A_STEP for r in s.outputs
        }
        self._copies: dict[tuple[Register, int], Register] = defaultdict(Register)

    def made(self, register: Any, section: Section, micro_batch: int) -> Register:
        return register if section[0] in ONCE_A_STEP else self._copies[register, micro_batch]

    def source(self, register: Register, section: Section, micro_batch: int) -> Any:
        """Return the register, or the constant, that a section reads."""
        plan = self._plan
        if register is plan.micro_batch:
            return micro_batch
        is_once = section[0] in ONCE_A_STEP
        if register in plan.totals:
            register, is_once = plan.totals[register], True
        elif register in plan.carried and not is_once:
            if not micro_batch:
                return register if register in self._fed else None
            register, micro_batch = plan.carried[register], micro_batch - 1
        if (maker := self._repeated.get(register)) is None:
            return register
        # Outside its own sweep, a register holds what the last micro-batch left.
        is_later = is_once or maker[2] != section[2]
        return self._copies[register, self._last[maker] if is_later else micro_batch]


def _boxing(sources: list[Any], box: Register, origin: Origin) -> Instruction:
    inputs = tuple(dict.fromkeys(source for source in sources if isinstance(source, Register)))
    operands = {register: Operand(index) for index, register in enumerate(inputs)}
    items = tuple(operands.get(source, source) for source in sources)
    return Instruction(list, (items,), inputs, (box,), origin)
