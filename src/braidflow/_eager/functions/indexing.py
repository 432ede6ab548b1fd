"""Slicing, broadcasting, gathering and scattering in OneFlow's and TensorFlow's style."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentTypeError, ShapeError

__all__ = [
    "batch_gather",
    "broadcast_like",
    "gather_nd",
    "scatter_nd",
    "slice",
    "slice_update",
    "tensor_scatter_nd_update",
]

_Bounds = Sequence[Sequence[int | None]]


def slice(input: Tensor, slice_tup_list: _Bounds) -> Tensor:
    """Slice the leading dimensions, each by a `(start, stop, step)` in which any may be `None`."""
    return input[_slices(input, slice_tup_list)]


def slice_update(input: Tensor, update: Tensor, slice_tup_list: _Bounds) -> Tensor:
    """Assign `update` to that slice of `input`, in place, and return `input`."""
    input[_slices(input, slice_tup_list)] = update
    return input


def broadcast_like(x: Tensor, like: Tensor, broadcast_axes: Sequence[int] | None = ()) -> Tensor:
    """Expand `x` to the shape of `like`, whose new or stretched axes are `broadcast_axes`."""
    if broadcast_axes:
        if not all(-like.ndim <= axis < like.ndim for axis in broadcast_axes):
            raise IndexError(f"axes {list(broadcast_axes)} do not fit {like.ndim} dimensions")
        axes = {axis % like.ndim for axis in broadcast_axes}
        aligned = [1 if axis in axes else size for axis, size in enumerate(like.shape)]
        if [n for n in aligned if n != 1] != [n for n in x.shape if n != 1]:
            raise ShapeError(
                f"shape {tuple(x.shape)} does not broadcast to {tuple(like.shape)} "
                f"along axes {list(broadcast_axes)}"
            )
        x = x.reshape(aligned)
    return x.expand(like.shape)


def gather_nd(params: Tensor, indices: Tensor) -> Tensor:
    """The elements or slices of `params` at the coordinates in the last dimension of `indices`."""
    return params[_coordinates(indices, params.ndim)]


def scatter_nd(index: Tensor, update: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of `shape`, with `update` added at the coordinates in `index`."""
    zeros = update.new_zeros(tuple(shape))
    return zeros.index_put(_coordinates(index, len(shape)), update, accumulate=True)


def tensor_scatter_nd_update(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """A copy of `tensor` with `updates` written at the coordinates in `indices`."""
    return tensor.index_put(_coordinates(indices, tensor.ndim), updates)


def batch_gather(input: Tensor, indices: Tensor) -> Tensor:
    """Gather along the last dimension of `indices`; the earlier ones are batch dimensions."""
    axis = indices.ndim - 1
    if not 0 <= axis < input.ndim or indices.shape[:axis] != input.shape[:axis]:
        raise ShapeError(
            f"indices of shape {tuple(indices.shape)} do not share their batch dimensions "
            f"with an input of shape {tuple(input.shape)}"
        )
    item = input.shape[axis + 1 :]
    rows = input.reshape(*input.shape[: axis + 1], math.prod(item))
    picked = rows.gather(axis, indices.long().unsqueeze(-1).expand(*indices.shape, rows.shape[-1]))
    return picked.reshape(indices.shape + item)


def _slices(input: Tensor, bounds: _Bounds) -> tuple[builtins.slice, ...]:
    if len(bounds) > input.ndim or any(len(triple) != 3 for triple in bounds):
        raise ValueError(
            f"expected at most {input.ndim} (start, stop, step) triples, not {list(bounds)}"
        )
    return tuple(builtins.slice(*triple) for triple in bounds)


def _coordinates(indices: Tensor, ndim: int) -> tuple[Tensor, ...]:
    if indices.ndim == 0 or not 1 <= indices.shape[-1] <= ndim:
        raise ShapeError(
            f"the last dimension of the indices must hold 1 to {ndim} coordinates, "
            f"but their shape is {tuple(indices.shape)}"
        )
    if torch.is_floating_point(indices):
        raise ArgumentTypeError(f"indices must be integers, not {indices.dtype}")
    return indices.long().unbind(-1)
