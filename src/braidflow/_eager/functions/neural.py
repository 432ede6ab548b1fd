"""Activations, dropout and pooling, where OneFlow adds to `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError, ShapeError

__all__ = [
    "avg_pool2d", "avg_pool3d", "dropout", "dropout1d", "dropout2d", "dropout3d", "hardshrink",
    "max_pool1d", "max_pool2d", "max_pool3d", "one_hot", "pixel_shuffle", "quick_gelu",
    "softshrink", "softsign",
]  # fmt: skip


def quick_gelu(x: Tensor) -> Tensor:
    """`x · sigmoid(1.702 x)`."""
    return x * torch.sigmoid(1.702 * x)


def hardshrink(input: Tensor, lambd: float = 0.5, inplace: bool = False) -> Tensor:
    """Zero the values within `lambd` of zero."""
    return _activate(lambda x: F.hardshrink(x, lambd), input, inplace)


def softshrink(input: Tensor, lambd: float = 0.5, inplace: bool = False) -> Tensor:
    """Move each value toward zero by up to `lambd`."""
    return _activate(lambda x: F.softshrink(x, lambd), input, inplace)


def softsign(input: Tensor, inplace: bool = False) -> Tensor:
    """`x / (1 + |x|)`."""
    return _activate(F.softsign, input, inplace)


def _activate(activation: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    # The backward pass reads the input, so it needs a copy that is not overwritten.
    return input.copy_(activation(input.clone())) if inplace else activation(input)


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: torch.Generator | None = None,
    *,
    addend: Tensor | None = None,
) -> Tensor:
    """Zero each element with probability `p`, scale the others up, then add `addend`."""
    if generator is None or not training or not 0 < p < 1:
        output = F.dropout(input, p, training, inplace)
    else:
        output = _drop(input, torch.empty_like(input), p, inplace, generator)
    if addend is None:
        return output
    return output.add_(addend) if inplace else output + addend


def _channel_dropout(spatial_dims: int) -> Callable[..., Tensor]:
    builtin = getattr(F, f"dropout{spatial_dims}d")

    def function(
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Zero whole channels with probability `p`, and scale the others up."""
        if generator is None or not training or not 0 < p < 1:
            return builtin(input, p, training, inplace)
        # PyTorch's 2-d form reads three dimensions as a batch; the others as one sample.
        unbatched = input.ndim == spatial_dims + 1 and spatial_dims != 2
        channels = input.shape[: 1 if unbatched else 2]
        mask = input.new_empty((*channels, *[1] * (input.ndim - len(channels))))
        return _drop(input, mask, p, inplace, generator)

    function.__name__ = function.__qualname__ = builtin.__name__
    return function


def _drop(
    input: Tensor, mask: Tensor, p: float, inplace: bool, generator: torch.Generator
) -> Tensor:
    scale = torch.bernoulli(mask, 1 - p, generator=generator) / (1 - p)
    return input.mul_(scale) if inplace else input * scale


def _avg_pool(builtin: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = 0,
    ) -> Tensor:
        """Average pooling; a `divisor_override` of 0 means none."""
        stride = kernel_size if stride is None else stride
        divisor = divisor_override or None
        return builtin(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor)

    function.__name__ = function.__qualname__ = builtin.__name__
    return function


def _max_pool(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def function(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        data_format: str = "channels_first",
    ) -> Any:
        """Max pooling; `return_indices` comes before `ceil_mode`, as it does in the layers."""
        window = (kernel_size, stride, padding, dilation, ceil_mode)
        if data_format == "channels_first":
            return builtin(input, *window, return_indices=return_indices)
        if data_format != "channels_last":
            raise ArgumentError(
                f"data_format must be 'channels_first' or 'channels_last', not {data_format!r}"
            )
        pooled = builtin(input.movedim(-1, 1), *window, return_indices=return_indices)
        if return_indices:
            return tuple(part.movedim(1, -1) for part in pooled)
        return pooled.movedim(1, -1)

    function.__name__ = function.__qualname__ = builtin.__name__
    return function


dropout1d, dropout2d, dropout3d = map(_channel_dropout, (1, 2, 3))
avg_pool2d, avg_pool3d = map(_avg_pool, (F.avg_pool2d, F.avg_pool3d))
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (F.max_pool1d, F.max_pool2d, F.max_pool3d))


def pixel_shuffle(
    input: Tensor, upscale_factor: int, w_upscale_factor: int | None = None
) -> Tensor:
    """Move channels into height and width; the width may have a factor of its own."""
    down, across = upscale_factor, w_upscale_factor
    if across is None or across == down:
        return F.pixel_shuffle(input, down)
    if input.ndim < 3 or input.shape[-3] % (down * across):
        raise ShapeError(
            f"pixel_shuffle needs a multiple of {down} x {across} channels, "
            f"but the input's shape is {tuple(input.shape)}"
        )
    *batch, channels, height, width = input.shape
    channels //= down * across
    cells = input.reshape(*batch, channels, down, across, height, width)
    interleaved = cells.movedim((-4, -3), (-3, -1))
    return interleaved.reshape(*batch, channels, height * down, width * across)


def one_hot(
    input: Tensor, num_classes: int = -1, on_value: float = 1, off_value: float = 0
) -> Tensor:
    """One-hot rows: int64, or float32 if either value is a float."""
    if input.is_floating_point():
        raise RuntimeError(f"one_hot takes integer classes, not {input.dtype}")
    hot = F.one_hot(input.long(), num_classes)
    integral = isinstance(on_value, int) and isinstance(off_value, int)
    if integral and (on_value, off_value) == (1, 0):
        return hot
    background = torch.full_like(hot, off_value, dtype=torch.int64 if integral else torch.float32)
    return background.masked_fill(hot.bool(), on_value)
