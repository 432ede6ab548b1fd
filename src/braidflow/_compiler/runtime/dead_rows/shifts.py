"""Take a loss on `logits[:, :-1]` on all logits, with no label for the positions that were cut.

Then the loss has the same rows as the model.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.job import Origin
from braidflow._compiler.ir.plan import Instruction, Plan, Register, spec_of
from braidflow._compiler.runtime.dataflow import Changes, Dataflow, with_changes
from braidflow._compiler.runtime.dead_rows.live import LOSS, LOSS_BACKWARD, call_of
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.rules.layers import NO_REDUCTION

aten = torch.ops.aten
_SLICE, _SLICE_BACKWARD = aten.slice.Tensor, aten.slice_backward.default
_VIEW, _CAST = aten.view.default, aten._to_copy.default
_RESHAPES = (_VIEW, aten._unsafe_view.default, aten.reshape.default, aten.clone.default)
_SOFTMAXES = (aten._log_softmax.default, aten._log_softmax_backward_data.default)


def losses_on_all_positions(plan: Plan) -> Plan:
    cuts = [each for each in plan.instructions if each.op is _SLICE and _cut_at(each) is not None]
    if not cuts:
        return plan
    flow, changes = Dataflow(plan), Changes()
    for cut in cuts:
        if chain := _chain(cut, flow):
            changes |= _uncut(cut, chain)
    return with_changes(plan, changes)


def _cut_at(instruction: Instruction) -> int | None:
    """Return the first position that a slice of sequences takes, or that its gradient fills."""
    if (call := call_of(instruction)) is None or call.inputs[0].ndim != 3:
        return None
    start = call["start"] or 0
    is_plain = call["dim"] in (1, -2) and call["step"] == 1 and type(start) is int and start >= 0
    return start if is_plain else None


def _chain(cut: Instruction, flow: Dataflow) -> list[Instruction]:
    """Return all that follows from a slice, if that is only a loss and its gradient."""
    whole, part = spec_of(cut.inputs[0]).shape, spec_of(cut.outputs[0]).shape
    shapes = part, (part[0] * part[1], part[2])
    registers, chain = list(cut.outputs), dict[Instruction, None]()
    for register in registers:
        if register in flow.results or not any(
            surely_equal(spec_of(register).shape, s) for s in shapes
        ):
            return []
        for each in (reader for reader in flow.readers[register] if reader not in chain):
            if (call := call_of(each)) is None:
                return []
            if each.op in (LOSS, LOSS_BACKWARD):
                fits = call["reduction"] != NO_REDUCTION and call.spec("target").dtype.is_signed
            elif each.op is _SLICE_BACKWARD:
                fits = _cut_at(each) == _cut_at(cut) and surely_equal(call.outputs[0].shape, whole)
            elif each.op in _SOFTMAXES:
                fits = call["dim"] in (-1, call.inputs[0].ndim - 1)
            else:
                fits = each.op in (*_RESHAPES, _CAST)
            if not fits:
                return []
            chain[each] = None
            registers += () if each.op in (LOSS, _SLICE_BACKWARD) else each.outputs
    softmaxes = (each for each in chain if each.op in _SOFTMAXES)
    is_closed = all(register in registers for each in softmaxes for register in each.inputs)
    return list(chain) if is_closed and any(each.op is LOSS for each in chain) else []


def _uncut(cut: Instruction, chain: list[Instruction]) -> Changes:
    count, length, classes = spec_of(cut.inputs[0]).shape
    start, kept = _cut_at(cut) or 0, spec_of(cut.outputs[0]).shape[1]
    new, changes = {cut.outputs[0]: cut.inputs[0]}, Changes()
    for each in chain:
        for register in () if each.op in (LOSS, _SLICE_BACKWARD) else each.outputs:
            spec = spec_of(register)
            shape = (count, length, classes) if spec.ndim == 3 else (count * length, classes)
            owner = new[each.inputs[0]] if each.op in _RESHAPES else None
            new[register] = Register(TensorSpec.dense(shape, spec.dtype, spec.device), owner)
    for each in chain:
        changes[each] = []
        if each.op in (LOSS, LOSS_BACKWARD):
            target, _, _, ignored = each.arguments[1 + (each.op is LOSS_BACKWARD) :][:4]
            if target not in new:
                margins = [start, length - start - kept]
                changes[each] += _padded(target, (count, kept), margins, ignored, each.origin)
                new[target] = changes[each][-1].outputs[0]
        inputs, outputs = (tuple(new.get(r, r) for r in rs) for rs in (each.inputs, each.outputs))
        if each.op in (*_RESHAPES, _SLICE_BACKWARD):
            arguments = [inputs[0], list(spec_of(outputs[0]).shape)]
            changes[each] += [Instruction.calling(_VIEW, arguments, outputs, each.origin)]
        else:
            changes[each] += [replace(each, inputs=inputs, outputs=outputs)]
    return changes


def _padded(
    target: Register, shape: tuple[int, int], margins: list[int], ignored: int, origin: Origin
) -> list[Instruction]:
    spec, (count, length) = spec_of(target), (shape[0], shape[1] + sum(margins))
    grid = Register(TensorSpec.dense(shape, spec.dtype, spec.device), target)
    padded = Register(TensorSpec.dense([count, length], spec.dtype, spec.device))
    flat = Register(TensorSpec.dense([count * length], spec.dtype, spec.device), padded)
    return [
        Instruction.calling(_VIEW, [target, list(shape)], [grid], origin),
        Instruction.calling(
            aten.constant_pad_nd.default, [grid, margins, ignored], [padded], origin
        ),
        Instruction.calling(_VIEW, [padded, [count * length]], [flat], origin),
    ]
