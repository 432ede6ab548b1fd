"""Time a GPT step's matrix products in each CPU library. As a program, print the rates as JSON."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.works import MODELS, Model
from braidflow._base import torch_internals


class Product(NamedTuple):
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


def products(model: Model) -> Counter[Product]:
    """How often one training step of a GPT computes each product."""
    (sequences, length), width, hidden = model.labels, model.width, model.hidden
    rows, found = sequences * length, Counter[Product]()
    layer = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
    for inputs, outputs in [*layer * model.layers, (width, model.classes)]:
        found[Product(rows, inputs, outputs, right_transposed=True)] += 1
        found[Product(rows, outputs, inputs)] += 1  # the input's gradient
        found[Product(outputs, rows, inputs, left_transposed=True)] += 1  # the weight's
    heads, part = (sequences * model.heads,), width // model.heads
    for attention in (
        Product(length, part, length, right_transposed=True, batch=heads),  # scores; their gradient
        Product(length, length, part, batch=heads),  # the output; the queries' gradient
        Product(length, length, part, left_transposed=True, batch=heads),  # the keys'; the values'
    ):
        found[attention] += 2 * model.layers
    return found


def calls(product: Product) -> dict[str, Callable[[], Any]]:
    """For each library, a call that computes the product of the same two operands."""
    a = _operand(product.batch, product.rows, product.inner, product.left_transposed)
    b = _operand(product.batch, product.inner, product.columns, product.right_transposed)
    out = torch.empty(*product.batch, product.rows, product.columns)
    arrays = a.numpy(), b.numpy(), out.numpy()
    found = {"ATen": lambda: torch.matmul(a, b, out=out), "NumPy": lambda: np.matmul(*arrays)}
    if (onednn := torch_internals.onednn_product()) is not None:
        found["oneDNN"] = lambda: onednn(a, b, out, 0, 1) or out
    return found


def seconds(by_library: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The best time of each call. They take turns."""
    best = dict.fromkeys(by_library, math.inf)
    for _ in range(repeats):
        for library, call in by_library.items():
            start = time.perf_counter()
            call()
            best[library] = min(best[library], time.perf_counter() - start)
    return best


def rates(model: Model) -> dict[str, float]:
    """Each library's GFLOP/s over the products of the linear layers."""
    linear = {product: count for product, count in products(model).items() if not product.batch}
    totals = Counter[str]()
    for product, count in linear.items():
        totals.update({name: count * each for name, each in seconds(calls(product), 5).items()})
    flops = sum(count * product.flops for product, count in linear.items())
    return {library: flops / total / 1e9 for library, total in totals.items()}


def _operand(batch: tuple[int, ...], rows: int, columns: int, transposed: bool) -> torch.Tensor:
    return torch.rand(*batch, columns, rows).mT if transposed else torch.rand(*batch, rows, columns)


if __name__ == "__main__":
    print(json.dumps(rates(MODELS["gpt"])))
