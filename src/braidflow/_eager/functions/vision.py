"""Region pooling and deformable convolution, with torchvision's arguments and results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ShapeError

__all__ = ["deform_conv2d", "roi_align"]

_Pair = int | Sequence[int]


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: _Pair,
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
    """The pixels that each bin reads along one axis: `(index, weight)`, both boxes by bins."""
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
    stride: _Pair = 1,
    padding: _Pair = 0,
    dilation: _Pair = 1,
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
    """Where an undeformed convolution reads along one axis: kernel taps by output positions."""
    outputs = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    first = _range_like(like, outputs) * stride - padding
    return _range_like(like, kernel)[:, None] * dilation + first


def _range_like(like: Tensor, length: int) -> Tensor:
    # Made from `like`, so that it is global or lazy when that is.
    return like.new_ones((length,)).cumsum(0) - 1


def _pair(value: _Pair) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else value
