"""Append what follows backward: bring gradients to their variables' layouts, clip, update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from braidflow import _torch
from braidflow.job.ir import Job, Origin, Update, Value
from braidflow.job.scope import Scope
from braidflow.tensor.clipping import beside, clip_coefficient
from braidflow.tensor.recorder import Recorder
from braidflow.tensor.relayout import relayout


@dataclass(frozen=True)
class Group:
    """The variables of one parameter group that have gradients, and how to update them."""

    variables: tuple[Value, ...]
    algorithm: str | None
    """None hands the gradients out, after the job's outputs, to an optimizer that runs eagerly."""
    clipping: tuple[float, float] | None
    """The largest norm allowed, and its order."""


def add_updates(job: Job, groups: Sequence[Group]) -> Job:
    recorder = Recorder(job.name)
    handed_out: list[Value] = []
    with recorder, recorder.at(Origin(Scope("optimizer"), phase="update")), _torch.no_autocast():
        for number, group in enumerate(groups):
            grads = [_aligned(recorder.tensor(job.gradients[v]), v) for v in group.variables]
            if group.clipping is not None:
                _, factor = clip_coefficient(grads, *group.clipping)
                grads = [grad * beside(factor, grad) for grad in grads]
                grads = list(map(_aligned, grads, group.variables))
            if group.algorithm is None:
                handed_out += [grad._value for grad in grads]
            else:
                variables = [recorder.tensor(value) for value in group.variables]
                recorder.append(Update(group.algorithm, number), [*variables, *grads], [])
    return replace(
        job, ops=(*job.ops, *recorder.ops), outputs=(*job.outputs, *handed_out), gradients={}
    )


def _aligned(grad: Any, variable: Value) -> Any:
    return grad if variable.layout is None else relayout(grad, variable.layout)
