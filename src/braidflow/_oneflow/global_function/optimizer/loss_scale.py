"""`flow.optimizer.loss_scale`: the values of `loss_scale_policy`."""

from __future__ import annotations

from braidflow._base.errors import ArgumentError
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler

__all__ = ["dynamic_loss_scale", "static_loss_scale"]


def static_loss_scale(loss_scale_factor: float) -> StaticGradScaler:
    """Multiply the loss by a fixed factor for backward. No step is skipped."""
    return StaticGradScaler(loss_scale_factor)


def dynamic_loss_scale(
    initial_loss_scale: float = 2.0**30, increment_period: int = 2000, multiplier: float = 2.0
) -> GradScaler:
    """Adapt the scale: a step whose gradients are not finite is skipped, and lowers it."""
    if not multiplier >= 1:
        raise ArgumentError(f"multiplier must be at least 1, not {multiplier}")
    return GradScaler(initial_loss_scale, multiplier, 1 / multiplier, increment_period)
