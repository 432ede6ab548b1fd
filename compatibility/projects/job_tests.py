"""OneFlow 0.4's own tests of `global_function`: those of its ops that need only NumPy.

The checkout `oneflow-0.4` is Oneflow-Inc/oneflow at v0.4.0. Real OneFlow 0.4 cannot be installed,
so every test for one device counts. Files that import TensorFlow, or read a dataset that only
OneFlow's own machines have, are left out. The edits are in `EDITS`.
"""

from __future__ import annotations

from collections.abc import Iterable

from compatibility.harness import Harness, Row, row
from compatibility.suites import Suite

CHECKOUTS = ("oneflow-0.4",)
EDITS = {
    # Tests for a GPU run on the CPU, which "gpu" falls back to, and those for both run once.
    'skipIf(os.getenv("ONEFLOW_TEST_CPU_ONLY")': "skipIf(False",
    '"gpu" in set:': '"gpu" in set and "cpu" in set:',
    # NumPy 2 has dropped these names.
    "np.float,": "float,",
    "np.float)": "float)",
    "np.int)": "int)",
    "np.product(": "np.prod(",
    "newshape=": "shape=",
}


def suite(harness: Harness) -> Suite:
    folder = harness.copy("oneflow-0.4", EDITS) / "oneflow" / "python" / "test" / "ops"
    marks = ["\nimport tensorflow", "/dataset/"]
    files = [
        file.stem
        for file in sorted(folder.glob("test_*.py"))
        if not any(mark in file.read_text() for mark in marks)
    ]
    return Suite("job-tests", folder, files, seconds=15)


def check(harness: Harness) -> Iterable[Row]:
    yield row("OneFlow 0.4", "tests of ops that need only NumPy", suite(harness).run(harness))
