"""Train the architectures of `transformers` on two ranks, and print their table in Markdown."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from compatibility.architectures.catalog import ARCHITECTURES
from compatibility.architectures.ranks import TwoRanks
from compatibility.architectures.training import (
    LAYOUTS,
    NO_REFERENCE,
    TRAINS,
    WRONG,
    Outcome,
)

Results = dict[str, dict[str, Outcome]]


def main() -> int:
    parser = argparse.ArgumentParser("python -m compatibility.architectures", description=__doc__)
    parser.add_argument("models", nargs="*", help="names of classes; by default, all")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--results", type=Path, help="keeps outcomes; what trained is not rerun")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in ARCHITECTURES]:
        parser.error(f"the sweep has no {', '.join(unknown)}")

    results: Results = {name: {} for name in options.models or ARCHITECTURES}
    if options.results and options.results.exists():
        for name, layout, *outcome in map(json.loads, options.results.read_text().splitlines()):
            results.get(name, {})[layout] = Outcome(*outcome)
    with contextlib.closing(TwoRanks()) as ranks:
        for name, layout in itertools.product(results, options.layouts):
            if layout in results[name] and results[name][layout].verdict == TRAINS:
                continue
            started = time.monotonic()
            outcome = results[name][layout] = ranks.check(name, layout)
            print(name, layout, f"{time.monotonic() - started:.0f} s", *outcome, file=sys.stderr)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps([name, layout, *outcome]), file=file)
    print(*_table(results), sep="\n")
    return any(each.verdict == WRONG for row in results.values() for each in row.values())


def _table(results: Results) -> Iterator[str]:
    """Count what trains, of the runs that plain PyTorch can make. Then list all the others."""
    yield f"| models | {' | '.join(LAYOUTS)} | one plan for all lengths, in data |"
    yield "| --- " * (len(LAYOUTS) + 2) + "|"
    runs: dict[str, dict[str, list[Outcome]]] = {}
    failures = []
    for name, row in results.items():
        columns = runs.setdefault(ARCHITECTURES[name].family, {layout: [] for layout in LAYOUTS})
        for layout, outcome in row.items():
            if outcome.verdict != NO_REFERENCE:
                columns[layout].append(outcome)
            if outcome.verdict != TRAINS:
                failures.append(f"- {name}, {layout}: {outcome.verdict}: {outcome.cause}")
    for family, columns in runs.items():
        cells = [[each.verdict == TRAINS for each in column] for column in columns.values()]
        cells.append([each.takes_any_length for each in columns["data"]])
        yield f"| {family} | {' | '.join(f'{sum(cell)} of {len(cell)}' for cell in cells)} |"
    yield from ["", *failures]


if __name__ == "__main__":
    sys.exit(main())
