"""Run one contestant once, in fresh processes."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import loopback, resident
from benchmarks.contestants import KEEP_FREED_MEMORY, ONEFLOW, Contestant
from benchmarks.results import Run
from benchmarks.workloads import SLOW_LINK, Workload

_ROOT = Path(__file__).resolve().parent.parent
_RANK_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK")
_LIMIT_SECONDS = 1800


class RunError(Exception):
    """A contestant that crashed or hung."""


def run(
    workload: Workload,
    contestant: Contestant,
    python: str,
    cache: Path,
    timed: bool = True,
    seconds: float = _LIMIT_SECONDS,
    log: Path | None = None,
) -> Run:
    """`cache` is the folder for its compiled kernels. What it prints is added to `log`."""
    workload, steps = contestant.own_form(workload), str(timed * contestant.most_timed_steps)
    command = [python, "-m", "benchmarks.worker", workload.name, contestant.name, steps]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="braidflow-race-")))
        shared = _environment() | contestant.environment
        shared |= {
            "BENCHMARK_FOLDER": str(folder),
            "BRAIDFLOW_CACHE_DIR": str(cache / "braidflow"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        }
        if log is not None:
            stack.callback(_keep_output, folder, log, f"{workload.name} {contestant.name}")
        if workload.on_gpu:  # `scripts/gpu` installs nothing, so the path may hold any package.
            inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
            shared["PYTHONPATH"] = os.pathsep.join([str(_ROOT), *map(os.path.abspath, inherited)])
        else:
            shared["CUDA_VISIBLE_DEVICES"] = ""
            if contestant.steps == "graph":  # This checkout's braidflow, whichever is installed.
                shared["PYTHONPATH"] += f"{os.pathsep}{_ROOT / 'src'}"
        if workload.has_slow_link:
            shared["BRAIDFLOW_SHARED_MEMORY"] = "0"
            command = stack.enter_context(loopback.private_network(SLOW_LINK)) + command
        if contestant.name == ONEFLOW:
            shared["LD_LIBRARY_PATH"] = cuda_libraries(python)
            try:
                command = stack.enter_context(loopback.private_network()) + command
            except OSError as error:
                raise RunError(
                    f"not started, since it would open ports to others: {error}"
                ) from error
        processes, port, started = [], _free_port(), time.time()
        for rank in range(workload.ranks):
            values = map(str, ("127.0.0.1", port, workload.ranks, rank, rank))
            own = dict(zip(_RANK_VARIABLES, values, strict=True)) if workload.ranks > 1 else {}
            with open(folder / f"{rank}.log", "w") as output:
                process = subprocess.Popen(
                    command, cwd=folder, env=shared | own, stdout=output, stderr=output
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        sampled_peak = _watch(processes, folder, seconds, samples=not workload.on_gpu)
        ranks = [
            json.loads((folder / f"{rank}.json").read_text()) for rank in range(workload.ranks)
        ]
    return Run(
        step_seconds=max(rank["step_seconds"] for rank in ranks),
        first_step_seconds=max(rank["first_step_at"] for rank in ranks) - started,
        peak_bytes=max(sampled_peak, *(rank["peak_bytes"] for rank in ranks)),
        loss=ranks[0]["loss"],
        losses=ranks[0].get("losses", []),
        new_length_seconds=ranks[0].get("new_length_seconds"),
        step_bytes=max(rank.get("step_bytes", 0) for rank in ranks),
        expert_share=max((r["expert_share"] for r in ranks if "expert_share" in r), default=None),
    )


def backend_rates() -> dict[str, float]:
    """GFLOP/s of each matmul backend, on one thread."""
    command = [sys.executable, "-m", "benchmarks.backends"]
    return json.loads(subprocess.check_output(command, env=_environment() | KEEP_FREED_MEMORY))


def _environment() -> dict[str, str]:
    # Installed packages have bytecode, so a checkout should not be timed without it.
    dropped = (*_RANK_VARIABLES, "PYTHONDONTWRITEBYTECODE")
    return {key: value for key, value in os.environ.items() if key not in dropped} | {
        "PYTHONPATH": str(_ROOT),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def cuda_libraries(python: str) -> str:
    """OneFlow cannot be imported without these, even on a CPU, and does not look for them."""
    found = Path(python).parent.parent.glob("lib/python*/site-packages/nvidia/*/lib")
    return os.pathsep.join(filter(None, [*map(str, found), os.environ.get("LD_LIBRARY_PATH")]))


def _keep_output(folder: Path, log: Path, title: str) -> None:
    with log.open("ab") as file:
        for path in sorted(folder.glob("*.log")):
            file.write(f"==== {title}\n".encode() + path.read_bytes())


def _watch(
    processes: list[subprocess.Popen[bytes]], folder: Path, seconds: float, samples: bool
) -> int:
    """Return the most memory seen in a rank once all have succeeded; raise as soon as one fails."""
    deadline, peak = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            reported = (folder / f"{rank}.json").exists()
            if code or (code == 0 and not reported):
                lines = (folder / f"{rank}.log").read_text(errors="replace").splitlines()
                raise RunError("\n".join([f"rank {rank} failed (exit code {code})", *lines[-15:]]))
            if samples and code is None and not reported:
                peak = max(peak, resident.family_peak(processes[rank].pid))
        if None not in codes:
            return peak
        time.sleep(0.2)
    raise RunError(f"no result within {seconds:.0f} s")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
