"""Time a training step of an embedding that holds 10 million keys against one of 100,000.

    python -m benchmarks.embedding [--rounds N] [--disk MiB]
    braidflow run --ranks 2 -m benchmarks.embedding

The step is a lookup, one linear layer and the update, in a graph. Every batch has the same number
of distinct keys, drawn anew from the whole table, so the large table's rows are in no CPU cache.
Both tables are full, take turns in one process, and are compared with plain PyTorch before timing.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
import time

import numpy as np
import torch

import braidflow as flow
from benchmarks.report import machine
from braidflow import one_embedding
from braidflow._tensor.comm.groups import gather_values

_SMALL, _LARGE, _MOST = 100_000, 10_000_000, 1.3
_BATCH, _FIELDS, _WIDTH, _STEPS_IN_A_ROUND = 1024, 26, 16, 10
_SIZE_FACTORS, _RATES = {"SGD": 1, "Adam": 3}, {"SGD": 0.2, "Adam": 0.01}


def _keys(numbers: np.ndarray) -> torch.Tensor:
    """Spread numbers over all 64 bits. The factor is odd, so distinct ones stay distinct."""
    return torch.from_numpy((numbers.astype(np.uint64) * 0x9E3779B97F4A7C15).view(np.int64))


def _split(whole: torch.Tensor) -> torch.Tensor:
    return flow.tensor(whole.numpy(), placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.numpy())


class Step(flow.nn.Graph):
    def __init__(self, model: flow.nn.Module, optimizer: flow.optim.Optimizer) -> None:
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, ids: torch.Tensor) -> torch.Tensor:
        loss = (self.model(ids) - 1).square().mean()
        loss.backward()
        return loss


class Run:
    """A full table, and its step."""

    def __init__(self, size: int, rule: str, folder: str, cache_mb: float | None) -> None:
        sizes = {"capacity": size, "size_factor": _SIZE_FACTORS[rule]}
        store = one_embedding.make_device_mem_store_options(folder, **sizes)
        if cache_mb:
            store = one_embedding.make_cached_ssd_store_options(cache_mb, folder, **sizes)
        initializer = one_embedding.make_uniform_initializer(-1, 1)
        self.size, self.rng = size, np.random.default_rng(0)
        self.table = one_embedding.Embedding(
            f"{rule}-{size}", _WIDTH, flow.float32, flow.int64, None, store, initializer
        )
        self.top = flow.nn.Linear(_FIELDS * _WIDTH, 1)
        model = flow.nn.Sequential(self.table, flow.nn.Flatten(), self.top)
        model.to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
        self.step = Step(model, getattr(flow.optim, rule)(model.parameters(), lr=_RATES[rule]))
        self._fill()
        self._compare_with_pytorch(rule)

    @torch.no_grad()
    def _fill(self) -> None:
        for start in range(0, self.size, 20_000):
            self.table(_split(_keys(np.arange(start, start + 20_000))))
        with contextlib.suppress(flow.errors.CapacityError):
            self.table(_split(_keys(np.array([self.size]))))
            raise SystemExit(f"the table has room left, so it does not hold {self.size:,} keys")

    def _batch(self) -> torch.Tensor:
        return _split(_keys(self.rng.choice(self.size, (_BATCH, _FIELDS), replace=False)))

    def _compare_with_pytorch(self, rule: str) -> None:
        ids = self._batch()
        with torch.no_grad():
            rows, weight, bias = map(_plain, (self.table(ids), self.top.weight, self.top.bias))
        before = rows.clone()
        optimizer = getattr(torch.optim, rule)([rows.requires_grad_()], lr=_RATES[rule])
        (rows.flatten(1) @ weight.T + bias - 1).square().mean().backward()
        optimizer.step()
        self.step(ids)
        with torch.no_grad():
            found = _plain(self.table(ids))
            if (found - rows).norm() > 0.01 * (rows - before).norm():
                raise SystemExit(f"{rule} on {self.size:,} keys differs from PyTorch's")

    def seconds(self) -> float:
        """Return the time of one step on the slowest rank."""
        batches = [self._batch() for _ in range(_STEPS_IN_A_ROUND)]
        gather_values(None)
        start = time.perf_counter()
        for ids in batches:
            self.step(ids)
        return max(gather_values(time.perf_counter() - start).values()) / len(batches)


def _row(rule: str, rounds: int, cache_mb: float | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        small, large = list[float](), list[float]()
        turns = [
            (times, Run(size, rule, f"{folder}/{size}", cache_mb))
            for times, size in ((small, _SMALL), (large, _LARGE))
        ]
        for _ in range(rounds):
            for times, run in turns:
                times.append(run.seconds())
            turns.reverse()
    low, middle, high = statistics.quantiles(b / a for a, b in zip(small, large, strict=True))
    times_ms = " | ".join(f"{1e3 * statistics.median(times):.2f}" for times in (small, large))
    verdict = "met" if middle <= _MOST else "MISSED"
    return f"| {rule} | {times_ms} | {middle:.2f}x ({low:.2f} to {high:.2f}) | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--disk", type=float, metavar="MiB", help="rows on disk, with this cache")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("this needs at least 3 rounds")
    torch.set_num_threads(1)
    rows = [_row(rule, options.rounds, options.disk) for rule in _SIZE_FACTORS]
    if flow.env.get_rank() == 0:
        print(f"{machine()}; ranks: {flow.env.get_world_size()}")
        print(f"{_BATCH * _FIELDS:,} distinct keys a step, and rows of {_WIDTH} weights\n")
        print(f"| optimizer | {_SMALL:,} keys (ms) | {_LARGE:,} keys (ms) | ratio | {_MOST}x |")
        print("| --- | --- | --- | --- | --- |", *rows, sep="\n")
        print(
            f"\nratio: the large table's time over the small's; {options.rounds} rounds' quartiles."
        )


if __name__ == "__main__":
    main()
