"""Index arithmetic for shards: which indices a rank holds, and where they lie in its shard."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from braidflow._base.sizes import smaller

Shape = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]
"""Indices along one axis, as sorted half-open ranges that do not touch."""
Region = tuple[Runs, ...]
"""A part of a tensor: the Cartesian product of one set of indices for each axis."""
ELSEWHERE = -1
"""The position of an index that another rank holds."""
COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
"""The elementwise op of each reduction."""


def whole(length: int) -> Runs:
    return ((0, length),) if length else ()


def balanced(length: int, parts: int, index: int) -> tuple[int, int]:
    """Return the range of part `index`; the first `length % parts` parts are one longer."""
    size, longer = divmod(length, parts)
    start, stop = (
        length if part == parts else part * size + smaller(part, longer)
        for part in (index, index + 1)
    )
    return start, stop


def shard_runs(length: int, outer: int, inner: int, cuts: Iterable[tuple[int, int]]) -> Runs:
    """Return the indices that a rank holds of an axis with the factors (outer, middle, inner).

    The middle factor is cut by each (number of parts, index of the rank's part) in turn.
    """
    middle = length // (outer * inner)
    start, stop = 0, middle
    for parts, index in cuts:
        low, high = balanced(stop - start, parts, index)
        start, stop = start + low, start + high
    return _merged(
        ((row * middle + start) * inner, (row * middle + stop) * inner) for row in range(outer)
    )


def common(left: Runs, right: Runs) -> Runs:
    """Return the intersection of two sets of indices."""
    shared = []
    i = j = 0
    while i < len(left) and j < len(right):
        shared.append((max(left[i][0], right[j][0]), min(left[i][1], right[j][1])))
        if left[i][1] < right[j][1]:
            i += 1
        else:
            j += 1
    return _merged(shared)


def overlap(left: Region, right: Region) -> Region:
    """Return the intersection of two regions."""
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
    return _merged(found)


def shape_of(region: Region) -> Shape:
    return tuple(sum(stop - start for start, stop in runs) for runs in region)


def size_of(region: Region) -> int:
    return math.prod(shape_of(region))


def tiling(held: Region, parts: Sequence[Region]) -> tuple[int, int] | None:
    """If the parts are an even split of `held`, in order, return its axis and its outer factor."""
    axes = [axis for axis, runs in enumerate(held) if any(part[axis] != runs for part in parts)]
    if len(axes) != 1:
        return None
    (axis,), count = axes, len(parts)
    found = [positions_in(held[axis], part[axis]) for part in parts]
    length, outer = shape_of(held)[axis], len(found[0])
    if not outer or length % (outer * count):
        return None
    is_even = all(
        runs == shard_runs(length, outer, 1, [(count, n)]) for n, runs in enumerate(found)
    )
    return (axis, outer) if is_even else None


def _merged(ranges: Iterable[tuple[int, int]]) -> Runs:
    """Drop empty ranges, and join those that touch."""
    runs: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start >= stop:
            continue
        if runs and runs[-1][1] == start:
            runs[-1] = (runs[-1][0], stop)
        else:
            runs.append((start, stop))
    return tuple(runs)


def indices_of(runs: Runs, device: torch.device) -> torch.Tensor:
    """Return the indices as a tensor."""
    ranges = [torch.arange(start, stop, device=device) for start, stop in runs or [(0, 0)]]
    return torch.cat(ranges)


class Window:
    """Reads and writes the region `part` in a shard that stores the region `held`."""

    def __init__(self, held: Region, part: Region) -> None:
        self.shape = shape_of(part)
        self._slices: list[tuple[int, int, int]] = []
        self._scattered: list[tuple[int, Runs]] = []
        for axis, (holder, wanted) in enumerate(zip(held, part, strict=True)):
            runs = positions_in(holder, wanted) if holder != wanted else ()
            if len(runs) == 1:
                self._slices.append((axis, runs[0][0], runs[0][1] - runs[0][0]))
            elif runs:
                self._scattered.append((axis, runs))

    def view(self, shard: torch.Tensor) -> torch.Tensor | None:
        """Return the part as a view of the shard, if it is one block."""
        return None if self._scattered else self._narrowed(shard)

    def read(self, shard: torch.Tensor) -> torch.Tensor:
        part = self._narrowed(shard)
        for axis, runs in self._scattered:
            part = part.index_select(axis, indices_of(runs, shard.device))
        return part

    def write(self, shard: torch.Tensor, part: torch.Tensor, reduction: str | None = None) -> None:
        """Store the part, or reduce it into what is there."""
        if (view := self.view(shard)) is None:
            if reduction is not None:
                part = COMBINE[reduction](self.read(shard), part)
            _scatter(self._narrowed(shard), part, self._scattered)
        elif reduction is None:
            view.copy_(part)
        else:
            COMBINE[reduction](view, part, out=view)

    def _narrowed(self, shard: torch.Tensor) -> torch.Tensor:
        for axis, start, length in self._slices:
            shard = shard.narrow(axis, start, length)
        return shard


def _scatter(target: torch.Tensor, part: torch.Tensor, scattered: list[tuple[int, Runs]]) -> None:
    (axis, runs), *rest = scattered
    index = indices_of(runs, target.device)
    if rest:
        rows = target.index_select(axis, index)
        _scatter(rows, part, rest)
        part = rows
    target.index_copy_(axis, index, part)


class Positions:
    """Maps global indices along an axis of `length` to positions in the shard that has `held`."""

    def __init__(self, length: int, held: Runs) -> None:
        self._length, self._held = length, held
        self.count = shape_of((held,))[0]
        self.is_whole = self.count == length

    def of(self, indices: torch.Tensor) -> torch.Tensor:
        """Return each index's position, or `ELSEWHERE`. An index outside the axis raises."""
        table = _position_table(self._length, self._held, indices.device)
        return table.index_select(0, indices.reshape(-1)).view(indices.shape)

    def before(self, index: int) -> int:
        """Count the held indices below `index`."""
        return sum(max(0, min(stop, index) - start) for start, stop in self._held)


@functools.lru_cache(maxsize=64)
def _position_table(length: int, held: Runs, device: torch.device) -> torch.Tensor:
    table = torch.full((length,), ELSEWHERE, dtype=torch.int64, device=device)
    position = 0
    for start, stop in held:
        table[start:stop] = torch.arange(position, position + stop - start, device=device)
        position += stop - start
    return table
