"""The ops of a global function's body that pick, place and add up elements by position."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentError
from braidflow._eager import ops
from braidflow._oneflow.global_function.arrays import checked_axis, require_integers
from braidflow._oneflow.global_function.body import named
from braidflow._oneflow.global_function.effects import assign

_Bounds = Sequence[Sequence[int | None]]


def reverse(
    input: Tensor, axis: int | Sequence[int] | None = None, name: str | None = None
) -> Tensor:
    """Reverse the order along `axis`, or along all axes."""
    axes = range(input.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    return named(input.flip([checked_axis(each, input.ndim) for each in axes]), name)


def slice_v2(x: Tensor, slice_tup_list: _Bounds, name: str | None = None) -> Tensor:
    """Slice the leading axes, each by a `(start, stop, step)` as Python does."""
    backwards, bounds = _forwards(x, slice_tup_list)
    return named(ops.slice(x.flip(backwards) if backwards else x, bounds), name)


def slice_update(
    x: Tensor, update: Tensor, slice_tup_list: _Bounds, name: str | None = None
) -> Tensor:
    backwards, bounds = _forwards(x, slice_tup_list)
    y = ops.slice_update(x.flip(backwards) if backwards else x.clone(), update, bounds)
    return named(y.flip(backwards) if backwards else y, name)


def logical_slice_assign(
    x: Tensor, value: Tensor, slice_tup_list: _Bounds, name: str | None = None
) -> None:
    """`assign` to a slice of the variable `x`."""
    assign(x, slice_update(x, value, slice_tup_list), name=name)


def _forwards(x: Tensor, bounds: _Bounds) -> tuple[list[int], list[tuple[int, int, int]]]:
    """PyTorch takes no negative step. Return the axes to flip, and the bounds that then apply."""
    if len(bounds) > x.ndim or any(len(each) != 3 or each[2] == 0 for each in bounds):
        raise ArgumentError(f"expected up to {x.ndim} of (start, stop, step), not {bounds}")
    backwards, found = [], []
    for axis, (each, size) in enumerate(zip(bounds, x.shape, strict=False)):
        start, stop, step = slice(*each).indices(size)
        if step < 0:
            backwards.append(axis)
            start, stop, step = size - 1 - start, size - 1 - stop, -step
        found.append((start, stop, step))
    return backwards, found


def dim_gather(input: Tensor, dim: int, index: Tensor, name: str | None = None) -> Tensor:
    """Pick one element along `dim` for each entry of `index`, as `torch.gather` does."""
    require_integers(index)
    return named(input.gather(checked_axis(dim, input.ndim), index.long()), name)


def gather_nd(params: Tensor, indices: Tensor, name: str | None = None) -> Tensor:
    return named(ops.gather_nd(params, indices), name)


def scatter_nd(
    indices: Tensor, updates: Tensor, shape: Sequence[int], name: str | None = None
) -> Tensor:
    return named(ops.scatter_nd(indices, updates, shape), name)


def tensor_scatter_nd_update(
    params: Tensor, indices: Tensor, updates: Tensor, name: str | None = None
) -> Tensor:
    return named(ops.tensor_scatter_nd_update(params, indices, updates), name)


def tensor_scatter_nd_add(
    params: Tensor, indices: Tensor, updates: Tensor, name: str | None = None
) -> Tensor:
    """Return `params`, with `updates` added at the coordinates in the last axis of `indices`."""
    return named(params + ops.scatter_nd(indices, updates, params.shape), name)


def unsorted_segment_sum(
    data: Tensor, segment_ids: Tensor, num_segments: int, axis: int = 0, name: str | None = None
) -> Tensor:
    """Add up the slices that have the same id. The ids span the axes of `data` from `axis` on."""
    require_integers(segment_ids)
    start = checked_axis(axis, data.ndim)
    if data.shape[start : (stop := start + segment_ids.ndim)] != segment_ids.shape:
        raise ArgumentError(
            f"ids {tuple(segment_ids.shape)} do not suit {tuple(data.shape)} from axis {axis} on"
        )
    zeros = data.new_zeros((*data.shape[:start], num_segments, *data.shape[stop:]))
    ids, slices = segment_ids.flatten().long(), data.flatten(start, stop - 1)
    return named(zeros.index_add(start, ids, slices), name)


def unsorted_segment_sum_like(
    data: Tensor, segment_ids: Tensor, like: Tensor, axis: int = 0, name: str | None = None
) -> Tensor:
    """`unsorted_segment_sum`, with as many segments as `like` has along `axis`."""
    count = like.shape[checked_axis(axis, like.ndim)]
    return unsorted_segment_sum(data, segment_ids, count, axis, name)


def unsorted_batch_segment_sum(
    data: Tensor, segment_ids: Tensor, num_segments: int, name: str | None = None
) -> Tensor:
    """`unsorted_segment_sum` along the last axis of the ids, for each sample on its own."""
    require_integers(segment_ids)
    axis = segment_ids.ndim - 1
    if data.shape[: axis + 1] != segment_ids.shape:
        raise ArgumentError(f"ids {tuple(segment_ids.shape)} do not suit {tuple(data.shape)}")
    item = data.shape[axis + 1 :]
    ids = segment_ids.long().reshape(*segment_ids.shape, *[1] * len(item)).expand(data.shape)
    zeros = data.new_zeros((*data.shape[:axis], num_segments, *item))
    return named(zeros.scatter_add(axis, ids, data), name)


def unique_with_counts(
    x: Tensor, out_idx: torch.dtype = torch.int32, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the distinct values in order, where each element is among them, how often each
    occurs, and how many there are. The first and the third are filled up with zeros."""
    if x.ndim != 1:
        raise ArgumentError(f"unique_with_counts takes one axis, not {tuple(x.shape)}")
    ordered, order = x.sort()
    changes = (ordered[1:] != ordered[:-1]).long()
    places = torch.cat([changes.new_zeros(1), changes.cumsum(0)])
    values = torch.zeros_like(x).scatter(0, places, ordered)
    indices = torch.zeros_like(places).scatter(0, order, places)
    counts = torch.zeros_like(places).scatter_add(0, places, torch.ones_like(places))
    return named(values, name), indices.to(out_idx), counts.to(out_idx), places[-1:].to(out_idx) + 1


def indexed_slices_reduce_sum(
    indices: Tensor, values: Tensor, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct indices, the sum of each one's slices, and how many there are."""
    distinct, places, _, count = unique_with_counts(indices.flatten(), torch.int64)
    sums = unsorted_segment_sum(values, places.view(indices.shape), math.prod(indices.shape))
    return named(distinct, name), sums, count


def argsort(
    input: Tensor, axis: int = -1, direction: str = "ASCENDING", name: str | None = None
) -> Tensor:
    return named(_sorted(input, axis, direction)[1].to(torch.int32), name)


def sort(
    input: Tensor, axis: int = -1, direction: str = "ASCENDING", name: str | None = None
) -> Tensor:
    return named(_sorted(input, axis, direction)[0], name)


def top_k(
    input: Tensor, axis: int = -1, k: int = 1, sorted: bool = True, name: str | None = None
) -> Tensor:
    """Return the positions of the `k` largest along `axis`, as int32. They are always in order."""
    order = argsort(input, axis, "DESCENDING")
    return named(order.narrow(axis, 0, min(k, input.shape[axis])), name)


def _sorted(x: Tensor, axis: int, direction: str) -> tuple[Tensor, Tensor]:
    if direction not in ("ASCENDING", "DESCENDING"):
        raise ArgumentError(f'direction is "ASCENDING" or "DESCENDING", not {direction!r}')
    is_descending = direction == "DESCENDING"
    return torch.sort(x, dim=checked_axis(axis, x.ndim), descending=is_descending, stable=True)
