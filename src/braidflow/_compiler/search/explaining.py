"""`Graph.explain` and `Graph.profile`: a step's predicted costs, and a trace of its real ones."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from braidflow._compiler.ir.analysis import device_type_of
from braidflow._compiler.ir.plan import Instruction
from braidflow._compiler.passes.recompute import SINGLE_OPS
from braidflow._compiler.runtime.agreement import ranks_of
from braidflow._compiler.runtime.codegen import Function
from braidflow._compiler.runtime.executable import Executable
from braidflow._compiler.runtime.program import Program
from braidflow._compiler.search.costs import cluster_for
from braidflow._compiler.search.prediction import Prediction
from braidflow._compiler.search.report import Report, build_report, in_turn
from braidflow._tensor.comm import groups, world


def explain(parts: Sequence[Executable], cluster_file: str | os.PathLike[str] | None) -> Report:
    """Predict a compiled step's time and memory, and report them with its settings."""
    return functools.reduce(in_turn, (_explain_part(part, cluster_file) for part in parts))


def _explain_part(executable: Executable, cluster_file: str | os.PathLike[str] | None) -> Report:
    job, options = executable.job, executable.options
    cluster = cluster_for(device_type_of(job), cluster_file)
    settings: dict[str, int | str] = {"ranks": len(ranks_of(job)) or 1}
    if options.context is not None:
        settings["context ranks"] = options.context.parts_along(1)
    if options.micro_batches > 1:
        settings["micro-batches"] = options.micro_batches
    if stages := max((op.origin.stage for op in job.ops), default=0):
        settings |= {"stages": stages + 1, "schedule": options.schedule}
    if options.zero is not None:
        settings["ZeRO stage"] = options.zero.stage
    if blocks := {op.origin.scope.checkpointed_block for op in job.ops} - {None, SINGLE_OPS}:
        settings["checkpointed blocks"] = len(blocks)
    repeated = [op for op in job.ops if op.origin.scope.checkpointed_block is SINGLE_OPS]
    if count := sum(op.origin.phase != "forward" and op.call is not None for op in repeated):
        settings["recomputed ops"] = count
    return build_report(Prediction(job, executable.updates.slots, cluster), settings)


@contextlib.contextmanager
def profiling(parts: Sequence[Executable], path: str | os.PathLike[str]) -> Iterator[None]:
    """Run a step with programs that time each instruction, and write the trace."""
    trace, usual = _Trace(), [part.program for part in parts]
    try:
        for part in parts:
            part.program = Program(part.job, trace.timed, part.options.fused)
        trace.start()
        yield
    finally:
        for part, program in zip(parts, usual, strict=True):
            part.program = program
    trace.write(path)


class _Trace:
    """The timings of one step on every rank, in the Chrome trace format that Perfetto opens."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []

    def timed(self, function: Function, instruction: Instruction) -> Function:
        """Wrap the function of an instruction, so that each call adds an event."""
        origin = instruction.origin
        event = {"ph": "X", "pid": world.get_rank(), "tid": 0, "cat": origin.phase}
        event["name"] = f"{origin.scope.name}: {instruction.name}"
        event["args"] = {"module": origin.scope.name, "source": origin.line}
        on_gpu = any(r.spec and r.spec.device.type == "cuda" for r in instruction.outputs)

        def run(*args: object, **kwargs: object) -> object:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if on_gpu:
                torch.cuda.synchronize()
            self._events.append({**event, "ts": start, "dur": time.perf_counter() - start})
            return result

        return run

    def start(self) -> None:
        """Set every rank's clock to zero, as the ranks leave a barrier."""
        groups.gather_values(None)
        self._zero = time.perf_counter()

    def write(self, path: str | os.PathLike[str]) -> None:
        """Gather all ranks' events. The first rank writes the file."""
        own = [
            {**event, "ts": (event["ts"] - self._zero) * 1e6, "dur": event["dur"] * 1e6}
            for event in self._events
        ]
        rank = world.get_rank()
        own.append(
            {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank}"}}
        )
        events = [event for found in groups.gather_values(own).values() for event in found]
        if rank == 0:
            Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
