"""Softmax over a split axis. The ranks exchange a maximum and a sum per row, and no scores."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from braidflow._tensor.decompositions.table import decomposes, is_split_along, widened

aten = torch.ops.aten


def _applies(x: Tensor, dim: Any) -> bool:
    return is_split_along(x, dim) and x.is_floating_point()


def _shifted(x: Tensor, dim: int) -> Tensor:
    return widened(x) - x.amax(dim, keepdim=True)


def _finished(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype).contiguous()


@decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _applies(x, dim):
        return NotImplemented
    weights = _shifted(x, dim).exp()
    dtype = torch.float32 if half_to_float else x.dtype
    return _finished(weights / weights.sum(dim, keepdim=True), dtype)


@decomposes(aten._safe_softmax.default)
def _softmax_with_masked_rows(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if not _applies(x, dim):
        return NotImplemented
    masked = (x == -math.inf).all(dim, keepdim=True)
    return torch.softmax(x, dim, dtype=dtype).masked_fill(masked, 0)


@decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _applies(x, dim):
        return NotImplemented
    shifted = _shifted(x, dim)
    dtype = torch.float32 if half_to_float else x.dtype
    return _finished(shifted - shifted.exp().sum(dim, keepdim=True).log(), dtype)


@decomposes(aten._softmax_backward_data.default)
def _softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if not _applies(out, dim):
        return NotImplemented
    weighted = widened(grad) * out
    return _finished(weighted - out * weighted.sum(dim, keepdim=True), dtype)


@decomposes(aten._log_softmax_backward_data.default)
def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if not _applies(out, dim):
        return NotImplemented
    grad = widened(grad)
    return _finished(grad - widened(out).exp() * grad.sum(dim, keepdim=True), dtype)


@decomposes(aten.logsumexp.default)
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Any:
    if not dim or not _applies(x, dim):
        return NotImplemented
    peak = x.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)
    total = (widened(x) - peak).exp().sum(dim, keepdim)
    return (total.log() + peak.reshape(total.shape)).to(x.dtype)
