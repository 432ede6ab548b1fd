"""The factories whose values depend on position, written so that each rank makes its shard.

Each takes one vector of positions for each axis of its result, then the factory's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _arange(
    axes: Sequence[Tensor], dtype: torch.dtype, /, *args: Any, step: Any = 1, **named: Any
) -> Tensor:
    start = args[0] if len(args) > 1 or (args and "end" in named) else named.get("start", 0)
    step = args[2] if len(args) > 2 else step
    if dtype.is_floating_point:
        return axes[0].double() * float(step) + float(start)
    return axes[0] * int(step) + int(start)


def _linspace(
    axes: Sequence[Tensor], dtype: torch.dtype, /, start: Any, end: Any, steps: int, **_: Any
) -> Tensor:
    number: Any = complex if dtype.is_complex else float if dtype.is_floating_point else int
    start, end = number(start), number(end)
    step = (end - start) / max(steps - 1, 1)
    index = axes[0].double()
    # Each half counts from its own end, so that both ends are exact.
    return torch.where(
        index < max(steps // 2, 1), index * step + start, end - (steps - 1 - index) * step
    )


def _logspace(
    axes: Sequence[Tensor],
    dtype: torch.dtype,
    /,
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    **_: Any,
) -> Tensor:
    wide = torch.promote_types(dtype, torch.float64)
    return torch.pow(base, _linspace(axes, wide, start, end, steps))


def _eye(axes: Sequence[Tensor], dtype: torch.dtype, /, *args: Any, **_: Any) -> Tensor:
    return axes[0].unsqueeze(1) == axes[1].unsqueeze(0)


SEQUENCES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    torch.arange: _arange,
    torch.linspace: _linspace,
    torch.logspace: _logspace,
    torch.eye: _eye,
}
