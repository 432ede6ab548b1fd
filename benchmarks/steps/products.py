"""The floor under a step: its matrix products and nothing else."""

from __future__ import annotations

from typing import Any

from benchmarks import libraries
from benchmarks.steps import Trainer
from benchmarks.works import Work


def prepare(work: Work) -> Trainer:
    fastest = []
    for product, count in libraries.products(work.model).items():
        calls = libraries.calls(product)
        seconds = libraries.seconds(calls, repeats=3)
        fastest += [calls[min(seconds, key=seconds.__getitem__)]] * count

    def step(inputs: Any, labels: Any) -> None:
        for call in fastest:
            call()

    return Trainer(lambda array: array, step, lambda _: None)
