"""Exact accumulation: a mean over labelled tokens divides by the whole batch's count.

With n micro-batches, `sum / count` becomes `n * sum / total count`. The mean of their losses is
then the whole batch's loss, and likewise the gradient. Counting comes before the first forward.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from braidflow import _torch
from braidflow.compiler.options import Options
from braidflow.compiler.simplify import prune
from braidflow.errors import GraphSetupError
from braidflow.job import flow
from braidflow.job.ir import Accumulate, Cut, Job, Op, Value
from braidflow.sbp.calls import filled
from braidflow.sbp.registry import base_name
from braidflow.sbp.rules.losses import MEAN, NO_REDUCTION, SUM
from braidflow.tensor.recording.recorder import Recorder


def share_counts(job: Job, options: Options) -> Job:
    if not options.exact_counts or options.micro_batches == 1:
        return job
    job = _with_explicit_counts(job)
    from_model = flow.descendants(job.ops, job.gradients)
    cuts = [op.outputs[0] for op in job.ops if isinstance(op.action, Cut)]
    from_data = flow.descendants(job.ops, cuts) - from_model
    producers = flow.producers(job.ops)
    divisors = {op: d for op in job.ops if (d := _divisor(op)) and op.inputs[0] in from_model}
    sums = [value for divisor in divisors.values() for value in _sums_behind(divisor, producers)]
    totals = {count: replace(count) for count in sums if count in from_data}
    early = flow.ancestors(job.ops, totals) | {op for op in job.ops if op.origin.phase == "prepare"}
    ops = [_counting(op) for op in job.ops if op in early]
    for count, total in totals.items():
        ops.append(Op(Accumulate(), (count,), (total,), _counting(producers[count]).origin))
    recorder = Recorder(job.name, moves_operands=True)
    with recorder, _torch.no_autocast():
        for op in job.ops:
            if (divisor := divisors.get(op)) in totals:
                with recorder.at(op.origin):
                    share: Any = recorder.tensor(op.inputs[0]) * options.micro_batches
                op = op.reading({op.inputs[0]: share._value, divisor: totals[divisor]})
            elif _is_scalar(op) and set(op.outputs) <= from_data and totals.keys() & set(op.inputs):
                # As in `count.clamp(min=1)`. Other readers, such as a metric, keep their own count.
                totals.update({value: replace(value) for value in op.outputs})
                outputs = tuple(totals[value] for value in op.outputs)
                recorder.ops.append(replace(op.reading(totals), outputs=outputs))
            if op not in early:
                recorder.ops.append(op)
    return prune(job.rewritten([*ops, *recorder.ops]))


def _with_explicit_counts(job: Job) -> Job:
    """Write each class loss as a sum and a count, the count from the labels alone."""
    from_model = flow.descendants(job.ops, job.gradients)
    recorder, renamed = Recorder(job.name, moves_operands=True), dict[Value, Value]()
    with recorder, _torch.no_autocast():
        for recorded in job.ops:
            op, call = recorded.reading(renamed), recorded.call
            is_loss = call and base_name(call.op) in ("nll_loss_forward", "nll_loss2d_forward")
            if call is None or not is_loss or call["reduction"] == NO_REDUCTION:
                recorder.ops.append(op)
                continue
            if not from_model.isdisjoint(recorded.inputs[1:]):
                raise GraphSetupError(
                    f"{''.join(op.origin.source[:1])}: exact accumulation counts the labels before "
                    "the model runs, but these come from the model"
                )
            with recorder.at(op.origin):
                results = _class_loss(call, [recorder.tensor(value) for value in op.inputs])
            renamed.update({old: new._value for old, new in zip(op.outputs, results, strict=True)})
    return job.rewritten(recorder.ops, renamed)


def _class_loss(call: Any, operands: list[Any]) -> tuple[Any, Any]:
    scores, labels, weight = filled(call.args[:3], operands)
    total, _ = call.op(scores, labels, weight, SUM, call["ignore_index"])
    kept = labels != call["ignore_index"]
    count = (kept if weight is None else kept * weight[labels * kept]).sum().to(scores.dtype)
    return total / count if call["reduction"] == MEAN else total, count


def _divisor(op: Op) -> Value | None:
    if (call := op.call) is None:
        return None
    name = base_name(call.op)
    if name == "div" and len(op.inputs) == 2 and _is_scalar(op):
        return op.inputs[1]
    if name in ("nll_loss_backward", "nll_loss2d_backward") and call["reduction"] == MEAN:
        return op.inputs[call["total_weight"].index]
    return None


def _sums_behind(value: Value, producers: dict[Value, Op]) -> list[Value]:
    """Return the sums over whole tensors from which a scalar is computed."""
    op = producers.get(value)
    if op is None or not _is_scalar(op):
        return []
    if op.call is not None and op.call.op.overloadpacket is torch.ops.aten.sum:
        return [value]
    return [found for operand in op.inputs for found in _sums_behind(operand, producers)]


def _is_scalar(op: Op) -> bool:
    return bool(op.outputs) and all(value.spec.numel == 1 for value in op.outputs)


def _counting(op: Op) -> Op:
    return op if op.origin.phase == "prepare" else replace(op, origin=op.origin.during("count"))
