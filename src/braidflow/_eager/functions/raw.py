"""The ops of `flow._C` that have no public counterpart, or other arguments than that has."""

from __future__ import annotations

import builtins
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ShapeError
from braidflow._eager.functions import losses
from braidflow._eager.functions.ops import matmul

__all__ = [
    "amp_black_identity", "amp_white_identity", "batch_matmul", "bias_add",
    "binary_cross_entropy_loss", "binary_cross_entropy_with_logits_loss", "dim_gather",
    "embedding", "expand_dims", "fast_gelu", "gather", "gelu_with_approximate", "identity",
    "layer_norm", "layer_norm_affine", "reduce_all", "reduce_any", "reduce_max", "reduce_mean",
    "reduce_min", "reduce_sum", "reshape_like", "rms_layer_norm", "rms_norm", "slice",
    "softmax_cross_entropy", "sparse_cross_entropy", "sparse_softmax_cross_entropy",
]  # fmt: skip

batch_matmul = matmul
expand_dims = torch.unsqueeze
reshape_like = Tensor.reshape_as
reduce_all = torch.all
reduce_any = torch.any
reduce_max = torch.amax
reduce_mean = torch.mean
reduce_min = torch.amin


def reduce_sum(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """`x.sum(dim, keepdim)`."""
    return x.sum(dim, keepdim)  # type: ignore[arg-type]


def identity(x: Tensor) -> Tensor:
    """A differentiable copy."""
    return x.clone()


def amp_white_identity(x: Tensor) -> Tensor:
    """A copy; under mixed precision, in the low precision."""
    device = _autocast_device(x)
    return x.to(torch.get_autocast_dtype(device), copy=True) if device else x.clone()


def amp_black_identity(x: Tensor) -> Tensor:
    """A copy; under mixed precision, in float32."""
    return x.to(torch.float32, copy=True) if _autocast_device(x) else x.clone()


def _autocast_device(x: Tensor) -> str | None:
    """The kind of device whose autocast is on and would apply to `x`, if any."""
    device = "cuda" if x.is_cuda else "cpu"
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return device if eligible and torch.is_autocast_enabled(device) else None


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`np.take`: dimension `axis` of `x` is replaced by the dimensions of `indices`."""
    axis = _axis(x, axis)
    if x.ndim == 2 and axis == 0:
        return F.embedding(indices, x)
    picked = x.index_select(axis, indices.reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def dim_gather(input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    """`torch.gather`."""
    return torch.gather(input, dim, index.long(), sparse_grad=sparse_grad)


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The rows of `weight` at `indices`."""
    return F.embedding(indices, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq)


def slice(x: Tensor, start: Sequence[int], stop: Sequence[int], step: Sequence[int]) -> Tensor:
    """Slice by three lists, each with an entry for every dimension."""
    return x[tuple(builtins.slice(*bounds) for bounds in zip(start, stop, step, strict=True))]


def bias_add(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """Add a vector along `axis`."""
    axis = _axis(x, axis)
    if bias.shape != (x.shape[axis],):
        raise ShapeError(
            f"a bias for axis {axis} of shape {tuple(x.shape)} must have shape "
            f"({x.shape[axis]},), not {tuple(bias.shape)}"
        )
    return x + bias.reshape(len(bias), *[1] * (x.ndim - axis - 1))


def sparse_softmax_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """Each row's cross entropy against a class."""
    return losses.sparse_softmax_cross_entropy(label, logits)


def binary_cross_entropy_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """The cross entropy of probabilities against targets from 0 to 1."""
    return F.binary_cross_entropy(input, target, weight, reduction=reduction)


def binary_cross_entropy_with_logits_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The same of `sigmoid(input)`, with `pos_weight` before `reduction`."""
    return F.binary_cross_entropy_with_logits(
        input, target, weight, reduction=reduction, pos_weight=pos_weight
    )


def softmax_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """Each row's cross entropy against probabilities."""
    if logits.shape != label.shape:
        raise ShapeError(
            f"logits and label differ in shape: {tuple(logits.shape)} and {tuple(label.shape)}"
        )
    return -(label * torch.log_softmax(logits, -1)).sum(-1)


def sparse_cross_entropy(prediction: Tensor, label: Tensor, depth: int) -> Tensor:
    """`-log prediction[label]` for each row of `depth` probabilities."""
    if depth != prediction.shape[-1]:
        raise ShapeError(f"depth is {depth}, but there are {prediction.shape[-1]} classes")
    return -losses.at_labels(prediction, label).log()


def layer_norm(x: Tensor, begin_norm_axis: int, begin_params_axis: int, epsilon: float) -> Tensor:
    """Normalize the dimensions from `begin_norm_axis` on."""
    _axis(x, begin_params_axis)  # With no parameters, it only has to be valid.
    return F.layer_norm(x, x.shape[_axis(x, begin_norm_axis) :], eps=epsilon)


def layer_norm_affine(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> Tensor:
    """`layer_norm`, scaled and shifted over the dimensions from `begin_params_axis` on."""
    shape = x.shape[_axis(x, begin_params_axis) :]
    if _axis(x, begin_norm_axis) == _axis(x, begin_params_axis):
        return F.layer_norm(x, shape, gamma, beta, epsilon)
    normalized = layer_norm(x, begin_norm_axis, begin_params_axis, epsilon)
    return normalized * gamma.reshape(shape) + beta.reshape(shape)


def rms_norm(
    x: Tensor, weight: Tensor | None, normalized_shape: int | Sequence[int], epsilon: float = 1e-6
) -> Tensor:
    """Divide by the root mean square over the trailing `normalized_shape`, and scale."""
    shape = [normalized_shape] if isinstance(normalized_shape, int) else list(normalized_shape)
    return F.rms_norm(x, shape, weight, epsilon)


def rms_layer_norm(hidden_states: Tensor, weight: Tensor, variance_epsilon: float) -> Tensor:
    """`rms_norm` over the last dimension."""
    return rms_norm(hidden_states, weight, hidden_states.shape[-1], variance_epsilon)


def gelu_with_approximate(x: Tensor, approximate: str = "none") -> Tensor:
    """GELU, exact or by the `"tanh"` formula."""
    return F.gelu(x, approximate=approximate)


def fast_gelu(x: Tensor) -> Tensor:
    """GELU by the tanh formula."""
    return F.gelu(x, approximate="tanh")


def _axis(x: Tensor, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"axis {axis} is out of range for a tensor of {x.ndim} dimensions")
    return axis % x.ndim
