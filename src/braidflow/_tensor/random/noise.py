"""Random numbers that depend only on a seed and on each element's position in the whole tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from braidflow._tensor.layout.regions import Region, Shape, indices_of, shape_of

Transform = Callable[[torch.Tensor], torch.Tensor]
"""From float64 values, uniform between 0 and 1 and never either, to the wanted distribution."""

_BLOCK = 1 << 15
# SplitMix64's constants, as signed numbers.
_STRIDE, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def noise(
    seed: int,
    shape: Shape,
    region: Region,
    transform: Transform,
    dtype: torch.dtype,
    device: torch.device,
    first: int = 0,
) -> torch.Tensor:
    """Return one region of a random tensor whose elements are numbered from `first`."""
    result = torch.empty(shape_of(region), dtype=dtype, device=device)
    if not result.numel():
        return result
    rows = torch.tensor([first], device=device)
    for axis, runs in enumerate(region[:-1]):
        rows = (rows[:, None] + indices_of(runs, device) * math.prod(shape[axis + 1 :])).flatten()
    columns = indices_of(region[-1] if region else ((0, 1),), device)
    table, height = result.view(len(rows), len(columns)), max(1, _BLOCK // len(columns))
    # In blocks, so that the 64-bit intermediates stay in cache and add nothing to the peak.
    for top in range(0, len(rows), height):
        for left in range(0, len(columns), _BLOCK):
            positions = rows[top : top + height, None] + columns[left : left + _BLOCK]
            table[top : top + height, left : left + _BLOCK] = transform(_uniform(seed, positions))
    return result


def derived_seed(seed: int, stream: int) -> int:
    """Return a seed for one of many independent streams."""
    return int(_mixed(seed, torch.tensor([stream], device="cpu"))) % 2**63


def standard_normal(uniform: torch.Tensor) -> torch.Tensor:
    return uniform.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def _uniform(seed: int, positions: torch.Tensor) -> torch.Tensor:
    return _shifted(_mixed(seed, positions), 12).double().add_(0.5).mul_(2.0**-52)


def _mixed(seed: int, positions: torch.Tensor) -> torch.Tensor:
    bits = positions.mul_(_STRIDE).add_(seed)
    bits = bits.bitwise_xor_(_shifted(bits, 30)).mul_(_FIRST)
    bits = bits.bitwise_xor_(_shifted(bits, 27)).mul_(_SECOND)
    return bits.bitwise_xor_(_shifted(bits, 31))


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    return (bits >> places).bitwise_and_((1 << (64 - places)) - 1)
