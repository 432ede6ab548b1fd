"""Run the CUDA tests that matter most, and keep the outcomes of those that end in time."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.machine import ROOT

PACKAGES = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
FILES = (
    "tests/graph/test_graph_layers.py",
    "tests/rules/test_cuda_ops.py",
    "tests/parallel/test_mixed_precision.py",
    "tests/graph/test_graph_training.py",
    "tests/runtime/test_plan_rewrites.py",
    "tests/runtime/test_kernel_fusion.py",
    "tests/graph/test_graph_checkpointing.py",
    "tests/optim/test_update_rules.py",
    "tests/eager/test_eager_modules.py",
)
"""The most telling come first, since time may run out."""
_REPORTING_SECONDS = 5
_OUTCOME = "(?P<outcome>PASSED|FAILED|ERROR|SKIPPED)"
_LINES = (rf"^(?P<test>\S+::.+?) {_OUTCOME}\b", rf"^\[gw\d+\] \[.*?\] {_OUTCOME} (?P<test>.+?) *$")
"""How pytest reports a test, without workers and with them."""


@dataclass(frozen=True)
class Outcomes:
    passed: int
    skipped: int
    failed: list[str]
    exit_code: int | None
    """None if time ran out."""

    @classmethod
    def of(cls, output: str, exit_code: int | None) -> Outcomes:
        found = [match for line in _LINES for match in re.finditer(line, output, re.MULTILINE)]
        tests = {match["test"]: match["outcome"] for match in found}
        failed = [test for test, outcome in tests.items() if outcome in ("FAILED", "ERROR")]
        outcomes = list(tests.values())
        return cls(outcomes.count("PASSED"), outcomes.count("SKIPPED"), failed, exit_code)

    def __str__(self) -> str:
        ends = {0: "", 1: "", None: " Time ran out before the others."}
        end = ends.get(self.exit_code, f" pytest stopped with exit code {self.exit_code}.")
        return f"{self.passed} passed, {len(self.failed)} failed, {self.skipped} skipped.{end}"


def run(files: list[str], seconds: float, log: Path) -> Outcomes:
    workers = min(8, max(0, len(os.sched_getaffinity(0)) // 2 - 1))
    command = [sys.executable, "-u", "-m", "pytest", "-m", "cuda", "-n", str(workers), "-v"]
    command += ["--tb=short", "--color=no", "--continue-on-collection-errors", *files]
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
        exit_code = _finish(process, seconds)
        file.seek(0)
        output = file.read()
    with log.open("a", encoding="utf-8") as file:
        file.write(f"==== tests\n{output}\n")
    return Outcomes.of(output, exit_code)


def _finish(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(max(0, seconds - _REPORTING_SECONDS))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints the tracebacks that it has.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(seconds, _REPORTING_SECONDS))
        return None
    finally:  # Nothing may share the GPU with the race.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
