"""OneFlow's fused ops, written as their formulas so that they run on any device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError, ShapeError
from braidflow._eager.functions.neural import dropout
from braidflow._eager.functions.ops import matmul
from braidflow._eager.functions.raw import bias_add

__all__ = [
    "fused_bias_add_dropout",
    "fused_bias_add_gelu",
    "fused_matmul_bias_add_relu_dropout",
    "fused_mlp",
    "fused_scale_mask_softmax",
    "fused_scale_mask_softmax_dropout",
    "fused_scale_tril",
    "fused_scale_tril_softmax_mask_scale",
    "fused_self_attention",
]


def fused_bias_add_gelu(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    """`gelu(bias_add(a, b, axis))`."""
    return F.gelu(bias_add(a, b, axis))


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
    """`fused_scale_mask_softmax` after dropout, and before."""
    weights = fused_scale_mask_softmax(x, mask, fill_value=fill_value, scale=scale)
    return dropout(weights, p, training, generator=generator), weights


def fused_scale_tril_softmax_mask_scale(
    a: Tensor,
    *,
    p: float = 0.5,
    diagonal: int,
    tril_scale_value: float,
    tril_fill_value: float = 0.0,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The softmax of `fused_scale_tril` after dropout, and before."""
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
