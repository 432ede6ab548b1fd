"""One rank of one contestant: `python -m benchmarks.worker WORK CONTESTANT time|check`."""

from __future__ import annotations

import importlib
import json
import os
import resource
import statistics
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.steps import Trainer
from benchmarks.works import WORKS, Work

_CHECKED_UPDATES = 3


def measure(work: Work, contestant: Contestant, timed: bool) -> dict[str, float]:
    steps = importlib.import_module(f"benchmarks.steps.{contestant.steps}")
    trainer: Trainer = steps.prepare(work, **contestant.options)
    batches = [tuple(map(trainer.place, batch)) for batch in models.batches(work.model)]

    # One batch throughout: on fresh random labels the loss would hardly depend on the updates.
    loss = trainer.step(*batches[0])
    first_step_at = time.time()
    for _ in range(_CHECKED_UPDATES):
        loss = trainer.step(*batches[0])
    result = {"loss": trainer.read(loss), "first_step_at": first_step_at}

    result["step_seconds"] = _median_step(trainer, batches, work) if timed else 0.0
    unit = 1 if sys.platform == "darwin" else 1024
    result["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if trainer.close is not None:
        trainer.close()
    return result


def _median_step(trainer: Trainer, batches: list[tuple[Any, ...]], work: Work) -> float:
    step, seconds = trainer.step, []
    for inputs, labels in islice(cycle(batches), work.model.warm_steps + work.model.timed_steps):
        start = time.perf_counter()
        step(inputs, labels)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[work.model.warm_steps :])


def main() -> None:
    work, contestant, mode = sys.argv[1:]
    rank = os.environ.get("RANK", "0")  # read first: importing OneFlow rewrites it
    result = measure(WORKS[work], CONTESTANTS[contestant], timed=mode == "time")
    Path(os.environ["BENCHMARK_FOLDER"], f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
