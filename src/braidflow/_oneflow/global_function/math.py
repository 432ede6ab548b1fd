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
from braidflow._oneflow.global_function.indexing import (
    top_k,
    unsorted_batch_segment_sum,
    unsorted_segment_sum,
    unsorted_segment_sum_like,
)
from braidflow._oneflow.global_function.nn import dropout
from braidflow._tensor import methods

__all__ = [
    "abs", "acos", "acosh", "add", "add_n", "argmax", "asin", "asinh", "atan", "atan2", "atanh",
    "ceil", "clip_by_value", "cos", "cosh", "divide", "equal", "erf", "erfc", "exp", "expm1",
    "floor", "floor_mod", "floordiv", "fused_scale_tril", "fused_scale_tril_softmax_dropout",
    "gelu", "greater", "greater_equal", "in_top_k", "l2_normalize", "less", "less_equal", "lgamma",
    "log", "log1p", "log_sigmoid", "logical_and", "maximum", "minimum", "mod", "multiply",
    "negative", "not_equal", "polyval", "pow", "reciprocal", "reciprocal_no_nan", "reduce_all",
    "reduce_any", "reduce_euclidean_norm", "reduce_logsumexp", "reduce_max", "reduce_mean",
    "reduce_min", "reduce_prod", "reduce_std", "reduce_sum", "reduce_variance", "relu", "rint",
    "round", "rsqrt", "sigmoid", "sigmoid_v2", "sign", "sin", "sinh", "softplus", "sqrt", "square",
    "squared_difference", "subtract", "tan", "tanh", "top_k", "tril", "two_stage_reduce_max",
    "two_stage_reduce_min", "unsorted_batch_segment_sum", "unsorted_segment_sum",
    "unsorted_segment_sum_like", "xdivy", "xlogy",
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
        if not axes:  # PyTorch would reduce along all.
            return named(function(x.unsqueeze(-1), [x.ndim], False), name)
        return named(function(x, axes, keepdims), name)

    return op


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Divide, rounding towards zero if both operands are integers."""
    is_exact = x.is_floating_point() or y.is_floating_point()
    return x / y if is_exact else torch.div(x, y, rounding_mode="trunc")


def _sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims) if x.dtype == torch.bool else x.sum(axes, keepdims).to(x.dtype)


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return (x if x.is_floating_point() else x.float()).mean(axes, keepdims)


def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdims, dtype=x.dtype)
    return x


def _quotient_or_zero(x: Tensor | float, y: Tensor, is_zero: Tensor) -> Tensor:
    # Dividing first would put NaN in the gradient.
    return (x / y.masked_fill(is_zero, 1)).masked_fill(is_zero, 0)


abs, exp, log, square = map(_unary, (torch.abs, torch.exp, torch.log, torch.square))
sqrt, rsqrt, tanh, sigmoid = map(_unary, (torch.sqrt, torch.rsqrt, torch.tanh, torch.sigmoid))
relu, gelu, softplus, log_sigmoid = map(_unary, (torch.relu, F.gelu, F.softplus, F.logsigmoid))
sin, cos, tan, sinh, cosh = map(_unary, (torch.sin, torch.cos, torch.tan, torch.sinh, torch.cosh))
asin, acos, atan = map(_unary, (torch.asin, torch.acos, torch.atan))
asinh, acosh, atanh = map(_unary, (torch.asinh, torch.acosh, torch.atanh))
ceil, floor, round, sign = map(_unary, (torch.ceil, torch.floor, torch.round, torch.sign))
erf, erfc, expm1, log1p = map(_unary, (torch.erf, torch.erfc, torch.expm1, torch.log1p))
lgamma, negative, reciprocal = map(_unary, (torch.lgamma, torch.neg, torch.reciprocal))
reciprocal_no_nan = _unary(lambda x: _quotient_or_zero(1, x, x == 0))
rint, sigmoid_v2 = round, sigmoid
add, subtract, multiply = _binary(torch.add), _binary(torch.sub), _binary(torch.mul)
divide, pow = _binary(_divide), _binary(torch.pow)
maximum, minimum = _binary(torch.maximum), _binary(torch.minimum)
mod, floor_mod = _binary(torch.fmod), _binary(torch.remainder)
floordiv = _binary(lambda x, y: x.div(y, rounding_mode="floor"))
atan2, xlogy = _binary(torch.atan2), _binary(torch.xlogy)
xdivy = _binary(lambda x, y: _quotient_or_zero(x, y, (x == 0) & (y == 0)))
squared_difference = _binary(lambda x, y: (x - y).square())
logical_and = _comparison(torch.logical_and)
equal, not_equal = _comparison(torch.eq), _comparison(torch.ne)
less, less_equal = _comparison(torch.lt), _comparison(torch.le)
greater, greater_equal = _comparison(torch.gt), _comparison(torch.ge)
reduce_sum, reduce_mean = _reduction(_sum), _reduction(_mean)
reduce_max, reduce_min = _reduction(torch.amax), _reduction(torch.amin)
two_stage_reduce_max, two_stage_reduce_min = reduce_max, reduce_min
reduce_prod, reduce_logsumexp = _reduction(_product), _reduction(torch.logsumexp)
reduce_all = _reduction(lambda x, axes, keep: x.all(axes, keep).to(torch.int8))
reduce_any = _reduction(lambda x, axes, keep: x.any(axes, keep).to(torch.int8))
reduce_euclidean_norm = _reduction(lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep))
reduce_variance = _reduction(lambda x, axes, keep: x.var(axes, correction=0, keepdim=keep))
reduce_std = _reduction(lambda x, axes, keep: x.std(axes, correction=0, keepdim=keep))


def add_n(inputs: Sequence[Tensor], name: str | None = None) -> Tensor:
    """Add up a list of blobs."""
    if not inputs:
        raise ArgumentError("add_n needs at least one blob")
    return named(functools.reduce(torch.add, inputs), name)


def argmax(input: Tensor, axis: int = -1, name: str | None = None) -> Tensor:
    """Return the position of the largest element along `axis`, as int32."""
    return named(input.argmax(checked_axis(axis, input.ndim)).to(torch.int32), name)


def in_top_k(targets: Tensor, predictions: Tensor, k: int, name: str | None = None) -> Tensor:
    """Return whether each row's target class is among its `k` best, as int8."""
    return named(methods.in_top_k(targets, predictions, k).to(torch.int8), name)


def l2_normalize(
    input: Tensor, axis: int | None = None, epsilon: float = 1e-12, name: str | None = None
) -> Tensor:
    """Divide by the norm along `axis`, by default the last. Its square is at least `epsilon`."""
    squares = reduce_sum(input.square(), -1 if axis is None else axis, keepdims=True)
    return named(input * squares.clamp(min=epsilon).rsqrt(), name)


def moments(
    x: Tensor, axes: Sequence[int], keepdims: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance along `axes`."""
    return reduce_mean(x, axes, keepdims, name), reduce_variance(x, axes, keepdims)


def square_sum(x: Tensor, name: str | None = None) -> Tensor:
    """Add up the squares of all elements."""
    return reduce_sum(x.square(), name=name)


def count_not_finite(x: Tensor, name: str | None = None) -> Tensor:
    """Count the infinite and NaN elements."""
    return named((~x.isfinite()).sum(), name)


def multi_count_not_finite(x: Sequence[Tensor], name: str | None = None) -> Tensor:
    """Count the infinite and NaN elements of all the blobs."""
    return add_n(list(map(count_not_finite, x)), name)


def polyval(coeffs: Sequence[float], x: Tensor, name: str | None = None) -> Tensor:
    """Evaluate a polynomial, whose coefficients start at the highest power."""
    return named(functools.reduce(lambda y, c: y * x + c, coeffs, torch.zeros_like(x)), name)


def tril(x: Tensor, diagonal: int = 0, fill_value: float = 0, name: str | None = None) -> Tensor:
    """Return `x` on and below the diagonal, and `fill_value` above it."""
    return fused_scale_tril(x, diagonal, fill_value, 1, name)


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
    *,
    noise_shape: Sequence[int] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Apply `fused_scale_tril`, a softmax along the last axis, and `nn.dropout`."""
    weights = fused_scale_tril(x, diagonal, fill_value, scale).softmax(-1)
    return dropout(weights, rate, name, noise_shape=noise_shape, seed=seed)
