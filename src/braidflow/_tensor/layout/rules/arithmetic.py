"""Rules for pointwise ops, ops that make a tensor like another, reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from braidflow._base.sizes import Real, Size, estimate
from braidflow._tensor.layout.calls import Call, Operand
from braidflow._tensor.layout.layout import B, Partial, Sbp, Split
from braidflow._tensor.layout.signatures import (
    POINTWISE,
    Dims,
    Kernel,
    Labels,
    Shard,
    Signature,
    aligned,
    axes,
    base_name,
    rule,
    sized,
)

HALF_PRECISION = (torch.float16, torch.bfloat16)
# Pointwise, though PyTorch does not tag them so (or tags only some overloads).
_UNTAGGED = """
    _to_copy copy alias detach lift_fresh_copy lift_fresh fill masked_fill where rsub floor_divide
    gelu elu celu hardtanh hardsigmoid hardswish hardshrink softshrink leaky_relu softplus mish
    threshold relu silu log_sigmoid_forward _prelu_kernel _prelu_kernel_backward
    elu_backward hardtanh_backward hardsigmoid_backward hardswish_backward softshrink_backward
    leaky_relu_backward softplus_backward mish_backward hardshrink_backward log_sigmoid_backward
    native_dropout native_dropout_backward bernoulli eq ne lt le gt ge complex polar
"""


def _linear_groups(call: Call) -> list[tuple[int, ...]]:
    """Return the groups of inputs in which a pointwise op is linear."""
    name, count = base_name(call.op), len(call.inputs)
    if name in ("neg", "clone", "alias", "detach", "_to_copy", "copy"):
        return [tuple(range(count))]
    if name in ("add", "sub", "rsub") and count == 2:
        return [(0, 1)]
    if name in ("mul", "div") and isinstance(number := call.args[1], (int, float, Size, Real)):
        # Terms of both signs would add up to inf - inf.
        is_finite = number != 0 if name == "div" else math.isfinite(estimate(number))
        if not is_finite:
            return []
    if name == "mul":
        return [(index,) for index in range(count)]
    if name == "div" and isinstance(call.args[0], Operand) and not call.get("rounding_mode"):
        return [(0,)]
    if name == "where" and count == 3:
        return [(1, 2)]
    if name == "masked_fill" and call["value"] == 0:
        return [(0,)]
    return []


@rule(f"{POINTWISE} {_UNTAGGED}")
def pointwise(call: Call) -> Dims | None:
    if not call.outputs:
        return None
    shape = call.outputs[0].shape
    return Dims(
        [aligned(spec.shape, shape) for spec in call.inputs],
        [axes(len(shape)) if spec.shape == shape else None for spec in call.outputs],
        linear=_linear_groups(call),
    )


@rule("bucketize.Tensor isin.Tensor_Tensor")
def search_for_each(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim)
    return Dims([labels, [None] * call.inputs[1].ndim], [labels])


@rule("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like.default
    randint_like.low_dtype zero fill.Scalar bernoulli.p bernoulli.float
    uniform normal.default normal_functional random exponential cauchy geometric log_normal
""")
def like(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim)
    return Dims([labels], [labels], shape_only=True)


class _NewTensor:
    """`x.new_*` reads no values, so `x` keeps its SBP. The result shares a split that fits it."""

    def signatures(self, call: Call, present: Sequence[Sbp]) -> list[Signature]:
        (sbp,), (before,), (after,) = present, call.inputs, call.outputs
        follows = (
            isinstance(sbp, Split)
            and after.ndim == before.ndim
            and after.shape[sbp.dim] == before.shape[sbp.dim]
        )
        return [Signature((sbp,), (sbp if follows else B,))]


def _new_kernel(call: Call, shard: Shard) -> Kernel:
    size = list(shard.output_shapes[0])
    if base_name(call.op) == "new_empty_strided":
        return Kernel(torch.ops.aten.new_empty.default, (call.args[0], size), call.kwargs)
    return Kernel(call.op, *call.replacing(size=size))


@rule("new_empty new_empty_strided new_zeros new_ones new_full", _new_kernel)
def new(call: Call) -> _NewTensor:
    return _NewTensor()


@rule("empty.memory_format zeros ones full", sized("size"))
def filled(call: Call) -> Dims:
    return Dims([], [axes(call.outputs[0].ndim)])


def reduced_axes(ndim: int, dim: int | list[int] | None) -> list[int]:
    """Return the axes that a reduction's `dim` argument means."""
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return [axis % ndim for axis in dims] if ndim else []


def _reduction_labels(call: Call) -> tuple[list[int], Labels]:
    """Return the reduced axes and the names of the result's axes."""
    ndim = call.inputs[0].ndim
    reduced = reduced_axes(ndim, call.get("dim"))
    if base_name(call.op) in ("any", "all") and call.get("dim") in ([], ()):
        reduced = []  # For these two, an empty list does not mean every axis.
    if call.outputs[0].ndim == ndim:
        return reduced, axes(ndim, *reduced)
    return reduced, [axis for axis in range(ndim) if axis not in reduced]


@rule("sum nansum count_nonzero")
def sum_(call: Call) -> Dims:
    linear = [[0]] if base_name(call.op) == "sum" else []
    return Dims([axes(call.inputs[0].ndim)], [_reduction_labels(call)[1]], linear=linear)


@rule("histc")
def histogram(call: Call) -> Dims | None:
    # Equal bounds mean the least and the greatest element. Half precision stops counting early.
    if call["min"] == call["max"] or call.outputs[0].dtype in HALF_PRECISION:
        return None
    return Dims([axes(call.inputs[0].ndim)], [[None]])


@rule("amax amin max.default min.default any all")
def max_or_min(call: Call) -> Dims:
    kind = Partial("max") if base_name(call.op) in ("amax", "max", "any") else Partial("min")
    return Dims([axes(call.inputs[0].ndim)], [_reduction_labels(call)[1]], reduction=kind)


@rule("""
    mean prod var std var_mean std_mean logsumexp linalg_vector_norm norm
    argmax argmin max.dim min.dim aminmax median.dim nanmedian.dim mode kthvalue
""")
def reduction_of_whole_axes(call: Call) -> Dims:
    reduced, out = _reduction_labels(call)
    linear = [[0]] if base_name(call.op) == "mean" else []
    return Dims([axes(call.inputs[0].ndim, *reduced)], [out] * len(call.outputs), linear=linear)


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward
""")
def along_one_axis(call: Call) -> Dims:
    labels = axes(call.inputs[0].ndim, call["dim"])
    # In half precision, the running sum of one term may overflow where that of the total does not.
    is_linear = base_name(call.op) == "cumsum" and call.outputs[0].dtype not in HALF_PRECISION
    linear = [[0]] if is_linear else []
    return Dims([labels] * len(call.inputs), [labels] * len(call.outputs), linear=linear)


@rule("_fft_r2c _fft_c2r _fft_c2c")
def fourier(call: Call) -> Dims:
    labels = axes(call.inputs[0].ndim, *call["dim"])
    return Dims([labels], [labels])


@rule("searchsorted.Tensor linalg_cross")
def per_vector(call: Call) -> Dims:
    shape = call.outputs[0].shape
    labels = axes(len(shape), call.get("dim", -1))
    return Dims([aligned(spec.shape, shape, labels) for spec in call.inputs], [labels])
