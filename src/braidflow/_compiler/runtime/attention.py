"""Faster forms of attention on the CPU, in one rank's plan."""

from __future__ import annotations

from dataclasses import replace

import torch

from braidflow._base.sizes import estimate, symbols_in
from braidflow._compiler.ir.plan import Instruction, Operation, Plan, Register, spec_of
from braidflow._compiler.runtime import attention_tiles, kernels, matmul
from braidflow._compiler.runtime.attention_tiles import BACKWARD, FORWARD
from braidflow._compiler.runtime.dataflow import Changes, Dataflow, cast, with_changes
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION

aten = torch.ops.aten

FEWEST_SCORES = 1 << 12
"""For one attention head. With fewer, little of the time goes to the matmuls."""
MOST_WIDENED_KEYS = 511
"""With more, the half-precision kernel takes blocks that are large enough to pay."""

TILED: dict[Operation, Operation] = {
    FORWARD: attention_tiles.tiled_attention,
    BACKWARD: attention_tiles.tiled_attention_backward,
}


def attention_as_matmuls(plan: Plan) -> Plan:
    """Compute short attention from batched matmuls, where oneDNN beats PyTorch's own kernel."""
    flow, changes = Dataflow(plan), Changes()
    for forward in plan.instructions:
        if forward.op is not FORWARD or not _is_short_attention(forward):
            continue
        result, log_sums = forward.outputs
        backwards = flow.readers[log_sums]
        if log_sums in flow.results or any(b.op is not BACKWARD for b in backwards):
            continue
        width, scale = spec_of(forward.inputs[0]).shape[-1], forward.kwargs.get("scale")
        settings = [any(forward.args[4:]), width**-0.5 if scale is None else scale]
        arguments = [*forward.inputs, *settings]
        changes[forward] = [
            Instruction.calling(kernels.matmul_attention, arguments, [result], forward.origin)
        ]
        for each in backwards:
            kernel, arguments = kernels.matmul_attention_backward, [*each.inputs[:4], *settings]
            changes[each] = [Instruction.calling(kernel, arguments, each.outputs, each.origin)]
    return with_changes(plan, changes)


def _is_short_attention(forward: Instruction) -> bool:
    """Long heads, masks, and keys that several heads share, stay with PyTorch."""
    q, k, v, *mask = map(spec_of, forward.inputs)
    if mask or q.dtype != torch.float32 or not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return False
    scores = q.shape[2] * k.shape[2]
    is_short = not symbols_in(scores) and FEWEST_SCORES <= scores <= kernels.MOST_SCORES
    is_large = estimate(q.numel * k.shape[2]) >= matmul.SMALLEST_MATMUL
    return is_short and is_large and matmul.onednn_is_far_ahead()


def widen_attention_backward(plan: Plan) -> Plan:
    """Take short half-precision attention's gradients in float32, which is up to 4 times as fast.

    Not on a CPU with matrix units for half precision.
    """
    changes, masks = Changes(), dict[object, Register]()
    for each in plan.instructions:
        if each.op is not BACKWARD or (keys := spec_of(each.inputs[2])).dtype not in HALF_PRECISION:
            continue
        if estimate(keys.shape[2]) > MOST_WIDENED_KEYS or matmul.has_matrix_units():
            continue
        registers = *each.inputs, *each.outputs
        wide = {r: _widened(r) for r in registers if spec_of(r).dtype in HALF_PRECISION}
        operands = [r for r in dict.fromkeys(each.inputs) if r in wide]
        for mask in wide.keys() & each.inputs[6:]:  # The layers of a section share its copy.
            if (key := (mask, each.origin.section)) in masks:
                operands.remove(mask)
            wide[mask] = masks.setdefault(key, wide[mask])
        inputs = tuple(wide.get(register, register) for register in each.inputs)
        changes[each] = [
            *(cast(r, wide[r], each.origin) for r in operands),
            replace(each, inputs=inputs, outputs=tuple(wide[r] for r in each.outputs)),
            *(cast(wide[r], r, each.origin) for r in each.outputs),
        ]
    return with_changes(plan, changes)


def _widened(register: Register) -> Register:
    spec = spec_of(register)
    return Register(spec.resized(spec.shape)._replace(dtype=torch.float32))


def skip_masked_scores(plan: Plan) -> Plan:
    """Run masked attention on tiles, found once a step for the layers that share a mask."""
    changes, found = Changes(), dict[object, Register]()
    for each in plan.instructions:
        if each.op not in (FORWARD, BACKWARD) or each.kwargs.get("attn_mask") is None:
            continue
        *tensors, mask = each.inputs
        q, k = tensors[:2] if each.op is FORWARD else tensors[1:3]
        length, is_causal_or_drops = spec_of(q).shape[2], any(each.args[len(tensors) :])
        if is_causal_or_drops or (
            not symbols_in(length) and length < attention_tiles.FEWEST_QUERIES
        ):
            continue
        key = mask, each.origin.section, str(spec_of(q).shape), str(spec_of(k).shape)
        changes[each] = steps = []
        if key not in found:
            found[key] = Register()
            finder, operands = attention_tiles.find_tiles, [mask, q, k]
            steps.append(Instruction.calling(finder, operands, [found[key]], each.origin))
        arguments = [found[key], *tensors, mask, each.kwargs.get("scale")]
        steps.append(Instruction.calling(TILED[each.op], arguments, each.outputs, each.origin))
    return with_changes(plan, changes)
