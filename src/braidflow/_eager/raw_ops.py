"""The ops of `flow._C` that have no public counterpart, or take other arguments than it does.

OneFlow's fused ops are written as their formulas, so that they run on any device.
"""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError, ShapeError
from braidflow._eager import creation, functional, ops
from braidflow._eager.functional import at_labels, autocast_device, dropout, widened
from braidflow._eager.ops import matmul

__all__ = [
    "amp_black_identity", "amp_white_identity", "batch_matmul", "bias_add",
    "binary_cross_entropy_loss", "binary_cross_entropy_with_logits_loss", "dim_gather", "embedding",
    "expand_dims", "fast_gelu", "fused_bias_add_dropout", "fused_bias_add_gelu",
    "fused_bias_add_scale_mask_softmax_dropout", "fused_cross_feature_interaction",
    "fused_dot_feature_interaction", "fused_fast_gelu_mul", "fused_matmul_bias",
    "fused_matmul_bias_add_relu_dropout", "fused_mlp", "fused_scale_mask_softmax",
    "fused_scale_mask_softmax_dropout", "fused_scale_tril", "fused_scale_tril_softmax_mask_scale",
    "fused_self_attention", "fused_weighted_sum", "gather", "gelu_with_approximate",
    "global_arange", "identity", "layer_norm", "layer_norm_affine", "reduce_all", "reduce_any",
    "reduce_max", "reduce_mean", "reduce_min", "reduce_sum", "reduce_sum_like", "reshape_like",
    "rms_layer_norm", "rms_norm", "slice", "slice_update", "softmax_cross_entropy",
    "sparse_cross_entropy", "sparse_softmax_cross_entropy", "trunc_divide",
]  # fmt: skip

batch_matmul = matmul
expand_dims = torch.unsqueeze
global_arange = creation.arange
reshape_like = Tensor.reshape_as
reduce_all = torch.all
reduce_any = torch.any
reduce_max = torch.amax
reduce_mean = torch.mean
reduce_min = torch.amin


def reduce_sum(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """`x.sum(dim, keepdim)`."""
    return x.sum(dim, keepdim)  # type: ignore[arg-type]


def reduce_sum_like(x: Tensor, like: Tensor, axis: Sequence[int]) -> Tensor:
    """The sum over `axis`, or with no axes `x` itself, in the shape of `like`."""
    return (x.sum(tuple(axis)) if len(axis) else x.clone()).reshape(like.shape)


def trunc_divide(input: Tensor, other: Tensor | float, *, inplace: bool = False) -> Tensor:
    """The quotient, rounded toward zero."""
    return (input.div_ if inplace else input.div)(other, rounding_mode="trunc")


def identity(x: Tensor) -> Tensor:
    """A differentiable copy."""
    return x.clone()


def amp_white_identity(x: Tensor) -> Tensor:
    """A copy; under mixed precision, in the low precision."""
    device = autocast_device(x)
    return x.to(torch.get_autocast_dtype(device), copy=True) if device else x.clone()


def amp_black_identity(x: Tensor) -> Tensor:
    """A copy; under mixed precision, in float32."""
    return x.to(torch.float32, copy=True) if autocast_device(x) else x.clone()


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


def slice_update(
    ref: Tensor,
    value: Tensor,
    start: Sequence[int],
    stop: Sequence[int],
    step: Sequence[int],
    *,
    inplace: bool = False,
) -> Tensor:
    """`ref`, or by default a copy of it, with `value` assigned to that `slice`."""
    bounds = list(zip(start, stop, step, strict=True))
    return ops.slice_update(ref if inplace else ref.clone(), value, bounds)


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
    return functional.sparse_softmax_cross_entropy(label, logits)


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
    """The binary cross entropy of `sigmoid(input)`, with `pos_weight` before `reduction`."""
    return F.binary_cross_entropy_with_logits(
        input, target, weight, reduction=reduction, pos_weight=pos_weight
    )


def softmax_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """Each row's cross entropy against probabilities."""
    if logits.shape != label.shape:
        raise ShapeError(
            f"logits and label differ in shape: {tuple(logits.shape)} and {tuple(label.shape)}"
        )
    return -(label * torch.log_softmax(widened(logits), -1)).sum(-1)


def sparse_cross_entropy(prediction: Tensor, label: Tensor, depth: int) -> Tensor:
    """`-log prediction[label]` for each row of `depth` probabilities."""
    if depth != prediction.shape[-1]:
        raise ShapeError(f"depth is {depth}, but there are {prediction.shape[-1]} classes")
    return -widened(at_labels(prediction, label)).log()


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


def fused_bias_add_gelu(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    """`gelu(bias_add(a, b, axis))`."""
    return F.gelu(bias_add(a, b, axis))


def fused_fast_gelu_mul(x: Tensor, multiplier: Tensor) -> Tensor:
    """`fast_gelu(x) · multiplier`."""
    return fast_gelu(x) * multiplier


def fused_bias_add_dropout(
    a: Tensor, b: Tensor, *, p: float = 0.5, axis: int, generator: Generator | None = None
) -> Tensor:
    """`dropout(bias_add(a, b, axis), p)`, always in training mode."""
    return dropout(bias_add(a, b, axis), p, generator=generator)


def fused_scale_tril(
    x: Tensor, diagonal: int = 0, fill_value: float = 0, scale: float = 1
) -> Tensor:
    """`x · scale` on and below the diagonal, and `fill_value` above it."""
    above = x.new_ones(x.shape[-2:], dtype=torch.bool).triu(diagonal + 1)
    return (x * scale).masked_fill(above, fill_value)


def fused_scale_mask_softmax(
    x: Tensor, mask: Tensor, *, fill_value: float = 0.0, scale: float = 1.0
) -> Tensor:
    """The softmax of `x · scale` where `mask` is true, and of `fill_value` where it is not."""
    return torch.softmax(torch.where(mask.bool(), x * scale, fill_value), -1)


def fused_scale_mask_softmax_dropout(
    x: Tensor,
    mask: Tensor,
    *,
    fill_value: float = 0.0,
    scale: float = 1.0,
    p: float = 0.5,
    training: bool = True,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_scale_mask_softmax` with dropout, and without."""
    weights = fused_scale_mask_softmax(x, mask, fill_value=fill_value, scale=scale)
    return dropout(weights, p, training, generator=generator), weights


def fused_bias_add_scale_mask_softmax_dropout(
    x: Tensor, bias: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """`fused_scale_mask_softmax_dropout` of `x + bias`, with the same options."""
    return fused_scale_mask_softmax_dropout(x + bias, mask, **options)


def fused_scale_tril_softmax_mask_scale(
    a: Tensor,
    *,
    p: float = 0.5,
    diagonal: int,
    tril_scale_value: float,
    tril_fill_value: float = 0.0,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The softmax of `fused_scale_tril` with dropout, and without."""
    weights = torch.softmax(fused_scale_tril(a, diagonal, tril_fill_value, tril_scale_value), -1)
    return dropout(weights, p, generator=generator), weights


def fused_self_attention(
    hidden_states: Tensor, head_size: int = 8, alpha: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`alpha · q @ k.mT` and `v`, by batch and head, from `(seq, batch, heads · 3 · head_size)`."""
    if hidden_states.ndim != 3 or hidden_states.shape[2] % (3 * head_size):
        raise ShapeError(
            f"expected shape (seq, batch, heads x 3 x {head_size}), "
            f"not {tuple(hidden_states.shape)}"
        )
    by_head = hidden_states.unflatten(2, (-1, 3 * head_size)).permute(1, 2, 0, 3)
    query, key, value = by_head.chunk(3, -1)
    return matmul(query, key, transpose_b=True, alpha=alpha), value.contiguous()


def fused_weighted_sum(
    inputs: Sequence[Tensor], weights: Sequence[float], alpha: float = 1.0
) -> Tensor:
    """`alpha` times the sum of the inputs, each times its weight."""
    first, *others = (x * weight for x, weight in zip(inputs, weights, strict=True))
    return sum(others, first) * alpha


def fused_matmul_bias(
    x: Tensor, weight: Tensor, bias: Tensor, _add_to_output: Tensor | None = None
) -> Tensor:
    """`linear(x, weight, bias) + _add_to_output`."""
    result = F.linear(x, weight, bias)
    return result if _add_to_output is None else result + _add_to_output


def fused_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], skip_final_activation: bool
) -> Tensor:
    """Linear layers, each followed by ReLU."""
    rates = [0.0] * len(weights)
    return fused_matmul_bias_add_relu_dropout(x, weights, biases, skip_final_activation, rates)


def fused_matmul_bias_add_relu_dropout(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    skip_final_activation: bool,
    dropout_rate_list: Sequence[float],
    generator: Generator | None = None,
) -> Tensor:
    """`fused_mlp` with dropout after each layer, always in training mode."""
    if not len(weights) == len(biases) == len(dropout_rate_list) > 0:
        raise ArgumentError(
            "each of one or more layers needs a weight, a bias and a dropout rate, but there are "
            f"{len(weights)}, {len(biases)} and {len(dropout_rate_list)}"
        )
    for layer, rate in enumerate(dropout_rate_list):
        x = F.linear(x, weights[layer], biases[layer])
        if layer < len(weights) - 1 or not skip_final_activation:
            x = torch.relu(x)
        if rate:
            x = dropout(x, rate, generator=generator)
    return x


def fused_dot_feature_interaction(
    features: Sequence[Tensor],
    output_concat: Tensor | None = None,
    self_interaction: bool = False,
    output_padding: int = 0,
    pooling: str = "none",
) -> Tensor:
    """The dot product of each pair of a sample's vectors, from tensors of `(batch, vectors, size)`.

    The products follow `output_concat`, in the order of a lower triangle's rows, and
    `output_padding` zeros follow them. With `pooling="sum"` the result is instead their sum, as
    `(batch, 1)`.
    """
    if not features or any(each.ndim != 3 for each in features):
        shapes = [tuple(each.shape) for each in features]
        raise ShapeError(f"features are tensors of shape (batch, vectors, size), not {shapes}")
    vectors = torch.cat(list(features), 1)
    if pooling == "sum" and output_concat is None and not self_interaction and not output_padding:
        return (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True) / 2
    if pooling != "none":
        raise ArgumentError(f'pooling is "none", or "sum" with no other option, not {pooling!r}')
    count = vectors.shape[1]
    pairs = [i * count + j for i in range(count) for j in range(i + bool(self_interaction))]
    products = vectors.bmm(vectors.mT).flatten(1)
    result = products.index_select(1, products.new_tensor(pairs, dtype=torch.int64))
    if output_concat is not None:
        result = torch.cat([output_concat, result], 1)
    return F.pad(result, (0, output_padding)) if output_padding else result


def fused_cross_feature_interaction(
    x: Tensor, weight: Tensor, x0: Tensor, bias: Tensor, interaction_mode: str
) -> Tensor:
    """A cross layer of DCN, whose `weight` is one row (`"vector"`) or square (`"matrix"`)."""
    if interaction_mode == "vector":
        return x0 * F.linear(x, weight) + bias + x
    if interaction_mode == "matrix":
        return x0 * F.linear(x, weight, bias) + x
    raise ArgumentError(f'interaction_mode is "vector" or "matrix", not {interaction_mode!r}')
