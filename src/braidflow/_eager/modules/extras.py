"""Layers that OneFlow has and PyTorch lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from braidflow._base.errors import ArgumentError
from braidflow._eager.functions.fused import fused_matmul_bias_add_relu_dropout
from braidflow._eager.functions.losses import combined_margin_loss
from braidflow._eager.functions.neural import quick_gelu
from braidflow._eager.functions.raw import rms_layer_norm
from braidflow._eager.modules.layers import adopt_tensors
from braidflow._eager.modules.module import Module
from braidflow._tensor.local import Parameter

__all__ = [
    "CombinedMarginLoss",
    "FusedBatchNorm1d",
    "FusedBatchNorm2d",
    "FusedBatchNorm3d",
    "FusedMLP",
    "QuickGELU",
    "RMSLayerNorm",
]


class _FusedBatchNorm(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # OneFlow's checkpoints of this layer have no batch count.
        self.register_buffer("num_batches_tracked", self.num_batches_tracked, persistent=False)  # type: ignore[arg-type]
        adopt_tensors(self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # Batch norm's own loader would make up the missing count, then call it unexpected.
        nn.Module._load_from_state_dict(self, *args, **kwargs)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        normalized = super().forward(x)
        return torch.relu(normalized if addend is None else normalized + addend)


class FusedBatchNorm1d(_FusedBatchNorm, nn.BatchNorm1d):
    """`relu(batch_norm(x) + addend)`, with the arguments of `BatchNorm1d`."""


class FusedBatchNorm2d(_FusedBatchNorm, nn.BatchNorm2d):
    """`relu(batch_norm(x) + addend)`, with the arguments of `BatchNorm2d`."""


class FusedBatchNorm3d(_FusedBatchNorm, nn.BatchNorm3d):
    """`relu(batch_norm(x) + addend)`, with the arguments of `BatchNorm3d`."""


class FusedMLP(Module):
    """Linear, ReLU and dropout layers, with parameters named `weight_<i>` and `bias_<i>`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: Sequence[int],
        out_features: int,
        hidden_dropout_rate: Sequence[float] | None = None,
        out_dropout_rate: float = 0.0,
        skip_final_activation: bool = False,
    ) -> None:
        super().__init__()
        if hidden_dropout_rate is None:
            hidden_dropout_rate = [0.0] * len(hidden_features)
        if len(hidden_dropout_rate) != len(hidden_features):
            raise ArgumentError(
                f"{len(hidden_features)} hidden layers need as many dropout rates, "
                f"not {len(hidden_dropout_rate)}"
            )
        self.in_features = in_features
        self.hidden_features = hidden_features
        self.out_features = out_features
        self.dropout_rate_list = [*hidden_dropout_rate, out_dropout_rate]
        self.skip_final_activation = skip_final_activation
        widths = [in_features, *hidden_features, out_features]
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            self.register_parameter(f"weight_{layer}", Parameter(torch.empty(outputs, inputs)))
            self.register_parameter(f"bias_{layer}", Parameter(torch.empty(outputs)))
        self.reset_parameters()

    def weights(self) -> list[Tensor]:
        """Each layer's weight, in order."""
        return [getattr(self, f"weight_{i}") for i in range(len(self.dropout_rate_list))]

    def biases(self) -> list[Tensor]:
        """Each layer's bias, in order."""
        return [getattr(self, f"bias_{i}") for i in range(len(self.dropout_rate_list))]

    def reset_parameters(self) -> None:
        """Draw each layer as `Linear` does."""
        for weight, bias in zip(self.weights(), self.biases(), strict=True):
            bound = 1 / math.sqrt(weight.shape[1] or 1)
            nn.init.uniform_(weight, -bound, bound)
            nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        rates = [rate if self.training else 0.0 for rate in self.dropout_rate_list]
        return fused_matmul_bias_add_relu_dropout(
            x, self.weights(), self.biases(), self.skip_final_activation, rates
        )

    def extra_repr(self) -> str:
        shown = ("in_features", "hidden_features", "out_features", "skip_final_activation")
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)


class RMSLayerNorm(Module):
    """T5's layer norm: a scale, with no centring and no bias."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_layer_norm(hidden_states, self.weight, self.variance_epsilon)


class QuickGELU(Module):
    """`x · sigmoid(1.702 x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return quick_gelu(x)


class CombinedMarginLoss(Module):
    """Replaces each label's cosine `x` by `cos(m1·acos(x) + m2) - m3`, for use as logits."""

    def __init__(self, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0) -> None:
        super().__init__()
        self.m1, self.m2, self.m3 = m1, m2, m3

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        return combined_margin_loss(x, label, self.m1, self.m2, self.m3)
