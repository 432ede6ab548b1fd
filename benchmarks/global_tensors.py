"""Time eager ops and conversions on global tensors against DTensor's, on two ranks.

    braidflow run --ranks 2 -m benchmarks.global_tensors [--rounds N]

Both run in the same processes, in turns, and their results are compared before any timing.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import braidflow as flow
from benchmarks.report import machine

_LAYOUTS = {
    "S(0)": (flow.sbp.split(0), Shard(0)),
    "S(1)": (flow.sbp.split(1), Shard(1)),
    "B": (flow.sbp.broadcast, Replicate()),
    "P": (flow.sbp.partial_sum, Partial()),
}
_SIDE = 2048  # 16 MB of float32


class Case(NamedTuple):
    name: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    calls: int


def _twins(mesh: Any, side: int, layout: str, requires_grad: bool = False) -> tuple[Any, Any]:
    """Return the same random matrix as a global tensor and as a DTensor."""
    sbp, placement = _LAYOUTS[layout]
    ours = flow.randn(side, side, placement=flow.placement.all("cpu"), sbp=sbp)
    theirs = DTensor.from_local(
        flow.utils.tensor.to_torch(ours.to_local()).clone(), mesh, [placement]
    )
    return ours.requires_grad_(requires_grad), theirs.requires_grad_(requires_grad)


def _small_ops(mesh: Any) -> Iterator[Case]:
    for name, op, second, requires_grad in [
        ("add 8x8", torch.add, "S(0)", False),
        ("add 8x8, requires grad", torch.add, "S(0)", True),
        ("matmul 8x8", torch.matmul, "B", False),
    ]:
        operands = zip(*(_twins(mesh, 8, a, requires_grad) for a in ("S(0)", second)), strict=True)
        ours, theirs = (functools.partial(op, *pair) for pair in operands)
        yield Case(name, ours, theirs, calls=300)


def _conversions(mesh: Any) -> Iterator[Case]:
    # DTensor offers no conversion to a partial sum.
    for source in _LAYOUTS:
        ours, theirs = _twins(mesh, _SIDE, source)
        for target in ("S(0)", "S(1)", "B"):
            if target != source:
                sbp, placement = _LAYOUTS[target]
                yield Case(
                    f"{source} -> {target}, 16 MB",
                    functools.partial(ours.to_global, sbp=sbp),
                    functools.partial(theirs.redistribute, mesh, [placement]),
                    calls=2,
                )


def _seconds(function: Callable[[], Any], calls: int) -> float:
    """Return the time of one call on the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    elapsed = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def _row(case: Case, rounds: int) -> str:
    piece = flow.utils.tensor.to_torch(case.ours().to_local())
    torch.testing.assert_close(piece, case.theirs().to_local().detach())
    ours: list[float] = []
    theirs: list[float] = []
    turns = [(ours, case.ours), (theirs, case.theirs)]
    for _ in range(rounds):
        for times, function in turns:
            times.append(_seconds(function, case.calls))
        turns.reverse()
    low, middle, high = statistics.quantiles(b / a for a, b in zip(ours, theirs, strict=True))
    times_us = " | ".join(f"{1e6 * statistics.median(t):14,.1f}" for t in (ours, theirs))
    return f"| {case.name:22} | {times_us} | {middle:.2f}x ({low:.2f} to {high:.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    if flow.env.get_world_size() != 2 or rounds < 3:
        parser.error("this needs two ranks (braidflow run --ranks 2) and at least 3 rounds")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    rows = [_row(c, rounds) for cases in (_small_ops(mesh), _conversions(mesh)) for c in cases]
    if flow.env.get_rank() == 0:
        print(f"{machine()}\n")
        print(f"| {'case':22} | braidflow (us) |   DTensor (us) | {'ratio':20} |")
        print("| " + " | ".join("-" * width for width in (22, 14, 14, 20)) + " |", *rows, sep="\n")
        print(
            f"\nratio: DTensor's time over ours, so higher is faster; {rounds} rounds' quartiles."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
