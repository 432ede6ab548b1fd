"""`flow.optimizer.grad_clipping`: the values of an optimizer's `grad_clipping`."""

from __future__ import annotations

from dataclasses import dataclass

from braidflow._base.errors import ArgumentError

__all__ = ["by_global_norm"]


@dataclass(frozen=True)
class by_global_norm:
    """Scale an optimizer's gradients down together, so that their norm is at most `clip_norm`."""

    clip_norm: float

    def __post_init__(self) -> None:
        if not self.clip_norm > 0:
            raise ArgumentError(f"clip_norm must be positive, not {self.clip_norm}")
