"""Run a folder of OneFlow's own unittests, and count them against those that real OneFlow passes.

The copy of OneFlow 0.9's tests has the edits in `EDITS`, and no others. Its `automated_test_util`,
which compares with PyTorch, is grafted into `oneflow.test_utils`, so the peer needs torch too.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compatibility.harness import Harness, Row, row

DRIVER = Path(__file__).parent / "drivers" / "run_unittests.py"
EDITS = {
    # Tests for a GPU run on the CPU, and those for both run once.
    'skipIf(os.getenv("ONEFLOW_TEST_CPU_ONLY")': "skipIf(False",
    '["cpu", "cuda"]': '["cpu"]',
    '["cuda", "cpu"]': '["cpu"]',
    '"cuda"': '"cpu"',
    '"cuda:0"': '"cpu:0"',
    ".cuda()": ".cpu()",
    # `autotest` draws one random case, where it would draw up to 20 or so.
    "successful_runs_needed = n": "successful_runs_needed = 1",
    "loop_limit = successful_runs_needed * 20": "loop_limit = n * 20",
    # For today's setuptools and NumPy, whose default sort does not keep ties in order.
    "from pkg_resources import packaging": "import packaging.version",
    "np.product(": "np.prod(",
    ", newshape=": ", ",
    "np.argsort(np_input": "(lambda *a, **k: np.argsort(*a, kind='stable', **k))(np_input",
    # For today's PyTorch as the reference. Its annotations use `tuple`, which these tests rebind,
    # and NumPy cannot read its zero gradients until they are copied.
    "eval(repr(annotation))": "eval(repr(annotation), {**globals(), 'tuple': py_tuple})",
    "grad_grad.pytorch.detach()": "grad_grad.pytorch.detach().clone()",
    "value1.detach()": "value1.detach().clone()",
    # `autotest` skips graphs of global tensors on a CPU. It reads the device from the first
    # positional argument of any Python method, and `to_global`, OneFlow's in C++, may have none.
    "def get_global_test_device(oneflow_args):": (
        "def get_global_test_device(oneflow_args):\n    if not oneflow_args: return 'cpu'"
    ),
}


@dataclass(frozen=True)
class Suite:
    """Files of unittests in one folder of a copied checkout. They run with no network."""

    name: str
    folder: Path
    files: Sequence[str]
    """Module names, such as `test_add`."""
    test_utils: Path | None = None
    seconds: float = 20
    """The CPU time that one test may take."""

    def run(
        self, harness: Harness, *, on_peer: bool = False, only: Sequence[str] | None = None
    ) -> dict[str, str | None]:
        """Return the cause of each test's failure, or None, by `file.Class.test`.

        Skipped tests are left out, and a file that cannot be imported fails under its own name.
        The peer's results stay in the scratch folder, and are measured only once.
        """
        results = harness.scratch / f"{self.name}{'-oneflow' * on_peer}.jsonl"
        if not on_peer:
            results.unlink(missing_ok=True)
        files = [f for f in self.files if only is None or any(_file(t) == f for t in only)]
        plan = results.with_suffix(".plan")
        fields = {"files": files, "results": results, "seconds": self.seconds, "only": only}
        fields |= {"test_utils": self.test_utils, "on_peer": on_peer}
        plan.write_text(json.dumps(fields, default=str))
        outcome = harness.run(
            self.name,
            [DRIVER, plan],
            self.folder,
            on_peer=on_peer,
            offline=True,
            variables={"ONEFLOW_TEST_CPU_ONLY": "1"},
            seconds=4 * 3600,
        )
        if outcome.failure:
            raise RuntimeError(f"the runner of {self.name} stopped: {outcome.failure}")
        last = {line["test"]: line for line in map(json.loads, results.read_text().splitlines())}
        return {
            test: line["cause"] if line["outcome"] == "failed" else None
            for test, line in last.items()
            if line["outcome"] in ("passed", "failed") and _file(test) in files
        }

    def row(self, harness: Harness, project: str, what: str) -> Row:
        """Count the tests that the peer passes, or all of them if there is no peer."""
        if harness.peer is None:
            return row(project, what, self.run(harness))
        wanted = [test for test, cause in self.run(harness, on_peer=True).items() if cause is None]
        ours = self.run(harness, only=wanted)
        causes = {test: ours.get(test, ours.get(_file(test), "skipped")) for test in wanted}
        return row(project, f"{what}, of those that OneFlow 0.9 passes", causes)


def oneflow_tests(harness: Harness, name: str, *, leave_out: Sequence[str] = ()) -> Suite:
    """Return the folder `name` of OneFlow 0.9's tests, in a fresh copy."""
    package = harness.copy("oneflow-0.9", EDITS) / "python" / "oneflow"
    folder = package / "test" / name
    files = sorted(file.stem for file in folder.glob("test_*.py") if file.stem not in leave_out)
    return Suite(name, folder, files, package / "test_utils")


def _file(test: str) -> str:
    return test.partition(".")[0]
