"""Batch norm in training, with the statistics of the whole batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from braidflow._tensor.decompositions.table import count_along, decomposes, split_dims, widened

aten = torch.ops.aten


def _per_channel(x: Tensor) -> tuple[list[int], list[int], int]:
    """Return the axes that batch norm reduces, the shape of a statistic, and the count."""
    dims = [axis for axis in range(x.ndim) if axis != 1]
    return dims, [-1, *[1] * (x.ndim - 2)], count_along(x, dims)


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
