"""Ops that need more than one step when their input is split, written in terms of simpler ops.

Each function returns NotImplemented when the op's own SBP rule will do. They use only ATen ops on
their operands, so they run alike in eager mode and in the recorder.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import ShapeError
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.cuda_ops import PORTABLE_FORMS
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION, reduced_axes
from braidflow._tensor.layout.rules.layers import (
    ELEMENT_LOSS_GRADIENTS,
    ELEMENT_LOSSES,
    MARGIN_LOSS_GRADIENTS,
    MARGIN_LOSSES,
    MEAN,
    NO_REDUCTION,
    SUM,
)
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.wrapper import is_recorded, layout_of

aten = torch.ops.aten

_F = TypeVar("_F", bound=Callable[..., object])
_T = TypeVar("_T")
_Dims = int | list[int] | None
_Result = Tensor | NotImplementedType
_Results = tuple[Tensor | None, ...] | NotImplementedType

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = dict(PORTABLE_FORMS)

_FOREACH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}
"""The single-tensor ops whose multi-tensor form has another name."""


def _decomposes(*ops: OpOverload) -> Callable[[_F], _F]:
    """Register the decorated function as the decomposition of `ops`."""

    def register(function: _F) -> _F:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


@overload
def widened(x: Tensor) -> Tensor: ...
@overload
def widened(x: _T) -> _T: ...
def widened(x: object) -> object:
    """Cast a half-precision tensor to float32, so that a shard's own sum does not overflow."""
    return x.float() if isinstance(x, Tensor) and x.dtype in HALF_PRECISION else x


def _split_dims(*tensors: Tensor) -> set[int]:
    return {dim for t in tensors if (layout := layout_of(t)) for dim in layout.split_dims}


def _is_split_along(x: Tensor, dim: _Dims) -> bool:
    dims = _split_dims(x)
    return bool(dims and x.numel()) and not dims.isdisjoint(reduced_axes(x.ndim, dim))


def _count_along(x: Tensor, dim: _Dims) -> int:
    return math.prod(x.shape[axis] for axis in reduced_axes(x.ndim, dim))


# Reductions over a split axis. A mean is the sum of the shards' sums over the global count, which
# is right for uneven shards, where a mean of means is not.


@_decomposes(aten.mean.default, aten.mean.dim)
def _mean(
    x: Tensor, dim: _Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> _Result:
    if not _is_split_along(x, dim) or not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    total = aten.sum.dim_IntList(widened(x.to(dtype or x.dtype)), dim, keepdim)
    return (total / _count_along(x, dim)).to(dtype or x.dtype)


def _register_variance(op: OpOverload, root: bool, with_mean: bool) -> None:
    @_decomposes(op)
    def variance_op(
        x: Tensor, dim: _Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> _Result | _Results:
        if not _is_split_along(x, dim) or not x.is_floating_point():
            return NotImplemented
        count = _count_along(x, dim) - (1 if correction is None else correction)
        if count <= 0:
            return NotImplemented
        wide = widened(x)
        mean = _mean(wide, dim, keepdim=True)
        centered = wide - mean
        variance = aten.sum.dim_IntList(centered * centered, dim, keepdim) / count
        result = (variance.sqrt() if root else variance).to(x.dtype)
        return (result, mean.reshape(result.shape).to(x.dtype)) if with_mean else result


_register_variance(aten.var.correction, root=False, with_mean=False)
_register_variance(aten.std.correction, root=True, with_mean=False)
_register_variance(aten.var_mean.correction, root=False, with_mean=True)
_register_variance(aten.std_mean.correction, root=True, with_mean=True)


@_decomposes(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor,
    order: float = 2,
    dim: _Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> _Result:
    if not _is_split_along(x, dim) or not x.is_floating_point():
        return NotImplemented
    sizes, dims = widened(x.to(dtype or x.dtype)).abs(), reduced_axes(x.ndim, dim)
    if math.isinf(order):
        norm = sizes.amax(dims, keepdim) if order > 0 else sizes.amin(dims, keepdim)
    elif order == 0:
        norm = (sizes != 0).sum(dims, keepdim)
    else:
        norm = (sizes**order).sum(dims, keepdim).pow(1 / order)
    return norm.to(dtype or x.dtype)


@_decomposes(aten.norm.ScalarOpt_dim)
def _older_norm(x: Tensor, order: float | None, dim: list[int], keepdim: bool = False) -> _Result:
    return _norm(x, 2 if order is None else order, dim, keepdim)


@_decomposes(aten.aminmax.default)
def _both_extremes(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> _Results:
    if not _is_split_along(x, dim):
        return NotImplemented
    dims = reduced_axes(x.ndim, dim)
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


def _located_extreme(
    extreme: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor] | NotImplementedType:
    """Return the extreme, and the first index in the whole axis at which it is found."""
    if not _is_split_along(x, dim):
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
) -> _Result:
    if not _is_split_along(x, dim) or x.dtype == torch.bool:
        return NotImplemented
    if dim is not None:
        return _located_extreme(extreme, x, dim, keepdim)[1]
    found = _located_extreme(extreme, x.reshape(-1), 0)
    if found is NotImplemented:
        return NotImplemented
    return found[1].view([1] * x.ndim) if keepdim else found[1]


_decomposes(aten.max.dim)(functools.partial(_located_extreme, aten.amax.default))
_decomposes(aten.min.dim)(functools.partial(_located_extreme, aten.amin.default))
_decomposes(aten.argmax.default)(functools.partial(_index_of_extreme, aten.amax.default))
_decomposes(aten.argmin.default)(functools.partial(_index_of_extreme, aten.amin.default))


# Half-precision sums over a split axis. As in one process, they add in float32 and round once: a
# shard's own sum may overflow, or lose digits that the total needs. Matmuls are left as they are,
# since their partial sums are most of what a half-precision step sends.


def _may_be_a_gradient(x: Tensor) -> bool:
    """Whether to leave a sum to the `widen_sums` pass, which sees the whole job.

    Rounding here would make each weight's gradient need an all-reduce of its own.
    """
    return is_recorded(x) and x._is_in_backward()


def _sum(
    op: OpOverload,
    x: Tensor,
    dim: _Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> _Result:
    dtype, layout = dtype or x.dtype, layout_of(x)
    if dtype not in HALF_PRECISION or layout is None:
        return NotImplemented
    if not (_is_split_along(x, dim) or layout.partial_axes) or _may_be_a_gradient(x):
        return NotImplemented
    return op(x.to(dtype), dim, keepdim, dtype=torch.float32).to(dtype)


def _vector_product(op: OpOverload, *operands: Tensor, **factors: float) -> _Result:
    dtype, *others = {x.dtype for x in operands}
    if dtype not in HALF_PRECISION or others:
        return NotImplemented
    if not any(_is_split_along(x, -1) for x in operands[-2:]) or _may_be_a_gradient(operands[0]):
        return NotImplemented
    return op(*map(widened, operands), **factors).to(dtype)


_decomposes(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_sum, aten.sum.dim_IntList))
_decomposes(aten.nansum.default)(functools.partial(_sum, aten.nansum.default))
for _op in (aten.dot.default, aten.mv.default, aten.addmv.default):
    _decomposes(_op)(functools.partial(_vector_product, _op))


# Softmax over a split axis. The ranks exchange a maximum and a sum for each row, and no scores.


def _is_split_float(x: Tensor, dim: _Dims) -> bool:
    return _is_split_along(x, dim) and x.is_floating_point()


def _minus_max(x: Tensor, dim: int) -> Tensor:
    return widened(x) - x.amax(dim, keepdim=True)


def _dense_as(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype).contiguous()


@_decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> _Result:
    if not _is_split_float(x, dim):
        return NotImplemented
    weights = _minus_max(x, dim).exp()
    dtype = torch.float32 if half_to_float else x.dtype
    return _dense_as(weights / weights.sum(dim, keepdim=True), dtype)


@_decomposes(aten._safe_softmax.default)
def _softmax_with_masked_rows(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> _Result:
    if not _is_split_float(x, dim):
        return NotImplemented
    masked = (x == -math.inf).all(dim, keepdim=True)
    return torch.softmax(x, dim, dtype=dtype).masked_fill(masked, 0)


@_decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> _Result:
    if not _is_split_float(x, dim):
        return NotImplemented
    shifted = _minus_max(x, dim)
    dtype = torch.float32 if half_to_float else x.dtype
    return _dense_as(shifted - shifted.exp().sum(dim, keepdim=True).log(), dtype)


@_decomposes(aten._softmax_backward_data.default)
def _softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> _Result:
    if not _is_split_float(out, dim):
        return NotImplemented
    weighted = widened(grad) * out
    return _dense_as(weighted - out * weighted.sum(dim, keepdim=True), dtype)


@_decomposes(aten._log_softmax_backward_data.default)
def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> _Result:
    if not _is_split_float(out, dim):
        return NotImplemented
    grad = widened(grad)
    return _dense_as(grad - widened(out).exp() * grad.sum(dim, keepdim=True), dtype)


@_decomposes(aten.logsumexp.default)
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> _Result:
    if not dim or not _is_split_float(x, dim):
        return NotImplemented
    peak = x.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)
    total = (widened(x) - peak).exp().sum(dim, keepdim)
    return (total.log() + peak.reshape(total.shape)).to(x.dtype)


# Batch norm in training, with the statistics of the whole batch.


def _per_channel(x: Tensor) -> tuple[list[int], list[int], int]:
    """Return the axes that batch norm reduces, the shape of a statistic, and the count."""
    dims = [axis for axis in range(x.ndim) if axis != 1]
    return dims, [-1, *[1] * (x.ndim - 2)], _count_along(x, dims)


@_decomposes(aten._native_batch_norm_legit.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> _Results:
    if not training or not _split_dims(x):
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


@_decomposes(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> _Results:
    return _batch_norm(x, weight, bias, None, None, *rest)


@_decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> _Results:
    if not training or not _split_dims(x):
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


# Losses over split operands. A mean is a sum over the global count, ignored labels left out.


def _needs_decomposing(x: Tensor, target: Tensor, reduction: int) -> bool:
    """True for a mean, and for a half-precision sum, which has to be taken in float32."""
    rounds = reduction == SUM and x.dtype in HALF_PRECISION
    return (reduction == MEAN or rounds) and bool(_split_dims(x, target))


def _register_class_loss(op: OpOverload) -> None:
    @_decomposes(op)
    def class_loss(
        x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
    ) -> _Results:
        if target.dtype == torch.uint8:  # The kernel takes these, but its fake form does not.
            return op(x, target.long(), weight, reduction, ignored)
        if not _needs_decomposing(x, target, reduction):
            return NotImplemented
        total, count = op(widened(x), target, widened(weight), SUM, ignored)
        return (total / count if reduction == MEAN else total).to(x.dtype), count.to(x.dtype)


def _register_loss(name: str, count_of: Callable[[Tensor, Tensor], int]) -> None:
    """`count_of` gives the number of terms in the mean, or 0 if the rule cannot split the call."""
    op, backward = getattr(aten, name).default, name.endswith("_backward")
    parameters = torch_internals.schema(op).arguments
    position = [parameter.name for parameter in parameters].index("reduction")
    defaults = [parameter.default_value for parameter in parameters]

    @_decomposes(op)
    def loss(*given: object) -> _Result | _Results:
        args: list[Any] = [*given, *defaults[len(given) :]]
        x, target = args[backward : backward + 2]
        reduction, count = args[position], count_of(x, target)
        if (
            not count
            or not _needs_decomposing(x, target, reduction)
            or (backward and reduction == SUM)
        ):
            return NotImplemented
        args[position] = SUM if backward else NO_REDUCTION
        if backward:
            grad, *others = map(widened, args)
            result = op(grad / count, *others)
            return result.to(x.dtype) if x.dtype in HALF_PRECISION else result
        terms, reduce = op(*args), torch.mean if reduction == MEAN else torch.sum
        return (reduce(terms[0]), *terms[1:]) if isinstance(terms, tuple) else reduce(terms)


@_decomposes(aten.nll_loss_backward.default)
def _class_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: object) -> _Result:
    if target.dtype != torch.uint8:
        return NotImplemented
    return aten.nll_loss_backward.default(grad, x, target.long(), *rest)


_register_class_loss(aten.nll_loss_forward.default)
_register_class_loss(aten.nll_loss2d_forward.default)
for _name in ELEMENT_LOSSES + ELEMENT_LOSS_GRADIENTS:
    _register_loss(_name, lambda x, target: x.numel() if x.shape == target.shape else 0)
for _name in MARGIN_LOSSES + MARGIN_LOSS_GRADIENTS:
    _register_loss(_name, lambda x, target: x.shape[0] if x.ndim == 2 else 0)


# `x[arange(len(x)), index]` in a graph, as a gather or scatter within each row. An SBP rule must
# assume that an index may pick any row. Only the recorded job shows that this one picks its own.


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor]) -> _Result:
    if (shape := _picked_from_own_rows(x, indices)) is None:
        return NotImplemented
    rows, columns = _as_rows(x, indices, shape)
    return rows.gather(1, columns).reshape(shape)


@_decomposes(aten.index_put.default, aten._index_put_impl.default)
def _index_put(
    x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False, *_: object
) -> _Result:
    shape = _picked_from_own_rows(x, indices)
    if shape is None or values.ndim > len(shape) or values.device != x.device:
        return NotImplemented
    rows, columns = _as_rows(x, indices, shape)
    write = rows.scatter_add if accumulate else rows.scatter
    return write(1, columns, values.expand(shape).reshape(columns.shape)).reshape(x.shape)


def _picked_from_own_rows(x: Tensor, indices: Sequence[Tensor]) -> tuple[int, ...] | None:
    """Return the shape of `x[indices]`, if each of its rows comes from the same row of `x`."""
    if len(indices) < 2 or not all(map(is_recorded, indices)):
        return None
    if any(index.dtype != torch.int64 or index.device != x.device for index in indices):
        return None
    first, picked = indices[0], torch.broadcast_shapes(*(index.shape for index in indices))
    if first.ndim != len(picked) or not first.shape[:1] == x.shape[:1] == (first.numel(),):
        return None
    if picked[0] != x.shape[0] or not (x.numel() and all(picked)):
        return None
    if not (is_recorded(first) and first._is_arange()):
        return None
    return (*picked, *x.shape[len(indices) :])


def _as_rows(x: Tensor, indices: Sequence[Tensor], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Join the other indexed axes of `x` into one, and return it with the index along that axis."""
    columns = None
    for index, length in zip(indices[1:], x.shape[1:], strict=False):
        index = torch.where(index < 0, index + length, index)
        if columns is not None:  # An index that is out of range must stay so.
            index = torch.where((index >= 0) & (index < length), columns * length + index, -1)
        columns = index
    assert columns is not None
    rest = x.shape[len(indices) :]
    columns = columns.expand(shape[: len(shape) - len(rest)]).reshape(
        x.shape[0], -1, *[1] * len(rest)
    )
    return x.flatten(1, len(indices) - 1), columns.expand(-1, -1, *rest)


# Multi-tensor ops run one tensor at a time, since each has a layout and placement of its own.


def _one_by_one(
    op: OpOverload, single: Callable[..., Tensor], *args: object, **kwargs: object
) -> list[Tensor] | NotImplementedType | None:
    lists = [argument for argument in args if isinstance(argument, (list, tuple))]
    if not any(layout_of(item) for items in lists for item in items):
        return NotImplemented
    if len(lengths := {len(items) for items in lists}) > 1:
        raise ShapeError(f"{op} needs the same number of tensors in each list: {lengths}")
    schema = torch_internals.schema(op)
    results = []
    for index in range(len(lists[0])):
        own = [a[index] if isinstance(a, (list, tuple)) else a for a in args]
        # These take by keyword what the multi-tensor op takes by position.
        if "addc" in schema.name and len(own) == 4:
            kwargs = {**kwargs, "value": own.pop()}
        elif "norm" in schema.name and len(own) == 3:
            kwargs = {**kwargs, "dtype": own.pop()}
        results.append(single(*own, **kwargs))
    return results if schema.returns else None


def _register_foreach(op: OpOverload) -> None:
    schema = torch_internals.schema(op)
    name = base_name(op).removeprefix("_foreach_")
    name = _FOREACH_NAMES.get(name, name) + ("" if schema.returns else "_")
    # With a tensor of factors, `addcmul` and `addcdiv` read its values on the host.
    reads_values = name.startswith("addc") and schema.overload_name == "Tensor"
    if hasattr(aten, name) and not reads_values and not any(a.is_out for a in schema.arguments):
        # Not `getattr(aten, name)`, which prints, and so gathers, a tensor that fails an overload.
        single = (
            aten.linalg_vector_norm.default if name == "norm" else torch_internals.binding(name)
        )
        _decomposes(op)(functools.partial(_one_by_one, op, single))


for _op in torch_internals.foreach_ops():
    _register_foreach(_op)
