"""Forms of PyTorch's functions that keep sizes free, where its C++ code would ask for numbers."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from braidflow._base import torch_internals

aten = torch.ops.aten
_RECURRENT = torch.lstm, torch.gru, torch.lstm_cell, torch.gru_cell
_UPSAMPLING = {
    **{("nearest", n): getattr(aten, f"upsample_nearest{n}d") for n in (1, 2, 3)},
    **{("nearest-exact", n): getattr(aten, f"_upsample_nearest_exact{n}d") for n in (1, 2, 3)},
    ("linear", 1): aten.upsample_linear1d,
    ("bilinear", 2): aten.upsample_bilinear2d,
    ("bicubic", 2): aten.upsample_bicubic2d,
    ("trilinear", 3): aten.upsample_trilinear3d,
}


class FreeForms(TorchFunctionMode):
    """Recordings on numbers use them too, so that they have the same ops."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RECURRENT:
            with torch_internals.python_kernels():
                return func(*args, **kwargs)
        if func is F.interpolate and (result := _upsampled(*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def _upsampled(
    x: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    **options: object,
) -> torch.Tensor | None:
    """Call the kernel that `interpolate` would, or return None to leave the call to that."""
    dims, is_nearest = x.ndim - 2, mode.startswith("nearest")
    if (mode, dims) not in _UPSAMPLING or (size is None) == (scale_factor is None):
        return None
    given = scale_factor if size is None else size
    given = list(given) if isinstance(given, (list, tuple)) else [given] * dims
    is_plain = all(isinstance(n, (int, float) if size is None else int) for n in given)
    has_options = any(options.values()) or (is_nearest and align_corners is not None)
    if has_options or not is_plain or len(given) != dims:
        return None
    scales = []
    if size is None:
        scales = list(map(float, given))
        given = [
            n * int(scale) if scale.is_integer() else math.floor(n * scale)
            for n, scale in zip(x.shape[2:], scales, strict=True)
        ]
    corners = [] if is_nearest else [bool(align_corners)]
    return _UPSAMPLING[mode, dims].default(x, given, *corners, *scales)
