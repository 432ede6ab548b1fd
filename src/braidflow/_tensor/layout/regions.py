"""Split arithmetic: which indices of a tensor a rank holds."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable

from braidflow._tensor.layout.kinds import Split

Shape = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]
"""Indices along one axis, as sorted half-open ranges that do not touch."""
Region = tuple[Runs, ...]
"""The product of one set of indices per axis."""


def whole(length: int) -> Runs:
    return ((0, length),) if length else ()


def balanced(length: int, parts: int, index: int) -> tuple[int, int]:
    """Return the range of part `index`; the first `length % parts` parts are one longer."""
    size, longer = divmod(length, parts)
    start = index * size + min(index, longer)
    return start, start + size + (index < longer)


def share(length: int, split: Split, cuts: Iterable[tuple[int, int]]) -> Runs:
    """Cut the split's middle factor by each (parts, index) in turn, and return what is left."""
    middle = length // (split.outer * split.inner)
    start, stop = 0, middle
    for parts, index in cuts:
        low, high = balanced(stop - start, parts, index)
        start, stop = start + low, start + high
    return _joined(
        ((row * middle + start) * split.inner, (row * middle + stop) * split.inner)
        for row in range(split.outer)
    )


def common(left: Runs, right: Runs) -> Runs:
    shared = []
    i = j = 0
    while i < len(left) and j < len(right):
        shared.append((max(left[i][0], right[j][0]), min(left[i][1], right[j][1])))
        if left[i][1] < right[j][1]:
            i += 1
        else:
            j += 1
    return _joined(shared)


def overlap(left: Region, right: Region) -> Region:
    return tuple(map(common, left, right))


def positions_in(holder: Runs, part: Runs) -> Runs:
    """Return where the indices `part` lie in a shard that stores the indices `holder`."""
    starts = [start for start, _ in holder]
    offsets = [0, *itertools.accumulate(stop - start for start, stop in holder)]
    found = []
    for start, stop in part:
        run = bisect.bisect_right(starts, start) - 1
        shift = offsets[run] - starts[run]
        found.append((start + shift, stop + shift))
    return _joined(found)


def shape_of(region: Region) -> Shape:
    return tuple(sum(stop - start for start, stop in runs) for runs in region)


def size_of(region: Region) -> int:
    return math.prod(shape_of(region))


def _joined(ranges: Iterable[tuple[int, int]]) -> Runs:
    runs: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start >= stop:
            continue
        if runs and runs[-1][1] == start:
            runs[-1] = (runs[-1][0], stop)
        else:
            runs.append((start, stop))
    return tuple(runs)
