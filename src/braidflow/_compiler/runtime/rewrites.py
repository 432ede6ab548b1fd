"""Rewrites of one rank's plan. Each is a function from plan to plan that keeps its values.

They run after lowering, where every tensor is local and no layout has to be respected. The kernels
that they call are in `kernels.py`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from braidflow._base.sizes import estimate, surely_equal, symbols_in
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.plan import (
    Builtin,
    Instruction,
    Operation,
    Plan,
    Register,
    needed,
    spec_of,
)
from braidflow._compiler.runtime import kernels, matmul
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.rules.layers import MEAN, NO_REDUCTION

aten = torch.ops.aten
Changes = dict[Instruction, list[Instruction]]
"""What takes the place of each instruction that a rewrite changes."""

SMALLEST_LOGITS_BYTES = 1 << 20
"""A smaller cross entropy is left to ATen, or to kernel fusion."""
CHUNK_BYTES = {"cpu": 16 << 20, "cuda": 1 << 30}
"""The size of the logits that a cross entropy holds at a time."""
FEWEST_CHUNK_ROWS = 512
"""Every chunk reads the whole weight again, which takes as long as some 25 rows do."""
FEWEST_SCORES = 1 << 12
"""For one attention head. With fewer, little of the time goes to the matmuls."""
FEWEST_PIXELS = 128
"""In one image. With fewer, reading the weights again for each image costs more than is saved."""
LARGEST_CONSTANT_BYTES = 1 << 20
"""A constant stays in memory for as long as its program does."""
SMALLEST_GRADIENT_BYTES = 1 << 16
"""A smaller gradient is copied within the cache, and can be fused with its neighbours."""
PACKED_ROWS = range(4, 257)
"""With fewer rows, a matmul's time goes to reading the weight. With more, packing hardly counts."""
MOST_PACKED_BYTES = 1 << 30
"""For one plan. A packed weight is a second copy."""

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_EMBEDDING_BACKWARD = aten.embedding_dense_backward.default
# Which gradient a matmul gives, by the side on which it takes the logits' gradient, and by whether
# that is transposed.
_GRADIENT_NAMES = {("left", False): "x", ("left", True): "weight.T", ("right", False): "weight"}


def rewrite(plan: Plan, frozen: Collection[Register] = ()) -> Plan:
    """Apply every rewrite. `frozen` has the feeds whose tensors will never change."""
    plan = drop_reshapes(plan)
    plan = merge_cross_entropy(plan)
    plan = attention_as_matmuls(plan)
    plan = convolutions_as_matmuls(plan)
    plan = fold_constants(plan)
    plan = write_to_destinations(plan)
    plan = keep_small_buckets(plan)
    return pack_weights(plan, frozen)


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

    def in_one_section(self, first: Instruction, second: Instruction) -> bool:
        return not self.plan.order or first.origin.section == second.origin.section


def with_changes(plan: Plan, changes: Mapping[Instruction, Sequence[Instruction]]) -> Plan:
    """Replace some instructions, and drop those that nothing needs any more."""
    if not changes:
        return plan
    instructions = [new for old in plan.instructions for new in changes.get(old, [old])]
    return replace(plan, instructions=needed(instructions, plan.results))


def drop_reshapes(plan: Plan) -> Plan:
    """Shorten each chain of reshapes to one, and to none if it leads back to the first shape."""
    sources: dict[Register, Register] = {}
    same: dict[Register, Register] = {}
    changes = Changes()
    # Once the schedule is unrolled, these mean one tensor in a micro-batch and another after it.
    varying = {*plan.carried, *plan.totals}
    for instruction in plan.instructions:
        inputs = tuple(same.get(register, register) for register in instruction.inputs)
        if instruction.op in RESHAPES and inputs[0].spec and inputs[0] not in varying:
            (result,), source = instruction.outputs, sources.get(inputs[0], inputs[0])
            sources[result], inputs = source, (source,)
            if surely_equal(spec_of(source).shape, spec_of(result).shape):
                same[result] = source
        if inputs != instruction.inputs:
            changes[instruction] = [replace(instruction, inputs=inputs)]
    return with_changes(plan, changes)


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
    logits, spec = loss.softmax.inputs[0], spec_of(loss.softmax.outputs[0])
    projection = flow.private_producer(logits, *matmul.MATMULS)
    if projection is None or projection.kwargs or not flow.in_one_section(projection, loss.forward):
        return {}
    *bias, x, weight = projection.inputs
    (count, classes), budget = spec.shape, CHUNK_BYTES.get(spec.device.type, estimate(spec.nbytes))
    most_rows = max(FEWEST_CHUNK_ROWS, budget // estimate(classes * spec.dtype.itemsize))
    is_one_chunk = not symbols_in(count) and count <= most_rows
    last = loss.softmax_backward
    uses = _projection_gradients(last.outputs[0], projection, flow) if last else {}
    if is_one_chunk or uses is None or any(spec_of(b).shape != (classes,) for b in bias):
        return {}
    _, target, _, reduction, ignored = loss.forward.arguments
    mean, labels = loss.forward.outputs
    total = Register(mean.spec) if reduction == MEAN else mean
    grads = {name: Register(spec_of(use.outputs[0])) for name, use in uses.items()}
    if "bias" in grads:
        grads["bias"] = Register(TensorSpec.dense([classes], spec.dtype, spec.device))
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
            grad, wanted = grads[name], spec_of(use.outputs[0])
            shaped = Register(wanted, grad)
            changes[use] = [
                Instruction.calling(aten.view.default, [grad, wanted.shape], [shaped], use.origin),
                Instruction.calling(aten.mul.Tensor, [shaped, scale], use.outputs, use.origin),
            ]
    return changes


def _projection_gradients(
    gradient: Register, projection: Instruction, flow: Dataflow
) -> dict[str, Instruction] | None:
    """Name the readers of the logits' gradient, if all are the projection's own backward."""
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


def attention_as_matmuls(plan: Plan) -> Plan:
    """Compute short attention from batched matmuls, where oneDNN beats PyTorch's own kernel."""
    flow, changes = Dataflow(plan), Changes()
    for forward in plan.instructions:
        if forward.op is not _ATTENTION or not _is_short_attention(forward):
            continue
        result, log_sums = forward.outputs
        backwards = flow.readers[log_sums]
        if log_sums in flow.results or any(b.op is not _ATTENTION_BACKWARD for b in backwards):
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
    return is_short and is_large and matmul.library() is matmul.ONEDNN


def convolutions_as_matmuls(plan: Plan) -> Plan:
    """Compute large 1x1 convolutions as matmuls."""

    def rewritten(each: Instruction) -> Instruction:
        if each.op is aten.convolution.default and _is_large_1x1(each, first=0):
            return replace(each, op=kernels.pointwise_conv)
        if each.op is aten.convolution_backward.default and _is_large_1x1(each, first=1):
            return replace(each, op=kernels.pointwise_conv_backward)
        return each

    return replace(plan, instructions=tuple(map(rewritten, plan.instructions)))


def _is_large_1x1(convolution: Instruction, first: int) -> bool:
    """`first` is the position of the images among the arguments."""
    arguments = convolution.arguments[first:]
    x, weight = map(spec_of, arguments[:2])
    stride, padding, _, transposed, _, groups = arguments[3:9]
    if transposed or any(padding) or {groups, *stride, *weight.shape[2:]} != {1}:
        return False
    # Channels-last tensors stay with PyTorch, which does not reorder those.
    specs = map(spec_of, (*convolution.inputs, *convolution.outputs))
    if any(s.dtype != torch.float32 or s.device.type != "cpu" or s.axis_order for s in specs):
        return False
    pixels = estimate(math.prod(x.shape[2:]))
    is_large = pixels >= FEWEST_PIXELS and pixels * estimate(weight.numel) >= matmul.SMALLEST_MATMUL
    return is_large and x.numel > 0 and matmul.library() is matmul.ONEDNN


def fold_constants(plan: Plan) -> Plan:
    """Move to the setup what is the same in every step: masks, position tables and the like."""
    returned = {register.root for register in plan.results}  # The caller may write to these.
    constants: set[Register] = set()
    setup, step = list(plan.setup), []
    for each in plan.instructions:
        is_constant = constants.issuperset(each.inputs) and _is_small_and_pure(each)
        if is_constant and returned.isdisjoint(each.outputs):
            constants.update(each.outputs)
            setup.append(each)
        else:
            step.append(each)
    return replace(plan, setup=tuple(setup), instructions=tuple(step))


def _is_small_and_pure(instruction: Instruction) -> bool:
    op = instruction.op
    if not isinstance(op, OpOverload) or op.namespace != "aten" or instruction.has_effect:
        return False
    is_fixed = not symbols_in((instruction.args, instruction.kwargs))
    return is_fixed and all(r.spec and _is_small(r.spec) for r in instruction.outputs)


def _is_small(spec: TensorSpec) -> bool:
    return not symbols_in(spec) and spec.nbytes <= LARGEST_CONSTANT_BYTES


def write_to_destinations(plan: Plan) -> Plan:
    """Compute a gradient straight into its bucket, or onto a total that it would be added to."""
    flow, changes = Dataflow(plan), Changes()
    for reader in plan.instructions:
        if reader.op in (Builtin.COPY, Builtin.ACCUMULATE):
            call = _written_directly(reader, flow)
        else:
            call = _added_to_tied(reader, flow) if reader.op is aten.add.Tensor else None
        if call is not None:
            changes[reader] = [call]
    return with_changes(plan, changes)


def _written_directly(reader: Instruction, flow: Dataflow) -> Instruction | None:
    """Merge a copy or an accumulation with the op that computes what it reads."""
    target, term, *accumulation = reader.arguments
    producer = flow.private_producer(term, aten.mm.default, _EMBEDDING_BACKWARD)
    if producer is None or not flow.in_one_section(producer, reader):
        return None
    # Only a bucket's part has an owner. A variable may be an operand too, and have any strides.
    spec = accumulation[0] if accumulation else target.owner and target.spec
    if not (spec and _can_take(spec, term) and (found := _writer(producer))):
        return None
    (write, operands), origin = found, producer.origin
    if not accumulation:
        return Instruction.calling(write, [target, *operands], reader.outputs, origin, True)
    _, weight, start = accumulation
    arguments = [write, spec_of(term), weight, target, start, *operands]
    return Instruction.calling(kernels.add_to_total, arguments, reader.outputs, origin, True)


def _added_to_tied(add: Instruction, flow: Dataflow) -> Instruction | None:
    """An embedding that is also the output layer adds its few rows to that layer's gradient."""
    if len(add.inputs) != 2 or add.kwargs:
        return None
    for target, term in (add.inputs, add.inputs[::-1]):
        owner = flow.private_producer(target, aten.mm.default, aten.mul.Tensor, aten.add.Tensor)
        lookup = flow.private_producer(term, _EMBEDDING_BACKWARD)
        if not (owner and lookup and all(flow.in_one_section(i, add) for i in (owner, lookup))):
            continue
        alike = spec_of(target) == spec_of(term) == spec_of(add.outputs[0])
        if alike and _can_take(spec_of(target), term) and (found := _writer(lookup)):
            write, operands = found
            return Instruction.calling(write, [target, *operands, 1, 1], add.outputs, lookup.origin)
    return None


def _can_take(destination: TensorSpec, term: Register) -> bool:
    # In half precision, a matmul that adds to its destination would round differently.
    is_precise = destination.dtype == spec_of(term).dtype in (torch.float32, torch.float64)
    is_large = estimate(spec_of(term).nbytes) >= SMALLEST_GRADIENT_BYTES
    return is_precise and is_large and destination.axis_order is None


def _writer(producer: Instruction) -> tuple[Callable[..., Tensor], list[object]] | None:
    """Return a function `write(out, *operands, alpha, beta)` for an op, and those operands."""
    if producer.op is aten.mm.default:
        return matmul.library_for(producer).into, [*producer.arguments]
    grad, indices, _, padding, by_frequency = producer.arguments
    # On a GPU, `index_add_` sums in no fixed order.
    if by_frequency or spec_of(grad).device.type != "cpu":
        return None
    return kernels.embedding_gradient, [grad, indices, padding]


def add_to_earlier(plan: Plan, count: int) -> tuple[Plan, list[int]]:
    """Add gradients that are handed out to earlier ones at once, so that both never all exist.

    The last `count` outputs are such gradients. Returns the indices among those of the large ones
    that no transfer delivers. For each, the plan has a further feed: a tensor to add to, or None.
    """
    flow, changes, feeds, taken = Dataflow(plan), Changes(), list(plan.feeds), []
    outputs, first = list(plan.outputs), len(plan.outputs) - count
    for index, grad in enumerate(() if plan.order else plan.outputs[first:]):
        if grad is None or estimate(spec_of(grad).nbytes) < SMALLEST_GRADIENT_BYTES:
            continue
        owner = flow.producers.get(grad.root)
        is_shared = flow.readers[grad] or plan.outputs.count(grad) > 1
        if is_shared or owner is None or isinstance(owner.op, Builtin):
            continue
        if (producer := flow.producers[grad]) in changes:
            continue
        spec, origin, earlier = spec_of(grad), producer.origin, Register()
        can_write = producer.op in (aten.mm.default, _EMBEDDING_BACKWARD) and _can_take(spec, grad)
        if can_write and (found := _writer(producer)):
            total, (write, operands) = Register(spec), found
            arguments = [write, spec, 1, None, earlier, *operands]
            changes[producer] = [
                Instruction.calling(kernels.add_to_total, arguments, [total], origin)
            ]
        else:
            total = Register(spec, grad)
            adding = Instruction.calling(kernels.added_to, [earlier, grad], [total], origin)
            changes[producer] = [producer, adding]
        outputs[first + index] = total
        feeds.append(earlier)
        taken.append(index)
    return with_changes(replace(plan, feeds=tuple(feeds), outputs=tuple(outputs)), changes), taken


def keep_small_buckets(plan: Plan) -> Plan:
    """Make small buckets in the setup: making one and its parts takes longer than filling it."""
    kept: set[Register] = set()
    setup, step = list(plan.setup), []
    # A gradient that the step hands out must outlive the next step.
    handed_out = {register.root for register in plan.outputs if register is not None}
    for each in plan.instructions:
        # In a repeated section, several micro-batches may each have a bucket in use.
        runs_once = not (plan.order and each.origin.is_repeated)
        is_own_bucket = each.op is Builtin.NEW_BUCKET and handed_out.isdisjoint(each.outputs)
        if runs_once and is_own_bucket and _is_small(each.args[0]):
            kept.update(each.outputs)
            shape, _, _, dtype, device = each.args[0]
            options = {"dtype": dtype, "device": device}
            setup.append(replace(each, op=aten.zeros.default, args=(shape,), kwargs=options))
        elif each.op is Builtin.BUCKET_PART and each.inputs[0] in kept:
            setup.append(each)
        else:
            step.append(each)
    return replace(plan, setup=tuple(setup), instructions=tuple(step))


def pack_weights(plan: Plan, frozen: Collection[Register]) -> Plan:
    """Pack weights that never change, such as a served model's, into the blocks that oneDNN reads.

    Otherwise every matmul does this anew, which for a few rows costs a third of its time.
    """
    if not frozen or not matmul.may_use_onednn():
        return plan
    flow, changes, setup, room = Dataflow(plan), Changes(), list(plan.setup), MOST_PACKED_BYTES
    for each in plan.instructions:
        if each.op not in matmul.MATMULS or not matmul.is_large_on_cpu(each):
            continue
        *bias, x, weight = each.inputs
        producer, is_linear = flow.producers.get(weight), False
        if producer is not None and producer.op is aten.t.default:
            weight, is_linear = producer.inputs[0], True
        if weight not in frozen or estimate(spec_of(x).shape[0]) not in PACKED_ROWS:
            continue
        if (room := room - spec_of(weight).nbytes) < 0:
            break
        packed, origin = Register(), each.origin
        setup += [Instruction.calling(kernels.packed_weight, [weight, is_linear], [packed], origin)]
        arguments = [x, packed, next(iter(bias), None)]
        changes[each] = [Instruction.calling(matmul.onednn_linear, arguments, each.outputs, origin)]
    return replace(with_changes(plan, changes), setup=tuple(setup))
