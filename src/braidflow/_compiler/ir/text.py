"""The text form of a job: `%3: float32[8,4] S(0)@cpu[0,1] = mm(%1, %2)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from braidflow._compiler.ir.job import (
    Accumulate,
    Bucket,
    Cut,
    FromLocal,
    Gradient,
    Job,
    Join,
    Op,
    ToLayout,
    ToLocal,
    Update,
    Value,
)
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Operand
from braidflow._tensor.layout.layout import broadcast_on
from braidflow._tensor.layout.signatures import base_name


def op_type(op: Op) -> str:
    """Name what an op does. A change of layout is named by its collectives."""
    match op.action:
        case ToLayout():
            (before,), (after,) = op.inputs, op.outputs
            assert after.layout is not None
            source = before.layout or broadcast_on(after.layout.placement)
            steps = boxing_plan.plan(after.spec.shape, source, after.layout)
            return "+".join(step.kind for step in steps) or "to_global"
        case FromLocal():
            return "local_to_global"
        case ToLocal():
            return "to_local"
        case Bucket():
            return "all_reduce"
        case Update(algorithm=algorithm):
            return f"{algorithm}_update"
        case Gradient():
            return "whole_gradient"
        case Cut() | Join() | Accumulate():
            return f"{type(op.action).__name__.lower()}_micro_batches"
    assert op.call is not None
    return base_name(op.call.op) + "_" * bool(op.call.written)


def value_names(job: Job) -> dict[Value, str]:
    values = [*(feed.value for feed in job.feeds), *(v for op in job.ops for v in op.outputs)]
    return {value: f"%{number}" for number, value in enumerate(values)}


def arguments_text(op: Op, names: Mapping[Value, str]) -> str:
    operands = [names.get(value, "%?") for value in op.inputs]
    if (call := op.call) is None:
        return ", ".join(operands)
    keywords = [f"{key}={_argument(value, operands)}" for key, value in call.kwargs.items()]
    return ", ".join([*(_argument(arg, operands) for arg in call.args), *keywords])


def op_text(op: Op, names: Mapping[Value, str]) -> str:
    results = ", ".join(_declared(value, names) for value in op.outputs)
    return f"{results}{' = ' * bool(results)}{op_type(op)}({arguments_text(op, names)})"


def job_text(job: Job) -> str:
    names = value_names(job)
    lines = [f"{_declared(feed.value, names)} = {feed.kind} {feed.name!r}" for feed in job.feeds]
    lines += [f"{op_text(op, names)}  # {op.origin.scope.name} {op.origin.phase}" for op in job.ops]
    for word, pairs in (("gradient", job.gradients), ("write", job.writes)):
        lines += [f"{word} {names[key]} <- {names.get(value)}" for key, value in pairs.items()]
    lines.append(f"return {', '.join(names.get(value, '%?') for value in job.outputs)}")
    return "\n  ".join([f"job {job.name}:", *lines])


def _declared(value: Value, names: Mapping[Value, str]) -> str:
    return f"{names[value]}: {value.spec}" + (f" {value.layout}" if value.layout else "")


def _argument(argument: Any, operands: list[str]) -> str:
    if isinstance(argument, Operand):
        return operands[argument.index]
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(_argument(item, operands) for item in argument)}]"
    # These would otherwise read differently on each rank.
    if isinstance(argument, torch.device):
        return argument.type
    return "generator" if isinstance(argument, torch.Generator) else repr(argument)
