"""Read and write a region of a tensor in the shard that holds it."""

from __future__ import annotations

from typing import Any

import torch

from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Runs

COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def indices_of(runs: Runs, device: torch.device) -> torch.Tensor:
    ranges = [torch.arange(start, stop, device=device) for start, stop in runs or [(0, 0)]]
    return torch.cat(ranges)


class Window:
    """The position of `part` within a shard that stores `held`."""

    def __init__(self, held: Region, part: Region) -> None:
        self.shape = regions.shape_of(part)
        self._slices: list[tuple[int, int, int]] = []
        self._scattered: list[tuple[int, Runs]] = []
        for axis, (holder, wanted) in enumerate(zip(held, part, strict=True)):
            runs = regions.positions_in(holder, wanted) if holder != wanted else ()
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
