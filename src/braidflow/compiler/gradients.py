"""Collect each variable's gradient: over micro-batches, stages and ranks, in its own layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from braidflow import _torch
from braidflow.compiler.options import Options
from braidflow.job import flow
from braidflow.job.ir import Accumulate, Job, Op, Origin, ToLayout, Value
from braidflow.job.scope import Scope
from braidflow.sbp.calls import TensorSpec
from braidflow.sbp.layout import Layout, moved
from braidflow.tensor.conversion.relayout import boxed_spec
from braidflow.tensor.recording.recorder import Recorder

aten = torch.ops.aten
UPDATE = Origin(Scope("optimizer"), phase="update")


def collect_gradients(job: Job, options: Options) -> Job:
    """Ranks reduce once a step, except under ZeRO 2 and 3, which never keep a whole gradient."""
    count = options.micro_batches
    splits_first = options.zero is not None and options.zero.stage > 1
    gathered = {op.inputs[0] for op in job.ops if isinstance(op.action, ToLayout)}
    producers = flow.producers(job.ops)
    early: list[Op] = []
    late = Recorder(job.name, moves_operands=True)
    gradients = {}
    with late, late.at(UPDATE), _torch.no_autocast():
        for variable, gradient in job.gradients.items():
            layout, terms = variable.layout, []
            for term in _terms_by_stage(gradient, producers):
                origin = producers[term].origin if term in producers else UPDATE
                if (
                    layout
                    and layout.split_dims
                    and (count == 1 or (splits_first and variable in gathered))
                ):
                    term = _converted(term, moved(layout, origin.placement), origin, early)
                if count > 1 and origin is not UPDATE:
                    total = replace(term, spec=_accumulator(term))
                    early.append(Op(Accumulate(1 / count), (term,), (total,), origin))
                    term = total
                terms.append(late.tensor(_converted(term, layout, UPDATE, late.ops)))
            whole: Any = sum(terms[1:], terms[0]).to(variable.spec.dtype)
            gradients[variable] = whole._value
    return replace(job, ops=(*flow.inserted_early(job.ops, early), *late.ops), gradients=gradients)


def _terms_by_stage(gradient: Value, producers: dict[Value, Op]) -> list[Value]:
    """Take a tied weight's gradient apart, so that stages add theirs up alone until the end."""
    op = producers.get(gradient)
    if op is None or op.call is None:
        return [gradient]
    is_sum = op.call.op is aten.add.Tensor and op.call["alpha"] == 1 and len(op.inputs) == 2
    operands = op.inputs if is_sum else op.inputs[-1:]
    if not (is_sum or op.call.op in (aten.clone.default, aten.copy.default)):
        return [gradient]
    if any(
        (v.spec.shape, v.spec.dtype) != (gradient.spec.shape, gradient.spec.dtype) for v in operands
    ):
        return [gradient]
    terms = [term for operand in operands for term in _terms_by_stage(operand, producers)]
    homes = {producers[term].origin.placement for term in terms if term in producers}
    return terms if len(homes) > 1 else [gradient]


def _converted(value: Value, layout: Layout | None, origin: Origin, ops: list[Op]) -> Value:
    if layout is None:
        return value
    ops.append(Op(ToLayout(), (value,), (Value(boxed_spec(value.spec, layout), layout),), origin))
    return ops[-1].outputs[0]


def _accumulator(term: Value) -> TensorSpec:
    """Half precision stops counting at 256 or 2048."""
    dtype = torch.promote_types(term.spec.dtype, torch.float32)
    return term.spec.resized(term.spec.shape)._replace(dtype=dtype)
