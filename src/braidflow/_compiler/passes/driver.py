"""Run the passes, each a function from job to job, checking the job after every one."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from braidflow._compiler.ir.job import Job, verify
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.boxing import insert_boxing
from braidflow._compiler.passes.gradients import (
    add_updates,
    collect_gradients,
    place_gradient_code,
    widen_sums,
)
from braidflow._compiler.passes.normalize import normalize, number_draws, prune, simplify
from braidflow._compiler.passes.overlap import bucket_all_reduces, prefetch
from braidflow._compiler.passes.recompute import recompute
from braidflow._compiler.passes.schedules import sort_sections
from braidflow._compiler.passes.stages import assign_stages
from braidflow._compiler.passes.zero import shard_variables

Observer = Callable[[str, float, Job], None]
"""Told each pass's name, its time in seconds and its result."""


def compile_job(job: Job, options: Options | None = None, observe: Observer | None = None) -> Job:
    """The result has the same feeds in the same order, but a variable's layout may be new."""
    options = options or Options()
    passes: dict[str, Callable[[Job], Job]] = {
        "normalize": normalize,
        "simplify": simplify,
        "wide sums": partial(widen_sums, options=options),
        "draws": partial(number_draws, options=options),
        "gradient code": partial(place_gradient_code, options=options),
        "stages": partial(assign_stages, options=options),
        "recompute": recompute,
        "zero": partial(shard_variables, options=options),
        "gradients": partial(collect_gradients, options=options),
        "optimizer": partial(add_updates, options=options),
        "boxing": partial(insert_boxing, options=options),
        "prune": prune,
        "sections": partial(sort_sections, options=options),
        "prefetch": prefetch,
        "bucketing": bucket_all_reduces,
    }
    for name, step in passes.items():
        started = time.perf_counter()
        try:
            before, job = job, step(job)
            if observe is not None:
                observe(name, time.perf_counter() - started, job)
            if job is not before:
                verify(job)
        except Exception as error:
            error.add_note(f"in the {name} pass of job {job.name}")
            raise
    return job
