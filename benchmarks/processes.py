"""Run one contestant once, in fresh processes."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contestants import Contestant
from benchmarks.works import Work

_ROOT = Path(__file__).resolve().parent.parent
_RANK_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK")
_LIMIT_SECONDS = 900


class RunError(Exception):
    """A contestant that crashed or hung."""


@dataclass(frozen=True)
class Run:
    """One run's figures. Times and memory are those of the worst rank."""

    step_seconds: float
    first_step_seconds: float
    """From the start of the process, so imports are included."""
    peak_bytes: int
    loss: float


def run(work: Work, contestant: Contestant, python: str, timed: bool = True) -> Run:
    mode = "time" if timed else "check"
    command = [python, "-m", "benchmarks.worker", work.name, contestant.name, mode]
    with tempfile.TemporaryDirectory(prefix="braidflow-benchmark-") as name:
        folder, port, started = Path(name), _free_port(), time.time()
        shared = _environment(contestant, python, folder)
        processes = []
        try:
            for rank in range(work.ranks):
                values = map(str, ("127.0.0.1", port, work.ranks, rank, rank))
                own = dict(zip(_RANK_VARIABLES, values, strict=True)) if work.ranks > 1 else {}
                with open(folder / f"{rank}.log", "w") as log:
                    processes.append(
                        subprocess.Popen(
                            command, cwd=folder, env=shared | own, stdout=log, stderr=log
                        )
                    )
            _wait(processes, folder)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(work.ranks)]
    return Run(
        step_seconds=max(rank["step_seconds"] for rank in ranks),
        first_step_seconds=max(rank["first_step_at"] for rank in ranks) - started,
        peak_bytes=max(rank["peak_bytes"] for rank in ranks),
        loss=ranks[0]["loss"],
    )


def _environment(contestant: Contestant, python: str, folder: Path) -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if key not in _RANK_VARIABLES}
    environment |= {
        "BENCHMARK_FOLDER": str(folder),
        "PYTHONPATH": str(_ROOT),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    if contestant.name == "oneflow":
        # OneFlow cannot be imported without these, even on a CPU, and does not look for them.
        found = Path(python).parent.parent.glob("lib/python*/site-packages/nvidia/*/lib")
        paths = [*map(str, found), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return environment | contestant.environment


def _wait(processes: list[subprocess.Popen[bytes]], folder: Path) -> None:
    """Return when all ranks have succeeded; raise as soon as one has not."""
    deadline = time.monotonic() + _LIMIT_SECONDS
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code or (code == 0 and not (folder / f"{rank}.json").exists()):
                lines = (folder / f"{rank}.log").read_text(errors="replace").splitlines()
                raise RunError("\n".join([f"rank {rank} failed (exit code {code})", *lines[-15:]]))
        if None not in codes:
            return
        time.sleep(0.2)
    raise RunError(f"no result within {_LIMIT_SECONDS} s")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
