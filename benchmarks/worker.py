"""One rank of one contestant: `python -m benchmarks.worker WORKLOAD CONTESTANT STEPS`.

It times at most that many steps. With 0 it runs only those that the check of the loss needs.
"""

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
from benchmarks.steps import Loop, Trainer
from benchmarks.workloads import WORKLOADS, Workload

_CHECKED_UPDATES = 3


def measure(workload: Workload, contestant: Contestant, most_steps: int) -> dict[str, Any]:
    trainer: Trainer = _prepared(workload, contestant)
    cuda = importlib.import_module("torch.cuda") if workload.on_gpu else None
    batches = list(map(trainer.placed, models.batches(workload.model)))

    result: dict[str, Any] = {}
    seconds, warm = [], workload.model.warm_steps
    timed, is_chat = most_steps > 0, workload.model.is_chat
    timed_steps = min(workload.model.timed_steps, most_steps)
    for number in range(max(timed * (warm + timed_steps), _CHECKED_UPDATES + 1)):
        # One batch at first: on fresh random labels the loss would hardly depend on the updates.
        at = number if is_chat else max(0, number - _CHECKED_UPDATES)
        inputs, labels = batches[at % len(batches)]
        start = time.perf_counter()
        loss = trainer.step(inputs, labels)
        # Between these steps the host runs ahead of the GPU, as it does in real training.
        if cuda and number in (0, warm - 1, warm + timed_steps - 1):
            cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if number == 0:
            result["first_step_at"] = time.time()
        if number == _CHECKED_UPDATES:
            result["loss"] = trainer.read(loss)
    average = statistics.mean if cuda or is_chat else statistics.median
    result["step_seconds"] = average(seconds[warm:][:timed_steps]) if timed else 0.0
    # What is allocated would leave out the pools of CUDA graphs.
    result["peak_bytes"] = cuda.max_memory_reserved() if cuda else resident.own_peak()
    if timed and workload.model.is_long and not contestant.is_peer:
        memory = importlib.import_module("benchmarks.memory")
        result["step_bytes"] = memory.step_peak(trainer.step, batches[0])
    if trainer.expert_share is not None:
        result["expert_share"] = trainer.expert_share()
    if trainer.close is not None:
        trainer.close()
    return result


def measure_whole_run(workload: Workload, contestant: Contestant) -> dict[str, Any]:
    """The clock starts once PyTorch and the model's library are imported, which all need."""
    model = workload.model
    models.build(importlib.import_module("torch"), model)
    if model.through_trainer:
        importlib.import_module("transformers.trainer")
    batches, count = models.batches(model), model.timed_steps
    if not (contestant.is_peer or model.through_trainer):  # To see what a new length costs.
        batches += [batch for batch in models.shorter_batches(model) for _ in range(2)]
    losses, ends = [], []

    def after_step(loss: float | None) -> None:
        losses.append(loss)
        ends.append(time.perf_counter())

    started_at, started = time.time(), time.perf_counter()
    loop: Loop = _prepared(workload, contestant)
    loop.run(batches, after_step)
    later = [ends[n] - ends[n - 1] for n in range(count, len(batches))]
    extra = [later[n] - later[n + 1] for n in range(0, len(later), 2)]
    return {
        "first_step_at": started_at + ends[0] - started,
        "loss": losses[_CHECKED_UPDATES],
        "losses": losses[:count],
        "step_seconds": ends[count - 1] - started,
        "new_length_seconds": statistics.median(extra) if extra else None,
        "peak_bytes": resident.own_peak(),
    }


def _prepared(workload: Workload, contestant: Contestant) -> Any:
    if workload.model.through_trainer:
        steps = importlib.import_module("benchmarks.steps.hf_trainer")
        return steps.TrainerLoop(workload, contestant.steps == "graph", contestant.compiles)
    steps = importlib.import_module(f"benchmarks.steps.{contestant.steps}")
    return steps.prepare(workload, **contestant.options)


def main() -> None:
    work, name, most_steps = sys.argv[1:]
    workload, contestant = WORKLOADS[work], CONTESTANTS[name]
    rank = os.environ.get("RANK", "0")  # read first: importing OneFlow rewrites it
    if workload.model.whole_run:
        result = measure_whole_run(workload, contestant)
    else:
        result = measure(workload, contestant, int(most_steps))
    Path(os.environ["BENCHMARK_FOLDER"], f"{rank}.json").write_text(json.dumps(result))
    gc.freeze()  # Collecting PyTorch's modules at exit would take a second in every run.


if __name__ == "__main__":
    main()
