"""Run the projects, and print their table in Markdown."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

from compatibility import projects
from compatibility.harness import Harness, Row


def main() -> int:
    """Each module of `projects` has `CHECKOUTS`, its folders' names, and `check(harness)`."""
    names = [module.name for module in pkgutil.iter_modules(projects.__path__)]
    parser = argparse.ArgumentParser(prog="python -m compatibility", description=__doc__)
    parser.add_argument("checkouts", type=Path, help="the folder that holds the checkouts")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--peer", type=Path, help="a Python with OneFlow 0.9, to compare with")
    parser.add_argument("--scratch", type=Path, help="where copies, data and logs go")
    options = parser.parse_args()

    modules = [importlib.import_module(f"{projects.__name__}.{name}") for name in options.only]
    needed = sorted({name for module in modules for name in module.CHECKOUTS})
    if missing := [name for name in needed if not (options.checkouts / name).is_dir()]:
        parser.error(f"{options.checkouts} lacks the checkouts {', '.join(missing)}")
    scratch = options.scratch or Path(tempfile.mkdtemp(prefix="braidflow-compatibility-"))
    peer = options.peer and options.peer.absolute()
    harness = Harness(options.checkouts.resolve(), scratch.resolve(), peer)

    rows: list[Row] = []
    print("| project | what runs | passed |\n| --- | --- | --- |")
    for module in modules:
        for row in module.check(harness):
            print(f"| {row.project} | {row.what} | {row.passed} of {row.tried} |", flush=True)
            rows.append(row)
    failures = [f"{row.project}: {failure}" for row in rows for failure in row.failures]
    print(*failures, sep="\n", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
