"""All-reduce several tensors as one buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from braidflow._tensor.comm import groups
from braidflow._tensor.layout.calls import TensorSpec

_ALIGNMENT = 64


class BucketLayout:
    """Where each member lies in the flat buffer."""

    def __init__(self, members: Sequence[TensorSpec], ranks: Sequence[int], reduction: str) -> None:
        self._members, self._ranks, self._reduction = members, ranks, reduction
        self._dtype, self._device = members[0].dtype, members[0].device
        step = max(1, _ALIGNMENT // self._dtype.itemsize)
        sizes = [math.ceil(member.numel / step) * step for member in members]
        *self._offsets, self._size = 0, *itertools.accumulate(sizes)
        self.nbytes = self._size * self._dtype.itemsize

    def allocate(self) -> torch.Tensor:
        return torch.empty(self._size, dtype=self._dtype, device=self._device)

    def geometry(self, index: int) -> tuple[Sequence[int], Sequence[int], int]:
        """Return the arguments of `as_strided` that give a member's part of the buffer."""
        member = self._members[index]
        return member.shape, member.stride, self._offsets[index]

    def start(self, buffer: torch.Tensor) -> groups.Wait:
        if not self._size:
            return lambda: None
        return groups.group(self._ranks, self._device.type).all_reduce(buffer, self._reduction)
