"""Run the passes, each a function from job to job, checking the job after every one."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

from braidflow.compiler.boxing import insert_boxing
from braidflow.compiler.bucketing import bucket_all_reduces
from braidflow.compiler.normalize import normalize
from braidflow.compiler.optimizer import Group, add_updates
from braidflow.compiler.recompute import recompute
from braidflow.compiler.simplify import prune, simplify
from braidflow.job.ir import Job
from braidflow.job.verify import verify

Observer = Callable[[str, float, Job], None]
"""Told each pass's name, its time in seconds and its result."""


def compile_job(job: Job, groups: Sequence[Group] = (), observe: Observer | None = None) -> Job:
    passes: dict[str, Callable[[Job], Job]] = {
        "normalize": normalize,
        "optimizer": functools.partial(add_updates, groups=groups),
        "simplify": simplify,
        "recompute": recompute,
        "boxing": insert_boxing,
        "prune": prune,
        "bucketing": bucket_all_reduces,
    }
    for name, step in passes.items():
        started = time.perf_counter()
        try:
            job = step(job)
            if observe is not None:
                observe(name, time.perf_counter() - started, job)
            verify(job)
        except Exception as error:
            error.add_note(f"in the {name} pass of job {job.name}")
            raise
    return job
