"""`flow.layers`: ops that create their own variables, called `<name>-weight` and so on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from google.protobuf.message import Message
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError
from braidflow._oneflow.global_function import arrays, nn
from braidflow._oneflow.global_function.body import is_training, named
from braidflow._oneflow.global_function.distribute import BroadcastDistribute, Distribute
from braidflow._oneflow.global_function.variables import get_variable, overwrite
from braidflow._oneflow.initializer_confs import constant_initializer, xavier_uniform_initializer
from braidflow._oneflow.scopes.contexts import namespace

__all__ = [
    "batch_normalization", "batch_normalization_add_relu", "batch_normalization_relu", "conv2d",
    "dense", "layer_norm", "prelu", "upsample_2d",
]  # fmt: skip

_Activation = Callable[..., Tensor] | None
_ZEROS, _ONES, _BROADCAST = constant_initializer(0), constant_initializer(1), BroadcastDistribute()


def dense(
    inputs: Tensor,
    units: int,
    activation: _Activation = None,
    use_bias: bool = True,
    kernel_initializer: Message | None = None,
    bias_initializer: Message | None = None,
    kernel_regularizer: Message | None = None,
    bias_regularizer: Message | None = None,
    trainable: bool = True,
    name: str = "Dense",
    model_distribute: Distribute = _BROADCAST,
) -> Tensor:
    """A fully connected layer. The weight is `(units, in)`, and zero without an initializer."""
    new = variable_maker(inputs, trainable, model_distribute)
    with namespace(name):
        shape = units, inputs.shape[-1]
        weight = new("weight", shape, kernel_initializer or _ZEROS, kernel_regularizer)
        y = arrays.matmul(inputs, weight, transpose_b=True)
        if use_bias:
            bias = new("bias", (units,), bias_initializer or _ZEROS, bias_regularizer)
            y = nn.bias_add(y, bias, "N...C")
        return _activated(y, activation, "bias_add" if use_bias else "matmul")


def conv2d(
    inputs: Tensor,
    filters: int,
    kernel_size: nn.Sizes = 1,
    strides: nn.Sizes = 1,
    padding: nn.Padding = "VALID",
    data_format: str = "NCHW",
    dilation_rate: nn.Sizes | None = None,
    groups: int = 1,
    activation: _Activation = None,
    use_bias: bool = True,
    kernel_initializer: Message | None = None,
    bias_initializer: Message | None = None,
    kernel_regularizer: Message | None = None,
    bias_regularizer: Message | None = None,
    trainable: bool = True,
    name: str = "Conv2d",
    weight_name: str | None = None,
    bias_name: str | None = None,
) -> Tensor:
    """A 2-D convolution layer.

    The weight is `(out, in / groups, h, w)`, or for NHWC `(out, h, w, in / groups)`.
    `weight_name` and `bias_name` replace `<name>-weight` and `<name>-bias`.
    """
    new, kernel = variable_maker(inputs, trainable), nn.pair("kernel_size", kernel_size)
    channels = nn.channels_first(inputs, data_format).shape[1]
    if groups < 1 or channels % groups or filters % groups:
        raise ArgumentError(f"{groups} groups must divide {channels} and {filters}")
    shape = (filters, channels // groups, *kernel)
    if nn.is_channels_last(data_format):
        shape = (filters, *kernel, channels // groups)
    data_format = data_format.upper()
    initializer = kernel_initializer or xavier_uniform_initializer(data_format)
    weight = new(weight_name or f"{name}-weight", shape, initializer, kernel_regularizer)
    bias = None
    if use_bias:
        initializer = bias_initializer or _ZEROS
        bias = new(bias_name or f"{name}-bias", (filters,), initializer, bias_regularizer)
    with namespace(name):
        y = nn.conv2d(inputs, weight, strides, padding, bias, data_format, dilation_rate, groups)
        return _activated(y, activation, "bias_add" if use_bias else "conv")


def batch_normalization(
    inputs: Tensor,
    axis: int = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    beta_initializer: Message | None = None,
    gamma_initializer: Message | None = None,
    beta_regularizer: Message | None = None,
    gamma_regularizer: Message | None = None,
    moving_mean_initializer: Message | None = None,
    moving_variance_initializer: Message | None = None,
    trainable: bool = True,
    training: bool = True,
    name: str = "BatchNorm",
) -> Tensor:
    """Batch norm along `axis`. `momentum` is the weight of the old moving statistics.

    The batch's own statistics are used only while the layer is being trained.
    """
    axis = arrays.checked_axis(axis, inputs.ndim)
    shape, new, new_fixed = (
        (inputs.shape[axis],),
        variable_maker(inputs, trainable),
        variable_maker(inputs, False),
    )
    with namespace(name):
        beta = new("beta", shape, beta_initializer or _ZEROS, beta_regularizer) if center else None
        gamma = None
        if scale:
            gamma = new("gamma", shape, gamma_initializer or _ONES, gamma_regularizer)
        moving = (
            new_fixed("moving_mean", shape, moving_mean_initializer or _ZEROS),
            new_fixed("moving_variance", shape, moving_variance_initializer or _ONES),
        )
    uses_batch = training and trainable and is_training()
    # The op's own write would miss a variable that lives on other devices.
    mean, variance = [each.clone() for each in moving] if uses_batch else moving
    x = inputs.movedim(axis, 1)
    y = F.batch_norm(x, mean, variance, gamma, beta, uses_batch, 1 - momentum, epsilon)
    if uses_batch:
        with namespace(name):
            overwrite("moving_mean", mean)
            overwrite("moving_variance", variance)
    return named(y.movedim(1, axis), name)


def batch_normalization_add_relu(
    inputs: Tensor, addend: Tensor | None = None, *args: Any, **options: Any
) -> Tensor:
    """`relu(batch_normalization(inputs, ...) + addend)`."""
    y = batch_normalization(inputs, *args, **options)
    return torch.relu(y if addend is None else y + addend)


def batch_normalization_relu(inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    """`relu(batch_normalization(inputs, ...))`."""
    return batch_normalization_add_relu(inputs, None, *args, **options)


def layer_norm(
    inputs: Tensor,
    center: bool = True,
    scale: bool = True,
    trainable: bool = True,
    begin_norm_axis: int = 1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-5,
    name: str = "LayerNorm",
) -> Tensor:
    """Normalize the axes from `begin_norm_axis` on. `gamma` and `beta` start at their own axis."""
    normalized = inputs.shape[arrays.checked_axis(begin_norm_axis, inputs.ndim) :]
    shape = inputs.shape[arrays.checked_axis(begin_params_axis, inputs.ndim) :]
    y, new = F.layer_norm(inputs, normalized, eps=epsilon), variable_maker(inputs, trainable)
    with namespace(name):
        beta = new("beta", shape, _ZEROS) if center else None
        y = y * new("gamma", shape, _ONES) if scale else y
    return named(y if beta is None else y + beta, name)


def prelu(
    inputs: Tensor,
    alpha_initializer: Message | None = None,
    alpha_regularizer: Message | None = None,
    shared_axes: Sequence[int] | None = None,
    trainable: bool = True,
    name: str = "PRelu",
) -> Tensor:
    """Multiply negative elements by `alpha`: a sample's shape, with size 1 along `shared_axes`."""
    shared = [arrays.checked_axis(axis, inputs.ndim) for axis in shared_axes or ()]
    shape = [1 if axis in shared else size for axis, size in enumerate(inputs.shape)][1:]
    new = variable_maker(inputs, trainable)
    with namespace(name):
        alpha = new("alpha", shape, alpha_initializer or _ZEROS, alpha_regularizer)
    return named(torch.where(inputs > 0, inputs, inputs * alpha), name)


def upsample_2d(
    x: Tensor,
    size: nn.Sizes = (2, 2),
    align_corners: bool = False,
    data_format: str = "NCHW",
    interpolation: str = "nearest",
    name: str | None = None,
) -> Tensor:
    """Enlarge the height and width by the factors in `size`: "nearest" or "bilinear"."""
    if interpolation != "bilinear" and (interpolation != "nearest" or align_corners):
        raise ArgumentError('interpolation is "bilinear", or "nearest" without align_corners')
    images, factors = nn.channels_first(x, data_format), nn.pair("size", size)
    y = F.interpolate(images, None, factors, interpolation, align_corners or None)
    return named(nn.in_format(y, data_format), name)


def variable_maker(
    inputs: Tensor, trainable: bool, distribute: Distribute = _BROADCAST
) -> Callable[..., Tensor]:
    """Return a function that creates a layer's variables, in a dtype that suits its input."""
    # Under mixed precision an input may be a half, while variables keep their precision.
    dtype = inputs.dtype
    if torch.is_autocast_enabled(inputs.device.type):
        dtype = torch.promote_types(dtype, torch.float32)

    def new(
        name: str, shape: Sequence[int], initializer: Message, regularizer: Message | None = None
    ) -> Tensor:
        return get_variable(
            name, shape, dtype, initializer, regularizer, trainable,
            distribute=distribute, reuse=False,
        )  # fmt: skip

    return new


def _activated(y: Tensor, activation: _Activation, name: str) -> Tensor:
    return named(y, name) if activation is None else activation(y, name="activation")
