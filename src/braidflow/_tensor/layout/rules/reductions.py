"""Reductions, and ops that work along one axis."""

from __future__ import annotations

import torch

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.kinds import Partial
from braidflow._tensor.layout.registry import base_name, rule
from braidflow._tensor.layout.signatures import Dims, Labels, aligned, axes

HALF_PRECISION = (torch.float16, torch.bfloat16)


def reduced_axes(ndim: int, dim: int | list[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return [axis % ndim for axis in dims] if ndim else []


def _labels(call: Call) -> tuple[list[int], Labels]:
    """Return the reduced axes and the names of the result's axes."""
    ndim = call.inputs[0].ndim
    reduced = reduced_axes(ndim, call.get("dim"))
    if base_name(call.op) in ("any", "all") and call.get("dim") in ([], ()):
        reduced = []  # For these two, an empty list does not mean every axis.
    if call.outputs[0].ndim == ndim:
        return reduced, axes(ndim, *reduced)
    return reduced, [axis for axis in range(ndim) if axis not in reduced]


@rule("sum nansum count_nonzero")
def total(call: Call) -> Dims:
    linear = [[0]] if base_name(call.op) == "sum" else []
    return Dims([axes(call.inputs[0].ndim)], [_labels(call)[1]], linear=linear)


@rule("amax amin max.default min.default any all")
def extreme(call: Call) -> Dims:
    kind = Partial("max") if base_name(call.op) in ("amax", "max", "any") else Partial("min")
    return Dims([axes(call.inputs[0].ndim)], [_labels(call)[1]], reduction=kind)


@rule("""
    mean prod var std var_mean std_mean logsumexp linalg_vector_norm norm
    argmax argmin max.dim min.dim aminmax median.dim nanmedian.dim mode kthvalue
""")
def along_whole_axes(call: Call) -> Dims:
    reduced, out = _labels(call)
    linear = [[0]] if base_name(call.op) == "mean" else []
    return Dims([axes(call.inputs[0].ndim, *reduced)], [out] * len(call.outputs), linear=linear)


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward
""")
def scan(call: Call) -> Dims:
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
