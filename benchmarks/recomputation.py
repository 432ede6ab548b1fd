"""A memory limit against marked blocks, on a 12-layer GPT: `python -m benchmarks.recomputation`.

The limit leaves room for half of the activations. The three steps take turns in one process.
"""

from __future__ import annotations

import dataclasses
import statistics
import time
from typing import Any

import torch

import braidflow as flow
from benchmarks import models, report
from benchmarks.memory import step_peak
from benchmarks.workloads import ADAMW, MODELS

_MODEL = dataclasses.replace(MODELS["gpt"], layers=12)
_ROUNDS, _TARGET = 15, 1.1


class _Step(flow.nn.Graph):
    def __init__(self, marks_blocks: bool = False, limit: float | None = None) -> None:
        super().__init__()
        self.module = module = models.build(torch, _MODEL)
        self.add_optimizer(flow.optim.AdamW(module.parameters(), **ADAMW))
        self.config.set_memory_limit(limit)
        for layer in list(self.module.network)[1:-1]:
            layer.to(flow.nn.graph.GraphModule).activation_checkpointing = marks_blocks

    def build(self, inputs: Any, labels: Any) -> Any:
        (loss := self.module(inputs, labels)).backward()
        return loss


def main() -> None:
    torch.set_num_threads(1)
    batch = [*map(torch.from_numpy, models.batches(_MODEL)[0])]
    (stage,) = (plain := _Step()).explain(*batch).data["stages"]
    limit = stage["peak_bytes"] - stage["peak_by_kind"]["activations"] / 2
    steps = {"nothing": plain, "every block": _Step(True), "a limit": _Step(limit=limit)}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + _ROUNDS):
        losses = []
        for name, step in steps.items():
            started = time.perf_counter()
            losses.append(step(*batch).item())
            seconds[name].append(time.perf_counter() - started)
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-4, atol=0)
    print("| recomputed | a step (ms) | its tensors (MB) |\n| --- | --- | --- |")
    for name, step in steps.items():
        median = statistics.median(seconds[name][1:])
        print(f"| {name} | {median * 1e3:.0f} | {step_peak(step, batch) / 1e6:.0f} |")
    ratios = [a / b for a, b in zip(seconds["every block"], seconds["a limit"], strict=True)][1:]
    low, ratio, high = statistics.quantiles(ratios)
    verdict = "met" if ratio >= _TARGET else "MISSED"
    print(f"{ratio:.2f}x, with quartiles {low:.2f} and {high:.2f} ({verdict}: {_TARGET}x)")
    print(report.machine())


if __name__ == "__main__":
    main()
