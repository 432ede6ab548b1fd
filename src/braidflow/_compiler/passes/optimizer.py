"""Append what follows the gradients: clip each group, and update it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from braidflow._base import torch_internals
from braidflow._compiler.ir.job import Job, Update, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.gradients import UPDATE
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.clipping import beside, clip_coefficient
from braidflow._tensor.conversion.relayout import relayout


def add_updates(job: Job, options: Options) -> Job:
    recorder, named = Recorder(job.name), {feed.name: feed.value for feed in job.feeds}
    handed_out: list[Value] = []
    with recorder, recorder.at(UPDATE), torch_internals.no_autocast():
        gradients = {v: recorder.tensor(gradient) for v, gradient in job.gradients.items()}
        groups = [[named[name] for name in group.variables] for group in options.groups]
        guard = [recorder.tensor(job.outputs[-1])] if options.skips_overflow else []
        for number, (group, variables) in enumerate(zip(options.groups, groups, strict=True)):
            grads: list[Any] = [gradients[variable] for variable in variables]
            if group.clipping is not None:
                _, factor = clip_coefficient(grads, *group.clipping)
                grads = [grad * beside(factor, grad) for grad in grads]
            grads = list(map(_aligned, grads, variables))
            if group.algorithm is None:
                handed_out += [grad._value for grad in grads]
            else:
                update = Update(group.algorithm, number, guarded=bool(guard))
                recorder.append(update, [*map(recorder.tensor, variables), *grads, *guard], [])
    outputs = (*job.outputs, *handed_out)
    return replace(job, ops=(*job.ops, *recorder.ops), outputs=outputs, gradients={})


def _aligned(grad: Any, variable: Value) -> Any:
    return grad if variable.layout is None else relayout(grad, variable.layout)
