"""Neural network functions that PyTorch lacks, or whose arguments differ from PyTorch's.

OneFlow's losses have no `size_average` or `reduce`, and take int32 class labels. Region pooling
and deformable convolution have torchvision's arguments and results.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError, ShapeError
from braidflow._tensor.initializers import fan

__all__ = [
    "avg_pool2d", "avg_pool3d", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "combined_margin_loss", "conv1d", "conv2d", "conv3d", "cosine_embedding_loss", "cross_entropy",
    "ctc_greedy_decoder", "deform_conv2d", "dropout", "dropout1d", "dropout2d", "dropout3d",
    "hardshrink", "hinge_embedding_loss", "kl_div", "l1_loss", "margin_ranking_loss", "max_pool1d",
    "max_pool2d", "max_pool3d", "mse_loss", "multi_margin_loss", "multilabel_margin_loss",
    "multilabel_soft_margin_loss", "nll_loss", "one_hot", "pixel_shuffle", "poisson_nll_loss",
    "quick_gelu", "smooth_l1_loss", "soft_margin_loss", "softshrink", "softsign",
    "sparse_softmax_cross_entropy", "square_relu", "triplet_margin_loss",
]  # fmt: skip

_LEGACY_ARGUMENTS = ("size_average", "reduce")

Sizes = int | Sequence[int]
"""One number for all spatial dimensions, or one for each."""
_R = TypeVar("_R")


def ctc_greedy_decoder(
    log_probs: Tensor, input_lengths: Tensor, merge_repeated: bool = True
) -> tuple[Tensor, Tensor]:
    """Decode `(T, N, C)` scores by the best class of each step. The last class is the blank.

    Returns the labels, `(N, T)` and padded with zeros, and the negated sums of their steps' scores.
    """
    if log_probs.ndim != 3 or input_lengths.shape != log_probs.shape[1:2]:
        raise ShapeError(
            "ctc_greedy_decoder takes log_probs of shape (T, N, C) and N lengths, "
            f"not {tuple(log_probs.shape)} and {tuple(input_lengths.shape)}"
        )
    steps, _, classes = log_probs.shape
    is_lazy = getattr(input_lengths, "is_lazy", False)
    if not is_lazy and (input_lengths.clamp(0, steps) != input_lengths).any():
        raise ArgumentError(f"input_lengths are from 0 to {steps}, not {input_lengths.tolist()}")
    scores, labels = log_probs.detach().transpose(0, 1).max(2)
    counts = torch.ones_like(labels).cumsum(1)
    inside = counts <= input_lengths.unsqueeze(1)
    dropped = ~inside | (labels == classes - 1)
    if merge_repeated:
        dropped = dropped | ((labels == labels.roll(1, 1)) & (counts > 1))
    kept_first = dropped.to(torch.int8).argsort(dim=1, stable=True)
    costs = -scores.masked_fill(~inside, 0).sum(1, keepdim=True)
    return labels.masked_fill(dropped, 0).gather(1, kept_first), costs


def quick_gelu(x: Tensor) -> Tensor:
    """`x · sigmoid(1.702 x)`."""
    return x * torch.sigmoid(1.702 * x)


def square_relu(x: Tensor) -> Tensor:
    """`relu(x)²`."""
    return torch.relu(x).square()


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


def _is_last(data_format: str) -> bool:
    """Whether the channels are the last axis."""
    if data_format not in ("channels_first", "channels_last"):
        raise ArgumentError(f"expected 'channels_first' or 'channels_last', not {data_format!r}")
    return data_format == "channels_last"


def _convolution(builtin: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        channel_pos: str = "channels_first",
    ) -> Tensor:
        """Convolution. With `"channels_last"`, the weight has its input channels last too."""
        rest = (bias, stride, padding, dilation, groups)
        if not _is_last(channel_pos):
            return builtin(input, weight, *rest)
        channels = 1 - weight.ndim  # From the end, since the input may have no batch axis.
        return builtin(input.movedim(-1, channels), weight.movedim(-1, 1), *rest).movedim(
            channels, -1
        )

    function.__name__ = function.__qualname__ = builtin.__name__
    return function


def _avg_pool(builtin: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = 0,
        data_format: str = "channels_first",
    ) -> Tensor:
        """Average pooling; a `divisor_override` of 0 means none."""
        stride = kernel_size if stride is None else stride
        divisor = divisor_override or None
        window = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor)
        if _is_last(data_format):
            return builtin(input.movedim(-1, 1), *window).movedim(1, -1)
        return builtin(input, *window)

    function.__name__ = function.__qualname__ = builtin.__name__
    return function


def _max_pool(builtin: Callable[..., Tensor]) -> Callable[..., Tensor | tuple[Tensor, ...]]:
    def function(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        data_format: str = "channels_first",
    ) -> Tensor | tuple[Tensor, ...]:
        """Max pooling; `return_indices` comes before `ceil_mode`, as it does in the layers."""
        window = (kernel_size, stride, padding, dilation, ceil_mode)
        if not _is_last(data_format):
            return builtin(input, *window, return_indices=return_indices)
        pooled = builtin(input.movedim(-1, 1), *window, return_indices=return_indices)
        if return_indices:
            return tuple(part.movedim(1, -1) for part in pooled)
        return pooled.movedim(1, -1)

    function.__name__ = function.__qualname__ = builtin.__name__
    return function


dropout1d, dropout2d, dropout3d = map(_channel_dropout, (1, 2, 3))
conv1d, conv2d, conv3d = map(_convolution, (F.conv1d, F.conv2d, F.conv3d))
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


def without_legacy_arguments(function: Callable[..., _R]) -> Callable[..., _R]:
    """Drop `size_average` and `reduce` from a signature, so that later arguments move up."""
    signature = inspect.signature(function)
    kept = [p for name, p in signature.parameters.items() if name not in _LEGACY_ARGUMENTS]
    unmoved = list(signature.parameters).index("size_average")
    signature = signature.replace(parameters=kept)

    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def shifted(*args: object, **kwargs: object) -> _R:
        if len(args) <= unmoved and kwargs.keys().isdisjoint(_LEGACY_ARGUMENTS):
            return function(*args, **kwargs)
        return function(**signature.bind(*args, **kwargs).arguments)

    shifted.__signature__ = signature  # type: ignore[attr-defined]
    return shifted


def class_labels(target: Tensor) -> Tensor:
    """Widen int32 labels, which PyTorch's kernels refuse. Probabilities pass unchanged."""
    return target.long() if target.dtype == torch.int32 else target


def _on_class_labels(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    shifted = without_legacy_arguments(loss)

    @functools.wraps(shifted)
    def widened(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
        return shifted(input, class_labels(target), *args, **kwargs)

    return widened


def _on_label_columns(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Also take class labels of shape `(n, 1)`. Unreduced losses then have that shape."""

    @functools.wraps(loss)
    def flattened(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
        if target.shape[1:] != (1,) or input.ndim != 2 or target.is_floating_point():
            return loss(input, target, *args, **kwargs)
        result = loss(input, target.squeeze(1), *args, **kwargs)
        return result.unsqueeze(1) if result.ndim else result

    return flattened


cross_entropy = _on_label_columns(_on_class_labels(F.cross_entropy))
nll_loss = _on_class_labels(F.nll_loss)
multi_margin_loss = _on_class_labels(F.multi_margin_loss)
multilabel_margin_loss = _on_class_labels(F.multilabel_margin_loss)

binary_cross_entropy = without_legacy_arguments(F.binary_cross_entropy)
binary_cross_entropy_with_logits = without_legacy_arguments(F.binary_cross_entropy_with_logits)
cosine_embedding_loss = without_legacy_arguments(F.cosine_embedding_loss)
hinge_embedding_loss = without_legacy_arguments(F.hinge_embedding_loss)
l1_loss = without_legacy_arguments(F.l1_loss)
margin_ranking_loss = without_legacy_arguments(F.margin_ranking_loss)
mse_loss = without_legacy_arguments(F.mse_loss)
multilabel_soft_margin_loss = without_legacy_arguments(F.multilabel_soft_margin_loss)
poisson_nll_loss = without_legacy_arguments(F.poisson_nll_loss)
soft_margin_loss = without_legacy_arguments(F.soft_margin_loss)
triplet_margin_loss = without_legacy_arguments(F.triplet_margin_loss)


def smooth_l1_loss(
    input: Tensor, target: Tensor, beta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """As in PyTorch, with `beta` before `reduction`."""
    return F.smooth_l1_loss(input, target, reduction=reduction, beta=beta)


def kl_div(
    input: Tensor, target: Tensor, log_target: bool = False, reduction: str = "mean"
) -> Tensor:
    """As in PyTorch, with `log_target` before `reduction`."""
    return F.kl_div(input, target, reduction=reduction, log_target=log_target)


def sparse_softmax_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """The cross entropy of each row, with the classes in the last dimension of `logits`."""
    return -at_labels(torch.log_softmax(widened(logits), -1), labels)


def widened(x: Tensor) -> Tensor:
    """`x`, in float32 under autocast, as PyTorch's losses take it.

    The gradient of a float16 loss is the loss scale, whose usual start, 65536, overflows.
    """
    return x.float() if autocast_device(x) else x


def autocast_device(x: Tensor) -> str | None:
    """The kind of device whose autocast is on and would apply to `x`, if any."""
    device = "cuda" if x.is_cuda else "cpu"
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return device if eligible and torch.is_autocast_enabled(device) else None


def at_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Each row's score for its label."""
    if labels.shape != scores.shape[:-1] and labels.shape != (*scores.shape[:-1], 1):
        raise ShapeError(
            f"scores of shape {tuple(scores.shape)} need labels of shape "
            f"{tuple(scores.shape[:-1])}, not {tuple(labels.shape)}"
        )
    return scores.gather(-1, class_labels(labels).reshape(*scores.shape[:-1], 1)).squeeze(-1)


def combined_margin_loss(
    x: Tensor, label: Tensor, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0
) -> Tensor:
    """The cosines `x`, with each label's entry replaced by `cos(m1·acos(x) + m2) - m3`."""
    cosine = at_labels(x, label).unsqueeze(-1)
    if (m1, m2) != (1, 0):  # Skipping the identity avoids the infinite slope of acos at ±1.
        cosine = torch.cos(m1 * torch.acos(cosine) + m2)
    return x.scatter(-1, class_labels(label).reshape(cosine.shape), cosine - m3)


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Average bilinear samples over a grid of bins in each box.

    `boxes` has rows of `(image, x1, y1, x2, y2)`, or is one tensor of corners for each image.
    Without a positive `sampling_ratio` the boxes' sizes set the number of samples, so their
    values are read.
    """
    if not isinstance(boxes, Tensor):
        boxes = torch.cat([F.pad(own, (1, 0), value=image) for image, own in enumerate(boxes)])
    if input.ndim != 4 or boxes.ndim != 2 or boxes.shape[1] != 5:
        raise ShapeError(
            "roi_align takes an input of shape (n, c, h, w) and boxes of shape (k, 5), "
            f"not {tuple(input.shape)} and {tuple(boxes.shape)}"
        )
    boxes = boxes.detach()
    corners = boxes[:, 1:] * spatial_scale - (0.5 if aligned else 0.0)
    extents = corners[:, 2:] - corners[:, :2]
    if not aligned:
        extents = extents.clamp(min=1)
    bins_down, bins_across = _pair(output_size)
    rows = _taps(corners[:, 1], extents[:, 1], bins_down, sampling_ratio, input.shape[2])
    columns = _taps(corners[:, 0], extents[:, 0], bins_across, sampling_ratio, input.shape[3])

    image = boxes[:, 0].long()[:, None, None]
    pixels = input.permute(0, 2, 3, 1)
    pooled = input.new_zeros((len(boxes), bins_down, bins_across, input.shape[1]))
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        weight = (row_weight[:, :, None] * column_weight[:, None, :]).to(input.dtype)
        pooled = pooled + pixels[image, row[:, :, None], column[:, None, :]] * weight[..., None]
    return pooled.permute(0, 3, 1, 2).contiguous()


def _taps(
    start: Tensor, extent: Tensor, bins: int, sampling_ratio: int, size: int
) -> list[tuple[Tensor, Tensor]]:
    """The pixels that the bins read along one axis, as `(index, weight)` of shape (boxes, bins)."""
    bin_size = (extent / bins)[:, None]
    if sampling_ratio > 0:
        samples, most = torch.full_like(bin_size, sampling_ratio), sampling_ratio
    else:
        samples = bin_size.ceil()
        most = int(samples.max()) if len(samples) else 0
    divisor = samples.clamp(min=1)
    bin_start = start[:, None] + _range_like(bin_size, bins) * bin_size
    taps = []
    for sample in range(most):
        position = bin_start + (sample + 0.5) * bin_size / divisor
        share = ((sample < samples) & (position >= -1) & (position <= size)) / divisor
        position = position.clamp(0, size - 1)
        below, fraction = position.long(), position.frac()
        taps.append((below, share * (1 - fraction)))
        taps.append(((below + 1).clamp(max=size - 1), share * fraction))
    return taps


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are moved by `offset`, in `(dy, dx)` pairs, and scaled by `mask`."""
    batch, channels, *image = input.shape
    kernel = weight.shape[2:]
    taps = kernel.numel()
    steps = zip(image, kernel, _pair(stride), _pair(padding), _pair(dilation), strict=True)
    rows, columns = (_tap_positions(offset, *along_axis) for along_axis in steps)
    out = (rows.shape[1], columns.shape[1])
    groups, spare = divmod(offset.shape[1], 2 * taps)
    if spare or not groups or channels % groups or offset.shape[2:] != out or len(offset) != batch:
        raise ShapeError(
            f"offset must have shape ({batch}, groups x {2 * taps}, {out[0]}, {out[1]}), where "
            f"groups divides the {channels} input channels, not {tuple(offset.shape)}"
        )
    if channels % weight.shape[1]:
        raise ShapeError(f"a weight of shape {tuple(weight.shape)} cannot read {channels} channels")

    dy, dx = offset.reshape(batch * groups, *kernel, 2, *out).unbind(3)
    y, x = dy + rows[:, None, :, None], dx + columns[None, :, None, :]
    grid = torch.stack([(2 * x + 1) / image[1] - 1, (2 * y + 1) / image[0] - 1], -1)
    samples = F.grid_sample(
        input.reshape(batch * groups, channels // groups, *image),
        grid.reshape(batch * groups, taps * out[0], out[1], 2),
        align_corners=False,
    ).reshape(batch, groups, channels // groups, taps, *out)
    if mask is not None:
        samples = samples * mask.reshape(batch, groups, 1, taps, *out)
    # With each tap as a channel, what remains is a 1 x 1 convolution.
    return F.conv2d(
        samples.reshape(batch, channels * taps, *out),
        weight.reshape(len(weight), -1, 1, 1),
        bias,
        groups=channels // weight.shape[1],
    )


def _tap_positions(
    like: Tensor, size: int, kernel: int, stride: int, padding: int, dilation: int
) -> Tensor:
    """Where a plain convolution reads along one axis, with shape (kernel, output positions)."""
    outputs = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    first = _range_like(like, outputs) * stride - padding
    return _range_like(like, kernel)[:, None] * dilation + first


def _range_like(like: Tensor, length: int) -> Tensor:
    # Made from `like`, so that it is global or lazy when that is.
    return like.new_ones((length,)).cumsum(0) - 1


def _pair(value: Sizes) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else value


def fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    return fan_for_mode(tensor, "fan_in"), fan_for_mode(tensor, "fan_out")


def fan_for_mode(tensor: Tensor, mode: str) -> int:
    """A weight's `"fan_in"` or `"fan_out"`, as the Kaiming initializers count it."""
    return fan(tensor.shape, mode, "NCHW")
