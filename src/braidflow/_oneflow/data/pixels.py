"""What the image modules do to one `(H, W, C)` array. OpenCV decodes and resizes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from braidflow._tensor.layout.regions import Shape

Size = tuple[int, int]
"""A width and a height."""
INTERPOLATIONS = {
    "nearest_neighbor": "INTER_NEAREST",
    "nn": "INTER_NEAREST",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
    "area": "INTER_AREA",
    "auto": None,
}


def decoded(content: np.ndarray, color_space: str, obeys_exif: bool) -> np.ndarray:
    import cv2

    flags = {"BGR": cv2.IMREAD_COLOR, "RGB": cv2.IMREAD_COLOR_RGB, "GRAY": cv2.IMREAD_GRAYSCALE}
    if content.itemsize != 1:
        raise ValueError(f"an encoded image is bytes, not {content.dtype}")
    flag = flags[color_space] | (0 if obeys_exif else cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        image = cv2.imdecode(content.ravel().view(np.uint8), flag)
    except cv2.error:  # It is empty, or claims more pixels than OpenCV allows.
        image = None
    if image is None:
        raise ValueError(f"these {content.size} bytes are no image, or a damaged or truncated one")
    return np.atleast_3d(image)


def size_of(image: np.ndarray) -> Size:
    if image.ndim != 3 or not image.size:
        raise ValueError(f"an image has the shape (height, width, channels), not {image.shape}")
    return image.shape[1], image.shape[0]


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    if image.shape[2:] != (channels,):
        raise ValueError(f"the image has shape {image.shape}, and should have {channels} channels")
    return image


def cast(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == np.uint8 and image.dtype.kind == "f":
        image = np.clip(np.rint(image), 0, 255)
    return image.astype(dtype, copy=False)


class Window(NamedTuple):
    """The ranges from which a random crop is drawn."""

    attempts: int
    areas: tuple[float, float]
    ratios: tuple[float, float]
    """Of width to height."""

    def size_in(self, width: int, height: int, rng: np.random.Generator) -> Size:
        (least, most), (low, high) = self.areas, self.ratios
        for _ in range(self.attempts):
            area = width * height * (least + (most - least) * rng.random())
            ratio = low * (high / low) ** rng.random()
            w, h = (max(1, round(math.sqrt(area * factor))) for factor in (ratio, 1 / ratio))
            if w <= width and h <= height and low <= w / h <= high:
                return w, h
        w, h = min(width, int(height * high)) or 1, min(height, int(width / low)) or 1
        shrunk = min(1, math.sqrt(most * width * height / (w * h)))
        return max(1, int(w * shrunk)), max(1, int(h * shrunk))


def random_crop(image: np.ndarray, window: Window, rng: np.random.Generator) -> np.ndarray:
    width, height = size_of(image)
    w, h = window.size_in(width, height, rng)
    left, top = int(rng.random() * (width - w + 1)), int(rng.random() * (height - h + 1))
    return image[top : top + h, left : left + w]


def offset(room: int, position: float) -> int:
    """Return where a crop starts. OneFlow multiplies in float32, which can change the floor."""
    return int(np.float32(room) * np.float32(position))


def crop(image: np.ndarray, size: Size, position: tuple[float, float]) -> np.ndarray:
    (width, height), (w, h) = size_of(image), size
    if image.dtype != np.uint8 or w > width or h > height:
        raise ValueError(
            f"the crop takes {h} rows and {w} columns of uint8, and the image is {image.dtype} "
            f"of shape {image.shape}"
        )
    left, top = offset(width - w, position[0]), offset(height - h, position[1])
    return image[top : top + h, left : left + w]


class SameRatio(NamedTuple):
    """A size with the image's ratio: one side is `target`, unless the other passes `limit`."""

    sets_shorter: bool
    target: int
    limit: int | None


def new_size(image: np.ndarray, wanted: Size | SameRatio) -> Size:
    width, height = size_of(image)
    if not isinstance(wanted, SameRatio):
        return wanted
    named, other = sorted((width, height), reverse=not wanted.sets_shorter)
    sides, limit = (wanted.target, round(wanted.target * other / named)), wanted.limit
    if limit and (sides[1] > limit if wanted.sets_shorter else sides[1] < limit):
        sides = (round(limit * named / other), limit)
    shorter, longer = sorted(max(1, side) for side in sides)
    return (shorter, longer) if width < height else (longer, shorter)


def scale(image: np.ndarray, wanted: Size | SameRatio) -> np.ndarray:
    return np.divide(new_size(image, wanted), size_of(image))


def resized(image: np.ndarray, wanted: Size | SameRatio, interpolation: str) -> np.ndarray:
    import cv2

    width, height = new_size(image, wanted)
    shrinks = width * height < math.prod(size_of(image))
    method = INTERPOLATIONS[interpolation] or ("INTER_AREA" if shrinks else "INTER_LINEAR")
    try:
        return np.atleast_3d(cv2.resize(image, (width, height), interpolation=getattr(cv2, method)))
    except cv2.error:
        raise ValueError(f"cannot resize {image.dtype} of shape {image.shape}") from None


def flipped_by_own_code(pair: tuple[np.ndarray, int]) -> np.ndarray:
    return flipped(*pair)


def flipped(image: np.ndarray, code: int) -> np.ndarray:
    size_of(image)
    if code not in range(4):
        raise ValueError(f"a flip code is 0, 1, 2 or 3, not {code}")
    return image[:: -1 if int(code) & 2 else 1, :: -1 if int(code) & 1 else 1]


def normalized(image: np.ndarray, mean: tuple[float, ...], std: tuple[float, ...]) -> np.ndarray:
    if (channels := max(len(mean), len(std))) > 1:
        with_channels(image, channels)
    return (image.astype(np.float32) - np.array(mean, np.float32)) / np.array(std, np.float32)


def padded(image: np.ndarray, shape: Shape) -> np.ndarray:
    width, height = size_of(with_channels(image, shape[2]))
    if height > shape[0] or width > shape[1]:
        raise ValueError(f"an image of shape {image.shape} does not fit in {shape}")
    return np.pad(image, ((0, shape[0] - height), (0, shape[1] - width), (0, 0)))
