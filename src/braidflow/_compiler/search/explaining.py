"""What a graph says of a step: its predicted costs, and a measured trace."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from braidflow._compiler.runtime.agreement import ranks_of
from braidflow._compiler.runtime.executable import Executable
from braidflow._compiler.runtime.program import Program
from braidflow._compiler.search.costs import cluster_for
from braidflow._compiler.search.prediction import Prediction
from braidflow._compiler.search.report import Report, build_report
from braidflow._compiler.search.tracing import Trace


def explain(executable: Executable, cluster_file: str | os.PathLike[str] | None) -> Report:
    """Predict a compiled step's time and memory, and report them with its settings."""
    job, options = executable.job, executable.options
    on_gpu = any(feed.value.spec.device.type == "cuda" for feed in job.feeds)
    cluster = cluster_for("cuda" if on_gpu else "cpu", cluster_file)
    settings: dict[str, int | str] = {"ranks": len(ranks_of(job)) or 1}
    if options.micro_batches > 1:
        settings["micro-batches"] = options.micro_batches
    if stages := max((op.origin.stage for op in job.ops), default=0):
        settings |= {"stages": stages + 1, "schedule": options.schedule}
    if options.zero is not None:
        settings["ZeRO stage"] = options.zero.stage
    if blocks := {op.origin.scope.checkpointed_block for op in job.ops} - {None}:
        settings["checkpointed blocks"] = len(blocks)
    return build_report(Prediction(job, executable.updates.slots, cluster), cluster, settings)


@contextlib.contextmanager
def profiling(executable: Executable, path: str | os.PathLike[str]) -> Iterator[None]:
    """Run the executable with a program that times each instruction, and write the trace."""
    trace, usual = Trace(), executable.program
    executable.program = Program(executable.job, trace.timed, executable.options.fused)
    try:
        trace.start()
        yield
    finally:
        executable.program = usual
    trace.write(path)
