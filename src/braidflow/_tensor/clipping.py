"""The factor that clips gradients to a norm. It reads no values, so a job can record it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentError
from braidflow._tensor.decompositions import widened
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, P, Placement, broadcast_on
from braidflow._tensor.relayout import from_pieces, relayout, to_piece
from braidflow._tensor.wrapper import layout_of

__all__ = ["beside", "clip_coefficient", "scale_for", "sum_over_placements"]


def clip_coefficient(
    grads: Sequence[Tensor], max_norm: float, norm_type: float
) -> tuple[Tensor, Tensor]:
    """Return the norm of all `grads` as one vector, and the factor (at most 1) to scale them by.

    Both results live on all the gradients' ranks, or else where the first gradient does.
    """
    if not grads:
        raise ArgumentError("there are no gradients to clip")
    order = float(norm_type)
    # An empty tensor adds nothing, and has no infinity norm.
    filled = [widened(grad) for grad in grads if grad.numel()]
    if filled and 0 < order < math.inf and any(map(layout_of, filled)):
        total = sum_over_placements([_power_sum(grad, order) for grad in filled]) ** (1 / order)
    else:
        norms = [torch.linalg.vector_norm(grad, order) for grad in filled] or [grads[0].sum()]
        total = torch.linalg.vector_norm(torch.stack([beside(n, grads[0]) for n in norms]), order)
    return total, scale_for(total, max_norm)


def scale_for(norm: Tensor, max_norm: float) -> Tensor:
    return torch.clamp(float(max_norm) / (norm + 1e-6), max=1.0)


def sum_over_placements(scalars: Sequence[Any], home: Placement | None = None) -> Any:
    """Add scalars up with one reduction for each placement, and give the sum to all of them."""
    by_layout: dict[Layout | None, list[Any]] = {}
    for scalar in scalars:
        by_layout.setdefault(layout_of(scalar), []).append(scalar)
    sums: list[Any] = [
        torch.stack([beside(s, same[0]) for s in same]).sum() for same in by_layout.values()
    ]
    by_placement: dict[Placement | None, Any] = {}
    for total in sums:
        key = total.placement if layout_of(total) else None
        by_placement[key] = by_placement[key] + total if key in by_placement else total
    if not (placements := [placement for placement in by_placement if placement is not None]):
        return sums[0]
    if home is None:
        ranks = sorted({rank for placement in placements for rank in placement._members})
        home = placements[0] if len(placements) == 1 else Placement(placements[0].type, ranks)
    terms = [_on(total, home) for total in by_placement.values()]
    return sum(terms[1:], terms[0])


def beside(scalar: Any, other: Any) -> Tensor:
    """Move a scalar to the placement or device of `other`, if it is not there already."""
    if layout_of(other) is not None:
        return scalar if scalar.placement == other.placement else _on(scalar, other.placement)
    if layout_of(scalar) is not None:
        scalar = to_piece(scalar, broadcast_on(Placement.all(scalar.device.type)))
    return scalar if scalar.device == other.device else scalar.to(other.device)


def _on(scalar: Any, placement: Placement) -> Any:
    if layout_of(scalar) is None:  # Each rank's own parameters count once.
        terms = Layout(Placement.all(scalar.device.type), [P])
        scalar = from_pieces(scalar, terms, TensorSpec.dense((), scalar.dtype, scalar.device))
    return relayout(scalar, broadcast_on(placement))


def _power_sum(grad: Tensor, order: float) -> Tensor:
    """Of a split gradient this is a partial sum, which can wait for the others."""
    if (layout := layout_of(grad)) is not None and layout.split_dims:
        return (grad * grad if order == 2 else grad.abs() ** order).sum()
    return torch.linalg.vector_norm(grad, order) ** order
