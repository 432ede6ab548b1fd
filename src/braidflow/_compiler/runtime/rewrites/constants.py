"""Compute once what is the same in every step: masks, position tables and the like."""

from __future__ import annotations

from dataclasses import replace

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._tensor.layout.calls import filled, flattened

LARGEST_CONSTANT = 1 << 20
"""In bytes. A constant stays in memory for as long as its plan does."""


def fold_constants(plan: Plan) -> Plan:
    # The caller may write to what a step hands out.
    escaping = {register.root for register in plan.results}
    known: dict[Register, torch.Tensor] = {}
    kept = []
    with (
        torch_internals.real_tensors(),
        torch_internals.no_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        for instruction in plan.instructions:
            foldable = _is_small_and_pure(instruction) and escaping.isdisjoint(instruction.outputs)
            if foldable and all(register in known for register in instruction.inputs):
                known |= _evaluated(instruction, [known[r] for r in instruction.inputs])
            if not instruction.outputs or instruction.outputs[0] not in known:
                kept.append(instruction)
    constants = {r: known[r] for instruction in kept for r in instruction.inputs if r in known}
    return replace(plan, instructions=tuple(kept), constants=constants)


def _is_small_and_pure(instruction: Instruction) -> bool:
    op = instruction.function
    if (
        not isinstance(op, torch_internals.OpOverload)
        or op.namespace != "aten"
        or instruction.has_effect
    ):
        return False
    return all(r.spec and r.spec.nbytes <= LARGEST_CONSTANT for r in instruction.outputs)


def _evaluated(call: Instruction, operands: list[torch.Tensor]) -> dict[Register, torch.Tensor]:
    try:
        result = call.function(*filled(call.args, operands), **filled(call.kwargs, operands))
        return dict(zip(call.outputs, flattened(result), strict=True))
    except (RuntimeError, IndexError, ValueError):
        return {}  # It fails again in the step, which says where in the user's code.
