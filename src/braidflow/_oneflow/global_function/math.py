"""`flow.math`: elementwise ops, which broadcast, and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError
from braidflow._eager import raw_ops
from braidflow._oneflow.global_function.arrays import checked_axis
from braidflow._oneflow.global_function.body import named
from braidflow._oneflow.global_function.nn import dropout

__all__ = [
    "abs", "add", "add_n", "argmax", "clip_by_value", "divide", "equal", "exp", "fused_scale_tril",
    "fused_scale_tril_softmax_dropout", "gelu", "greater", "greater_equal", "less", "less_equal",
    "log", "maximum", "minimum", "multiply", "not_equal", "pow", "reduce_max", "reduce_mean",
    "reduce_min", "reduce_sum", "relu", "rsqrt", "sigmoid", "sqrt", "square", "subtract", "tanh",
]  # fmt: skip

_Axes = int | Sequence[int] | None


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def op(x: Tensor, name: str | None = None) -> Tensor:
        """Apply the function of this name to each element."""
        return named(function(x), name)

    return op


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def op(x: Tensor | float, y: Tensor | float, name: str | None = None) -> Tensor:
        """Combine two blobs, or a blob and a number, element by element, with broadcasting."""
        return named(function(_as_blob(x, y), _as_blob(y, x)), name)

    return op


def _as_blob(operand: object, other: object) -> Tensor:
    """Turn a number into a blob that suits the other operand."""
    if isinstance(operand, Tensor):
        return operand
    if not isinstance(other, Tensor) or not isinstance(operand, (int, float)):
        raise ArgumentError(f"expected a blob, or a number beside one, not {operand!r}")
    return torch.full((), operand, dtype=torch.result_type(other, operand), device=other.device)


def _comparison(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    op = _binary(lambda x, y: function(x, y).to(torch.int8))
    op.__doc__ = "Compare element by element, with broadcasting. The result is 0 or 1, as int8."
    return op


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def op(
        input_tensor: Tensor, axis: _Axes = None, keepdims: bool = False, name: str | None = None
    ) -> Tensor:
        """Reduce along `axis`, or along all axes, which leaves the shape `(1,)`."""
        x = input_tensor
        chosen = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        axes = sorted({checked_axis(each, x.ndim) for each in chosen})
        return named(function(x, axes, keepdims) if axes else x, name)

    return op


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Divide, rounding towards zero if both operands are integers."""
    is_exact = x.is_floating_point() or y.is_floating_point()
    return x / y if is_exact else torch.div(x, y, rounding_mode="trunc")


def _sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims) if x.dtype == torch.bool else x.sum(axes, keepdims).to(x.dtype)


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return (x if x.is_floating_point() else x.float()).mean(axes, keepdims)


abs, exp, log, square = map(_unary, (torch.abs, torch.exp, torch.log, torch.square))
sqrt, rsqrt, tanh, sigmoid = map(_unary, (torch.sqrt, torch.rsqrt, torch.tanh, torch.sigmoid))
relu, gelu = _unary(torch.relu), _unary(F.gelu)
add, subtract, multiply = _binary(torch.add), _binary(torch.sub), _binary(torch.mul)
divide, pow = _binary(_divide), _binary(torch.pow)
maximum, minimum = _binary(torch.maximum), _binary(torch.minimum)
equal, not_equal = _comparison(torch.eq), _comparison(torch.ne)
less, less_equal = _comparison(torch.lt), _comparison(torch.le)
greater, greater_equal = _comparison(torch.gt), _comparison(torch.ge)
reduce_sum, reduce_mean = _reduction(_sum), _reduction(_mean)
reduce_max, reduce_min = _reduction(torch.amax), _reduction(torch.amin)


def add_n(inputs: Sequence[Tensor], name: str | None = None) -> Tensor:
    """Add up a list of blobs."""
    if not inputs:
        raise ArgumentError("add_n needs at least one blob")
    return named(functools.reduce(torch.add, inputs), name)


def argmax(input: Tensor, axis: int = -1, name: str | None = None) -> Tensor:
    """Return the position of the largest element along `axis`, as int32."""
    return named(input.argmax(checked_axis(axis, input.ndim)).to(torch.int32), name)


def clip_by_value(
    values: Tensor,
    min_value: float | None = None,
    max_value: float | None = None,
    name: str | None = None,
) -> Tensor:
    """Limit each element to the bounds, of which one may be left out."""
    if min_value is None and max_value is None:
        raise ArgumentError("clip_by_value needs min_value, max_value or both")
    return named(values.clamp(min_value, max_value).to(values.dtype), name)


def fused_scale_tril(
    x: Tensor, diagonal: int = 0, fill_value: float = 0, scale: float = 1, name: str | None = None
) -> Tensor:
    """Return `x · scale` on and below the diagonal, and `fill_value` above it."""
    return named(raw_ops.fused_scale_tril(x, diagonal, fill_value, scale), name)


def fused_scale_tril_softmax_dropout(
    x: Tensor,
    diagonal: int = 0,
    fill_value: float = 0,
    scale: float = 1,
    rate: float = 0,
    name: str | None = None,
) -> Tensor:
    """Apply `fused_scale_tril`, a softmax along the last axis, and `nn.dropout`."""
    return dropout(fused_scale_tril(x, diagonal, fill_value, scale).softmax(-1), rate, name)
