"""`oneflow.unittest`: tests that run only on a given number of machines and ranks."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Callable
from typing import TypeVar

from braidflow.unittest import env

__all__ = [
    "TestCase", "env", "num_nodes_required", "skip_unless", "skip_unless_1n1d", "skip_unless_1n2d",
    "skip_unless_1n4d", "skip_unless_2n1d", "skip_unless_2n2d", "skip_unless_2n4d",
]  # fmt: skip

_Test = TypeVar("_Test")
_Decorator = Callable[[_Test], _Test]


class TestCase(unittest.TestCase):
    """`unittest.TestCase`. Ranks need no setting up."""

    def setUp(self) -> None:
        """Drop the global functions of earlier tests, with their variables and config."""
        if state := sys.modules.get("braidflow._oneflow.global_function.state"):
            state.clear_default_session()


def skip_unless(n: int, d: int) -> _Decorator:
    """Skip a test or a class unless the run has `n` machines with `d` ranks each."""
    nodes, devices = env.node_size(), env.device_num()
    flags = f"--ranks {d}" + (f" --nnodes {n}" if n > 1 else "")
    return unittest.skipUnless(
        (nodes, devices) == (n, d),
        f"only runs when node_size is {n} and device_num is {d}: `braidflow run {flags}`",
    )


def num_nodes_required(num_nodes: int) -> _Decorator:
    """Skip a test unless the run has this many machines."""
    return unittest.skipUnless(env.node_size() == num_nodes, f"only runs on {num_nodes} machine(s)")


def _skipper(n: int, d: int) -> Callable[[], _Decorator]:
    def skipper() -> _Decorator:
        return skip_unless(n, d)

    skipper.__name__ = skipper.__qualname__ = f"skip_unless_{n}n{d}d"
    skipper.__doc__ = f"`skip_unless({n}, {d})`."
    return skipper


skip_unless_1n1d, skip_unless_1n2d, skip_unless_1n4d = (_skipper(1, d) for d in (1, 2, 4))
skip_unless_2n1d, skip_unless_2n2d, skip_unless_2n4d = (_skipper(2, d) for d in (1, 2, 4))
