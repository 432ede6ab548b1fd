"""A race's figures, how they compare, and their JSON form."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contestants import CONTESTANTS, FUSED_ATEN, JAX
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Run:
    """One run's figures. Times and memory are those of the worst rank."""

    step_seconds: float
    """The median warm step (on a GPU or chat data, the mean), or else the whole run."""
    first_step_seconds: float
    """From the start of the process, so imports are included."""
    peak_bytes: int
    """Resident, or on a GPU what PyTorch has reserved there."""
    loss: float | None
    """After three updates; None for the matmuls alone."""
    losses: list[float] = field(default_factory=list)
    """Of every step, in a whole run."""
    new_length_seconds: float | None = None
    """How much longer a step takes when its length is new."""
    step_bytes: int = 0
    """The most that a step has allocated at any time, for a workload that measures it."""
    expert_share: float | None = None
    """The part of the experts' weights and optimizer state that a rank holds."""


@dataclass
class Entry:
    """One contestant's runs on one workload, one per round. Its figures are their medians."""

    name: str
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None
    """Why it does not count."""
    cold_first_step_seconds: float | None = None
    """Known if it has run with an empty cache."""
    cold_run_seconds: float | None = None
    """The same, where the figure is a whole run."""

    @property
    def step_seconds(self) -> float:
        return statistics.median(each.step_seconds for each in self.runs)

    @property
    def first_step_seconds(self) -> float:
        return statistics.median(each.first_step_seconds for each in self.runs)

    @property
    def peak_bytes(self) -> float:
        return statistics.median(each.peak_bytes for each in self.runs)

    def add(self, run: Run, eager: Run, tolerance: float) -> None:
        self.runs.append(run)
        every = zip(run.losses, eager.losses, strict=True)
        checks = [(f"of step {n}", *pair) for n, pair in enumerate(every, 1)]
        for when, loss, expected in checks or [("after three steps", run.loss, eager.loss)]:
            if loss is not None and not math.isclose(loss, expected, rel_tol=tolerance):
                self.failure = f"loss {when} is {loss:.6f}; eager's is {expected:.6f}"
                return


class Ratio(NamedTuple):
    """Of the medians, then the least and the most in any round."""

    median: float
    least: float
    most: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.least:.2f} to {self.most:.2f})"


def speedup(entry: Entry, other: Entry) -> Ratio:
    """The other's time over the entry's."""
    pairs = zip(other.runs, entry.runs, strict=True)
    by_round = [theirs.step_seconds / ours.step_seconds for theirs, ours in pairs]
    return Ratio(other.step_seconds / entry.step_seconds, min(by_round), max(by_round))


@dataclass
class Result:
    """The race on one workload."""

    work: str
    """The name of the workload."""
    machine: str
    rates: dict[str, float]
    """GFLOP/s of each matmul backend on that machine's CPU."""
    entries: list[Entry]

    def counted(self, name: str) -> Entry | None:
        return next((e for e in self.entries if e.name == name and not e.failure), None)

    @property
    def peers(self) -> list[Entry]:
        return [e for e in self.entries if CONTESTANTS[e.name].is_peer and not e.failure]

    @property
    def fastest_peer(self) -> Entry | None:
        return min(self.peers, key=lambda entry: entry.step_seconds, default=None)

    @property
    def leanest_peer(self) -> Entry | None:
        return min(self.peers, key=lambda entry: entry.peak_bytes, default=None)

    def rival(self, name: str) -> Entry | None:
        """The fastest peer. JAX brings its own matmuls, so it is none for one held to PyTorch's."""
        peers = [each for each in self.peers if (name, each.name) != (FUSED_ATEN, JAX)]
        return min(peers, key=lambda entry: entry.step_seconds, default=None)

    def ratio(self, name: str) -> Ratio | None:
        """A contestant's speed over its rival's."""
        entry, peer = self.counted(name), self.rival(name)
        return speedup(entry, peer) if entry and peer else None


def save(results: list[Result], path: Path) -> None:
    path.write_text(json.dumps(list(map(asdict, results)), indent=1) + "\n")


def load(paths: Iterable[Path]) -> list[Result]:
    """A workload in a later file replaces that workload in an earlier one."""
    results = {}
    for path in paths:
        try:
            results |= {each["work"]: _result(**each) for each in json.loads(path.read_text())}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} does not hold a race's figures: {error!r}") from error
    return list(results.values())


def _result(work: str, entries: list[dict[str, Any]], **rest: Any) -> Result:
    loaded = [Entry(**each | {"runs": [Run(**run) for run in each["runs"]]}) for each in entries]
    if unknown := ({work} - WORKLOADS.keys()) | ({e.name for e in loaded} - CONTESTANTS.keys()):
        raise ValueError(f"unknown: {', '.join(sorted(unknown))}")
    return Result(work, entries=loaded, **rest)
