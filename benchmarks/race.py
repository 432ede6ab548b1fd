"""Race the contestants on one work, and compare them."""

from __future__ import annotations

import functools
import math
import statistics
import sys
from dataclasses import dataclass, field

from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.processes import Run, RunError, run
from benchmarks.works import Model, Work

# Rounding alone moves the loss of `ffn` by 1e-4 of itself; one update moves that of `mlp` by 6e-3.
_LOSS_TOLERANCE = 1e-3


@dataclass
class Entry:
    """One contestant's runs on one work, a run for each round."""

    contestant: Contestant
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None
    """Why it does not count."""

    @property
    def step_seconds(self) -> float:
        return statistics.median(each.step_seconds for each in self.runs)

    @property
    def first_step_seconds(self) -> float:
        return max(each.first_step_seconds for each in self.runs)

    def add(self, result: Run, eager_loss: float) -> None:
        self.runs.append(result)
        if not math.isclose(result.loss, eager_loss, rel_tol=_LOSS_TOLERANCE):
            self.failure = (
                f"loss after three steps is {result.loss:.6f}; eager's is {eager_loss:.6f}"
            )


def race(
    work: Work, contestants: list[Contestant], rounds: int, oneflow: str | None
) -> list[Entry]:
    """Alternate the contestants, so that a slow spell of the machine falls on all of them."""
    entries = [Entry(each) for each in contestants if work.layout in each.layouts]
    for number in range(rounds):
        for entry in entries if number % 2 == 0 else reversed(entries):
            if entry.failure:
                continue
            name = entry.contestant.name
            print(f"{work.name}: round {number + 1} of {rounds}, {name}", file=sys.stderr)
            python = oneflow if oneflow and name == "oneflow" else sys.executable
            try:
                eager_loss = _eager_loss(work.model)
                entry.add(run(work, entry.contestant, python), eager_loss)
            except RunError as error:
                entry.failure = str(error)
    return entries


def fastest_peer(entries: list[Entry]) -> Entry | None:
    peers = [entry for entry in entries if entry.contestant.is_peer and not entry.failure]
    return min(peers, key=lambda entry: entry.step_seconds, default=None)


def speedup(entry: Entry, peer: Entry) -> tuple[float, float, float]:
    """The peer's time over the entry's: of the medians, then in the worst and the best round."""
    pairs = zip(peer.runs, entry.runs, strict=True)
    by_round = [theirs.step_seconds / ours.step_seconds for theirs, ours in pairs]
    return peer.step_seconds / entry.step_seconds, min(by_round), max(by_round)


@functools.cache
def _eager_loss(model: Model) -> float:
    """Every layout answers to eager PyTorch in one process."""
    return run(Work(model, "1"), CONTESTANTS["eager"], sys.executable, timed=False).loss
