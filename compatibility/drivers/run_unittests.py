"""Run files of unittests on whichever `oneflow` this Python has, and outlive their crashes.

The one argument is a JSON file with the fields of `Plan`. Each result is a line of JSON, appended
to `Plan.results`. A test that is already there is not run again, so a run can be continued.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import random
import signal
import sys
import time
import traceback
import unittest
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from unittest import mock

import numpy as np
import torch

AUTOTEST = "oneflow.test_utils.automated_test_util"
LIMITS = {-signal.SIGPROF: "out of CPU time", -signal.SIGALRM: "hung"}


@dataclass(frozen=True)
class Plan:
    files: list[str]
    """Module names, in the current folder."""
    results: str
    seconds: float
    """The CPU time that one test may take."""
    only: list[str] | None = None
    """The tests to run, as `file.Class.test`. None runs all."""
    test_utils: str | None = None
    """A checkout's `test_utils` folder, to take `automated_test_util` from."""
    on_peer: bool = False


@dataclass(frozen=True)
class Graft:
    """An import hook that finds one package of `oneflow` in another folder."""

    package: str
    parent_folder: str

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name == self.package:
            return PathFinder.find_spec(name, [self.parent_folder])
        return PathFinder.find_spec(name, path) if name.startswith(f"{self.package}.") else None


def import_oneflow(plan: Plan) -> None:
    flow = importlib.import_module("oneflow")
    if plan.test_utils:
        sys.meta_path.insert(0, Graft(AUTOTEST, plan.test_utils))
        importlib.import_module(AUTOTEST)
    if not plan.on_peer:  # Load what the first graph loads, once for all files.
        type("WarmUp", (flow.nn.Graph,), {"build": lambda _, x: x + 1})()(flow.ones(1))
    gc.freeze()


def reset(test: str) -> None:
    """Seed every generator by the test's name, and clear what a failed `autotest` leaves set."""
    seed = zlib.crc32(test.encode())
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    sys.modules["oneflow"].manual_seed(seed)
    if dual := sys.modules.get(f"{AUTOTEST}.torch_flow_dual_object"):
        dual.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        vars(dual).update(testing=False, testing_graph=False)


def read(plan: Plan) -> dict[str, str]:
    """Return the last outcome of each test, and of each file under its own name."""
    lines = Path(plan.results).read_text().splitlines()
    return {result["test"]: result["outcome"] for result in map(json.loads, lines)}


def write(plan: Plan, test: str, outcome: str, cause: str = "", **more: object) -> None:
    with Path(plan.results).open("a") as file:
        print(json.dumps({"test": test, "outcome": outcome, "cause": cause, **more}), file=file)


def start(plan: Plan, test: str) -> None:
    """The timers' signals end the process, which also works inside compiled code."""
    print(f"\n=== {test}", flush=True)
    write(plan, test, "started")
    signal.setitimer(signal.ITIMER_PROF, plan.seconds)
    signal.setitimer(signal.ITIMER_REAL, 10 * plan.seconds)
    reset(test)


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def run_case(plan: Plan, name: str, case: unittest.TestCase) -> None:
    start(plan, name)
    result, began = unittest.TestResult(), time.process_time()
    with mock.patch.dict(os.environ):
        unittest.TestSuite([case]).run(result)  # A suite also sets up the class and the module.
    seconds = round(time.process_time() - began, 2)
    if problems := result.errors + result.failures:
        trace = problems[0][1]
        print(trace, flush=True)
        last = trace.rpartition('\n  File "')[2].splitlines()[1:]
        cause = " ".join(line for line in last if not line.startswith("    "))
        write(plan, name, "failed", cause[:400], seconds=seconds)
    elif result.skipped:
        write(plan, name, "skipped", result.skipped[0][1])
    else:
        write(plan, name, "passed", seconds=seconds)


def run_file(plan: Plan, file: str) -> None:
    done = {test for test, outcome in read(plan).items() if outcome != "started"}
    start(plan, file)
    try:
        suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(file))
    except Exception as error:
        traceback.print_exc()
        write(plan, file, "failed", f"{type(error).__name__}: {error}"[:400])
        return
    write(plan, file, "imported")
    for case in cases(suite):
        name = f"{file}.{case.id().removeprefix(f'{type(case).__module__}.')}"
        if name not in done and (plan.only is None or name in plan.only):
            run_case(plan, name, case)
    write(plan, file, "finished")


def files_left(plan: Plan) -> list[str]:
    done = read(plan)
    return [file for file in plan.files if done.get(file) not in ("finished", "failed")]


def main(plan: Plan) -> None:
    sys.path[0] = str(Path.cwd())
    Path(plan.results).touch()
    # Real OneFlow's threads do not survive a fork: its child imports it, and runs until it dies.
    if not plan.on_peer:
        import_oneflow(plan)
    while files := files_left(plan):
        before = Path(plan.results).stat().st_size
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            if plan.on_peer:
                import_oneflow(plan)
            for file in files if plan.on_peer else files[:1]:
                with mock.patch.dict(os.environ):
                    run_file(plan, file)
            sys.stdout.flush()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if Path(plan.results).stat().st_size == before:
            sys.exit("oneflow could not be imported")
        for test, outcome in read(plan).items():
            if outcome == "started":
                write(plan, test, "failed", LIMITS.get(status, f"died with status {status}"))


if __name__ == "__main__":
    main(Plan(**json.loads(Path(sys.argv[1]).read_text())))
