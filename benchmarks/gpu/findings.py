"""What a run on a GPU has found so far, as Markdown and as JSON."""

from __future__ import annotations

import json
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import report, targets
from benchmarks.gpu.cuda_tests import Outcomes
from benchmarks.results import Entry, Result
from benchmarks.workloads import WORKLOADS, Model

_COLUMNS = {
    "tokens_per_second": ("tokens a second", "{:,.0f}"),
    "over_fastest_peer": ("over the fastest peer", "{:.2f}x"),
    "share_of_peak_flops": ("share of peak FLOPs", "{:.1%}"),
    "peak_gigabytes": ("peak memory (GB)", "{:.1f}"),
    "first_step_seconds": ("first step (s)", "{:.0f}"),
    "loss": ("loss", "{:.4f}"),
}


def flops_per_token(model: Model) -> int:
    """Of a training step's matmuls. Causal attention counts as half of the full square."""
    keys = model.width * (model.key_heads or model.heads) // model.heads
    feed_forward = (3 if model.family == "llama" else 2) * model.hidden
    layer = model.width * (2 * model.width + 2 * keys + feed_forward + model.labels[1])
    return 6 * (model.layers * layer + model.width * model.classes)


@dataclass
class Findings:
    machine: str
    peak_tflops: float | None
    notes: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    """Each part that has not ended, or could not start."""
    tests: Outcomes | None = None
    races: list[Result] = field(default_factory=list)

    @property
    def has_failure(self) -> bool:
        """Tests for which no time was left are none, and nor is a missed target."""
        tests = self.tests
        if tests and (tests.failed or tests.exit_code or not tests.passed):
            return True
        return bool(self.not_run) or any(e.failure for race in self.races for e in race.entries)

    def write(self, folder: Path) -> None:
        content = asdict(self) | {"races": list(map(self._race_as_data, self.races))}
        for name, text in (("gpu.json", json.dumps(content, indent=1)), ("gpu.md", str(self))):
            aside = folder / f"{name}.new"
            aside.write_text(text + "\n", encoding="utf-8")
            aside.replace(folder / name)

    def __str__(self) -> str:
        notes = [*self.notes, *([f"Not run: {', '.join(self.not_run)}."] if self.not_run else [])]
        parts = [f"# {self.machine}", _listed(notes)]
        if self.tests:
            parts += ["## Tests", str(self.tests), _listed(self.tests.failed)]
        for race in self.races:
            parts += [f"## {race.work}", self._table(race), _listed(targets.verdicts(race))]
            for entry in (each for each in race.entries if each.failure):
                parts += [f"{entry.name} does not count:", textwrap.indent(entry.failure, "    ")]
        return "\n\n".join(filter(None, parts))

    def _figures(self, race: Result, entry: Entry) -> dict[str, float | None]:
        if entry.failure:
            return {}
        model, ratio = WORKLOADS[race.work].model, race.ratio(entry.name)
        rate = model.labels[0] * model.labels[1] / entry.step_seconds
        tflops = rate * flops_per_token(model) / 1e12
        return {
            "tokens_per_second": rate,
            "over_fastest_peer": ratio and ratio.median,
            "share_of_peak_flops": self.peak_tflops and tflops / self.peak_tflops,
            "peak_gigabytes": entry.peak_bytes / 1e9,
            "first_step_seconds": entry.first_step_seconds,
            "loss": entry.runs[0].loss,
        }

    def _race_as_data(self, race: Result) -> dict[str, Any]:
        entries = {e.name: self._figures(race, e) or {"failure": e.failure} for e in race.entries}
        (verdict,) = targets.verdicts(race)
        return {"workload": race.work, "contestants": entries, "verdict": asdict(verdict)}

    def _table(self, race: Result) -> str:
        rows = []
        for entry in race.entries:
            figures = self._figures(race, entry)
            cells = [
                "-" if figures.get(key) is None else form.format(figures[key])
                for key, (_, form) in _COLUMNS.items()
            ]
            rows.append([entry.name, *cells])
        return report.table(["contestant", *(title for title, _ in _COLUMNS.values())], rows)


def _listed(items: list[Any]) -> str:
    return "\n".join(f"- {item}" for item in items)
