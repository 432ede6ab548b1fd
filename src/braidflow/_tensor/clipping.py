"""Compute the factor that clips gradients to a norm. No value is read, so a job can record it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentError, LayoutError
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
    """Return the factor, at most 1, that brings `norm` down to `max_norm`."""
    return torch.clamp(float(max_norm) / (norm + 1e-6), max=1.0)


def sum_over_placements(scalars: Sequence[Tensor], home: Placement | None = None) -> Tensor:
    """Add scalars up with one reduction for each placement, and give the sum to all of them."""
    by_layout: dict[Layout | None, list[Tensor]] = {}
    for scalar in scalars:
        by_layout.setdefault(layout_of(scalar), []).append(scalar)
    sums = [torch.stack([beside(s, same[0]) for s in same]).sum() for same in by_layout.values()]
    by_placement: dict[Placement | None, Tensor] = {}
    for total in sums:
        key = _placement_of(total)
        by_placement[key] = by_placement[key] + total if key in by_placement else total
    if not (placements := [placement for placement in by_placement if placement is not None]):
        return sums[0]
    if home is None:
        ranks = sorted({rank for placement in placements for rank in placement._members})
        home = placements[0] if len(placements) == 1 else Placement(placements[0].type, ranks)
    terms = [_broadcast_to(total, home) for total in by_placement.values()]
    return sum(terms[1:], terms[0])


def beside(scalar: Tensor, other: Tensor) -> Tensor:
    """Move a scalar to the placement or device of `other`, if it is not there already."""
    if (placement := _placement_of(other)) is not None:
        if layout_of(scalar) is None:
            raise LayoutError(
                "local and global gradients can be clipped together only by a p-norm with "
                "0 < p < inf: clip them apart, or make all the parameters global"
            )
        return scalar if _placement_of(scalar) == placement else _broadcast_to(scalar, placement)
    if layout_of(scalar) is not None:
        scalar = to_piece(scalar, broadcast_on(Placement.all(scalar.device.type)))
    return scalar if scalar.device == other.device else scalar.to(other.device)


def _placement_of(tensor: Tensor) -> Placement | None:
    layout = layout_of(tensor)
    return None if layout is None else layout.placement


def _broadcast_to(scalar: Tensor, placement: Placement) -> Tensor:
    if layout_of(scalar) is None:  # Each rank's own parameters count once.
        terms = Layout(Placement.all(scalar.device.type), [P])
        scalar = from_pieces(scalar, terms, TensorSpec.dense((), scalar.dtype, scalar.device))
    return relayout(scalar, broadcast_on(placement))


def _power_sum(grad: Tensor, order: float) -> Tensor:
    """Return `sum(|grad| ** order)`. For a split gradient it stays a partial sum, unreduced."""
    if (layout := layout_of(grad)) is not None and layout.split_dims:
        return (grad * grad if order == 2 else grad.abs() ** order).sum()
    return torch.linalg.vector_norm(grad, order) ** order
