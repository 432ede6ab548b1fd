"""Indices count from the start of the whole tensor. These find them in one rank's shard."""

from __future__ import annotations

import functools

import torch

from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Runs

ELSEWHERE = -1
"""The position of an index that another rank holds."""


class Positions:
    """The part of an axis of `length` indices that a rank holds."""

    def __init__(self, length: int, held: Runs) -> None:
        self._length, self._held = length, held
        self.count = regions.shape_of((held,))[0]
        self.is_whole = self.count == length

    def of(self, indices: torch.Tensor) -> torch.Tensor:
        """Return each index's position in the shard. One outside the whole axis raises."""
        table = _table(self._length, self._held, indices.device)
        return table.index_select(0, indices.reshape(-1)).view(indices.shape)

    def before(self, index: int) -> int:
        """Count the held indices below `index`."""
        return sum(max(0, min(stop, index) - start) for start, stop in self._held)


@functools.lru_cache(maxsize=64)
def _table(length: int, held: Runs, device: torch.device) -> torch.Tensor:
    table = torch.full((length,), ELSEWHERE, dtype=torch.int64, device=device)
    position = 0
    for start, stop in held:
        table[start:stop] = torch.arange(position, position + stop - start, device=device)
        position += stop - start
    return table
