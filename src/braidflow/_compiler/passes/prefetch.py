"""Start gathering a variable a little before it is needed, so that it arrives meanwhile."""

from __future__ import annotations

from collections import defaultdict

from braidflow._compiler.ir.job import Job, Op, Section, ToLayout

GATHERS_AHEAD = 2
"""A layer's weight and its bias."""


def prefetch(job: Job) -> Job:
    variables = {feed.value for feed in job.feeds if feed.kind == "variable"}
    gathers: dict[Section, list[Op]] = defaultdict(list)
    for op in job.ops:
        if isinstance(op.action, ToLayout) and op.inputs[0] in variables:
            gathers[op.origin.section].append(op)
    # Each gather's place goes to one further on; the first ones share the first place.
    in_place_of: dict[Op, list[Op]] = {}
    for ops in gathers.values():
        in_place_of |= {op: ops[n + GATHERS_AHEAD :][:1] for n, op in enumerate(ops)}
        in_place_of[ops[0]] = ops[: GATHERS_AHEAD + 1]
    return job.rewritten(new for op in job.ops for new in in_place_of.get(op, [op]))
