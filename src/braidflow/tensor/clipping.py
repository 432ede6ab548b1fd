"""The factor that clips gradients to a norm. It reads no values, so a job can record it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow.errors import ArgumentError

__all__ = ["beside", "clip_coefficient"]


def clip_coefficient(
    grads: Sequence[Tensor], max_norm: float, norm_type: float
) -> tuple[Tensor, Tensor]:
    """Return the norm of all `grads` as one vector, and the factor (at most 1) to scale them by.

    Both results live where the first gradient does.
    """
    if not grads:
        raise ArgumentError("there are no gradients to clip")
    order = float(norm_type)
    # An empty tensor adds nothing, and has no infinity norm.
    norms = [_norm(grad, order) for grad in grads if grad.numel()] or [_norm(grads[0], 2.0)]
    total = torch.linalg.vector_norm(torch.stack([beside(n, grads[0]) for n in norms]), order)
    return total, torch.clamp(float(max_norm) / (total + 1e-6), max=1.0)


def beside(scalar: Any, other: Any) -> Tensor:
    """Move a scalar to the placement or device of `other`, if it is not there already."""
    if getattr(other, "is_global", False):
        if scalar.placement == other.placement:
            return scalar
        return scalar.to_global(placement=other.placement, sbp=scalar.sbp)
    return scalar if scalar.device == other.device else scalar.to(other.device)


def _norm(grad: Tensor, order: float) -> Tensor:
    if grad.dtype in (torch.float16, torch.bfloat16):
        grad = grad.float()  # finite half-precision gradients can have a norm that is not
    return torch.linalg.vector_norm(grad, order)
