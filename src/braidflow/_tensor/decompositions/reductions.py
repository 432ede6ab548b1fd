"""Reductions over a split axis.

A mean is a sum of the shards' sums over the global count, which is right for uneven shards
where a mean of means is not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._tensor.decompositions.table import count_along, decomposes, is_split_along, widened
from braidflow._tensor.layout.rules.arithmetic import reduced_axes

aten = torch.ops.aten


@decomposes(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not is_split_along(x, dim) or not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    total = aten.sum.dim_IntList(widened(x.to(dtype or x.dtype)), dim, keepdim)
    return (total / count_along(x, dim)).to(dtype or x.dtype)


def _register_spread(op: torch_internals.OpOverload, root: bool, with_mean: bool) -> None:
    @decomposes(op)
    def spread(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        if not is_split_along(x, dim) or not x.is_floating_point():
            return NotImplemented
        count = count_along(x, dim) - (1 if correction is None else correction)
        if count <= 0:
            return NotImplemented
        wide = widened(x)
        mean = _mean(wide, dim, keepdim=True)
        centered = wide - mean
        variance = aten.sum.dim_IntList(centered * centered, dim, keepdim) / count
        result = (variance.sqrt() if root else variance).to(x.dtype)
        return (result, mean.reshape(result.shape).to(x.dtype)) if with_mean else result


_register_spread(aten.var.correction, root=False, with_mean=False)
_register_spread(aten.std.correction, root=True, with_mean=False)
_register_spread(aten.var_mean.correction, root=False, with_mean=True)
_register_spread(aten.std_mean.correction, root=True, with_mean=True)


@decomposes(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not is_split_along(x, dim) or not x.is_floating_point():
        return NotImplemented
    sizes, dims = widened(x.to(dtype or x.dtype)).abs(), reduced_axes(x.ndim, dim)
    if math.isinf(order):
        norm = sizes.amax(dims, keepdim) if order > 0 else sizes.amin(dims, keepdim)
    elif order == 0:
        norm = (sizes != 0).sum(dims, keepdim)
    else:
        norm = (sizes**order).sum(dims, keepdim).pow(1 / order)
    return norm.to(dtype or x.dtype)


@decomposes(aten.norm.ScalarOpt_dim)
def _older_norm(x: Tensor, order: float | None, dim: list[int], keepdim: bool = False) -> Any:
    return _norm(x, 2 if order is None else order, dim, keepdim)


@decomposes(aten.aminmax.default)
def _both_extremes(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    if not is_split_along(x, dim):
        return NotImplemented
    dims = reduced_axes(x.ndim, dim)
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


def _located_extreme(
    extreme: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False
) -> Any:
    """Return the extreme, and the first index in the whole axis at which it is found."""
    if not is_split_along(x, dim):
        return NotImplemented
    length = x.shape[dim]
    # Counted from a tensor made like `x`, since `arange` would give a local one.
    indices = x.new_ones((), dtype=torch.int64).expand(length).cumsum(0) - 1
    indices = indices.view([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
    value = extreme(x, [dim], True)
    found = (x == value) | (x != x)
    index = indices.expand(x.shape).masked_fill(~found, length).amin(dim, keepdim)
    return value.reshape(index.shape), index


def _index_of_extreme(
    extreme: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    if not is_split_along(x, dim) or x.dtype == torch.bool:
        return NotImplemented
    if dim is not None:
        return _located_extreme(extreme, x, dim, keepdim)[1]
    found = _located_extreme(extreme, x.reshape(-1), 0)
    if found is NotImplemented:
        return found
    return found[1].view([1] * x.ndim) if keepdim else found[1]


decomposes(aten.max.dim)(functools.partial(_located_extreme, aten.amax.default))
decomposes(aten.min.dim)(functools.partial(_located_extreme, aten.amin.default))
decomposes(aten.argmax.default)(functools.partial(_index_of_extreme, aten.amax.default))
decomposes(aten.argmin.default)(functools.partial(_index_of_extreme, aten.amin.default))
