"""OneFlow's own tests of ops, modules and tensors, on one rank.

The checkout is Oneflow-Inc/oneflow at v0.9.0, and the tests are in `python/oneflow/test/modules`
and `python/oneflow/test/tensor`. The only edits are `suites.EDITS`. Most tests draw random
arguments, and compare values and gradients with PyTorch's, eagerly and in a graph. Files that
need OpenCV and `/dataset`, or torchvision, count only if the peer has those.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from compatibility.harness import Harness, Row
from compatibility.suites import Suite, oneflow_tests

CHECKOUTS = ("oneflow-0.9",)
PROJECT = "OneFlow 0.9's tests"


def check(harness: Harness) -> Iterator[Row]:
    for what, suite in suites(harness).items():
        yield suite.row(harness, PROJECT, what)


def suites(harness: Harness) -> dict[str, Suite]:
    """Return each suite under the words of its row."""
    tensors, modules = oneflow_tests(harness, "tensor"), oneflow_tests(harness, "modules")
    on_global = [file for file in modules.files if file.startswith("test_global_")]
    on_local = [file for file in modules.files if file not in on_global]
    return {
        "tensors": tensors,
        "ops and modules": replace(modules, files=on_local),
        "ops on global tensors": replace(modules, name="global-modules", files=on_global),
    }
