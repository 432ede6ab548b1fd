"""The ops of `flow.nn` in a global function's body."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError
from braidflow._eager import functional, raw_ops
from braidflow._oneflow.global_function.arrays import (
    checked_axis,
    require_integers,
    require_same_shape,
)
from braidflow._oneflow.global_function.body import is_training, named

Sizes = int | Sequence[int]
Padding = str | Sequence[Sizes]
_Pair = tuple[int, int]
_Margins = list[_Pair]
"""The padding before and after the height, and before and after the width."""
_LEAST_PROBABILITY = 1e-20  # It keeps the logarithm finite.


def conv2d(
    input: Tensor, filters: Tensor, strides: Sizes, padding: Padding, *args: Any, **kwargs: Any
) -> Tensor:
    """Convolve. `padding` is "VALID", "SAME", "SAME_UPPER", or an int or a pair for each axis.

    Then come `bias=None`, `data_format="NCHW"`, `dilations=None`, `groups=1` and `name=None`.
    As in OneFlow 0.3, the list may also start at `data_format`.
    """
    if args and isinstance(args[0], str):
        args = (kwargs.pop("bias", None), *args)
    return _conv2d(input, filters, strides, padding, *args, **kwargs)


def compat_conv2d(
    input: Tensor, filters: Tensor, strides: Sizes, padding: str, *args: Any, **kwargs: Any
) -> Tensor:
    """As `conv2d`, but with TensorFlow's "SAME", which is "SAME_UPPER"."""
    return conv2d(input, filters, strides, _as_in_tensorflow(padding), *args, **kwargs)


def _conv2d(
    input: Tensor,
    filters: Tensor,
    strides: Sizes,
    padding: Padding,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
    dilations: Sizes | None = None,
    groups: int = 1,
    name: str | None = None,
) -> Tensor:
    """Convolve. `padding` is "VALID", "SAME", "SAME_UPPER", or an int or a pair for each axis."""
    x, weight = (channels_first(each, data_format) for each in (input, filters))
    if groups < 1 or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ArgumentError(
            f"filters {tuple(filters.shape)} in {groups} group(s) "
            f"do not suit the {data_format} input {tuple(input.shape)}"
        )
    stride, dilation = pair("strides", strides), pair("dilations", dilations)
    window = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    pads = _margins(x.shape[2:], padding, window, stride, data_format)
    if any(before != after for before, after in pads):
        x, pads = _padded(x, pads), [(0, 0), (0, 0)]
    y = F.conv2d(x, weight, None, stride, (pads[0][0], pads[1][0]), dilation, groups)
    return named(in_format(y if bias is None else bias_add(y, bias), data_format), name)


def conv2d_transpose(
    value: Tensor,
    filter: Tensor,
    output_shape: Sequence[int],
    strides: Sizes,
    padding: Padding = "VALID",
    data_format: str = "NCHW",
    name: str | None = None,
    dilations: Sizes | None = None,
) -> Tensor:
    """The gradient of `compat_conv2d` for an input of the height and width in `output_shape`."""
    x, weight = (channels_first(each, data_format) for each in (value, filter))
    if len(output_shape) != 4 or x.shape[1] != weight.shape[0]:
        raise ArgumentError(
            f"filters {tuple(filter.shape)} cannot turn the {data_format} input "
            f"{tuple(value.shape)} into {tuple(output_shape)}"
        )
    sizes = output_shape[1:3] if is_channels_last(data_format) else output_shape[2:]
    stride, dilation = pair("strides", strides), pair("dilations", dilations)
    window = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    pads = _margins(sizes, _as_in_tensorflow(padding), window, stride, data_format)
    y = F.conv_transpose2d(x, weight, None, stride, dilation=dilation)
    cuts = []
    for size, made, step, (before, after) in zip(sizes, y.shape[2:], stride, pads, strict=True):
        if not 0 <= before + size + after - made < step:
            raise ArgumentError(
                f"a convolution of {tuple(output_shape)} with these settings "
                f"does not give {tuple(value.shape)}"
            )
        cuts.append((-before, before + size - made))
    return named(in_format(_padded(y, cuts), data_format), name)


def _as_in_tensorflow(padding: Padding) -> Padding:
    return "SAME_UPPER" if str(padding).upper() == "SAME" else padding


def max_pool2d(
    input: Tensor,
    ksize: Sizes,
    strides: Sizes,
    padding: Padding,
    data_format: str = "NCHW",
    ceil_mode: bool = False,
    name: str | None = None,
) -> Tensor:
    """Take each window's largest element. `padding` is as for `conv2d`."""
    x, window, stride, pads, native = _pooling_arguments(
        input, ksize, strides, padding, data_format
    )
    x = x if native else _padded(x, pads, -math.inf)
    y = F.max_pool2d(x, window, stride, native or 0, ceil_mode=ceil_mode)
    return named(in_format(y, data_format), name)


def avg_pool2d(
    input: Tensor,
    ksize: Sizes,
    strides: Sizes,
    padding: Padding,
    data_format: str = "NCHW",
    ceil_mode: bool = False,
    name: str | None = None,
) -> Tensor:
    """Take each window's mean. Padding does not count towards it."""
    x, window, stride, pads, native = _pooling_arguments(
        input, ksize, strides, padding, data_format
    )
    if native:
        y = F.avg_pool2d(x, window, stride, native, ceil_mode, count_include_pad=False)
    else:
        ones = torch.ones((1, 1, *x.shape[2:]), dtype=x.dtype, device=x.device)
        total, share = (
            F.avg_pool2d(_padded(each, pads), window, stride, 0, ceil_mode) for each in (x, ones)
        )
        y = total / share
    return named(in_format(y, data_format), name)


def _pooling_arguments(
    input: Tensor, ksize: Sizes, strides: Sizes, padding: Padding, data_format: str
) -> tuple[Tensor, _Pair, _Pair, _Margins, _Pair | None]:
    """Return the NCHW input, window, stride and margins, and the padding for PyTorch's kernel.

    The last is None if the kernel cannot add these margins itself.
    """
    x = channels_first(input, data_format)
    window, stride = pair("ksize", ksize), pair("strides", strides)
    pads = _margins(x.shape[2:], padding, window, stride, data_format)
    fits = all(a == b <= span // 2 for (a, b), span in zip(pads, window, strict=True))
    return x, window, stride, pads, (pads[0][0], pads[1][0]) if fits else None


def bias_add(
    value: Tensor, bias: Tensor, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Add a vector along the channels: axis 1, or the last if `data_format` ends in C."""
    if data_format is None or data_format.startswith("NC"):
        axis = checked_axis(1, value.ndim)
    elif data_format.startswith("N") and data_format.endswith("C"):
        axis = value.ndim - 1
    else:
        raise ArgumentError(f'data_format is "NC..." or "N...C", not {data_format!r}')
    if bias.shape != (value.shape[axis],):
        raise ArgumentError(
            f"a bias {tuple(bias.shape)} does not suit axis {axis} of {tuple(value.shape)}"
        )
    return named(value + bias.view(-1, *[1] * (value.ndim - axis - 1)), name)


def _activation(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def op(x: Tensor, name: str | None = None) -> Tensor:
        """Apply the activation of this name to each element."""
        return named(function(x), name)

    return op


relu, relu6, mish = map(_activation, (torch.relu, F.relu6, F.mish))
hardsigmoid, hardswish = _activation(F.hardsigmoid), _activation(F.hardswish)


def elu(x: Tensor, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """Replace negative elements by `alpha · (exp(x) - 1)`."""
    return named(F.elu(x, alpha), name)


def hardtanh(
    x: Tensor, min_val: float = -1.0, max_val: float = 1.0, name: str | None = None
) -> Tensor:
    """Limit each element to the bounds."""
    return named(F.hardtanh(x, min_val, max_val), name)


def swish(x: Tensor, beta: float = 1.0, name: str | None = None) -> Tensor:
    """Return `x · sigmoid(beta · x)`."""
    return named(x * torch.sigmoid(beta * x), name)


def leaky_relu(x: Tensor, alpha: float = 0.2, name: str | None = None) -> Tensor:
    """Multiply negative elements by `alpha`."""
    return named(F.leaky_relu(x, alpha), name)


def layer_norm(
    inputs: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    begin_norm_axis: int = 1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """Normalize the axes from `begin_norm_axis` on. `gamma` and `beta` span those of the other."""
    settings = begin_norm_axis, begin_params_axis, epsilon
    if gamma is not None and beta is not None:
        return named(raw_ops.layer_norm_affine(inputs, gamma, beta, *settings), name)
    y, shape = raw_ops.layer_norm(inputs, *settings), inputs.shape[begin_params_axis:]
    y = y if gamma is None else y * gamma.reshape(shape)
    return named(y if beta is None else y + beta.reshape(shape), name)


def batch_normalization(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    offset: Tensor | None = None,
    scale: Tensor | None = None,
    variance_epsilon: float = 1e-5,
    axis: int = 1,
    name: str | None = None,
) -> Tensor:
    """Normalize with the given statistics: vectors along `axis`, or blobs with all of x's axes."""
    axis = checked_axis(axis, x.ndim)

    def spread(given: Tensor) -> Tensor:
        if given.shape == (x.shape[axis],):
            return given.view(-1, *[1] * (x.ndim - axis - 1))
        if given.ndim != x.ndim:
            raise ArgumentError(
                f"statistics {tuple(given.shape)} do not suit axis {axis} of {tuple(x.shape)}"
            )
        return given

    y = (x - spread(mean)) * (spread(variance) + variance_epsilon).rsqrt()
    y = y if scale is None else y * spread(scale)
    return named(y if offset is None else y + spread(offset), name)


def softmax(logits: Tensor, axis: int | None = -1, name: str | None = None) -> Tensor:
    """Turn logits into probabilities along `axis`."""
    return named(logits.softmax(checked_axis(-1 if axis is None else axis, logits.ndim)), name)


def logsoftmax(logits: Tensor, axis: int | None = -1, name: str | None = None) -> Tensor:
    """Return the logarithm of `softmax`."""
    return named(logits.log_softmax(checked_axis(-1 if axis is None else axis, logits.ndim)), name)


def dropout(
    x: Tensor,
    rate: float,
    name: str | None = None,
    *,
    noise_shape: Sequence[int] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Zero elements at random, in a train function only. See `random_mask_like` for the options."""
    _require_rate(rate)
    if not (rate and is_training()):
        return named(x, name)
    if seed is None and noise_shape is None:
        return named(F.dropout(x, rate), name)
    return named(x * random_mask_like(x, rate, seed, noise_shape) / (1 - rate), name)


def random_mask_like(
    like: Tensor,
    rate: float,
    seed: int | None = None,
    noise_shape: Sequence[int] | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw an int8 mask that is 0 with probability `rate`, and constant where `noise_shape` is 1.

    Ops with the same `seed` draw the same series of masks.
    """
    _require_rate(rate)
    shape = like.shape if noise_shape is None else tuple(noise_shape)
    if len(shape) != like.ndim or any(
        size not in (1, whole) for size, whole in zip(shape, like.shape, strict=True)
    ):
        raise ArgumentError(f"noise_shape {shape} does not broadcast to {tuple(like.shape)}")
    draws = uniform_like(like[tuple(map(slice, shape))], seed)
    return named((draws >= rate).to(torch.int8).expand(like.shape), name)


def uniform_like(like: Tensor, seed: int | None) -> Tensor:
    """Draw from 0 up to 1, anew at each call. A seed starts a series of its own."""
    if seed is None:
        return torch.rand_like(like, dtype=torch.float32)
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(like.shape, generator=generator, device=like.device)


def _require_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ArgumentError(f"a dropout rate is from 0 and below 1, not {rate}")


def fused_bias_add_gelu(
    value: Tensor, bias: Tensor, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Apply `bias_add`, then GELU."""
    return named(F.gelu(bias_add(value, bias, data_format)), name)


def fused_bias_add_dropout(
    value: Tensor,
    bias: Tensor,
    data_format: str | None = None,
    rate: float = 0,
    name: str | None = None,
    *,
    noise_shape: Sequence[int] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Apply `bias_add`, then `dropout`."""
    biased = bias_add(value, bias, data_format)
    return dropout(biased, rate, name, noise_shape=noise_shape, seed=seed)


def fused_self_attention_query_mul_key_and_value(
    x: Tensor, head_size: int, alpha: float = 1, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """`alpha · q @ k.mT` and `v`, by batch and head, from `(seq, batch, heads · 3 · head_size)`."""
    scores, value = raw_ops.fused_self_attention(x, head_size, alpha)
    return named(scores, name), value


def sparse_cross_entropy(labels: Tensor, prediction: Tensor, name: str | None = None) -> Tensor:
    """Return each row's loss, for class numbers and the probabilities of the classes."""
    chosen = functional.widened(_at_labels(labels, prediction))
    return named(-chosen.clamp(min=_LEAST_PROBABILITY).log(), name)


def sparse_softmax_cross_entropy_with_logits(
    labels: Tensor, logits: Tensor, name: str | None = None
) -> Tensor:
    """Return each row's loss, for labels that are class numbers."""
    return named(-_at_labels(labels, functional.widened(logits).log_softmax(-1)), name)


# The same op serves logits that are split by class.
distributed_sparse_softmax_cross_entropy_with_logits = sparse_softmax_cross_entropy_with_logits


def _at_labels(labels: Tensor, scores: Tensor) -> Tensor:
    require_integers(labels)
    if labels.shape == (*scores.shape[:-1], 1):
        labels = labels.squeeze(-1)
    _require_shape(labels, scores.shape[:-1])
    return scores.gather(-1, labels.long().unsqueeze(-1)).squeeze(-1)


def softmax_cross_entropy_with_logits(
    labels: Tensor, logits: Tensor, name: str | None = None
) -> Tensor:
    """Return each row's loss, for labels that are probabilities."""
    _require_shape(labels, logits.shape)
    return named(-(labels * functional.widened(logits).log_softmax(-1)).sum(-1), name)


def sigmoid_cross_entropy_with_logits(
    labels: Tensor, logits: Tensor, name: str | None = None
) -> Tensor:
    """Return each element's binary cross entropy."""
    _require_shape(labels, logits.shape)
    targets = labels.to(logits.dtype)
    return named(F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), name)


def smooth_l1_loss(
    prediction: Tensor, label: Tensor, beta: float = 1.0, name: str | None = None
) -> Tensor:
    """Return each element's loss: quadratic for differences below `beta`, and linear above."""
    require_same_shape(prediction, label)
    return named(F.smooth_l1_loss(prediction, label, reduction="none", beta=beta), name)


def combined_margin_loss(
    x: Tensor, label: Tensor, m1: float = 1, m2: float = 0, m3: float = 0, name: str | None = None
) -> Tensor:
    """Return the cosines `x`, with each label's entry replaced by `cos(m1·acos(x) + m2) - m3`."""
    return named(functional.combined_margin_loss(x, label, m1, m2, m3), name)


def _require_shape(labels: Tensor, shape: torch.Size) -> None:
    if labels.shape != shape:
        raise ArgumentError(
            f"labels come first, and need shape {tuple(shape)}, not {tuple(labels.shape)}"
        )


def is_channels_last(data_format: str) -> bool:
    if str(data_format).upper() not in ("NCHW", "NHWC"):
        raise ArgumentError(f'data_format is "NCHW" or "NHWC", not {data_format!r}')
    return data_format.upper() == "NHWC"


def channels_first(x: Tensor, data_format: str) -> Tensor:
    if x.ndim != 4:
        raise ArgumentError(f"expected the 4 axes {data_format}, not {tuple(x.shape)}")
    return x.permute(0, 3, 1, 2) if is_channels_last(data_format) else x


def in_format(x: Tensor, data_format: str) -> Tensor:
    return x.permute(0, 2, 3, 1) if is_channels_last(data_format) else x


def pair(what: str, sizes: Sizes | None) -> tuple[int, int]:
    """Return a size for the height and one for the width. `what` names the argument in errors."""
    found = [1] if sizes is None else list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if len(found) not in (1, 2) or min(found) < 1:
        raise ArgumentError(f"{what} is a positive int or a pair of them, not {sizes!r}")
    return found[0], found[-1]


def _margins(
    sizes: Sequence[int], padding: Padding, window: Sequence[int], strides: _Pair, data_format: str
) -> _Margins:
    """Work out the margins for an input of this height and width."""
    if not isinstance(padding, str):
        return _listed_margins(padding, data_format)
    if (kind := padding.upper()) == "VALID":
        return [(0, 0), (0, 0)]
    if kind not in ("SAME", "SAME_LOWER", "SAME_UPPER"):
        raise ArgumentError(f'padding is "VALID", "SAME" or "SAME_UPPER", not {padding!r}')
    found = []
    for size, span, stride in zip(sizes, window, strides, strict=True):
        total = max((size - 1) // stride * stride + span - size, 0)
        before = total // 2 if kind == "SAME_UPPER" else total - total // 2
        found.append((before, total - before))
    return found


def _padded(x: Tensor, pads: _Margins, value: float = 0) -> Tensor:
    return F.pad(x, (*pads[1], *pads[0]), value=value)


def _listed_margins(padding: Sequence[Sizes], data_format: str) -> _Margins:
    listed: Sequence[Sizes] = padding if isinstance(padding, Sequence) else ()
    pairs: list[tuple[int, ...]] = [
        tuple(each) if isinstance(each, Sequence) else (each, each) for each in listed
    ]
    if len(pairs) == 4 and all(len(each) == 2 and min(each) >= 0 for each in pairs):
        outer = [pairs.pop(3 if is_channels_last(data_format) else 1), pairs.pop(0)]
        if outer == [(0, 0), (0, 0)]:
            return [(before, after) for before, after in pairs]
    raise ArgumentError(
        f"padding has an int or a pair for each axis of {data_format}, "
        f"with 0 for N and C, not {padding!r}"
    )
