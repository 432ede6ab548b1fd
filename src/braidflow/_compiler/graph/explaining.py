"""What a graph says of a step: its predicted costs, and a measured trace."""

from __future__ import annotations

import os
from typing import Any, NoReturn

import torch

from braidflow._base.errors import SimulatedCall
from braidflow._compiler.graph.step import Recipe, Step
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._compiler.runtime.program import Program
from braidflow._compiler.search.costs import cluster_for
from braidflow._compiler.search.prediction import Prediction
from braidflow._compiler.search.report import Report, describe
from braidflow._compiler.search.tracing import Trace


def explain(step: Step, recipe: Recipe) -> Report:
    job, options, automatic = step.job, step.options, recipe.config._automatic
    on_gpu = any(feed.value.spec.device.type == "cuda" for feed in job.feeds)
    file = automatic.request.cluster if automatic else None
    cluster = cluster_for("cuda" if on_gpu else "cpu", file)
    settings: dict[str, Any] = {"ranks": len(ranks_of(job)) or 1}
    if options.micro_batches > 1:
        settings["micro-batches"] = options.micro_batches
    if stages := max((op.origin.stage for op in job.ops), default=0):
        settings |= {"stages": stages + 1, "schedule": options.schedule}
    if options.zero is not None:
        settings["ZeRO stage"] = options.zero.stage
    if blocks := {op.origin.scope.checkpointed_block for op in job.ops} - {None}:
        settings["checkpointed blocks"] = len(blocks)
    return describe(Prediction(job, step.slots, cluster), cluster, settings)


def refuse_call(step: Step, recipe: Recipe) -> NoReturn:
    error = SimulatedCall(f"{recipe.name} cannot run on simulated ranks: call its explain()")
    error.report = explain(step, recipe)
    raise error


def profile(
    step: Step, inputs: list[torch.Tensor], variables: list[Any], path: str | os.PathLike[str]
) -> Any:
    trace, usual = Trace(), step.program
    step.program = Program(step.job, trace.timed, step.options.fused)
    try:
        trace.start()
        result = step.run(inputs, variables)
    finally:
        step.program = usual
    trace.write(path)
    return result
