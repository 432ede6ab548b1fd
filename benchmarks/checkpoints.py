"""Race saving and loading 1 GB against torch.distributed.checkpoint (Linux).

braidflow run --ranks 2 benchmarks/checkpoints.py [--rounds 5] [--gigabytes 1] [--folder DIR]

Both sides hold the same shards, call fsync, and load in place, from the disk and from its cache.
"""

import argparse
import ctypes
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import braidflow as flow
from braidflow._tensor.comm.groups import gather_values

SIDE = 4096
OURS, THEIRS = "braidflow", "torch.distributed.checkpoint"


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(action: Callable[[], object]) -> tuple[float, int]:
    """Return the slowest rank's seconds, and the most bytes that a rank adds to its memory."""
    ctypes.CDLL(None).malloc_trim(0)  # Or memory left by the other side would hide the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    gather_values(None)
    start = time.perf_counter()
    action()
    told = gather_values([time.perf_counter() - start, memory("VmHWM") - before]).values()
    return max(seconds for seconds, _ in told), max(extra for _, extra in told)


def forget_pages(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(root: Path, rounds: int, count: int) -> None:
    everyone, size = flow.placement.all("cpu"), flow.env.get_world_size()
    mesh = init_device_mesh("cpu", (size,))
    shards = [torch.rand(SIDE // size, SIDE) for _ in range(count)]
    ours = {str(n): flow.to_global(s, everyone, flow.sbp.split(0)) for n, s in enumerate(shards)}
    shards = [tensor.to_local().as_subclass(torch.Tensor) for tensor in ours.values()]
    theirs = {str(n): DTensor.from_local(s, mesh, [Shard(0)]) for n, s in enumerate(shards)}
    sums = [shard.sum().item() for shard in shards]
    sides = {
        OURS: (lambda path: flow.save(ours, path), lambda path: flow.load(path, into=ours)),
        THEIRS: (
            lambda path: dcp.save(
                theirs, storage_writer=dcp.FileSystemWriter(path, sync_files=True)
            ),
            lambda path: dcp.load(theirs, checkpoint_id=path),
        ),
    }
    results: dict[tuple[str, str], list[tuple[float, int]]] = {}
    for number in range(rounds):
        for name in sorted(sides, reverse=bool(number % 2)):
            (save, load), path = sides[name], root / f"{name}-{number}"
            results.setdefault(("save", name), []).append(measure(lambda s=save, p=path: s(p)))
            forget_pages(path)
            for task in ("load, cold", "load, cached"):
                for shard in shards:
                    shard.zero_()
                results.setdefault((task, name), []).append(measure(lambda f=load, p=path: f(p)))
                if sums != [shard.sum().item() for shard in shards]:
                    raise SystemExit(f"{name} loaded other values than it saved")
            gather_values(None)
            if flow.env.get_rank() == 0:
                for file in path.iterdir():
                    file.unlink()
                os.sync()
    if flow.env.get_rank() == 0:
        report(results, sum(shard.nbytes for shard in shards), size)


def report(results: dict[tuple[str, str], list[tuple[float, int]]], share: int, ranks: int) -> None:
    print(f"{share * ranks / 1e9:.2f} GB on {ranks} ranks; median (range), and peak extra memory")
    for (task, name), runs in sorted(results.items()):
        seconds, extra = [run[0] for run in runs], max(run[1] for run in runs)
        print(
            f"{task:<13}{name:<30}{statistics.median(seconds):5.2f} s "
            f"({min(seconds):.2f} to {max(seconds):.2f})  {extra / 1e6:4.0f} MB, "
            f"{extra / share:.0%} of a rank's share"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        count = max(1, round(options.gigabytes * 1e9 / (4 * SIDE**2)))
        race(Path(gather_values(folder)[0]), options.rounds, count)
        gather_values(None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
