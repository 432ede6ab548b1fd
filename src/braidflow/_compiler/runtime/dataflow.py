"""What the rewrites of a plan share: dataflow queries, and replacing instructions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from braidflow._compiler.ir.job import Origin
from braidflow._compiler.ir.plan import Instruction, Operation, Plan, Register, needed, spec_of

Changes = dict[Instruction, list[Instruction]]
"""What takes the place of each instruction that a rewrite changes."""


class Dataflow:
    """Which instruction computes each register of a plan, and which ones read it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.results = plan, set(plan.results)
        self.producers = {register: each for each in plan.instructions for register in each.outputs}
        self.readers: dict[Register, list[Instruction]] = defaultdict(list)
        for instruction in plan.instructions:
            for register in instruction.inputs:
                self.readers[register].append(instruction)

    def private_producer(self, register: Register, *ops: Operation) -> Instruction | None:
        """Return the producer of a register that is read just once, if it is one of these ops."""
        producer = self.producers.get(register)
        is_private = len(self.readers[register]) == 1 and register not in self.results
        return producer if is_private and producer is not None and producer.op in ops else None

    def only_reader(self, register: Register, *ops: Operation) -> Instruction | None:
        """Return the reader of a register that is read just once, if it is one of these ops."""
        readers = self.readers[register]
        is_private = len(readers) == 1 and register not in self.results
        return readers[0] if is_private and readers[0].op in ops else None

    def in_one_section(self, first: Instruction, second: Instruction) -> bool:
        return not self.plan.order or first.origin.section == second.origin.section


def cast(source: Register, result: Register, origin: Origin) -> Instruction:
    call = Instruction.calling(torch.ops.aten._to_copy.default, [source], [result], origin)
    return replace(call, kwargs={"dtype": spec_of(result).dtype})


def with_changes(plan: Plan, changes: Mapping[Instruction, Sequence[Instruction]]) -> Plan:
    """Replace some instructions, and drop those that nothing needs any more."""
    if not changes:
        return plan
    instructions = [new for old in plan.instructions for new in changes.get(old, [old])]
    return replace(plan, instructions=needed(instructions, plan.results))
