"""`flow.image`: the image modules, as the ops of a global function."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braidflow._oneflow.data import images as modules
from braidflow._oneflow.data import pixels
from braidflow._oneflow.data.buffers import HostTensor, checked, tensor_buffer, then_random
from braidflow._oneflow.data.readers import checked_seed
from braidflow._oneflow.global_function.body import body, named

__all__ = [
    "CropMirrorNormalize", "Resize", "batch_align", "crop_mirror_normalize", "decode", "flip",
    "normalize", "random_crop", "resize", "target_resize",
]  # fmt: skip


def placed(dense: torch.Tensor, name: str | None) -> torch.Tensor:
    """Return what was decoded on the CPU as a blob on the function's device."""
    current = body("a decoder")
    return named(dense if current.is_global else dense.to(current.device), name)


def decode(
    images_bytes_buffer: HostTensor,
    dtype: torch.dtype = torch.uint8,
    color_space: str = "BGR",
    name: str | None = None,
) -> HostTensor:
    """As `nn.image.decode`."""
    return modules.decode(dtype, color_space)(images_bytes_buffer)


def resize(
    image: HostTensor,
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
) -> object:
    """As `nn.image.Resize`, but with any argument after `name`, only the images are returned."""
    sizes = target_size, min_size, max_size, keep_aspect_ratio, resize_side
    old = color_space, interp_type, resize_shorter, resize_x, resize_y
    found, scale, size = modules.Resize(*sizes, channels, dtype, interpolation_type, name, *old)(
        image
    )
    found = found if isinstance(found, HostTensor) else placed(found, name)
    if any(old):
        return found
    return found, placed(scale, None), None if size is None else placed(size, None)


def target_resize(
    images: HostTensor,
    target_size: int,
    min_size: int | None = None,
    max_size: int | None = None,
    resize_side: str = "shorter",
    interpolation_type: str = "auto",
    name: str | None = None,
) -> tuple[HostTensor, torch.Tensor, torch.Tensor]:
    """Resize without changing the ratio of the sides, and return `(images, new_size, scale)`."""
    sizes = target_size, min_size, max_size, True, resize_side
    found, scale, size = modules.Resize(*sizes, interpolation_type=interpolation_type)(images)
    return found, placed(size, None), placed(scale, None)


def crop_mirror_normalize(
    input_blob: torch.Tensor | HostTensor,
    mirror_blob: torch.Tensor | None = None,
    color_space: str = "BGR",
    output_layout: str = "NCHW",
    crop_h: int = 0,
    crop_w: int = 0,
    crop_pos_y: float = 0.5,
    crop_pos_x: float = 0.5,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    output_dtype: torch.dtype = torch.float32,
    name: str | None = None,
) -> torch.Tensor:
    """As `nn.CropMirrorNormalize`, but `output_layout` is obeyed."""
    crop = crop_h, crop_w, crop_pos_y, crop_pos_x
    module = modules.CropMirrorNormalize(color_space, output_layout, *crop, mean, std, output_dtype)
    module.output_layout = output_layout
    return placed(module(input_blob, mirror_blob), name)


def random_crop(
    input_blob: HostTensor,
    num_attempts: int = 10,
    seed: int | None = None,
    random_area: Sequence[float] | None = None,
    random_aspect_ratio: Sequence[float] | None = None,
    name: str | None = None,
) -> HostTensor:
    """Cut a window of random size, shape and position from each decoded image."""
    ranges = random_area or modules.AREAS, random_aspect_ratio or modules.RATIOS
    images, window = (
        checked(input_blob, tensor_buffer, "random_crop"),
        modules.window(num_attempts, *ranges),
    )
    return then_random(images, object(), checked_seed(seed), pixels.random_crop, window)


def flip(image: HostTensor, flip_code: torch.Tensor | int, name: str | None = None) -> HostTensor:
    """As `nn.image.flip`."""
    return modules.flip()(image, flip_code)


def normalize(
    image: HostTensor, std: Sequence[float], mean: Sequence[float], name: str | None = None
) -> HostTensor:
    """As `nn.image.normalize`."""
    return modules.normalize(std, mean)(image)


def batch_align(
    images: HostTensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    alignment: int,
    name: str | None = None,
) -> torch.Tensor:
    """As `nn.image.batch_align`."""
    return placed(modules.batch_align(shape, dtype, alignment)(images), name)


Resize, CropMirrorNormalize = resize, crop_mirror_normalize
