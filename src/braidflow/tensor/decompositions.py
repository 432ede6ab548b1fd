"""Ops that need more than one step when their input is split, written in terms of simpler ops.

A mean over a split axis is a sum of the shards' sums over the global count, which is right
for uneven shards and ignored labels where a mean of means is not. Each function returns
NotImplemented when the op's own rule will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow import _torch
from braidflow.sbp.rules.layers import ELEMENT_LOSSES, MEAN, NO_REDUCTION, SUM
from braidflow.sbp.rules.reductions import reduced_axes
from braidflow.tensor.wrapper import layout_of

aten = torch.ops.aten
DECOMPOSITIONS: dict[_torch.OpOverload, Callable[..., Any]] = {}


def decomposes(*ops: _torch.OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def split_dims(*tensors: Tensor) -> set[int]:
    return {dim for t in tensors if (layout := layout_of(t)) for dim in layout.split_dims}


def is_split_along(x: Tensor, dim: Any) -> bool:
    return not split_dims(x).isdisjoint(reduced_axes(x.ndim, dim))


def widened(x: Tensor) -> Tensor:
    """Half precision overflows in sums that the whole op would survive."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _count(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in reduced_axes(x.ndim, dim))


@decomposes(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not is_split_along(x, dim) or not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    total = aten.sum.dim_IntList(widened(x.to(dtype or x.dtype)), dim, keepdim)
    return (total / _count(x, dim)).to(dtype or x.dtype)


@decomposes(aten.var.correction)
def _var(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if not is_split_along(x, dim) or not x.is_floating_point():
        return NotImplemented
    wide = widened(x)
    centered = wide - _mean(wide, dim, keepdim=True)
    count = max(0, _count(x, dim) - (1 if correction is None else correction))
    squares = aten.sum.dim_IntList(centered * centered, dim, keepdim)
    return (squares / count).to(x.dtype) if count else NotImplemented


@decomposes(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not is_split_along(x, dim) or not x.is_floating_point() or not 0 < order < math.inf:
        return NotImplemented
    sizes, dims = widened(x.to(dtype or x.dtype)).abs(), reduced_axes(x.ndim, dim)
    return (sizes**order).sum(dims, keepdim).pow(1 / order).to(dtype or x.dtype)


def _register_class_loss(op: _torch.OpOverload) -> None:
    @decomposes(op)
    def class_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
        if reduction != MEAN or not split_dims(x, target):
            return NotImplemented
        total, count = op(
            widened(x), target, weight if weight is None else widened(weight), SUM, ignored
        )
        return (total / count).to(x.dtype), count.to(x.dtype)


def _register_element_loss(op: _torch.OpOverload, backward: bool) -> None:
    parameters = _torch.schema(op).arguments
    position = [parameter.name for parameter in parameters].index("reduction")
    defaults = [parameter.default_value for parameter in parameters]

    @decomposes(op)
    def element_loss(*given: Any) -> Any:
        args: list[Any] = [*given, *defaults[len(given) :]]
        x, target = args[backward : backward + 2]
        if args[position] != MEAN or x.shape != target.shape or not split_dims(x, target):
            return NotImplemented
        args[position] = SUM if backward else NO_REDUCTION
        return op(args[0] / x.numel(), *args[1:]) if backward else op(*args).mean()


_register_class_loss(aten.nll_loss_forward.default)
_register_class_loss(aten.nll_loss2d_forward.default)
for _name in ELEMENT_LOSSES:
    _register_element_loss(getattr(aten, _name).default, backward=False)
    if hasattr(aten, f"{_name}_backward"):
        _register_element_loss(getattr(aten, f"{_name}_backward").default, backward=True)


def _per_channel(x: Tensor) -> tuple[list[int], list[int], int]:
    """Return the axes that batch norm reduces, the shape of a statistic, and the count."""
    dims = [axis for axis in range(x.ndim) if axis != 1]
    return dims, [-1, *[1] * (x.ndim - 2)], _count(x, dims)


@decomposes(aten._native_batch_norm_legit.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training or not split_dims(x):
        return NotImplemented
    dims, shape, count = _per_channel(x)
    mean = widened(x).mean(dims)
    centered = x - mean.view(shape)
    variance = (centered * centered).mean(dims)
    inverse_std = (variance + eps).rsqrt()
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_(variance.to(running_var.dtype) * (count / max(count - 1, 1)), momentum)
    out = centered * (inverse_std if weight is None else inverse_std * weight).view(shape)
    return (out if bias is None else out + bias.view(shape)).to(x.dtype), mean, inverse_std


@decomposes(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *rest)


@decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    mean: Tensor,
    inverse_std: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    if not training or not split_dims(x):
        return NotImplemented
    dims, shape, count = _per_channel(x)
    grad = widened(grad)
    normalized = (x - mean.view(shape)) * inverse_std.view(shape)
    grad_bias, grad_weight = grad.sum(dims), (grad * normalized).sum(dims)
    grad_x = None
    if wanted[0]:
        scale = inverse_std if weight is None else inverse_std * weight
        grad_x = grad - (grad_bias / count).view(shape)
        grad_x = grad_x - normalized * (grad_weight / count).view(shape)
        grad_x = (grad_x * scale.view(shape)).to(x.dtype)
    dtype = x.dtype if weight is None else weight.dtype
    return (
        grad_x,
        grad_weight.to(dtype) if wanted[1] else None,
        grad_bias.to(dtype) if wanted[2] else None,
    )
