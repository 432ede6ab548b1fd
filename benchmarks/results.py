"""A race's figures, how they compare, and their JSON form."""

from __future__ import annotations

import hashlib
import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contestants import CONTESTANTS, FUSED_ATEN, JAX
from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).resolve().parent.parent
_TIMED_CODE = ["src/**/*.py", "benchmarks/steps/*.py"]
_TIMED_CODE += [f"benchmarks/{name}.py" for name in ("models", "published", "worker", "workloads")]
_WIDE_GAP = 1.5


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
    round: int = 0
    """Runs of one workload with the same number took turns."""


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
        self.runs.append(replace(run, round=len(self.runs)))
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
    """The other's time over the entry's, in the rounds that they shared, or else in any two."""
    pairs = [(theirs, ours) for theirs in other.runs for ours in entry.runs]
    pairs = [(theirs, ours) for theirs, ours in pairs if theirs.round == ours.round] or pairs
    times = [(theirs.step_seconds, ours.step_seconds) for theirs, ours in pairs]
    by_round = [theirs / ours for theirs, ours in times]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    return Ratio(theirs / ours, min(by_round), max(by_round))


def backend_gap(rates: dict[str, float]) -> float:
    """The fastest matmul backend's speed over that of PyTorch's own."""
    return max(rates.values()) / rates["ATen"]


def has_wide_gap(rates: dict[str, float]) -> bool:
    """Tell a CPU such as Zen 5, whose gain from another backend most users will not see."""
    return backend_gap(rates) >= _WIDE_GAP


def code_digest() -> str:
    """Changes with any code that a run times."""
    paths = sorted(path for pattern in _TIMED_CODE for path in _ROOT.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:12]


@dataclass
class Result:
    """The race on one workload."""

    work: str
    """The name of the workload."""
    machine: str
    rates: dict[str, float]
    """GFLOP/s of each matmul backend on that machine's CPU."""
    entries: list[Entry]
    code: str = ""
    """The digest of the code that ran."""

    def after(self, earlier: Result) -> Result:
        """Return these rounds added to earlier ones. A contestant that has failed stays failed."""
        first = 1 + max((run.round for e in earlier.entries for run in e.runs), default=-1)
        entries = {entry.name: entry for entry in earlier.entries}
        for new in self.entries:
            old = entries.get(new.name, Entry(new.name))
            entries[new.name] = Entry(
                new.name,
                [*old.runs, *(replace(run, round=first + run.round) for run in new.runs)],
                old.failure or new.failure,
                old.cold_first_step_seconds or new.cold_first_step_seconds,
                old.cold_run_seconds or new.cold_run_seconds,
            )
        return replace(self, entries=list(entries.values()))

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


def save(results: Iterable[Result], path: Path) -> None:
    """Write aside and rename, so that an interruption leaves the earlier figures."""
    aside = path.with_name(f"{path.name}.new")
    aside.write_text(json.dumps(list(map(asdict, results)), indent=1) + "\n")
    aside.replace(path)


def load(paths: Iterable[Path]) -> list[Result]:
    """A workload in a later file replaces that workload on that machine in an earlier one."""
    results = {}
    for path in paths:
        try:
            found = [_result(**each) for each in json.loads(path.read_text())]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} does not hold a race's figures: {error!r}") from error
        results |= {(each.work, each.machine): each for each in found}
    return list(results.values())


def _result(work: str, entries: list[dict[str, Any]], **rest: Any) -> Result:
    def runs(entry: dict[str, Any]) -> list[Run]:
        return [Run(**{"round": number} | run) for number, run in enumerate(entry["runs"])]

    loaded = [Entry(**each | {"runs": runs(each)}) for each in entries]
    if unknown := ({work} - WORKLOADS.keys()) | ({e.name for e in loaded} - CONTESTANTS.keys()):
        raise ValueError(f"unknown: {', '.join(sorted(unknown))}")
    return Result(work, entries=loaded, **rest)
