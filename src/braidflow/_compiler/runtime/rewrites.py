"""Rewrites of one rank's plan. Each is a function from plan to plan that keeps its values.

They run after lowering, where every tensor is local and no layout has to be respected. Those of
attention and of cross entropy have their own modules, and most kernels are in `kernels.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from braidflow._base.sizes import estimate, surely_equal, symbols_in
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.plan import (
    Builtin,
    Instruction,
    Plan,
    Register,
    spec_of,
)
from braidflow._compiler.runtime import attention, kernels, matmul
from braidflow._compiler.runtime.cross_entropy import merge_cross_entropy
from braidflow._compiler.runtime.dataflow import Changes, Dataflow, with_changes
from braidflow._tensor.layout.calls import TensorSpec

aten = torch.ops.aten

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

_EMBEDDING_BACKWARD = aten.embedding_dense_backward.default


def rewrite(plan: Plan, frozen: Collection[Register] = ()) -> Plan:
    """Apply every rewrite. `frozen` has the feeds whose tensors will never change."""
    plan = drop_reshapes(plan)
    plan = merge_cross_entropy(plan)
    plan = attention.attention_as_matmuls(plan)
    plan = attention.widen_attention_backward(plan)
    plan = attention.skip_masked_scores(plan)
    plan = convolutions_as_matmuls(plan)
    plan = fold_constants(plan)
    plan = write_to_destinations(plan)
    plan = keep_small_buckets(plan)
    return pack_weights(plan, frozen)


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
