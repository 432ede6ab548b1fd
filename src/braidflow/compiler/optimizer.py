"""Append what follows the gradients: undo the loss scale, clip, and update."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from braidflow import _torch
from braidflow.compiler.gradients import UPDATE
from braidflow.compiler.options import Options
from braidflow.job.ir import Job, Update, Value
from braidflow.sbp.placement import Placement
from braidflow.tensor.clipping import beside, clip_coefficient, sum_over_placements
from braidflow.tensor.conversion.relayout import relayout
from braidflow.tensor.recording.recorder import Recorder


def add_updates(job: Job, options: Options) -> Job:
    recorder, named = Recorder(job.name), {feed.name: feed.value for feed in job.feeds}
    handed_out: list[Value] = []
    with recorder, recorder.at(UPDATE), _torch.no_autocast():
        gradients = {v: recorder.tensor(gradient) for v, gradient in job.gradients.items()}
        groups = [[named[name] for name in group.variables] for group in options.groups]
        trained = [gradients[variable] for variables in groups for variable in variables]
        guard = [_all_finite(trained)] if options.skips_overflow else []
        for number, (group, variables) in enumerate(zip(options.groups, groups, strict=True)):
            grads: list[Any] = [gradients[variable] for variable in variables]
            if options.loss_scale is not None:
                scale = recorder.tensor(named[options.loss_scale])
                grads = [grad / scale for grad in grads]
            if group.clipping is not None:
                _, factor = clip_coefficient(grads, *group.clipping)
                grads = [grad * beside(factor, grad) for grad in grads]
            grads = list(map(_aligned, grads, variables))
            if group.algorithm is None:
                handed_out += [grad._value for grad in grads]
            else:
                update = Update(group.algorithm, number, guarded=bool(guard))
                recorder.append(update, [*map(recorder.tensor, variables), *grads, *guard], [])
    outputs = (*job.outputs, *(flag._value for flag in guard), *handed_out)
    return replace(job, ops=(*job.ops, *recorder.ops), outputs=outputs, gradients={})


def _aligned(grad: Any, variable: Value) -> Any:
    return grad if variable.layout is None else relayout(grad, variable.layout)


def _all_finite(grads: list[Any]) -> Any:
    """Every rank learns the answer, so that all keep one step count and one scale."""
    sums = [grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in grads]
    everyone = Placement.all(grads[0].device.type)
    return sum_over_placements(sums, everyone).isfinite()
