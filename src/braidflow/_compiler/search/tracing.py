"""Time every instruction of a step, for a trace that Perfetto opens."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

import torch

from braidflow._compiler.ir.plan import Instruction
from braidflow._compiler.runtime.codegen import Function
from braidflow._tensor.comm import groups, world


class Trace:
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
        """The ranks' clocks are set to zero as they leave a barrier."""
        groups.gather_values(None)
        self._zero = time.perf_counter()

    def write(self, path: str | os.PathLike[str]) -> None:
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
