"""The floor under a step: its matmuls and nothing else."""

from __future__ import annotations

from typing import Any

from benchmarks import backends
from benchmarks.steps import Trainer
from benchmarks.workloads import Workload


def prepare(workload: Workload) -> Trainer:
    fastest = []
    for matmul, count in backends.matmuls(workload.model).items():
        calls = backends.calls(matmul)
        seconds = backends.seconds(calls, repeats=3)
        fastest += [calls[min(seconds, key=seconds.__getitem__)]] * count

    def step(inputs: Any, labels: Any) -> None:
        for call in fastest:
            call()

    return Trainer(lambda array: array, step, lambda _: None)
