"""Warnings for steps that compile, but do not do what their author means."""

from __future__ import annotations

from braidflow._base.source_lines import advise
from braidflow._compiler.graph.step import Step
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._tensor.comm import world


def review_first_plan(step: Step) -> None:
    if step.options.zero is not None and world.get_world_size() > 1 and not ranks_of(step.job):
        advise(
            f"enable_zero() splits nothing, since {step.job.name} has only local tensors: each "
            "rank trains a copy of its own. Call flow.parallel.lay_out(model, mesh), and pass "
            "mesh.batch(data)"
        )


def note_recording_again(name: str, change: str) -> None:
    advise(
        f"{name} runs `build` again, because {change}. That is right but slow, and happens "
        "whenever such state has a value that no kept plan was made for. Pass a value that "
        "changes often as a tensor, keep a counter in a buffer, and draw with torch"
    )


def note_constant_recompiling(name: str, plans: int, change: str) -> None:
    advise(
        f"{name} has been compiled {plans} times, which is slow; this time {change}. Pass a "
        "number that changes as a tensor and pad batches to a few shapes, or else raise "
        "config.set_plan_cache_size()"
    )
