"""The modules that decode, crop, resize, flip and normalize images. `nn.image` is this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

from braidflow._base.context import active_recorder
from braidflow._base.errors import ArgumentError, ShapeError, UnsupportedError
from braidflow._base.extras import require_extra
from braidflow._eager.nn.module import Module
from braidflow._oneflow.alias.environment import wants_channels_last
from braidflow._oneflow.data import pixels
from braidflow._oneflow.data.buffers import (
    Dense,
    HostTensor,
    checked,
    numpy_dtype,
    paired,
    record,
    stacked,
    tensor_buffer,
    then,
    then_random,
)
from braidflow._oneflow.data.ofrecord import bytes_of
from braidflow._oneflow.data.readers import checked_seed, positive
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on
from braidflow._tensor.relayout import relayout
from braidflow._tensor.wrapper import layout_of

__all__ = ["Resize", "batch_align", "decode", "flip", "normalize"]

_T = TypeVar("_T")
_CHANNELS = {"BGR": 3, "RGB": 3, "GRAY": 1}
_OLD_INTERPOLATIONS = {"Linear": "bilinear", "NN": "nn", "Cubic": "bicubic"}
AREAS, RATIOS = (0.08, 1.0), (0.75, 1.333333)


def _chosen(name: str, value: _T, choices: Sequence[_T]) -> _T:
    if value not in choices:
        raise ArgumentError(f"{name} is one of {list(choices)}, not {value!r}")
    return value


def _decodable(color_space: str) -> str:
    require_extra("images", "Decoding images")
    return _chosen("color_space", color_space, [*_CHANNELS])


def window(attempts: int, areas: Sequence[float], ratios: Sequence[float]) -> pixels.Window:
    for name, pair in (("random_area", areas), ("random_aspect_ratio", ratios)):
        if len(pair) != 2 or not 0 < pair[0] <= pair[1]:
            raise ArgumentError(f"{name} is a range of two positive numbers, not {pair!r}")
    ranges = (areas[0], areas[1]), (ratios[0], ratios[1])
    return pixels.Window(positive("num_attempts", attempts), *ranges)


class OFRecordImageDecoder(Module):
    """Decodes a feature that holds a JPEG or PNG file, into uint8 `(H, W, C)` buffers."""

    def __init__(self, blob_name: str, color_space: str = "BGR") -> None:
        super().__init__()
        self.blob_name, self.color_space = blob_name, _decodable(color_space)

    def forward(self, input: HostTensor) -> HostTensor:
        encoded = then(checked(input, record, self), bytes_of, self.blob_name)
        return then(encoded, pixels.decoded, self.color_space, False)


class OFRecordImageDecoderRandomCrop(OFRecordImageDecoder):
    """Decodes images, and cuts a window of random size, shape and position from each."""

    def __init__(
        self,
        blob_name: str,
        color_space: str = "BGR",
        num_attempts: int = 10,
        random_seed: int | None = None,
        random_area: Sequence[float] = AREAS,
        random_aspect_ratio: Sequence[float] = RATIOS,
    ) -> None:
        super().__init__(blob_name, color_space)
        self._window = window(num_attempts, random_area, random_aspect_ratio)
        self._seed = checked_seed(random_seed)

    def forward(self, input: HostTensor) -> HostTensor:
        images = super().forward(input)
        return then_random(images, self, self._seed, pixels.random_crop, self._window)


class OFRecordImageGpuDecoderRandomCropResize(Module):
    """In a graph, makes uint8 RGB `(N, H, W, 3)` from random crops of encoded images.

    The CPU decodes them, so the last three arguments have no effect. The result is on the GPU, if
    there is one.
    """

    def __init__(
        self,
        target_width: int,
        target_height: int,
        num_attempts: int = 10,
        seed: int | None = 0,
        random_area: Sequence[float] = AREAS,
        random_aspect_ratio: Sequence[float] = RATIOS,
        num_workers: int = 3,
        warmup_size: int = 6400,
        max_num_pixels: int = 67108864,
    ) -> None:
        super().__init__()
        self._size = (
            positive("target_width", target_width),
            positive("target_height", target_height),
        )
        self._window = window(num_attempts, random_area, random_aspect_ratio)
        self._seed, self._color_space = checked_seed(seed), _decodable("RGB")

    def forward(self, input: HostTensor) -> torch.Tensor:
        if active_recorder() is None:
            raise UnsupportedError(
                f"{type(self).__name__} works only in a graph: use "
                "OFRecordImageDecoderRandomCrop and image.Resize"
            )
        batch = self._on_host(input)
        if not torch.cuda.is_available():
            return batch
        if (layout := layout_of(batch)) is None:
            return batch.cuda()
        return relayout(batch, Layout(Placement("cuda", layout.placement.ranks), layout.sbp))

    def _on_host(self, input: HostTensor) -> torch.Tensor:
        images = then(checked(input, tensor_buffer, self), pixels.decoded, self._color_space, False)
        crops = then_random(images, self, self._seed, pixels.random_crop, self._window)
        resized = then(crops, pixels.resized, self._size, "bilinear")
        return stacked(Dense(resized, (*self._size[::-1], 3), torch.uint8))[0]


class decode(Module):
    """Decodes buffers that hold JPEG or PNG files, into `(H, W, C)` buffers with values to 255."""

    def __init__(self, dtype: torch.dtype = torch.uint8, color_space: str = "BGR") -> None:
        super().__init__()
        self.dtype = _chosen("dtype", dtype, [torch.uint8, torch.float32])
        self.color_space = _decodable(color_space)

    def forward(self, input: HostTensor) -> HostTensor:
        images = then(checked(input, tensor_buffer, self), pixels.decoded, self.color_space, True)
        return then(images, pixels.cast, numpy_dtype(self.dtype))


class Resize(Module):
    """Resizes image buffers, and returns `(images, scale, new_size)`. Pairs are width first.

    With a fixed `target_size`, the images are one dense tensor and `new_size` is None.
    """

    def __init__(
        self,
        target_size: int | Sequence[int] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        keep_aspect_ratio: bool = False,
        resize_side: str = "shorter",
        channels: int = 3,
        dtype: torch.dtype | None = None,
        interpolation_type: str = "auto",
        name: str | None = None,
        color_space: str | None = None,
        interp_type: str | None = None,
        resize_shorter: int = 0,
        resize_x: int = 0,
        resize_y: int = 0,
    ) -> None:
        super().__init__()
        require_extra("images", "Resizing images")
        if color_space is not None:
            channels = _CHANNELS[_chosen("color_space", color_space.upper(), [*_CHANNELS])]
        if interp_type is not None:
            old = _chosen("interp_type", interp_type, [*_OLD_INTERPOLATIONS])
            interpolation_type = _OLD_INTERPOLATIONS[old]
        if resize_x or resize_y:
            target_size, keep_aspect_ratio = (resize_x, resize_y), False
        if resize_shorter:
            target_size, keep_aspect_ratio, resize_side = resize_shorter, True, "shorter"
        self.channels, self.dtype = positive("channels", channels), dtype or torch.uint8
        self._method = _chosen("interpolation_type", interpolation_type, [*pixels.INTERPOLATIONS])
        self._size: pixels.Size | pixels.SameRatio
        if keep_aspect_ratio:
            self._size = _same_ratio(target_size, min_size, max_size, resize_side)
            return
        pair = target_size if isinstance(target_size, Sequence) else [target_size] * 2
        if len(pair) != 2:
            raise ArgumentError(f"target_size is (width, height), not {target_size!r}")
        self._size = positive("target_size", pair[0]), positive("target_size", pair[1])

    def forward(
        self, input: HostTensor
    ) -> tuple[torch.Tensor | HostTensor, torch.Tensor, torch.Tensor | None]:
        size, images = self._size, checked(input, tensor_buffer, self)
        scale = Dense(then(images, pixels.scale, size), (2,), torch.float32)
        resized = then(images, pixels.resized, size, self._method)
        if isinstance(size, pixels.SameRatio):
            new_size = Dense(then(images, pixels.new_size, size), (2,), torch.int32)
            scales, sizes = stacked(scale, new_size)
            return resized, scales, sizes
        resized = then(resized, pixels.with_channels, self.channels)
        resized = then(resized, pixels.cast, numpy_dtype(self.dtype))
        batch, scales = stacked(Dense(resized, (*size[::-1], self.channels), self.dtype), scale)
        return batch, scales, None


def _same_ratio(target: object, least: int | None, most: int | None, side: str) -> pixels.SameRatio:
    size = positive("with keep_aspect_ratio, target_size", target)
    sets_shorter = _chosen("resize_side", side, ["shorter", "longer"]) == "shorter"
    if (most and most < size) if sets_shorter else (least and least > size):
        raise ArgumentError(f"target_size={size} is outside min_size={least} to max_size={most}")
    return pixels.SameRatio(sets_shorter, size, most if sets_shorter else least)


class flip(Module):
    """Flips each image by its code: 0 not at all, 1 left to right, 2 upside down, 3 both."""

    def forward(self, images: HostTensor, flip_code: torch.Tensor | int) -> HostTensor:
        images = checked(images, tensor_buffer, self)
        if isinstance(flip_code, int):
            return then(images, pixels.flipped, _chosen("flip_code", flip_code, range(4)))
        _require_one_each("flip_code", flip_code, len(images))
        return then(paired(images, flip_code), pixels.flipped_by_own_code)


def _require_one_each(name: str, codes: torch.Tensor, images: int) -> None:
    if codes.shape != (images,):
        raise ShapeError(f"{name} has shape {tuple(codes.shape)}, and there are {images} images")


class normalize(Module):
    """Makes float32 buffers `(image - mean) / std`, with one value or one for each channel."""

    def __init__(self, std: Sequence[float], mean: Sequence[float]) -> None:
        super().__init__()
        self.std, self.mean = tuple(std), tuple(mean)

    def forward(self, input: HostTensor) -> HostTensor:
        images = checked(input, tensor_buffer, self)
        return then(images, pixels.normalized, tuple(self.mean), tuple(self.std))


class batch_align(Module):
    """Makes a dense `(N, *shape)` tensor, with each image at the top left and zeros elsewhere."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, alignment: int) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(positive("a size", size) for size in shape), dtype
        if len(shape) != 3 or any(size % positive("alignment", alignment) for size in shape[:2]):
            raise ArgumentError(
                f"shape is (height, width, channels), of which the first two are multiples of "
                f"the alignment {alignment}, not {shape!r}"
            )

    def forward(self, input: HostTensor) -> torch.Tensor:
        images = then(checked(input, tensor_buffer, self), pixels.padded, self.shape)
        return stacked(Dense(images, self.shape, self.dtype))[0]


class CropMirrorNormalize(Module):
    """Crops uint8 images, mirrors those whose `mirror` is set, and gives `(x - mean) / std`.

    As in OneFlow, `ONEFLOW_ENABLE_NHWC` chooses the order of the axes, and not `output_layout`.
    """

    def __init__(
        self,
        color_space: str = "BGR",
        output_layout: str = "NCHW",
        crop_h: int = 0,
        crop_w: int = 0,
        crop_pos_y: float = 0.5,
        crop_pos_x: float = 0.5,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        _chosen("output_layout", output_layout, ["NCHW", "NHWC"])
        self.output_layout = "NHWC" if wants_channels_last() else "NCHW"
        self._channels = _CHANNELS[_chosen("color_space", color_space, [*_CHANNELS])]
        if not {len(mean), len(std)} <= {1, self._channels}:
            raise ArgumentError(f"mean and std have one value, or one for each of {color_space}")
        if min(crop_h, crop_w) < 0 or not (0 <= crop_pos_x <= 1 and 0 <= crop_pos_y <= 1):
            raise ArgumentError("a crop's sizes are not negative, and its position is from 0 to 1")
        self._size, self._position = (crop_w, crop_h), (crop_pos_x, crop_pos_y)
        self.mean, self.std, self.output_dtype = tuple(mean), tuple(std), output_dtype

    def forward(
        self, input: torch.Tensor | HostTensor, mirror: torch.Tensor | None = None
    ) -> torch.Tensor:
        if input.dtype not in (torch.uint8, tensor_buffer):
            raise UnsupportedError(f"CropMirrorNormalize takes uint8 or buffers, not {input.dtype}")
        x = self._cropped_buffers(input) if isinstance(input, HostTensor) else self._cropped(input)
        is_last = self.output_layout == "NHWC"
        # On bytes, `stack` is three times as fast as a permuted copy, and this xor as `where`.
        x = x if is_last else torch.stack(x.unbind(3), 1)
        if mirror is not None:
            _require_one_each("mirror", mirror, len(x))
            chosen = mirror.bool().view(-1, 1, 1, 1).to(torch.uint8)
            x = x.flip(2 if is_last else 3).bitwise_xor_(x).mul_(chosen).bitwise_xor_(x)
        mean, std = (_by_channel(values, x, is_last) for values in (self.mean, self.std))
        return x.float().sub_(mean).div_(std).to(self.output_dtype)

    def _cropped_buffers(self, images: HostTensor) -> torch.Tensor:
        if not all(self._size):
            raise ArgumentError("images of different sizes need both crop_h and crop_w")
        crops = then(images, pixels.crop, self._size, self._position)
        crops = then(crops, pixels.with_channels, self._channels)
        return stacked(Dense(crops, (*self._size[::-1], self._channels), torch.uint8))[0]

    def _cropped(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[3:] != (self._channels,):
            raise ShapeError(
                f"the images must be (N, H, W, {self._channels}), not {tuple(x.shape)}"
            )
        if all(self._size):
            for axis, size, position in zip((2, 1), self._size, self._position, strict=True):
                size = min(size, x.shape[axis])
                x = x.narrow(axis, pixels.offset(x.shape[axis] - size, position), size)
        return x


def _by_channel(values: Sequence[float], like: torch.Tensor, is_last: bool) -> torch.Tensor:
    found = torch.tensor(values, dtype=torch.float32, device=like.device)
    # A whole row of values lets the kernels run along it, and not pixel by pixel.
    found = found.expand(like.shape[2:]).contiguous() if is_last else found.view(-1, 1, 1)
    return relayout(found, broadcast_on(at.placement)) if (at := layout_of(like)) else found
