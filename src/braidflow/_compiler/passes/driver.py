"""The compiler's passes, in order. Each is a function from job to job.

To add a pass, write such a function and add a line to `compile_job`. Its result is verified, any
error names it, and `graph.debug(3)` prints the job after it.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from braidflow._compiler.ir.job import Job, verify
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.boxing import insert_boxing
from braidflow._compiler.passes.dispatching import dispatch_rows
from braidflow._compiler.passes.gradients import (
    add_updates,
    collect_gradients,
    place_gradient_code,
    widen_sums,
)
from braidflow._compiler.passes.normalize import normalize, number_draws, prune, simplify
from braidflow._compiler.passes.overlap import bucket_reductions, prefetch
from braidflow._compiler.passes.recompute import recompute
from braidflow._compiler.passes.schedules import sort_sections
from braidflow._compiler.passes.shares import share_updates
from braidflow._compiler.passes.stages import assign_stages
from braidflow._compiler.passes.unsorting import unsort
from braidflow._compiler.passes.zero import shard_variables

Observer = Callable[[str, float, Job], None]
"""Is called after each pass with its name, its time in seconds and its result."""


def compile_job(job: Job, options: Options | None = None, observe: Observer | None = None) -> Job:
    """Turn a recorded job into one that can be lowered. Every rank gets the same job.

    The result has the same feeds in the same order, but a variable may have a new layout.
    """
    options = options or Options()

    def run(name: str, step: Callable[[Job], Job]) -> None:
        nonlocal job
        job = _run_pass(name, step, job, observe)

    # Make the job pure and small.
    run("normalize", normalize)
    run("simplify", simplify)
    run("unsort", unsort)
    run("wide sums", lambda job: widen_sums(job, options))
    run("draws", lambda job: number_draws(job, options))

    # Decide where and when each op runs, and what is kept in memory.
    run("gradient code", lambda job: place_gradient_code(job, options))
    run("stages", lambda job: assign_stages(job, options))
    run("recompute", recompute)
    run("zero", lambda job: shard_variables(job, options))
    run("shares", lambda job: share_updates(job, options))

    # Complete the training step.
    run("gradients", lambda job: collect_gradients(job, options))
    run("optimizer", lambda job: add_updates(job, options))

    # Add the communication. From here on, layouts are final.
    run("boxing", lambda job: insert_boxing(job, options))
    run("dispatch", dispatch_rows)
    run("prune", prune)

    # Order the ops, so that stages work side by side and communication overlaps computation.
    run("sections", lambda job: sort_sections(job, options))
    run("prefetch", prefetch)
    run("bucketing", bucket_reductions)
    return job


def _run_pass(name: str, step: Callable[[Job], Job], job: Job, observe: Observer | None) -> Job:
    started = time.perf_counter()
    try:
        result = step(job)
        if observe is not None:  # First, so that a broken job can be read.
            observe(name, time.perf_counter() - started, result)
        if result is not job:
            verify(result)
    except Exception as error:
        error.add_note(f"in the {name} pass of job {job.name}")
        raise
    return result
