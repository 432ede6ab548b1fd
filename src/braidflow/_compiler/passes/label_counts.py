"""Send a mean loss's count of labels with the gradients, instead of in a message before backward.

Backward is linear in the loss's gradient. So it can start from the summed loss, and its results be
divided by the count after their reduction.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.sizes import estimate
from braidflow._compiler.ir.analysis import producers
from braidflow._compiler.ir.job import Job, Op, Sharded, ToLayout, Value
from braidflow._compiler.passes.normalize import prune
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.layout.choice import Choice, signatures
from braidflow._tensor.layout.layout import B, P
from braidflow._tensor.layout.rules.layers import MEAN, SUM
from braidflow._tensor.layout.signatures import Signature, base_name

aten = torch.ops.aten

MOST_BYTES = 1 << 18
"""Of all gradients. To divide more takes longer than a message does."""
_LINEAR_IN_FIRST = """
    threshold_backward leaky_relu_backward gelu_backward silu_backward tanh_backward
    sigmoid_backward native_dropout_backward _softmax_backward_data _log_softmax_backward_data
"""
"""The rules pass no partial sums through these, since that would save no transfer."""


def drop_unread_counts(job: Job) -> Job:
    """A summed loss's backward is given the count, but does not read it. So none is waited for."""

    def without_count(op: Op) -> Op:
        if (
            not isinstance(op.action, Sharded)
            or op.action.call.op is not aten.nll_loss_backward.default
        ):
            return op
        first, count = op.inputs[0], op.inputs[-1]
        is_unread = op.action.call["reduction"] == SUM and first.layout is count.layout
        return (
            replace(op, inputs=(*op.inputs[:-1], first)) if is_unread and first is not count else op
        )

    ops = tuple(map(without_count, job.ops))
    return job if ops == job.ops else prune(job.rewritten(ops))


def send_counts_late(job: Job) -> Job:
    """Rewrite a step of one micro-batch, if all that depends on its count is provably linear."""
    made = producers(job.ops)
    counts = [op for op in job.ops if _reduces_count(op, made)]
    if job.order or len(counts) != 1 or (ops := _without_count(job, counts[0], made)) is None:
        return job
    return job.rewritten(ops)


def _reduces_count(op: Op, made: dict[Value, Op]) -> bool:
    """A sum of class weights is left alone, since it may be 0 where the gradient is not."""
    loss = made.get(op.inputs[0]) if isinstance(op.action, ToLayout) else None
    if loss is None or loss.call is None or loss.call.op is not aten.nll_loss_forward.default:
        return False
    old, new = op.inputs[0].layout, op.outputs[0].layout
    is_count = op.inputs[0] is loss.outputs[1] and loss.call["weight"] is None
    return is_count and old is not None and old.reduced() is new


def _without_count(job: Job, counting: Op, made: dict[Value, Op]) -> list[Op] | None:
    (count,), summed_loss = counting.outputs, made[counting.inputs[0]].outputs[0]
    late, divided = list[Op](), list[Value]()
    divisors: dict[Value, Value] = {}
    """The values that are now too large, each with the one to divide it by."""
    # With no labels the loss is NaN, but PyTorch's gradient is zero.
    at_least_one = _appended(late, counting, lambda x: x.clamp(min=1), count)
    ops = []
    for op in job.ops:
        found = {divisors[value] for value in op.inputs if value in divisors}
        if op is counting:
            continue
        if count in op.inputs:
            if found or (summed := _undivided(op, summed_loss, made)) is None:
                return None
            ops.append(summed)
            divisors[op.outputs[0]] = count if op.inputs[0] is summed_loss else at_least_one
        elif not found or (op.call is not None and op.call.op is aten.ones_like.default):
            ops.append(op)
        elif _is_reduced_like(op, counting):
            if not divided:
                ops += [replace(each, origin=op.origin) for each in (counting, *late)]
            divided.append(total := replace(op.outputs[0]))
            ops.append(replace(op, outputs=(total,)))
            _appended(ops, op, torch.div, total, *found)
            ops[-1] = replace(ops[-1], outputs=op.outputs)
        elif len(found) == 1 and _is_linear(op, [value in divisors for value in op.inputs]):
            ops.append(op)
            divisors |= dict.fromkeys(op.outputs, *found)
        else:
            return None
    # Half precision could overflow.
    are_wide = all(value.spec.dtype is count.spec.dtype for value in divisors)
    is_small = 0 < sum(estimate(value.spec.nbytes) for value in divided) <= MOST_BYTES
    is_complete = {count, *divisors}.isdisjoint(job.results)
    return ops if are_wide and count.spec.dtype.itemsize >= 4 and is_small and is_complete else None


def _undivided(op: Op, summed_loss: Value, made: dict[Value, Op]) -> Op | None:
    """Return the loss, or its gradient from a plain `backward()`, with no division by the count."""
    if not isinstance(op.action, Sharded):
        return None
    call, first = op.action.call, op.inputs[0]
    if call.op is aten.div.Tensor and first is summed_loss and first.layout is not None:
        copy = replace(call, op=aten.clone.default, args=call.args[:1], inputs=call.inputs[:1])
        action = Sharded(copy, Choice(*[(first.layout,)] * 3))
        return replace(op, action=action, inputs=(first,))
    start = made[first].call if first in made else None
    if call.op is not aten.nll_loss_backward.default or call["reduction"] != MEAN:
        return None
    if start is None or start.op is not aten.ones_like.default:  # A loss scale could overflow.
        return None
    args, kwargs = call.replacing(reduction=SUM)
    action = replace(op.action, call=replace(call, args=args, kwargs=kwargs))
    return replace(op, action=action, inputs=(*op.inputs[:-1], first))  # A sum reads no count.


def _is_reduced_like(op: Op, counting: Op) -> bool:
    """Tell whether an op is an all-reduce that can share the count's message."""
    if not isinstance(op.action, ToLayout) or op.origin.phase != "update":
        return False
    pairs = zip((*op.inputs, *op.outputs), (*counting.inputs, *counting.outputs), strict=True)
    return all(ours.layout is theirs.layout for ours, theirs in pairs)


def _is_linear(op: Op, chosen: list[bool]) -> bool:
    """Tell whether all of an op's results are linear in the chosen inputs, taken together."""
    if not isinstance(op.action, Sharded):
        return False
    call, inputs = op.action.call, tuple(P if is_chosen else B for is_chosen in chosen)
    if base_name(call.op) in _LINEAR_IN_FIRST.split():
        return not any(chosen[1:])
    return Signature(inputs, (P,) * len(op.outputs)) in signatures(call, inputs)


def _appended(ops: list[Op], like: Op, function: Callable[..., Tensor], *inputs: Value) -> Value:
    """Append the one call that a function makes on broadcast values, and return its result."""
    recorder, layout = Recorder("counts"), like.outputs[0].layout
    with recorder, recorder.at(like.origin), torch.no_grad(), torch_internals.no_autocast():
        function(*map(recorder.tensor, inputs))
    (op,) = recorder.ops
    assert op.call is not None and layout is not None
    choice = Choice((layout,) * len(inputs), (layout,), (layout,))
    ops.append(replace(op, action=Sharded(op.call, choice)))
    return op.outputs[0]
