"""Divide tensors among the ranks, so that each element is written, or checked, by just one."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._tensor.comm import world
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor
from braidflow._tensor.deferred.formulas import Data, Formula, everything
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.regions import Region, Runs, Shape, Window

_WORTH_CUTTING = 1 << 18  # Elements. Smaller replicas go whole to the rank with least to do.


@dataclass(frozen=True)
class Share:
    """A region of a tensor, whose values are the region `at` of `source`."""

    key: str
    region: Region
    source: Formula
    at: Region

    @classmethod
    def of(cls, key: str, region: Region, values: torch.Tensor, copy: bool = False) -> Share:
        with torch_internals.real_tensors():
            shape = tuple(values.shape)
            data = Data.copied(values) if copy else Data(shape, values.dtype, values.detach())
        return cls(key, region, data, everything(shape))


class Divider:
    """Every rank must ask about the same tensors in the same order."""

    def __init__(self) -> None:
        self._loads: dict[int, int] = collections.defaultdict(int)

    def own(self, shape: Shape, layout: Layout) -> Region | None:
        """Return this rank's part of its shard, if it gets one."""
        replicas: dict[Region, list[int]] = {}
        for rank in layout.members:
            replicas.setdefault(layout.region(shape, rank), []).append(rank)
        parts = {}
        for region, ranks in replicas.items():
            if regions.size_of(region) < _WORTH_CUTTING:
                parts[min(ranks, key=self._loads.__getitem__)] = region
            else:
                parts |= {rank: _part(region, len(ranks), at) for at, rank in enumerate(ranks)}
        for rank, region in parts.items():
            self._loads[rank] += regions.size_of(region)
        mine = parts.get(world.get_rank())
        return mine if mine is not None and regions.size_of(mine) else None


def own_shares(tensors: list[Any], writes_local: bool, copy: bool) -> list[Share]:
    """Partial sums are reduced here, so every rank must call."""
    divider, shares = Divider(), []
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, GlobalTensor):
            shares += [whole_share(str(index), tensor, copy)] if writes_local else []
            continue
        shape, layout = tensor._spec.shape, tensor._layout.reduced()
        region = divider.own(shape, layout)
        if tensor._formula is not None and not tensor._has_values() and layout is tensor._layout:
            shares += [] if region is None else [Share(str(index), region, tensor._formula, region)]
            continue
        with torch_internals.real_tensors():
            shard = tensor._shard(layout)
            if shard is not None and region is not None:
                part = Window(layout.region(shape, world.get_rank()), region).read(shard)
                shares.append(Share.of(str(index), region, part, copy))
    return shares


def whole_share(key: str, tensor: torch.Tensor, copy: bool = False) -> Share:
    region = everything(tensor.shape)
    if isinstance(tensor, DeferredTensor):
        if (formula := tensor._own_formula()) is not None:
            return Share(key, region, formula, region)
        tensor = tensor._values()
    return Share.of(key, region, tensor, copy)


def _part(region: Region, parts: int, index: int) -> Region:
    shape = regions.shape_of(region)
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    runs = _between(region[axis], *regions.balanced(shape[axis], parts, index))
    return (*region[:axis], runs, *region[axis + 1 :])


def _between(runs: Runs, first: int, last: int) -> Runs:
    """Return the indices at the positions from `first` up to `last`."""
    found, passed = [], 0
    for start, stop in runs:
        low, high = max(start, start + first - passed), min(stop, start + last - passed)
        found += [(low, high)] if low < high else []
        passed += stop - start
    return tuple(found)
