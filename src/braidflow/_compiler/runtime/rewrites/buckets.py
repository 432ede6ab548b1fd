"""Keep small buckets from step to step: making one and its parts takes longer than filling it."""

from __future__ import annotations

from dataclasses import replace

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.plan import Plan, Register
from braidflow._compiler.runtime.rewrites.constants import LARGEST_CONSTANT
from braidflow._tensor.comm.groups import BucketLayout


def keep_small_buckets(plan: Plan) -> Plan:
    kept: dict[Register, torch.Tensor] = {}
    instructions = []
    with torch_internals.real_tensors(), torch.inference_mode(False):
        for each in plan.instructions:
            layout = getattr(each.function, "__self__", None)
            # Several micro-batches may each have one in use.
            once = not (plan.order and each.origin.is_repeated)
            allocates = isinstance(layout, BucketLayout) and each.function == layout.allocate
            if once and allocates and layout and layout.nbytes <= LARGEST_CONSTANT:
                kept[each.outputs[0]] = layout.allocate().zero_()
            elif each.function is torch.as_strided and each.inputs[0] in kept:
                kept[each.outputs[0]] = kept[each.inputs[0]].as_strided(*each.args[1:])
            else:
                instructions.append(each)
    return replace(plan, instructions=tuple(instructions), constants={**plan.constants, **kept})
