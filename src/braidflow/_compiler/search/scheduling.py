"""Choose the schedule of a pipeline whose graph names none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from braidflow._compiler.ir.analysis import device_type_of
from braidflow._compiler.ir.job import HostCall, Job
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.passes.schedules import sort_sections
from braidflow._compiler.passes.stages import stage_placements
from braidflow._compiler.search.budget import with_present_sizes
from braidflow._compiler.search.costs import TYPICAL
from braidflow._compiler.search.prediction import Prediction

FEWEST_TRAINED_BYTES = 4 << 20
"""A smaller step gains less than the trial costs."""
_LEAST_GAIN = 0.03


def with_schedule(job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
    """Take the zero-bubble schedule if it is predicted to beat 1F1B, with no higher a peak.

    It is not tried with ZeRO, whose buckets would all be held until the weights' gradients are
    made, nor with host calls, whose order it may change.
    """
    is_small = sum(variable.spec.nbytes for variable in job.gradients) < FEWEST_TRAINED_BYTES
    has_host_calls = any(isinstance(op.action, HostCall) for op in job.ops)
    if is_small or options.zero or has_host_calls or not stage_placements(job):
        return job, options
    compiled = compile_job(with_present_sizes(job), options)
    fuller = replace(options, schedule="zero_bubble")
    usual, other = (
        Prediction(each, slots, TYPICAL[device_type_of(job)])
        for each in (compiled, sort_sections(compiled, fuller))
    )
    is_faster = other.seconds < (1 - _LEAST_GAIN) * usual.seconds
    return job, fuller if is_faster and other.peak_bytes <= usual.peak_bytes else options
