"""Find a large cross entropy, its gradient and the projection before it, and merge their ops."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.dataflow import Dataflow, spec_of
from braidflow._compiler.runtime.kernels import logits_gradient, per_label, projected_loss
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.rules.layers import MEAN, NO_REDUCTION

aten = torch.ops.aten
Changes = dict[Instruction, list[Instruction]]

SMALLEST_BYTES = 1 << 20
"""Fewer logits than these are left to ATen, or to kernel fusion."""
CHUNK_BYTES = {"cpu": 16 << 20, "cuda": 1 << 30}
FEWEST_ROWS = 512
"""Every chunk reads the whole weight again, which takes as long as some 25 rows do."""


@dataclass
class _Loss:
    softmax: Instruction
    forward: Instruction
    backward: Instruction | None = None
    """From the loss to the log-softmax."""
    gradient: Instruction | None = None
    """From there to the logits."""


def merge_cross_entropy(plan: Plan) -> Plan:
    flow, changes = Dataflow(plan), Changes()
    for instruction in plan.instructions:
        if instruction.function is aten._log_softmax.default and (loss := _loss(instruction, flow)):
            changes |= _in_chunks(loss, flow) or _in_place(loss)
    return flow.with_changes(changes)


def _loss(softmax: Instruction, flow: Dataflow) -> _Loss | None:
    """Match a summed or averaged loss without class weights, whose log-softmax is its own."""
    (chances,), spec = softmax.outputs, spec_of(softmax.outputs[0])
    plain = spec.dtype in (torch.float32, torch.float64) and softmax.args[1] in (1, -1)
    if not plain or spec.ndim != 2 or spec.nbytes < SMALLEST_BYTES or chances in flow.results:
        return None
    match [reader.function for reader in flow.readers[chances]]:
        case [aten.nll_loss_forward.default]:
            pass
        case [
            aten.nll_loss_forward.default,
            aten.nll_loss_backward.default,
            aten._log_softmax_backward_data.default,
        ]:
            pass
        case _:
            return None
    loss = _Loss(softmax, *flow.readers[chances])
    _, _, class_weights, reduction, _ = loss.forward.arguments
    if class_weights is not None or reduction == NO_REDUCTION:
        return None
    if loss.gradient is not None:
        source = flow.made_for(loss.gradient.inputs[0], aten.nll_loss_backward.default)
        if source is not loss.backward or loss.gradient.args[3] != spec.dtype:
            return None
    # A section that runs once sees only the last micro-batch's tensors.
    return loss if softmax.origin.is_repeated or not flow.plan.order else None


def _in_place(loss: _Loss) -> Changes:
    if loss.backward is None or loss.gradient is None:
        return {}
    _, chances, target, _, _, ignored, _ = loss.backward.arguments
    scaling, scale = _scale(loss.backward)
    arguments, origin = [chances, target, ignored, scale], loss.gradient.origin
    call = Instruction.calling(logits_gradient, arguments, loss.gradient.outputs, origin)
    return {loss.backward: scaling, loss.gradient: [call]}


def _in_chunks(loss: _Loss, flow: Dataflow) -> Changes:
    """The gradients are taken in the forward pass, and the backward pass only scales them."""
    logits, spec = loss.softmax.inputs[0], spec_of(loss.softmax.outputs[0])
    product = flow.made_for(logits, *matmul.PRODUCTS)
    if product is None or product.kwargs or not flow.run_together(product, loss.forward):
        return {}
    *bias, x, weight = product.inputs
    (count, classes), budget = spec.shape, CHUNK_BYTES.get(spec.device.type, spec.nbytes)
    chunks = math.ceil(count / max(FEWEST_ROWS, budget // (classes * spec.dtype.itemsize)))
    uses = _uses(loss.gradient, product, flow) if loss.gradient else {}
    if chunks == 1 or uses is None or any(spec_of(b).shape != (classes,) for b in bias):
        return {}
    _, target, _, reduction, ignored = loss.forward.arguments
    mean, labels = loss.forward.outputs
    total = Register(mean.spec) if reduction == MEAN else mean
    grads = {name: Register(spec_of(use.outputs[0])) for name, use in uses.items()}
    if "bias" in grads:
        grads["bias"] = Register(TensorSpec.dense([classes], spec.dtype, spec.device))
    arguments = [matmul.library_for(product), math.ceil(count / chunks), tuple(grads)]
    arguments += [x, weight, next(iter(bias), None), target, ignored]
    outputs, origin = [total, labels, *grads.values()], loss.forward.origin
    changes = {loss.forward: [Instruction.calling(projected_loss, arguments, outputs, origin)]}
    if reduction == MEAN:
        changes[loss.forward] += [_call(aten.div.Tensor, [total, labels], mean, loss.forward)]
    if loss.backward is not None:
        changes[loss.backward], scale = _scale(loss.backward)
        for name, use in uses.items():
            (result,) = use.outputs
            shaped = Register(result.spec, grads[name])
            changes[use] = [
                _call(aten.view.default, [grads[name], spec_of(result).shape], shaped, use),
                _call(aten.mul.Tensor, [shaped, scale], result, use),
            ]
    return changes


def _uses(gradient: Instruction, product: Instruction, flow: Dataflow) -> dict[str, Any] | None:
    """Name the readers of the logits' gradient, if all belong to the product's own backward."""
    *_, x, weight = (spec_of(register).shape for register in product.inputs)
    uses, pending = {}, [(gradient.outputs[0], False)]
    while pending:
        register, transposed = pending.pop()
        for use in flow.readers[register]:
            origin = use.origin
            if origin.node is None or origin.node != product.origin.node or origin.is_custom:
                return None
            if use.function is aten.t.default:
                pending.append((use.outputs[0], not transposed))
                continue
            if use.function is aten.mm.default:
                side = "left" if use.inputs[0] is register else "right"
                name = _PRODUCTS.get((side, transposed))
                shape = {"x": x, "weight": weight, "weight.T": weight[::-1]}.get(name or "")
                name = name if shape == spec_of(use.outputs[0]).shape else None
            else:
                summed = use.function is aten.sum.dim_IntList and list(use.args[1]) == [0]
                name = "bias" if summed and not transposed else None
            if name is None or name in uses:
                return None
            uses[name] = use
        if register in flow.results:
            return None
    return uses


_PRODUCTS = {("left", False): "x", ("left", True): "weight.T", ("right", False): "weight"}


def _scale(backward: Instruction) -> tuple[list[Instruction], Register]:
    """Return the factor by which the summed loss counts, after what computes it."""
    grad, _, _, _, reduction, _, labels = backward.arguments
    if reduction != MEAN:
        return [], grad
    scale = Register(grad.spec)
    return [_call(per_label, [grad, labels], scale, backward)], scale


def _call(function: Any, arguments: list[Any], result: Register, old: Instruction) -> Instruction:
    return Instruction.calling(function, arguments, [result], old.origin)
