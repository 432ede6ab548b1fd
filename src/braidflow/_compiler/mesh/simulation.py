"""Pretend to be the first of many ranks, to plan for a cluster that is not there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from braidflow._base import rank_variables
from braidflow._base.errors import ArgumentError
from braidflow._tensor.deferred.deferring import deferred

MOST_RANKS = 1 << 16


@contextlib.contextmanager
def simulate(ranks: int) -> Iterator[None]:
    """Within this, the run has `ranks` ranks, and models are deferred.

    Graphs can be explained but not called, and values that other ranks would send are zero.
    """
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise ArgumentError(f"the number of ranks is from 1 to {MOST_RANKS}, not {ranks!r}")
    with rank_variables.pretending(ranks), deferred():
        yield
