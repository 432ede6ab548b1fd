"""The command line of `scripts/gpu`, and the order of its parts."""

from __future__ import annotations

import argparse
import math
import os
import re
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import processes
from benchmarks.contestants import CONTESTANTS, DEFAULT_TIER, FUSED
from benchmarks.gpu import cuda_tests, machine
from benchmarks.gpu.budget import Budget
from benchmarks.gpu.findings import Findings
from benchmarks.results import Entry, Result
from benchmarks.workloads import WORKLOADS, Workload

_TESTS = "tests"
_MODELS = ("gpt2", "llama")
# The weights of the parts are guesses at their times, in proportion.
_TESTS_WEIGHT = 6
_CONTESTANT_WEIGHTS = {"eager": 4, FUSED: 8, "reduce-overhead": 8, "compile": 6, DEFAULT_TIER: 4}
"""In the order of running: eager gives the loss to match, and the verdict needs the next three."""
_FALLBACK = re.compile(r"\b(?:Runtime|User)Warning: .*|skipping cudagraphs.*")


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu",
        description="Run the main CUDA tests, then race GPT-2 small and a 1B Llama on one GPU. "
        "Exits with 1 if anything failed or could not run; a missed target is only reported.",
    )
    add, parts = parser.add_argument, [_TESTS, *_MODELS]
    add("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    add("--seconds", type=_positive, default=560, help="the time limit (default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or machine.ROOT / "build" / "gpu",
        metavar="FOLDER",
        help="for gpu.md, gpu.json and gpu.log (default: $OUT, or else build/gpu)",
    )
    add("--peak-tflops", type=_positive, help="of dense bfloat16; known for A100, H100 and H200")
    add("--tiny", action="store_true", help="race tiny models, to try the script itself")
    return parser


@dataclass
class _Session:
    findings: Findings
    budget: Budget
    folder: Path
    caches: Path

    @property
    def log(self) -> Path:
        return self.folder / "gpu.log"

    def test(self) -> None:
        seconds = self._begin(_TESTS, _TESTS_WEIGHT)
        self.findings.tests = cuda_tests.run(list(cuda_tests.FILES), seconds, self.log)
        self._end(_TESTS, str(self.findings.tests))

    def race(self, workload: Workload) -> None:
        race = Result(workload.name, self.findings.machine, {}, [])
        self.findings.races.append(race)
        for name, weight in _CONTESTANT_WEIGHTS.items():
            part, entry = _turn(workload, name), Entry(name)
            seconds = self._begin(part, weight)
            if race.entries and race.entries[0].failure:
                entry.failure = "not started, since there is no loss of eager's to match"
            else:
                self._take_turn(workload, entry, race, seconds)
            race.entries.append(entry)
            outcome = entry.failure or f"{1000 * entry.step_seconds:.1f} ms a step"
            self._end(part, outcome.splitlines()[0])

    def _take_turn(self, workload: Workload, entry: Entry, race: Result, seconds: float) -> None:
        contestant, logged = CONTESTANTS[entry.name], self.log.stat().st_size
        cache = self.caches / contestant.steps
        try:
            run = processes.run(
                workload, contestant, sys.executable, cache, seconds=seconds, log=self.log
            )
        except processes.RunError as error:
            entry.failure = str(error)
            return
        eager = race.entries[0].runs[0] if race.entries else run
        entry.add(run, eager, workload.model.loss_tolerance)
        # A contestant that has fallen back on a slower path says so only in a warning.
        output = self.log.read_bytes()[logged:].decode(errors="replace")
        for warning in list(dict.fromkeys(_FALLBACK.findall(output)))[:3]:
            self.findings.notes.append(f"{_turn(workload, entry.name)}: {warning[:300]}")

    def _begin(self, part: str, weight: int) -> float:
        seconds = self.budget.take(weight)
        print(f"{part}: at most {seconds:.0f} s", file=sys.stderr, flush=True)
        return seconds

    def _end(self, part: str, outcome: str) -> None:
        self.findings.not_run.remove(part)
        self.findings.write(self.folder)
        print(f"{part}: {outcome}", file=sys.stderr, flush=True)


def _turn(workload: Workload, contestant: str) -> str:
    return f"{workload.name} {contestant}"


def _can_run(findings: Findings, what: str, packages: tuple[str, ...]) -> bool:
    if lacking := machine.missing(packages):
        advice = machine.how_to_supply(lacking)
        findings.notes.append(f"The {what} cannot run without {', '.join(lacking)}. {advice}")
    return not lacking


def _check_braidflow(findings: Findings) -> bool:
    if lacking := machine.missing(machine.dependencies()):
        findings.notes.append(
            f"This Python lacks {', '.join(lacking)}, which braidflow requires. "
            + machine.how_to_supply(lacking)
        )
    if failure := machine.import_failure():
        findings.notes.append(f"Nothing can run, since braidflow cannot be imported: {failure}")
    return failure is None


def main(words: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(words)
    prefix, has_tests = "tiny-" * arguments.tiny, _TESTS in arguments.parts
    workloads = [WORKLOADS[f"{prefix}{name}-cuda"] for name in _MODELS if name in arguments.parts]
    weight = has_tests * _TESTS_WEIGHT + len(workloads) * sum(_CONTESTANT_WEIGHTS.values())
    budget = Budget(arguments.seconds, weight)
    try:
        gpu = machine.gpu_name()
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / "gpu.log").write_text("")
    except (LookupError, OSError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")

    peak = arguments.peak_tflops or machine.peak_tflops(gpu)
    findings = Findings(f"{gpu}; {machine.software()}", peak)
    findings.notes.append(
        f"The peak is {peak:g} TFLOP/s." if peak else "The peak is unknown: give --peak-tflops."
    )
    findings.not_run += [_TESTS] * has_tests
    findings.not_run += [_turn(each, name) for each in workloads for name in _CONTESTANT_WEIGHTS]
    is_ready = _check_braidflow(findings)
    has_tests = has_tests and _can_run(findings, "tests", cuda_tests.PACKAGES)
    has_races = bool(workloads) and _can_run(findings, "races", ("transformers",))
    findings.write(arguments.out)
    with tempfile.TemporaryDirectory(prefix="braidflow-gpu-") as caches:
        session = _Session(findings, budget, arguments.out, Path(caches))
        if is_ready and has_tests:
            session.test()
        for workload in workloads if is_ready and has_races else ():
            session.race(workload)
    print(findings, f"This is also in {arguments.out / 'gpu.md'}.", sep="\n\n")
    return int(findings.has_failure)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ends its children.
    sys.exit(main())
