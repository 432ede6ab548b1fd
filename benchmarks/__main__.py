"""The command line of the race."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import report
from benchmarks.contestants import CONTESTANTS, OURS
from benchmarks.race import race
from benchmarks.targets import verdicts
from benchmarks.works import WORKS


def _parser() -> argparse.ArgumentParser:
    listing = [f"  {name:16}{each.about}" for name, each in CONTESTANTS.items()]
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Race braidflow against its peers on whole training steps, on the CPU.\n"
        "Exits with 1 after a crash or a wrong loss; a missed target is only printed.",
        epilog="\n".join(["contestants:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--works",
        nargs="+",
        choices=WORKS,
        default=list(WORKS),
        metavar="WORK",
        help=f"any of {', '.join(WORKS)} (default: all)",
    )
    add(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        metavar="NAME",
        help="default: braidflow and its peers",
    )
    add("--all-contestants", action="store_true", help="also race those that are not peers")
    add("--rounds", type=int, default=3, help="fresh runs of each contestant (default: 3)")
    add(
        "--oneflow",
        metavar="PYTHON",
        help="an interpreter with OneFlow 0.9.0, which then joins (and opens its own ports)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    return parser


def _arguments() -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.contestants and arguments.all_contestants:
        parser.error("give --contestants or --all-contestants, not both")
    names = arguments.contestants or [
        name
        for name, each in CONTESTANTS.items()
        if name != "oneflow" and (name == OURS or each.is_peer or arguments.all_contestants)
    ]
    if arguments.oneflow:
        python = shutil.which(arguments.oneflow)
        if python is None:
            parser.error(f"--oneflow: {arguments.oneflow} is not an executable")
        arguments.oneflow = os.path.abspath(python)  # following links would leave its venv
        names.append("oneflow")
    elif "oneflow" in names:
        parser.error("the contestant oneflow needs --oneflow PYTHON")
    arguments.contestants = [CONTESTANTS[name] for name in dict.fromkeys(names)]
    layouts = {layout for each in arguments.contestants for layout in each.layouts}
    arguments.works = [WORKS[name] for name in arguments.works if WORKS[name].layout in layouts]
    if not arguments.works:
        parser.error("none of these contestants runs any of these works")
    return arguments


def main() -> int:
    arguments = _arguments()
    results, targets = {}, []
    for work in arguments.works:
        entries = race(work, arguments.contestants, arguments.rounds, arguments.oneflow)
        print(f"\n{report.table(work, entries)}\n", flush=True)
        targets += verdicts(work, entries, report.cpu_name())
        results[work.name] = entries
    print(report.LEGEND, "", report.machine(), *targets, sep="\n")
    if arguments.json:
        works = {name: list(map(asdict, entries)) for name, entries in results.items()}
        figures = {"machine": report.machine(), "targets": targets, "works": works}
        arguments.json.write_text(json.dumps(figures, indent=2))
    return int(any(entry.failure for entries in results.values() for entry in entries))


if __name__ == "__main__":
    sys.exit(main())
