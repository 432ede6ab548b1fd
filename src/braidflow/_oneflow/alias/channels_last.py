"""The layers that take (N, H, W, C) if they are made while `ONEFLOW_ENABLE_NHWC` is 1.

`import oneflow` extends braidflow's own classes, so that subclasses and every import path follow.
Each layer runs PyTorch's code on a view with the channels second. The view has PyTorch's
channels-last strides, so the kernels copy nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from braidflow._base.errors import ShapeError
from braidflow._eager.nn import layers
from braidflow._eager.nn.module import TORCH_LAYERS, adopt_tensors
from braidflow._oneflow.alias.environment import wants_channels_last
from braidflow._tensor import initializers

_FIRST, _LAST = "channels_first", "channels_last"
_Conv2d, _SyncBatchNorm = TORCH_LAYERS["Conv2d"], TORCH_LAYERS["SyncBatchNorm"]


@functools.cache
def install() -> None:
    """Extend the layers, and the Xavier and Kaiming initializers, once."""
    _extend(_Conv2d, "_conv_forward")  # It is given the weight too.
    for layer in (layers.AvgPool2d, layers.FusedBatchNorm2d, _SyncBatchNorm):
        _extend(layer, "forward")
    for name in ("BatchNorm2d", "MaxPool2d"):
        _extend(TORCH_LAYERS[name], "forward")
    _SyncBatchNorm.convert_sync_batchnorm = classmethod(_convert_sync_batchnorm)  # type: ignore[attr-defined]
    initializers.format_in_force = lambda given: "NHWC" if wants_channels_last() else given


def batch_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's `batch_norm`. With `ONEFLOW_ENABLE_NHWC=1`, a 4-d input is (N, H, W, C)."""
    if input.ndim == 4 and wants_channels_last():
        return _channels_last(nn.functional.batch_norm(input.movedim(-1, 1), *args, **kwargs))
    return nn.functional.batch_norm(input, *args, **kwargs)


def _extend(layer: Any, method: str) -> None:
    layer.channel_pos = _FIRST
    layer.__init__ = _reading_variable(layer.__init__)
    setattr(layer, method, _in_either_order(getattr(layer, method)))


def _reading_variable(build: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(build)
    def __init__(self: nn.Module, *args: object, **kwargs: object) -> None:
        build(self, *args, **kwargs)
        if not wants_channels_last():
            return
        vars(self)["channel_pos"] = _LAST
        if isinstance(self, layers.AvgPool2d):
            self.count_include_pad = False  # OneFlow's kernel for channels last never counts it.
        if isinstance(self, nn.Conv2d):
            outputs, inputs, *window = (old := self.weight).shape
            weight = torch.empty(outputs, *window, inputs, dtype=old.dtype, device=old.device)
            self.weight = nn.Parameter(weight)
            self.reset_parameters()
            adopt_tensors(self)

    return __init__


def _in_either_order(compute: Callable[..., Any]) -> Callable[..., object]:
    @functools.wraps(compute)
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        if self.channel_pos == _FIRST:
            return compute(self, *args, **kwargs)
        x = args[0] if args else next(iter(kwargs.values()))
        if isinstance(x, Tensor) and x.ndim != 4 and not isinstance(self, nn.SyncBatchNorm):
            raise ShapeError(
                f"with ONEFLOW_ENABLE_NHWC=1, {type(self).__name__} takes (N, H, W, C), "
                f"not {tuple(x.shape)}"
            )
        named = {name: _channels_second(value) for name, value in kwargs.items()}
        result = compute(self, *map(_channels_second, args), **named)
        if isinstance(result, Tensor):
            return _channels_last(result)
        # Max pooling's indices count pixels. OneFlow's count the elements of an (H, W, C) image.
        values, pixels = map(_channels_last, result)
        return values, pixels * pixels.shape[-1] + torch.ones_like(pixels).cumsum(-1) - 1

    return method


def _channels_second(x: object) -> object:
    return x.movedim(-1, 1) if isinstance(x, Tensor) and x.ndim > 2 else x


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def _convert_sync_batchnorm(
    cls: type[nn.SyncBatchNorm], module: nn.Module, process_group: object = None
) -> nn.Module:
    """As in PyTorch; a layer that takes channels last still does afterwards."""
    converted = vars(nn.SyncBatchNorm)["convert_sync_batchnorm"].__func__(
        cls, module, process_group
    )
    if converted is not module and getattr(module, "channel_pos", _FIRST) == _LAST:
        converted.__class__, converted.channel_pos = _SyncBatchNorm, _LAST
    return converted
