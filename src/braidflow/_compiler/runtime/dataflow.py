"""Who makes and who reads each register of a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from braidflow._compiler.ir.plan import Instruction, Plan, Register, needed
from braidflow._tensor.layout.calls import TensorSpec


class Dataflow:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.makers = {register: each for each in plan.instructions for register in each.outputs}
        self.results = set(plan.results)
        self.readers: dict[Register, list[Instruction]] = defaultdict(list)
        for instruction in plan.instructions:
            for register in instruction.inputs:
                self.readers[register].append(instruction)

    def made_for(self, register: Register, *functions: Any) -> Instruction | None:
        """Return the maker of a register that is read just once, if it calls one of these."""
        maker = self.makers.get(register)
        private = len(self.readers[register]) == 1 and register not in self.results
        return maker if private and maker is not None and maker.function in functions else None

    def run_together(self, first: Instruction, second: Instruction) -> bool:
        return not self.plan.order or first.origin.section == second.origin.section

    def with_changes(self, changes: Mapping[Instruction, Sequence[Instruction]]) -> Plan:
        """Return the plan with others in place of some instructions, less what is then unread."""
        if not changes:
            return self.plan
        instructions = [new for old in self.plan.instructions for new in changes.get(old, [old])]
        return replace(self.plan, instructions=needed(instructions, self.results))


def spec_of(register: Register) -> TensorSpec:
    assert register.spec is not None
    return register.spec
