"""Cut a job's layers into pipeline stages of about equal time."""

from __future__ import annotations

import functools
import itertools

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir.job import Job
from braidflow._compiler.search import costs, folding
from braidflow._compiler.search.cluster import Cluster


def cut_stages(job: Job, stages: int, cluster: Cluster) -> dict[str, int]:
    """Ops outside the layers, such as an output head, count with the layer that ran before."""
    names = folding.layers(job)
    if len(names) < stages:
        raise PlanningError(
            f"{job.name} has {len(names)} layers (members of a ModuleList or Sequential), which "
            f"cannot fill {stages} stages"
        )
    seconds = dict.fromkeys(names, 0.0)
    by_node: dict[int | None, str] = {}
    latest = names[0]
    for op in job.ops:
        if op.origin.phase == "backward":
            latest = by_node.get(op.origin.node, latest)
        else:
            latest = by_node[op.origin.node] = folding.layer_of(op.origin.scope.name) or latest
        if (call := op.call) is not None:
            whole = [1.0] * (len(call.inputs) + len(call.outputs))
            seconds[latest] += costs.op_seconds(call, whole, 1.0, cluster)
    starts = balanced_cuts([seconds[name] for name in names], stages)
    return {name: sum(start <= index for start in starts) for index, name in enumerate(names)}


def balanced_cuts(lengths: list[float], parts: int) -> tuple[int, ...]:
    """Return where parts 1 and on start, so that the longest part is as short as can be."""
    ends = [0, *itertools.accumulate(lengths)]

    @functools.cache
    def best(count: int, parts: int) -> tuple[float, tuple[int, ...]]:
        if parts == 1:
            return ends[count], ()
        return min(
            (max(longest, ends[count] - ends[start]), (*cuts, start))
            for start in range(parts - 1, count)
            for longest, cuts in [best(start, parts - 1)]
        )

    return best(len(lengths), parts)[1]
