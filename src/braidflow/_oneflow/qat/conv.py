"""Convolutions that fake-quantize their input and their weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow._eager.functional import Sizes
from braidflow._eager.nn.module import TORCH_LAYERS, Module, adopt_tensors
from braidflow._oneflow.qat import layers

__all__ = ["QatConv1d", "QatConv2d", "QatConv3d"]

_Conv1d: Any = TORCH_LAYERS["Conv1d"]
_Conv2d: Any = TORCH_LAYERS["Conv2d"]
_Conv3d: Any = TORCH_LAYERS["Conv3d"]


class _Quantizing(Module):
    """Comes before a convolution's class among the bases."""

    _conv_forward: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
        weight_quant_per_layer: bool = True,
        input_quant_momentum: float = 0.95,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode,
        )  # fmt: skip
        levels = quantization_formula, quantization_bit, quantization_scheme
        self.input_min_max_observer = layers.MovingAverageMinMaxObserver(
            1, *levels, input_quant_momentum
        )
        self.weight_min_max_observer = layers.MinMaxObserver(*levels, weight_quant_per_layer)
        self.fake_quantizer = layers.FakeQuantization(*levels)
        self.register_buffer("current_train_step", torch.zeros(1, dtype=torch.int64))
        adopt_tensors(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.fake_quantizer(x, *self.input_min_max_observer(x, self.current_train_step))
        weight = self.fake_quantizer(self.weight, *self.weight_min_max_observer(self.weight))
        return self._conv_forward(x, weight, self.bias)


class QatConv1d(_Quantizing, _Conv1d):
    """`Conv1d` on a fake-quantized input and weight. The input's range is a moving average."""


class QatConv2d(_Quantizing, _Conv2d):
    """`Conv2d` on a fake-quantized input and weight. The input's range is a moving average."""


class QatConv3d(_Quantizing, _Conv3d):
    """`Conv3d` on a fake-quantized input and weight. The input's range is a moving average."""
