"""Number the random ops as they were recorded, which no layout or schedule changes."""

from __future__ import annotations

import itertools
from dataclasses import replace

from braidflow._compiler.ir.job import Job
from braidflow._compiler.ir.options import Options


def number_draws(job: Job, options: Options) -> Job:
    if not options.positional_draws or options.sweeps:
        return job
    numbers = itertools.count()
    return job.rewritten(
        replace(op, origin=replace(op.origin, draw=next(numbers)))
        if op.call is not None and op.call.is_random
        else op
        for op in job.ops
    )
