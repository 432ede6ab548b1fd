"""Carry out gathers and reduce-scatters as a group's own collective, alone or in a bucket.

The collective works on a matrix with one row for each member. Every tensor takes some columns of
it, as many as its longest part has elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.layout import boxing_plan, regions
from braidflow._tensor.layout.boxing_plan import Exchange
from braidflow._tensor.layout.regions import Window

SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
"""The dtypes that every group can reduce-scatter."""
_ALIGNMENT = 16
"""In bytes. NCCL's kernels are slower on rows that start elsewhere."""


def can_carry(step: Exchange, dtype: torch.dtype, most_padding: float = math.inf) -> bool:
    """Tell whether an exchange can be part of a `Collective`."""
    if step.ring is None or step.ring.padding > most_padding:
        return False
    is_sum = dtype in SUMMABLE and boxing_plan.reduction_of(step.source) == "sum"
    return step.ring.gathers or is_sum


class Collective:
    """One rank's side of some gathers, or some reduce-scatters, along the same mesh axes."""

    def __init__(self, steps: Sequence[Exchange], dtype: torch.dtype, rank: int) -> None:
        first = steps[0]
        assert first.ring is not None and first.axes is not None
        self._ranks = sorted(first.source.peers(rank, first.axes))
        self._gathers, self._device_type = first.ring.gathers, first.source.placement.type
        self._tag = TransferTag(dtype, *((tuple(s.shape), s.source, s.target) for s in steps))
        self._members: list[_Member] = []
        self._width, unit = 0, max(1, _ALIGNMENT // dtype.itemsize)
        for step in steps:
            self._members.append(member := _Member(step, self._ranks, rank, self._width))
            self._width += -(-member.width // unit) * unit
        self._needs_no_packing = len(steps) == 1 and member.is_even

    def start(self, shards: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start the collective. Return the function that waits for it, and gives the new shards."""
        like = torch.empty(0, dtype=shards[0].dtype, device=world.device_for(self._device_type))
        if not self._width:
            return lambda: [member.new_result(like) for member in self._members]
        group = groups.group(self._ranks, self._device_type)
        with self._tag:
            return (self._gather if self._gathers else self._reduce_scatter)(group, shards, like)

    def _gather(
        self, group: groups.Group, shards: Sequence[Tensor], like: Tensor
    ) -> Callable[[], list[Tensor]]:
        members, count = self._members, len(self._ranks)
        if self._needs_no_packing:
            assert members[0].own is not None
            own = _dense(members[0].own.read(shards[0])).view(-1)
        else:
            own = like.new_empty(self._width)
            for member, shard in zip(members, shards, strict=True):
                if member.own is not None:
                    member.place(own, member.own).copy_(member.own.read(shard))
        is_direct = self._needs_no_packing and members[0].parts_are_rows
        rows = like.new_empty(members[0].shape if is_direct else (count, len(own)))
        wait = group.all_gather(rows.view(count, -1), own)

        def finish() -> list[Tensor]:
            wait()
            return [rows] if is_direct else [member.gathered(rows) for member in members]

        return finish

    def _reduce_scatter(
        self, group: groups.Group, shards: Sequence[Tensor], like: Tensor
    ) -> Callable[[], list[Tensor]]:
        members, count = self._members, len(self._ranks)
        if self._needs_no_packing:
            rows = _dense(members[0].by_rank(shards[0])).view(count, -1)
        else:
            rows = like.new_empty(count, self._width)
            for member, shard in zip(members, shards, strict=True):
                member.pack_terms(rows, shard)
        total = like.new_empty(rows.shape[1])
        wait = group.reduce_scatter(total, rows)

        def finish() -> list[Tensor]:
            wait()
            if self._needs_no_packing and members[0].fills_result:
                return [total.view(members[0].shape)]
            return [member.reduced(total) for member in members]

        return finish


class _Member:
    """Where one tensor's parts lie in its shards, and in the matrix from column `offset` on."""

    def __init__(self, step: Exchange, ranks: Sequence[int], rank: int, offset: int) -> None:
        ring = step.ring
        assert ring is not None
        source, target = (layout.region(step.shape, rank) for layout in (step.source, step.target))
        small, large = (source, target) if ring.gathers else (target, source)
        parts = {row: ring.parts[peer] for row, peer in enumerate(ranks) if peer in ring.parts}
        sizes = list(map(regions.size_of, parts.values()))
        self.shape = regions.shape_of(target)
        self.own = Window(small, ring.parts[rank]) if rank in ring.parts else None
        """This rank's part, in the smaller of its two shards."""
        self.width, self._offset, self._count = max(sizes, default=0), offset, len(ranks)
        self._windows = {row: Window(large, part) for row, part in parts.items()}
        is_complete = len(parts) == len(ranks)
        self._tiling = regions.tiling(large, [*parts.values()]) if is_complete else None
        self.is_even = self._tiling is not None
        self.parts_are_rows = self._tiling is not None and (
            self._tiling[1] * math.prod(regions.shape_of(large)[: self._tiling[0]]) == 1
        )
        own_size = math.prod(self.own.shape) if self.own else 0
        self.fills_result = (sum(sizes) if ring.gathers else own_size) == math.prod(self.shape)

    def new_result(self, like: Tensor) -> Tensor:
        return like.new_empty(self.shape) if self.fills_result else like.new_zeros(self.shape)

    def place(self, row: Tensor, window: Window) -> Tensor:
        """View a part in one row of the matrix."""
        return row.narrow(0, self._offset, math.prod(window.shape)).view(window.shape)

    def by_rank(self, shard: Tensor) -> Tensor:
        """View the larger shard with its even parts along a new first axis."""
        assert self._tiling is not None
        axis, outer = self._tiling
        return shard.unflatten(axis, (outer, self._count, -1)).movedim(axis + 1, 0)

    def gathered(self, rows: Tensor) -> Tensor:
        result = self.new_result(rows)
        if self.is_even:
            parts = self.by_rank(result)
            parts.copy_(rows.narrow(1, self._offset, self.width).view(parts.shape))
        else:
            for row, window in self._windows.items():
                window.write(result, self.place(rows[row], window))
        return result

    def pack_terms(self, rows: Tensor, shard: Tensor) -> None:
        if self.is_even:
            parts = self.by_rank(shard)
            rows.narrow(1, self._offset, self.width).view(parts.shape).copy_(parts)
        else:
            for row, window in self._windows.items():
                self.place(rows[row], window).copy_(window.read(shard))

    def reduced(self, total: Tensor) -> Tensor:
        result = self.new_result(total)
        if self.own is not None:
            self.own.write(result, self.place(total, self.own))
        return result


def _dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()
