"""Read a tensor itself in place of reshapes that lead back to its shape."""

from __future__ import annotations

from dataclasses import replace

from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime.dataflow import Dataflow, spec_of


def drop_reshapes(plan: Plan) -> Plan:
    sources: dict[Register, Register] = {}
    same: dict[Register, Register] = {}
    changes: dict[Instruction, list[Instruction]] = {}
    # Once the schedule is unrolled, these mean one tensor in a micro-batch and another after it.
    varying = {*plan.carried, *plan.totals}
    for instruction in plan.instructions:
        inputs = tuple(same.get(register, register) for register in instruction.inputs)
        if instruction.function in RESHAPES and inputs[0].spec and inputs[0] not in varying:
            (result,), source = instruction.outputs, sources.get(inputs[0], inputs[0])
            sources[result], inputs = source, (source,)
            if spec_of(source).shape == spec_of(result).shape:
                same[result] = source
        if inputs != instruction.inputs:
            changes[instruction] = [replace(instruction, inputs=inputs)]
    return Dataflow(plan).with_changes(changes)
