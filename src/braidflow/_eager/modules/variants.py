"""Layers that PyTorch also has, but whose arguments differ in OneFlow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from braidflow._base.errors import ArgumentError
from braidflow._eager.functions import neural
from braidflow._eager.modules.layers import adopt_tensors
from braidflow._eager.modules.module import Module

__all__ = [
    "AvgPool2d", "AvgPool3d", "ConstantPad1d", "ConstantPad2d", "ConstantPad3d", "Dropout",
    "Dropout1d", "Dropout2d", "Dropout3d", "Hardshrink", "ParameterList", "PixelShuffle",
    "RMSNorm", "Softshrink", "Softsign",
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
        return neural.dropout(
            input, self.p, self.training, self.inplace, self.generator, addend=addend
        )


class Dropout1d(_Dropout, nn.Dropout1d):
    """Channel dropout that can draw from a `generator`."""

    _drop = staticmethod(neural.dropout1d)


class Dropout2d(_Dropout, nn.Dropout2d):
    """Channel dropout that can draw from a `generator`."""

    _drop = staticmethod(neural.dropout2d)


class Dropout3d(_Dropout, nn.Dropout3d):
    """Channel dropout that can draw from a `generator`."""

    _drop = staticmethod(neural.dropout3d)


class _AvgPool(Module):
    _pool: Callable[..., Tensor]

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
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

    _pool = staticmethod(neural.avg_pool2d)


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """Average pooling; a `divisor_override` of 0 means none."""

    _pool = staticmethod(neural.avg_pool3d)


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

    _shrink = staticmethod(neural.hardshrink)


class Softshrink(_Shrink, nn.Softshrink):
    """Moves each value toward zero by up to `lambd`, optionally in place."""

    _shrink = staticmethod(neural.softshrink)


class Softsign(Module, nn.Softsign):
    """`x / (1 + |x|)`, optionally in place."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return neural.softsign(input, self.inplace)


class _ConstantPad(Module):
    def __init__(self, padding: Any, value: float = 0) -> None:
        super().__init__(padding, value)


class ConstantPad1d(_ConstantPad, nn.ConstantPad1d):
    """Pads with a constant, by default 0."""


class ConstantPad2d(_ConstantPad, nn.ConstantPad2d):
    """Pads with a constant, by default 0."""


class ConstantPad3d(_ConstantPad, nn.ConstantPad3d):
    """Pads with a constant, by default 0."""


class ParameterList(Module, nn.ParameterList):
    """A list of parameters."""

    def __init__(self, parameters: Iterable[Any] | None = None) -> None:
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
        if min(h_upscale_factor or 0, w_upscale_factor or 0) < 1:
            raise ArgumentError("PixelShuffle needs a positive factor for height and for width")
        super().__init__(upscale_factor)  # type: ignore[arg-type]
        self.h_upscale_factor: Any = h_upscale_factor
        self.w_upscale_factor = w_upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return neural.pixel_shuffle(input, self.h_upscale_factor, self.w_upscale_factor)

    def extra_repr(self) -> str:
        return f"h_upscale_factor={self.h_upscale_factor}, w_upscale_factor={self.w_upscale_factor}"


class RMSNorm(Module, nn.RMSNorm):
    """Root mean square normalization; `eps` defaults to 1e-5."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        adopt_tensors(self)
