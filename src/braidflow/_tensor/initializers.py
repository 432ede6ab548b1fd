"""Xavier and Kaiming initializers, for weights with their input channels second or last."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.nn.init import calculate_gain

from braidflow._base.errors import ArgumentError

__all__ = ["kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"]


def xavier_uniform_(
    tensor: torch.Tensor,
    gain: float = 1.0,
    generator: torch.Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> torch.Tensor:
    """Fill uniformly, with variance `2·gain² / (fan_in + fan_out)`."""
    return _fill_uniform(tensor, _xavier_std(tensor, gain, data_format), generator)


def xavier_normal_(
    tensor: torch.Tensor,
    gain: float = 1.0,
    generator: torch.Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> torch.Tensor:
    """Fill normally, with variance `2·gain² / (fan_in + fan_out)`."""
    return _fill_normal(tensor, _xavier_std(tensor, gain, data_format), generator)


def kaiming_uniform_(
    tensor: torch.Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: torch.Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> torch.Tensor:
    """Fill uniformly, with variance `gain² / fan`."""
    std = _kaiming_std(tensor, a, mode, nonlinearity, data_format)
    return _fill_uniform(tensor, std, generator)


def kaiming_normal_(
    tensor: torch.Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: torch.Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> torch.Tensor:
    """Fill normally, with variance `gain² / fan`."""
    std = _kaiming_std(tensor, a, mode, nonlinearity, data_format)
    return _fill_normal(tensor, std, generator)


def fans(shape: Sequence[int], data_format: str) -> dict[str, int]:
    """Return the `fan_in` and `fan_out` of a weight."""
    if len(shape) < 2:
        raise ArgumentError(f"fans need a tensor of two or more dimensions, not {tuple(shape)}")
    if data_format.startswith("NC"):
        window = shape[2:]
    elif data_format.startswith("N") and data_format.endswith("C"):
        window = shape[1:-1]
    else:
        raise ArgumentError(f"data_format must be 'NCHW' or 'NHWC', not {data_format!r}")
    # A fan of zero means an empty tensor, where any spread will do.
    return {"fan_in": math.prod(shape[1:]) or 1, "fan_out": shape[0] * math.prod(window) or 1}


def fan(shape: Sequence[int], mode: str, data_format: str) -> int:
    if (count := fans(shape, data_format).get(mode.lower())) is None:
        raise ArgumentError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return count


def format_in_force(given: str) -> str:
    """Return the format that an initializer assumes. `import oneflow` replaces this function."""
    return given


def _xavier_std(tensor: torch.Tensor, gain: float, data_format: str) -> float:
    return gain * math.sqrt(2 / sum(fans(tensor.shape, format_in_force(data_format)).values()))


def _kaiming_std(
    tensor: torch.Tensor, slope: float, mode: str, nonlinearity: str, data_format: str
) -> float:
    count = fan(tensor.shape, mode, format_in_force(data_format))
    return calculate_gain(nonlinearity, slope) / math.sqrt(count)  # type: ignore[arg-type]


def _fill_uniform(
    tensor: torch.Tensor, std: float, generator: torch.Generator | None
) -> torch.Tensor:
    bound = math.sqrt(3) * std
    return torch.nn.init.uniform_(tensor, -bound, bound, generator)


def _fill_normal(
    tensor: torch.Tensor, std: float, generator: torch.Generator | None
) -> torch.Tensor:
    return torch.nn.init.normal_(tensor, 0.0, std, generator)
