"""Pack weights that never change, as a served model's, into the blocks that oneDNN reads.

Every product otherwise does this anew, which for a few rows costs a third of its time.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from braidflow._base import torch_internals
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.dataflow import Dataflow, spec_of

ROWS = range(4, 257)
"""With fewer, reading the weight is all that counts. With more, packing it hardly does."""
MOST_BYTES = 1 << 30
"""For one plan. A packed weight is a second copy, which the plans for all batch sizes share."""
_packed = WeakTensorKeyDictionary()


def pack_weights(plan: Plan, frozen: Mapping[Register, Tensor]) -> Plan:
    if not frozen or not matmul.may_use_onednn():
        return plan
    flow, changes, constants, room = Dataflow(plan), {}, dict(plan.constants), MOST_BYTES
    for product in plan.instructions:
        if product.function not in matmul.PRODUCTS or not matmul.is_large_on_cpu(product):
            continue
        *bias, x, weight = product.inputs
        maker = flow.makers.get(weight)
        is_linear = maker is not None and maker.function is torch.ops.aten.t.default
        stored = frozen.get(maker.inputs[0] if maker and is_linear else weight)
        if stored is None or spec_of(x).shape[0] not in ROWS or (room := room - stored.nbytes) < 0:
            continue
        constants[packed := Register()] = _packed_form(stored, is_linear)
        arguments = [x, packed, next(iter(bias), None)]
        changes[product] = [
            Instruction.calling(matmul.onednn_linear, arguments, product.outputs, product.origin)
        ]
    return replace(flow.with_changes(changes), constants=constants)


def _packed_form(weight: Tensor, is_linear: bool) -> Tensor:
    forms = _packed.setdefault(weight, {})
    if is_linear not in forms:
        with torch_internals.real_tensors():
            forms[is_linear] = torch_internals.onednn_packed(
                (weight if is_linear else weight.t()).detach()
            )
    return forms[is_linear]
