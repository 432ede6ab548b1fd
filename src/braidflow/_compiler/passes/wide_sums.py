"""Take backward's half-precision sums over split rows in float32, as the recorder does forward's.

A sum that is only a term of a weight's gradient stays in float32, and joins the step's one
reduction. Any other is reduced and rounded where it stands.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.job import Gradient, Job, Op, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.normalize import PureRecorder
from braidflow._compiler.passes.weights import only_rearranges
from braidflow._tensor.layout.calls import flattened
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION, reduced_axes
from braidflow._tensor.layout.signatures import base_name


def widen_sums(job: Job, options: Options) -> Job:
    sums = {op for op in job.ops if _is_half_sum(op)}
    terms = _gradient_terms(job) if sums else set()
    accumulated = terms if options.micro_batches > 1 else set()
    sums = {op for op in sums if _crosses_ranks(op) or op.outputs[0] in accumulated}
    if not sums:
        return job
    recorder, renamed, wide = PureRecorder(job), dict[Value, Value](), set[Value]()
    with recorder, torch.no_grad(), torch_internals.no_autocast():
        for recorded in job.ops:
            op, call = recorded.reading(renamed), recorded.call
            if call is None or (recorded not in sums and wide.isdisjoint(recorded.inputs)):
                recorder.ops.append(op)
                continue
            if recorded in sums:
                call = replace(call, kwargs={**call.kwargs, "dtype": torch.float32})
            with recorder.at(op.origin):
                (result,) = flattened(recorder.replay(call, list(map(recorder.tensor, op.inputs))))
                if (old := op.outputs[0]) not in terms:
                    result = result.to(old.spec.dtype)
            renamed[old] = recorder.lazy(result)._value
            if result.dtype != old.spec.dtype:
                wide.add(old)
    return job.rewritten(recorder.ops, renamed)


def _is_half_sum(op: Op) -> bool:
    if op.call is None or base_name(op.call.op) != "sum" or op.origin.phase != "backward":
        return False
    return op.inputs[0].spec.dtype == op.outputs[0].spec.dtype in HALF_PRECISION


def _crosses_ranks(op: Op) -> bool:
    (x,), call = op.inputs, op.call
    assert call is not None
    axes = reduced_axes(x.spec.ndim, call.get("dim"))
    return x.layout is not None and not x.layout.split_dims.isdisjoint(axes)


def _gradient_terms(job: Job) -> set[Value]:
    """Return the values that are only reshaped, cast and added on their way to a gradient."""
    reaching, otherwise_read = set(job.gradients.values()), {*job.outputs, *job.writes.values()}
    for op in reversed(job.ops):
        carries = only_rearranges(op) or (op.call and base_name(op.call.op) in ("add", "clone"))
        is_term = len(op.outputs) == 1 and op.outputs[0] in reaching
        if isinstance(op.action, Gradient) or (
            carries and is_term and op.outputs[0] not in otherwise_read
        ):
            reaching.update(op.inputs)
        else:
            otherwise_read.update(op.inputs)
    return reaching - otherwise_read
