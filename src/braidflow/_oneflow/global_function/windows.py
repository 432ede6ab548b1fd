"""The arguments that convolution and pooling share: formats, sizes and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError

Sizes = int | Sequence[int]
Margins = list[tuple[int, int]]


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
    found = [1] if sizes is None else list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if len(found) not in (1, 2) or min(found) < 1:
        raise ArgumentError(f"{what} is a positive int or a pair of them, not {sizes!r}")
    return found[0], found[-1]


def margins(
    x: Tensor, padding: Any, spans: Sequence[int], strides: Sequence[int], data_format: str
) -> Margins:
    """Return the cells before and after the height and the width of `x`, which is NCHW."""
    if not isinstance(padding, str):
        return _listed_margins(padding, data_format)
    if (kind := padding.upper()) == "VALID":
        return [(0, 0), (0, 0)]
    if kind not in ("SAME", "SAME_LOWER", "SAME_UPPER"):
        raise ArgumentError(f'padding is "VALID", "SAME" or "SAME_UPPER", not {padding!r}')
    found = []
    for size, span, stride in zip(x.shape[2:], spans, strides, strict=True):
        total = max((size - 1) // stride * stride + span - size, 0)
        before = total // 2 if kind == "SAME_UPPER" else total - total // 2
        found.append((before, total - before))
    return found


def padded(x: Tensor, cells: Margins, value: float = 0) -> Tensor:
    return F.pad(x, (*cells[1], *cells[0]), value=value)


def _listed_margins(padding: Any, data_format: str) -> Margins:
    listed = padding if isinstance(padding, Sequence) else ()
    pairs: list[Any] = [
        tuple(each) if isinstance(each, Sequence) else (each,) * 2 for each in listed
    ]
    if len(pairs) == 4 and all(len(each) == 2 and min(each) >= 0 for each in pairs):
        outer = [pairs.pop(3 if is_channels_last(data_format) else 1), pairs.pop(0)]
        if outer == [(0, 0), (0, 0)]:
            return pairs
    raise ArgumentError(
        f"padding has an int or a pair for each axis of {data_format}, "
        f"with 0 for N and C, not {padding!r}"
    )
