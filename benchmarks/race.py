"""Race the contestants on one workload after another."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.contestants import CONTESTANTS, EAGER
from benchmarks.processes import RunError, run
from benchmarks.results import Entry, Run
from benchmarks.workloads import Model, Workload


@dataclass
class Race:
    contestants: list[str]
    rounds: int
    caches: Path
    caches_are_warm: bool = False
    interpreters: dict[str, str] = field(default_factory=dict)
    """Of the contestants that have their own."""
    most_steps: int = sys.maxsize
    eager_runs: dict[Model, Run] = field(default_factory=dict)
    """What the losses are checked against. Those that are missing are run when needed."""

    def on(self, workload: Workload) -> list[Entry]:
        """Alternate the contestants, so that a slow spell of the machine falls on all of them."""
        entries = [Entry(name) for name in self.contestants if CONTESTANTS[name].runs(workload)]
        for entry in entries:
            if CONTESTANTS[entry.name].compiles and not self.caches_are_warm:
                self._take_turn(workload, entry, "warming the cache", timed=False)
        for number in range(self.rounds):
            for entry in entries if number % 2 == 0 else reversed(entries):
                if not entry.failure:
                    self._take_turn(
                        workload, entry, f"round {number + 1} of {self.rounds}", timed=True
                    )
        return entries

    def _take_turn(self, workload: Workload, entry: Entry, occasion: str, timed: bool) -> None:
        print(f"{workload.name}: {occasion}, {entry.name}", file=sys.stderr, flush=True)
        cold = CONTESTANTS[entry.name].compiles and not self._cache(workload, entry.name).exists()
        try:
            result = self._run(workload, entry.name, timed)
            if cold:
                entry.cold_first_step_seconds = result.first_step_seconds
                entry.cold_run_seconds = result.step_seconds if workload.model.whole_run else None
            if timed:
                entry.add(result, self._eager_run(workload.model), workload.model.loss_tolerance)
        except RunError as error:
            entry.failure = str(error)

    def _run(self, workload: Workload, name: str, timed: bool) -> Run:
        python, contestant = self.interpreters.get(name, sys.executable), CONTESTANTS[name]
        steps = min(self.most_steps, contestant.most_timed_steps)
        contestant = replace(contestant, most_timed_steps=steps)
        result = run(workload, contestant, python, self._cache(workload, name), timed)
        if name == EAGER["1"]:
            self.eager_runs.setdefault(workload.model, result)
        return result

    def _cache(self, workload: Workload, name: str) -> Path:
        """braidflow's variants share a folder, since they share most kernels. So do links."""
        contestant = CONTESTANTS[name]
        return (
            self.caches
            / Workload(workload.model, workload.layout).name
            / (contestant.steps if contestant.compiles else "uncompiled")
        )

    def _eager_run(self, model: Model) -> Run:
        """Every layout answers to eager PyTorch in one process."""
        if model not in self.eager_runs:
            self._run(Workload(model, "1"), EAGER["1"], timed=False)
        return self.eager_runs[model]
