"""Bring a recorded job into the form that the later passes rely on: pure, and with no idle op."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.analysis import RESHAPES, only_rearranges, shares_memory, trace_back
from braidflow._compiler.ir.job import Feed, Job, Op, Origin, Value, op_type
from braidflow._compiler.ir.options import Options
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.inference import is_batch_norm
from braidflow._tensor.layout.calls import Call, Operand, filled, flattened

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_REARRANGEMENTS = (*RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default)
_NARROWINGS = (aten.expand.default, aten.slice.Tensor)
_BY_ONE = (
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.div.Scalar,
    aten.pow.Tensor_Scalar,
)


def normalize(job: Job) -> Job:
    """Make a job pure: no op writes in place, and `writes` lists what a step changes.

    This replays the job under PyTorch's functionalization, and records what comes out.
    """
    if not any(op.call is not None and op.call.written for op in job.ops):
        return job
    recorder = Recorder.for_replay(job)
    with (
        recorder,
        torch.no_grad(),
        torch_internals.no_autocast(),
        torch_internals.functionalizing(),
    ):
        tensors = {
            feed.value: torch_internals.to_functional(recorder.feed(feed)) for feed in job.feeds
        }

        def current(value: Value) -> torch.Tensor:
            return torch_internals.from_functional(tensors[value])

        for op in job.ops:
            with recorder.at(op.origin):
                if (call := op.call) is not None:
                    operands = [tensors[value] for value in op.inputs]
                    try:
                        outputs = _replay(call, operands)
                    except RuntimeError as error:
                        fault = f"{op_type(op)} cannot be made part of a step: {error}"
                        raise JobError(op.origin.with_line(fault)) from error
                else:
                    values = [replace(value) for value in op.outputs]
                    recorder.append(op.action, [current(value) for value in op.inputs], values)
                    outputs = [
                        torch_internals.to_functional(recorder.tensor(value)) for value in values
                    ]
                tensors.update(zip(op.outputs, outputs, strict=True))
        with recorder.at(job.ops[-1].origin):
            fed = [feed.value for feed in job.feeds]
            final = {value: recorder.value(current(value)) for value in (*job.results, *fed)}
    writes = {value: final[value] for value in fed if final[value] is not value}
    return replace(job.rewritten(recorder.ops, final), writes=writes)


def _replay(call: Call, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    args, kwargs = filled(call.args, operands), filled(call.kwargs, operands)
    if call.op is aten.bernoulli_.float and (order := call.inputs[0].axis_order):
        # It draws in memory order, while its pure form draws in the order of the axes.
        call.op(operands[0].permute(order), *args[1:], **kwargs)
        return [operands[0]]
    return flattened(call.op(*args, **kwargs))


def copy_before_writing(job: Job, is_kept: Callable[[Feed], bool]) -> Job:
    """Have a recorded job change copies of some feeds. Batch norm still updates its statistics."""
    targets = [
        op.inputs[index]
        for op in job.ops
        if op.call is not None and not is_batch_norm(op.call.op)
        for index in op.call.written
    ]
    written = trace_back(
        job.ops, targets, lambda op: op.inputs[:1] if op.call and shares_memory(op.call) else ()
    )
    kept = {feed.value for feed in job.feeds if feed.value in written and is_kept(feed)}
    recorder, copies = Recorder(job.name), dict[Value, Value]()
    with recorder, torch.no_grad():
        for op in job.ops:
            for value in op.inputs:
                if value in kept and value not in copies:
                    with recorder.at(op.origin):
                        copies[value] = recorder.value(recorder.tensor(value).clone())
            recorder.ops.append(op.reading(copies))
    return job.rewritten(recorder.ops, copies) if copies else job


def simplify(job: Job) -> Job:
    """Drop the ops of a pure job that do nothing, repeat an earlier one, or go unread."""
    renamed: dict[Value, Value] = {}
    producers: dict[Value, Op] = {}
    firsts: dict[object, Op] = {}
    ops, returned = [], _aliased_by_results(job)
    for recorded in job.ops:
        op = recorded.reading(renamed)
        shareable = _is_pure(op) and returned.isdisjoint(op.outputs)
        first = firsts.setdefault((op.call, op.inputs, _sharing_key(op)), op) if shareable else op
        if first is not op:
            renamed.update(
                {a: renamed.get(b, b) for a, b in zip(op.outputs, first.outputs, strict=True)}
            )
        elif (same := _same_as(op, producers)) is not None:
            renamed[op.outputs[0]] = same
        elif shareable and _changes_nothing(op):
            renamed[op.outputs[0]] = op.inputs[0]
        else:
            ops.append(op)
            producers.update(dict.fromkeys(op.outputs, op))
    return prune(job.rewritten(ops, renamed))


def prune(job: Job) -> Job:
    """Drop the ops that have no effect and do not lead to a result."""
    needed = set(job.results)
    kept = []
    for op in reversed(job.ops):
        if op.has_effect or not needed.isdisjoint(op.outputs):
            kept.append(op)
            needed.update(op.inputs)
    return job.rewritten(reversed(kept))


def _is_pure(op: Op) -> bool:
    return op.call is not None and op.call.op.namespace == "aten" and not op.has_effect


def _sharing_key(op: Op) -> object:
    """Return what two equal ops must also have in common, for one to reuse the other."""
    if all(value.uniform for value in op.outputs):
        return None  # Attention, for one, turns the same mask into floats in every layer.
    if op.call is None or shares_memory(op.call):
        return op  # A view costs nothing, so it is never shared.
    scope = op.origin.scope
    return op.origin.section, scope.stage, scope.placement, scope.checkpointed_block


def _aliased_by_results(job: Job) -> set[Value]:
    """Return the values that a result may alias. Merging them would make two results one."""

    def aliased(op: Op) -> Sequence[Value]:
        may_share = op.call is None or shares_memory(op.call) or only_rearranges(op)
        return op.inputs if may_share else ()

    return trace_back(job.ops, job.results, aliased)


def _same_as(op: Op, producers: dict[Value, Op]) -> Value | None:
    """Return the earlier value, if there is one, that a chain of views has come back to."""
    if op.call is None or op.call.op not in (*_ALIASES, *_REARRANGEMENTS, *_NARROWINGS):
        return None
    (value,), (result,) = op.inputs, op.outputs
    # Views of one tensor with equal shapes, strides and offsets show the same elements.
    while not surely_equal(value.spec, result.spec):
        earlier = producers.get(value)
        if earlier is None or earlier.call is None or earlier.call.op not in _REARRANGEMENTS:
            return None
        value = earlier.inputs[0]
    overlapping = any(n > 1 and not s for n, s in zip(*value.spec[:2], strict=True))
    return None if overlapping and value is not op.inputs[0] else value


def _changes_nothing(op: Op) -> bool:
    """Tell whether an op copies its one operand, as many in autograd's formulas do."""
    if op.call is None or len(op.inputs) != 1 or op.call.args[:1] != (Operand(0),):
        return False
    is_by_one = op.call.op in _BY_ONE and surely_equal(op.call.args[1], 1)
    is_copy = is_by_one or op.call.op is aten.slice_backward.default
    return is_copy and surely_equal(op.inputs[0].spec, op.outputs[0].spec)


def number_draws(job: Job, options: Options) -> Job:
    """Number the random ops in their recorded order, which no layout or schedule changes."""
    if not options.positional_draws or options.sweeps:
        return job
    numbers = itertools.count()
    return job.rewritten(
        replace(op, origin=replace(op.origin, draw=next(numbers)))
        if op.call is not None and op.call.is_random
        else op
        for op in job.ops
    )


def decomposed(call: Call, operands: Sequence[Value], origin: Origin) -> Job | None:
    """Return the pure ops that replace a call on operands of these layouts, if it needs any.

    A softmax over a split axis, for example, becomes a maximum, a sum and pointwise ops.
    """
    if call.op not in DECOMPOSITIONS:
        return None
    recorder = Recorder("decomposition")
    with recorder, recorder.at(origin), torch.no_grad(), torch_internals.no_autocast():
        tensors = [recorder.tensor(value) for value in operands]
        result = DECOMPOSITIONS[call.op](
            *filled(call.args, tensors), **filled(call.kwargs, tensors)
        )
        outputs = [recorder.value(tensor) for tensor in flattened(result)]
    if result is NotImplemented or any(op.call and op.call.written for op in recorder.ops):
        return None
    return recorder.job(outputs)
