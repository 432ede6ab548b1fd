"""Merge a large cross entropy with its gradient and its projection, in one rank's plan."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from braidflow._base.sizes import estimate, symbols_in
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.plan import Instruction, Plan, Register, spec_of
from braidflow._compiler.runtime import kernels, matmul
from braidflow._compiler.runtime.dataflow import Changes, Dataflow, cast, with_changes
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.rules.layers import MEAN, NO_REDUCTION

aten = torch.ops.aten

SMALLEST_LOGITS_BYTES = 1 << 20
"""A smaller cross entropy is left to ATen, or to kernel fusion."""
CHUNK_BYTES = {"cpu": 16 << 20, "cuda": 1 << 30}
"""The size of the logits that a cross entropy holds at a time."""
FEWEST_CHUNK_ROWS = 512
"""Every chunk reads the whole weight again, which takes as long as some 25 rows do."""
_FEWEST_NARROW_ROWS = 256
"""For a narrow layer, whose weight is quick to read again."""

_CAST = aten._to_copy.default
_RELABELLING = (*RESHAPES, aten.reshape.default, _CAST)  # A shard is viewed by `reshape`.
# Which gradient a matmul gives, by the side on which it takes the logits' gradient, and by whether
# that is transposed.
_GRADIENT_NAMES = {("left", False): "x", ("left", True): "weight.T", ("right", False): "weight"}


def merge_cross_entropy(plan: Plan) -> Plan:
    """Save the memory of a large cross entropy, by merging it with its gradient and projection."""
    flow, changes = Dataflow(plan), Changes()
    for instruction in plan.instructions:
        if instruction.op is aten._log_softmax.default and (loss := _match_loss(instruction, flow)):
            changes |= _loss_in_chunks(loss, flow) or _gradient_in_place(loss)
    return with_changes(plan, changes)


@dataclass
class _Loss:
    """The instructions of one cross entropy."""

    softmax: Instruction
    forward: Instruction
    backward: Instruction | None = None
    """Takes the gradient from the loss to the log-softmax."""
    softmax_backward: Instruction | None = None


def _match_loss(softmax: Instruction, flow: Dataflow) -> _Loss | None:
    """Match a summed or averaged loss without class weights, whose log-softmax is its own."""
    (log_probs,), spec = softmax.outputs, spec_of(softmax.outputs[0])
    is_plain = spec.dtype in (torch.float32, torch.float64) and softmax.args[1] in (1, -1)
    if not is_plain or spec.ndim != 2 or estimate(spec.nbytes) < SMALLEST_LOGITS_BYTES:
        return None
    readers, forward = flow.readers[log_probs], aten.nll_loss_forward.default
    trained = [forward, aten.nll_loss_backward.default, aten._log_softmax_backward_data.default]
    if log_probs in flow.results or [reader.op for reader in readers] not in ([forward], trained):
        return None
    loss = _Loss(softmax, *readers)
    _, _, class_weights, reduction, _ = loss.forward.arguments
    if class_weights is not None or reduction == NO_REDUCTION:
        return None
    if (last := loss.softmax_backward) is not None:
        source = flow.private_producer(last.inputs[0], aten.nll_loss_backward.default)
        if source is not loss.backward or last.args[3] != spec.dtype:
            return None
    # A section that runs once sees only the last micro-batch's tensors.
    return loss if softmax.origin.is_repeated or not flow.plan.order else None


def _gradient_in_place(loss: _Loss) -> Changes:
    """Compute the logits' gradient in the memory of their log-softmax."""
    if loss.backward is None or (last := loss.softmax_backward) is None:
        return {}
    _, log_probs, target, _, _, ignored, _ = loss.backward.arguments
    scaling, scale = _loss_scale(loss.backward)
    arguments = [log_probs, target, ignored, scale]
    call = Instruction.calling(kernels.logits_gradient, arguments, last.outputs, last.origin)
    return {loss.backward: scaling, last: [call]}


def _loss_in_chunks(loss: _Loss, flow: Dataflow) -> Changes:
    """Never hold all logits: forward takes the gradients too, and backward only scales them."""
    spec, projection = spec_of(loss.softmax.outputs[0]), _projection(loss.softmax.inputs[0], flow)
    if projection is None or not flow.in_one_section(projection, loss.forward):
        return {}
    *bias, x, weight = projection.inputs
    (count, classes), most_rows = spec.shape, _chunk_rows(spec_of(weight))
    is_widened = spec_of(x).dtype != spec.dtype
    is_one_chunk = not symbols_in(count) and count <= most_rows and not is_widened
    last = loss.softmax_backward
    uses = _projection_gradients(last.outputs[0], projection, flow) if last else {}
    if is_one_chunk or uses is None or any(spec_of(b).shape != (classes,) for b in bias):
        return {}
    _, target, _, reduction, ignored = loss.forward.arguments
    mean, labels = loss.forward.outputs
    total = Register(mean.spec) if reduction == MEAN else mean
    shapes = {name: spec_of(use.outputs[0]).shape for name, use in uses.items()}
    grads = {
        name: Register(spec.resized((classes,) if name == "bias" else shape))
        for name, shape in shapes.items()
    }
    arguments = [matmul.library_for(projection), most_rows, tuple(grads)]
    arguments += [x, weight, next(iter(bias), None), target, ignored]
    outputs, origin = [total, labels, *grads.values()], loss.forward.origin
    forward = [Instruction.calling(kernels.projected_loss, arguments, outputs, origin)]
    if reduction == MEAN:
        forward.append(Instruction.calling(aten.div.Tensor, [total, labels], [mean], origin))
    changes = {loss.forward: forward}
    if loss.backward is not None:
        changes[loss.backward], scale = _loss_scale(loss.backward)
        for name, use in uses.items():
            changes |= _scaled(grads[name], scale, use, flow)
    return changes


def _projection(logits: Register, flow: Dataflow) -> Instruction | None:
    """Find the matmul whose result only becomes these logits, as it is or from bfloat16.

    Not from float16, in which the logits' gradient needs the loss scale before it is rounded.
    """
    spec, source = spec_of(logits), logits
    while step := flow.private_producer(source, *_RELABELLING):
        source = step.inputs[0]
        if spec_of(source).dtype not in (spec.dtype, torch.bfloat16):
            return None
        if _is_narrowing(step) or spec_of(source).device != spec.device:
            return None
    projection = flow.private_producer(source, *matmul.MATMULS)
    if projection is None or projection.kwargs or spec_of(source).shape != spec.shape:
        return None
    dtypes = spec_of(source).dtype, spec.dtype
    return projection if len(set(dtypes)) == 1 or dtypes[1] == torch.float32 else None


def _is_narrowing(step: Instruction) -> bool:
    return spec_of(step.outputs[0]).dtype.itemsize < spec_of(step.inputs[0]).dtype.itemsize


def _chunk_rows(weight: TensorSpec) -> int:
    """Beyond its budget, a narrow layer's chunk would outweigh the layer's own gradient."""
    width, classes = map(estimate, weight.shape)
    fewest = min(FEWEST_CHUNK_ROWS, max(width, _FEWEST_NARROW_ROWS))
    budget = CHUNK_BYTES.get(weight.device.type, CHUNK_BYTES["cuda"])
    return max(fewest, budget // (classes * weight.dtype.itemsize))


def _scaled(grad: Register, scale: Register, use: Instruction, flow: Dataflow) -> Changes:
    """Give a gradient's readers `grad * scale`. It is not rounded only to be widened again."""
    spec, widening = spec_of(grad), flow.only_reader(use.outputs[0], _CAST)
    if widening and spec_of(widening.outputs[0]) == spec and flow.in_one_section(use, widening):
        use = widening
    (result,), origin = use.outputs, use.origin
    wide = spec.resized(spec_of(result).shape)
    shaped = Register(wide, grad)
    scaled = result if spec_of(result).dtype == wide.dtype else Register(wide)
    steps = [
        Instruction.calling(aten.view.default, [grad, wide.shape], [shaped], origin),
        Instruction.calling(aten.mul.Tensor, [shaped, scale], [scaled], origin),
    ]
    return {use: steps if scaled is result else [*steps, cast(scaled, result, origin)]}


def _projection_gradients(
    gradient: Register, projection: Instruction, flow: Dataflow
) -> dict[str, Instruction] | None:
    """Name the readers of the logits' gradient, if all are the projection's own backward."""
    logits = spec_of(projection.outputs[0])
    while (spec := spec_of(gradient)).dtype != logits.dtype or spec.shape != logits.shape:
        step = flow.only_reader(gradient, *_RELABELLING)
        if step is None or spec_of(step.outputs[0]).dtype not in (spec.dtype, logits.dtype):
            return None
        (gradient,) = step.outputs
    *_, x, weight = (spec_of(register).shape for register in projection.inputs)
    shapes = {"x": x, "weight": weight, "weight.T": weight[::-1]}
    uses, pending = {}, [(gradient, False)]
    while pending:
        register, transposed = pending.pop()
        for use in flow.readers[register]:
            origin = use.origin
            if origin.node is None or origin.node != projection.origin.node or origin.is_custom:
                return None
            if use.op is aten.t.default:
                pending.append((use.outputs[0], not transposed))
                continue
            if use.op is aten.mm.default:
                side = "left" if use.inputs[0] is register else "right"
                name = _GRADIENT_NAMES.get((side, transposed))
                name = name if name and shapes[name] == spec_of(use.outputs[0]).shape else None
            else:
                sums_rows = use.op is aten.sum.dim_IntList and list(use.args[1]) == [0]
                name = "bias" if sums_rows and not transposed else None
            if name is None or name in uses:
                return None
            uses[name] = use
        if register in flow.results:
            return None
    return uses


def _loss_scale(backward: Instruction) -> tuple[list[Instruction], Register]:
    """Return the instructions that compute the summed loss's gradient, and its register."""
    grad, _, _, _, reduction, _, labels = backward.arguments
    if reduction != MEAN:
        return [], grad
    scale = Register(grad.spec)
    return [Instruction.calling(kernels.per_label, [grad, labels], [scale], backward.origin)], scale
