"""OneFlow's own tests of graphs and jobs, on one rank and on two.

The checkout is Oneflow-Inc/oneflow at v0.9.0, and the tests are in `python/oneflow/test/graph`.
The only edits are `suites.EDITS`, which move the tests for a GPU to the CPU. Tests that read
ImageNet from `/dataset` fail on real OneFlow too, unless it is there.

Of `test/misc`, two files are left out: `test_pybind11_caster` tests OneFlow's C++ bindings through
functions that exist only for it, and `test_empty_cache` measures a GPU's memory.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from compatibility.harness import Harness, Row, row
from compatibility.suites import Suite, oneflow_tests

CHECKOUTS = ("oneflow-0.9",)
PROJECT = "OneFlow 0.9's tests"
DRIVER = Path(__file__).parents[1] / "drivers" / "run_on_ranks.py"


def check(harness: Harness) -> Iterator[Row]:
    suite = oneflow_tests(harness, "graph")
    # With no GPU, one of its tests leaves a job open, which would fail those that follow it.
    suite = replace(suite, files=sorted(suite.files, key="test_user_op_expr".__eq__))
    yield suite.row(harness, PROJECT, "graphs and jobs")
    tests, what = tests_for(suite, ranks=2), "graphs on two ranks"
    if harness.peer is not None:
        kept = harness.scratch / "graph-2-oneflow.json"  # The peer is measured only once.
        if not kept.exists():
            kept.write_text(json.dumps(run_on_ranks(harness, suite, tests, 2, on_peer=True)))
        tests = [test for test, cause in json.loads(kept.read_text()).items() if cause is None]
        what += ", of those that OneFlow 0.9 passes"
    yield row(PROJECT, what, run_on_ranks(harness, suite, tests, 2))
    misc = oneflow_tests(harness, "misc", leave_out=["test_pybind11_caster", "test_empty_cache"])
    yield misc.row(harness, PROJECT, "`misc`")


def tests_for(suite: Suite, ranks: int) -> list[str]:
    """List the tests that are marked for this many ranks, themselves or by their class."""
    return [
        f"{file}.{case.name}.{test.name}"
        for file in suite.files
        for case in ast.parse((suite.folder / f"{file}.py").read_text()).body
        if isinstance(case, ast.ClassDef)
        for test in case.body
        if isinstance(test, ast.FunctionDef) and test.name.startswith("test")
        if any(f"1n{ranks}d" in ast.unparse(d) for d in case.decorator_list + test.decorator_list)
    ]


def run_on_ranks(
    harness: Harness, suite: Suite, tests: Sequence[str], ranks: int, on_peer: bool = False
) -> dict[str, str | None]:
    """Return the cause of each test's failure, or None. The ranks start anew after a failure."""
    causes: dict[str, str | None] = {}
    while tests:
        outcome = harness.run(
            f"graph-{ranks}-{tests[0]}",
            [DRIVER, *tests],
            suite.folder,
            ranks=ranks,
            on_peer=on_peer,
            variables={"ONEFLOW_TEST_CPU_ONLY": "1", "ONEFLOW_TEST_DEVICE_NUM": str(ranks)},
        )
        done = re.findall(r"=== (passed|skipped) (\S+)", outcome.output)
        causes |= {test: None for verdict, test in done if verdict == "passed"}
        if len(done) < len(tests):
            failure = re.search(r"=== failed (.*)", outcome.output)
            causes[tests[len(done)]] = failure[1] if failure else outcome.failure or "no result"
        tests = tests[len(done) + 1 :]
    return causes
