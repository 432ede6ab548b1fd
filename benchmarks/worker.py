"""One rank of one contestant: `python -m benchmarks.worker WORKLOAD CONTESTANT time|check`."""

from __future__ import annotations

import gc
import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import models, resident
from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.steps import Trainer
from benchmarks.workloads import WORKLOADS, Workload

_CHECKED_UPDATES = 3


def measure(workload: Workload, contestant: Contestant, timed: bool) -> dict[str, Any]:
    steps = importlib.import_module(f"benchmarks.steps.{contestant.steps}")
    trainer: Trainer = steps.prepare(workload, **contestant.options)
    step = _synchronized(trainer.step) if workload.on_gpu else trainer.step
    batches = [tuple(map(trainer.place, batch)) for batch in models.batches(workload.model)]

    result: dict[str, Any] = {}
    seconds, warm = [], workload.model.warm_steps
    timed_steps = min(workload.model.timed_steps, contestant.most_timed_steps)
    for number in range(warm + timed_steps if timed else _CHECKED_UPDATES + 1):
        # One batch at first: on fresh random labels the loss would hardly depend on the updates.
        inputs, labels = batches[max(0, number - _CHECKED_UPDATES) % len(batches)]
        start = time.perf_counter()
        loss = step(inputs, labels)
        seconds.append(time.perf_counter() - start)
        if number == 0:
            result["first_step_at"] = time.time()
        if number == _CHECKED_UPDATES:
            result["loss"] = trainer.read(loss)
    result["step_seconds"] = statistics.median(seconds[warm:]) if timed else 0.0
    result["peak_bytes"] = resident.own_peak()
    if trainer.close is not None:
        trainer.close()
    return result


def _synchronized(step: Any) -> Any:
    cuda = importlib.import_module("torch.cuda")

    def whole_step(inputs: Any, labels: Any) -> Any:
        loss = step(inputs, labels)
        cuda.synchronize()
        return loss

    return whole_step


def main() -> None:
    workload, contestant, mode = sys.argv[1:]
    rank = os.environ.get("RANK", "0")  # read first: importing OneFlow rewrites it
    result = measure(WORKLOADS[workload], CONTESTANTS[contestant], timed=mode == "time")
    Path(os.environ["BENCHMARK_FOLDER"], f"{rank}.json").write_text(json.dumps(result))
    gc.freeze()  # Collecting PyTorch's modules at exit would take a second in every run.


if __name__ == "__main__":
    main()
