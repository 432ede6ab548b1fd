"""Measure this machine for the cost model.

`braidflow calibrate` runs this module on two ranks or more, with the cluster file's path as its
argument.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

import torch

from braidflow._compiler.runtime import matmul, memory
from braidflow._compiler.search.costs import Cluster, Link
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import converter
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.choice import bytes_sent
from braidflow._tensor.layout.layout import B, Layout, P, Placement, Split


def measure() -> Cluster:
    """Time a matmul, an addition and two collectives. All ranks work at once, as in a step."""
    memory.keep_freed_memory()
    everyone = Placement.all("cuda" if torch.cuda.is_available() else "cpu")
    device, ranks = world.device_for(everyone.type), world.get_world_size()
    on_gpu = device.type == "cuda"
    side, length = (8192, 1 << 26) if on_gpu else (768, 1 << 22)
    square, long, short = (torch.rand(s, device=device) for s in ((side, side), (length,), (64,)))
    other = long.clone()
    mm = torch.mm if on_gpu else matmul.library().mm

    def seconds(work: Callable[[], object], count: int) -> float:
        times = []
        for _ in range(7):
            groups.gather_values(None)
            start = time.perf_counter()
            for _ in range(count):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / count)
        return statistics.median(times)

    def conversion(shard: torch.Tensor, source: Layout, whole: int) -> Callable[[], object]:
        spec = TensorSpec.dense((whole,), shard.dtype, device)
        return lambda: converter(spec, source, Layout(everyone, [B]))(shard)

    bandwidth = 3 * long.nbytes / seconds(lambda: long + other, 5)
    gather = seconds(conversion(short, Layout(everyone, [Split(0)]), 64 * ranks), 100)
    reduce = seconds(conversion(long, Layout(everyone, [P]), length), 3)
    sending = max(reduce - 2 * long.nbytes / bandwidth, reduce / 2)
    half = square.bfloat16()
    return Cluster(
        flops=_rounded(2 * side**3 / seconds(lambda: mm(square, square), 3)),
        memory_bandwidth=_rounded(bandwidth),
        op_seconds=_rounded(seconds(lambda: torch.add(short, short).view(8, 8).sum(0), 300) / 3),
        links=(Link(_rounded(gather), _rounded(bytes_sent(long.nbytes, P, B, ranks) / sending)),),
        half_flops=_rounded(2 * side**3 / seconds(lambda: half @ half, 3)) if on_gpu else None,
    )


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


if __name__ == "__main__":
    cluster = measure()
    if world.get_rank() == 0:
        cluster.write(sys.argv[1])
