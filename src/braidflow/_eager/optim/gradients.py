"""Mixed precision: `autocast`, and the loss scaling settings that a graph can be given."""

from __future__ import annotations

import math
from dataclasses import dataclass

from braidflow._base.errors import ArgumentError


@dataclass(frozen=True)
class StaticGradScaler:
    """Scale the loss by a fixed factor. Settings for `Graph.set_grad_scaler`."""

    scale_factor: float

    def __post_init__(self) -> None:
        if not 0 < self.scale_factor < math.inf:
            raise ArgumentError(f"scale_factor must be positive, not {self.scale_factor}")


@dataclass(frozen=True)
class GradScaler:
    """Scale the loss by a factor that adapts. Settings for `Graph.set_grad_scaler`.

    A step whose gradients are not finite is skipped, and lowers the scale by `backoff_factor`.
    `growth_interval` good steps in a row raise it by `growth_factor`.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        if not 0 < self.init_scale < math.inf:
            raise ArgumentError(f"init_scale must be positive, not {self.init_scale}")
        if not self.growth_factor >= 1:
            raise ArgumentError(f"growth_factor must be at least 1, not {self.growth_factor}")
        if not math.isclose(self.backoff_factor, 1 / self.growth_factor):
            raise ArgumentError(
                f"backoff_factor must be 1 / growth_factor = {1 / self.growth_factor}, "
                f"not {self.backoff_factor}"
            )
        if not self.growth_interval >= 1:
            raise ArgumentError(f"growth_interval must be at least 1, not {self.growth_interval}")
