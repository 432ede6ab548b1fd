"""The functions, beside ATen's ops and transfers, that a plan's instructions call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.layout.calls import TensorSpec


def update(updates: Sequence[Callable[..., None]], number: int, guard: Any, *tensors: Any) -> None:
    """The tensors are one group's variables, and then their gradients."""
    if guard is None or guard.item():
        half = len(tensors) // 2
        updates[number](tensors[:half], tensors[half:])


def accumulate(
    total: Any, term: torch.Tensor, spec: TensorSpec, weight: float, start: Any
) -> torch.Tensor:
    if (total := start if total is None else total) is None:
        return dense_in_order(term.to(spec.dtype) * weight, spec.axis_order)
    return total.add_(term, alpha=weight)


def append(parts: list[torch.Tensor] | None, part: torch.Tensor) -> list[torch.Tensor]:
    return [*(parts or ()), part]


def restride(x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """`as_strided` addresses memory, so its operand must lie there as it was recorded."""
    if x.stride() == spec.stride and x.storage_offset() == spec.offset:
        return x
    return x.new_zeros(spec.reach).as_strided(spec.shape, spec.stride, spec.offset).copy_(x)
