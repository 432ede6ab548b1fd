"""The layers that PyTorch lacks, or whose arguments differ from PyTorch's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from braidflow._base.errors import ArgumentError
from braidflow._eager import functional
from braidflow._eager.functional import Sizes
from braidflow._eager.nn.module import Module, adopt_tensors
from braidflow._eager.raw_ops import fused_matmul_bias_add_relu_dropout, rms_layer_norm
from braidflow._tensor.local import Parameter

__all__ = [
    "AvgPool2d", "AvgPool3d", "CombinedMarginLoss", "ConstantPad1d", "ConstantPad2d",
    "ConstantPad3d", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FusedBatchNorm1d",
    "FusedBatchNorm2d", "FusedBatchNorm3d", "FusedMLP", "Hardshrink", "ParameterList",
    "PixelShuffle", "QuickGELU", "RMSLayerNorm", "RMSNorm", "Softshrink", "Softsign", "SquareReLU",
]  # fmt: skip


class _Dropout(Module):
    p: float
    inplace: bool
    _drop: Callable[..., Tensor]

    def __init__(
        self, p: float = 0.5, inplace: bool = False, generator: torch.Generator | None = None
    ) -> None:
        super().__init__(p, inplace)
        self.generator = generator

    def forward(self, input: Tensor) -> Tensor:
        return self._drop(input, self.p, self.training, self.inplace, self.generator)


class Dropout(_Dropout, nn.Dropout):
    """Dropout that can draw from a `generator`, and add an `addend` to its result."""

    def forward(self, input: Tensor, addend: Tensor | None = None) -> Tensor:
        return functional.dropout(
            input, self.p, self.training, self.inplace, self.generator, addend=addend
        )


class Dropout1d(_Dropout, nn.Dropout1d):
    """Channel dropout that can draw from a `generator`."""

    _drop = staticmethod(functional.dropout1d)


class Dropout2d(_Dropout, nn.Dropout2d):
    """Channel dropout that can draw from a `generator`."""

    _drop = staticmethod(functional.dropout2d)


class Dropout3d(_Dropout, nn.Dropout3d):
    """Channel dropout that can draw from a `generator`."""

    _drop = staticmethod(functional.dropout3d)


class _AvgPool(Module):
    _pool: Callable[..., Tensor]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = 0,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        )

    def forward(self, input: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return self._pool(input, *window, self.count_include_pad, self.divisor_override)


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """Average pooling; a `divisor_override` of 0 means none."""

    _pool = staticmethod(functional.avg_pool2d)


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """Average pooling; a `divisor_override` of 0 means none."""

    _pool = staticmethod(functional.avg_pool3d)


class _Shrink(Module):
    lambd: float
    _shrink: Callable[..., Tensor]

    def __init__(self, lambd: float = 0.5, inplace: bool = False) -> None:
        super().__init__(lambd)
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return self._shrink(input, self.lambd, self.inplace)


class Hardshrink(_Shrink, nn.Hardshrink):
    """Zeroes the values within `lambd` of zero, optionally in place."""

    _shrink = staticmethod(functional.hardshrink)


class Softshrink(_Shrink, nn.Softshrink):
    """Moves each value toward zero by up to `lambd`, optionally in place."""

    _shrink = staticmethod(functional.softshrink)


class Softsign(Module, nn.Softsign):
    """`x / (1 + |x|)`, optionally in place."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return functional.softsign(input, self.inplace)


class _ConstantPad(Module):
    def __init__(self, padding: Sizes, value: float = 0) -> None:
        super().__init__(padding, value)


class ConstantPad1d(_ConstantPad, nn.ConstantPad1d):
    """Pads with a constant, by default 0."""


class ConstantPad2d(_ConstantPad, nn.ConstantPad2d):
    """Pads with a constant, by default 0."""


class ConstantPad3d(_ConstantPad, nn.ConstantPad3d):
    """Pads with a constant, by default 0."""


class ParameterList(Module, nn.ParameterList):
    """A list of parameters."""

    def __init__(self, parameters: Iterable[Tensor] | None = None) -> None:
        super().__init__(parameters)


class PixelShuffle(Module, nn.PixelShuffle):
    """Moves channels into height and width, by one factor or by one for each."""

    def __init__(
        self,
        upscale_factor: int | None = None,
        h_upscale_factor: int | None = None,
        w_upscale_factor: int | None = None,
    ) -> None:
        if upscale_factor is not None:
            if h_upscale_factor is not None or w_upscale_factor is not None:
                raise ArgumentError("give upscale_factor or the h_ and w_ factors, not both")
            h_upscale_factor = w_upscale_factor = upscale_factor
        if (
            not h_upscale_factor
            or not w_upscale_factor
            or min(h_upscale_factor, w_upscale_factor) < 1
        ):
            raise ArgumentError("PixelShuffle needs a positive factor for height and for width")
        super().__init__(upscale_factor)  # type: ignore[arg-type]
        self.h_upscale_factor = h_upscale_factor
        self.w_upscale_factor = w_upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return functional.pixel_shuffle(input, self.h_upscale_factor, self.w_upscale_factor)

    def extra_repr(self) -> str:
        return f"h_upscale_factor={self.h_upscale_factor}, w_upscale_factor={self.w_upscale_factor}"


class RMSNorm(Module, nn.RMSNorm):
    """Root mean square normalization; `eps` defaults to 1e-5."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        adopt_tensors(self)


class _FusedBatchNorm(Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # OneFlow's checkpoints of this layer have no batch count.
        self.register_buffer("num_batches_tracked", self.num_batches_tracked, persistent=False)  # type: ignore[arg-type]
        adopt_tensors(self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # Batch norm's own loader would add the missing count, then report it as unexpected.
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
        """Initialize each layer as `Linear` does."""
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
        return functional.quick_gelu(x)


class SquareReLU(Module):
    """`relu(x)²`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.square_relu(x)


class CombinedMarginLoss(Module):
    """Replaces each label's cosine `x` by `cos(m1·acos(x) + m2) - m3`, for use as logits."""

    def __init__(self, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0) -> None:
        super().__init__()
        self.m1, self.m2, self.m3 = m1, m2, m3

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        return functional.combined_margin_loss(x, label, self.m1, self.m2, self.m3)
