"""Race found layouts against hand-written ones, and predictions against measurements.

braidflow calibrate cluster.json
braidflow run --ranks 2 -m benchmarks.auto_parallel cluster.json
"""

from __future__ import annotations

import dataclasses
import os
import statistics
import sys
import time
from typing import Any

import torch
from torch import nn

import braidflow as flow
from benchmarks import models, report
from benchmarks.memory import step_peak
from benchmarks.workloads import ADAMW, MODELS

S = flow.sbp.split
_ROUNDS = 41
_COLUMNS_THEN_ROWS = {"*.0.weight": S(0), "*.0.bias": S(0), "*.2.weight": S(1)}
_GPT = {
    "*.qkv.*": flow.parallel.split_in_units(0, 64, groups=3),
    "*.out.weight": flow.parallel.split_in_units(1, 64),
    **{f"*.mlp{name[1:]}": sbp for name, sbp in _COLUMNS_THEN_ROWS.items()},
    "network.[05].weight": S(0),
}


class _Table(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(200_000, 64), nn.Linear(64, 64)

    def forward(self, rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(self.table(rows)), labels)


def _sized(name: str, **sizes: Any) -> tuple[Any, Any]:
    model = dataclasses.replace(MODELS[name], **sizes)
    return lambda: models.build(torch, model), models.batches(model)[0]


def _cases() -> dict[str, tuple[Any, Any, dict[str, Any]]]:
    numbers = torch.Generator().manual_seed(0)
    lookups = [torch.randint(count, (1024,), generator=numbers) for count in (200_000, 64)]
    return {
        "narrow MLP, 16,384 rows": (*_sized("mlp", labels=(16384,)), _COLUMNS_THEN_ROWS),
        "wide MLP, 32 rows": (*_sized("ffn", labels=(32,)), _COLUMNS_THEN_ROWS),
        "table of 200,000 rows": (_Table, lookups, {"table.weight": S(1)}),
        "GPT, 8 x 32 tokens": (*_sized("gpt", labels=(8, 32)), _GPT),
    }


class _Step(flow.nn.Graph):
    def build(self, inputs: Any, labels: Any) -> Any:
        (loss := self.module(inputs, labels)).backward()
        return loss


def _prepared(make: Any, batch: Any, layout: str, patterns: Any) -> tuple[Any, list[Any]]:
    torch.manual_seed(0)
    mesh, graph = (
        flow.parallel.Mesh("cpu", **{"data" if layout == "data" else "tensor": -1}),
        _Step(),
    )
    graph.module = module = flow.parallel.lay_out(
        make(), mesh, patterns if layout == "split" else None
    )
    graph.add_optimizer(flow.optim.AdamW(module.parameters(), **ADAMW))
    graph.config.enable_auto_parallel(layout == "found")
    return graph, [*map(mesh.batch, batch)]


def _race(graphs: dict[str, tuple[Any, list[Any]]]) -> dict[str, float]:
    losses = [[graph(*batch) for _ in range(3)][-1].item() for graph, batch in graphs.values()]
    assert max(losses) - min(losses) < 1e-3 * max(losses), losses
    seconds: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(_ROUNDS):
        for name, (graph, batch) in graphs.items():
            graph(*batch)
            start = time.perf_counter()
            graph(*batch)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    os.environ["BRAIDFLOW_CLUSTER"] = sys.argv[1]
    lines = [
        "| model | data parallel (ms) | split by hand (ms) | found (ms) | found over the best "
        "| predicted time over measured | predicted memory over measured |",
        "| --- " * 7 + "|",
    ]
    for name, (make, batch, patterns) in _cases().items():
        graphs = {
            kind: _prepared(make, batch, kind, patterns) for kind in ("data", "split", "found")
        }
        seconds, (graph, inputs) = _race(graphs), graphs["found"]
        predicted = graph.explain().data
        weights = sum(p.to_local().nbytes for p in graph.module.to(nn.Module).parameters())
        held = 3 * weights + sum(x.to_local().nbytes for x in inputs)  # With AdamW's two slots.
        ratios = (
            seconds["found"] / min(seconds["data"], seconds["split"]),
            predicted["predicted_seconds"] / seconds["found"],
            predicted["peak_bytes"] / (held + step_peak(graph, inputs)),
        )
        cells = [*(f"{1e3 * s:.1f}" for s in seconds.values()), *(f"{r:.2f}" for r in ratios)]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    if flow.env.get_rank() == 0:
        print(*lines, report.machine(), sep="\n")


if __name__ == "__main__":
    main()
