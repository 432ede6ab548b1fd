"""Time a GPT step's matmuls in each CPU backend. As a program, print the rates as JSON."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.workloads import MODELS, Model
from braidflow._base import torch_internals


class Matmul(NamedTuple):
    """`batch` times (rows, inner) by (inner, columns). A transposed operand is a view."""

    rows: int
    inner: int
    columns: int
    left_transposed: bool = False
    right_transposed: bool = False
    batch: tuple[int, ...] = ()

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.batch) * self.rows * self.inner * self.columns


def matmuls(model: Model) -> Counter[Matmul]:
    """How often one training step of a GPT computes each matmul."""
    (sequences, length), width, hidden = model.labels, model.width, model.hidden
    rows, found = sequences * length, Counter[Matmul]()
    layer = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
    for inputs, outputs in [*layer * model.layers, (width, model.classes)]:
        found[Matmul(rows, inputs, outputs, right_transposed=True)] += 1
        found[Matmul(rows, outputs, inputs)] += 1  # the input's gradient
        found[Matmul(outputs, rows, inputs, left_transposed=True)] += 1  # the weight's
    heads, part = (sequences * model.heads,), width // model.heads
    for attention in (
        Matmul(length, part, length, right_transposed=True, batch=heads),  # scores; their gradient
        Matmul(length, length, part, batch=heads),  # the output; the queries' gradient
        Matmul(length, length, part, left_transposed=True, batch=heads),  # the keys'; the values'
    ):
        found[attention] += 2 * model.layers
    return found


def calls(matmul: Matmul) -> dict[str, Callable[[], Any]]:
    """For each backend, a call that computes the matmul of the same two operands."""
    a = _operand(matmul.batch, matmul.rows, matmul.inner, matmul.left_transposed)
    b = _operand(matmul.batch, matmul.inner, matmul.columns, matmul.right_transposed)
    out = torch.empty(*matmul.batch, matmul.rows, matmul.columns)
    arrays = a.numpy(), b.numpy(), out.numpy()
    found = {"ATen": lambda: torch.matmul(a, b, out=out), "NumPy": lambda: np.matmul(*arrays)}
    if (onednn := torch_internals.onednn_product()) is not None:
        found["oneDNN"] = lambda: onednn(a, b, out, 0, 1) or out
    return found


def seconds(by_backend: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The best CPU time of each call, which a busy machine hardly changes. They take turns."""
    best = dict.fromkeys(by_backend, math.inf)
    for _ in range(repeats):
        for backend, call in by_backend.items():
            start = time.process_time()
            call()
            best[backend] = min(best[backend], time.process_time() - start)
    return best


def rates(model: Model) -> dict[str, float]:
    """Each backend's GFLOP/s over the matmuls of the linear layers."""
    linear = {matmul: count for matmul, count in matmuls(model).items() if not matmul.batch}
    totals = Counter[str]()
    for matmul, count in linear.items():
        totals.update({name: count * each for name, each in seconds(calls(matmul), 5).items()})
    flops = sum(count * matmul.flops for matmul, count in linear.items())
    return {backend: flops / total / 1e9 for backend, total in totals.items()}


def _operand(batch: tuple[int, ...], rows: int, columns: int, transposed: bool) -> torch.Tensor:
    return torch.rand(*batch, columns, rows).mT if transposed else torch.rand(*batch, rows, columns)


if __name__ == "__main__":
    print(json.dumps(rates(MODELS["gpt"])))
