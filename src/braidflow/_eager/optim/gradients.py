"""What happens to gradients before an update: loss scaling and clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from braidflow._base.errors import ArgumentError, OptimizerError
from braidflow._base.torch_internals import foreach_mul_, foreach_norm
from braidflow._tensor.clipping import beside, clip_coefficient, scale_for
from braidflow._tensor.local import Tensor, tag

_Parameters = torch.Tensor | Iterable[torch.Tensor]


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


@torch.no_grad()
def clip_grad_norm_(
    parameters: _Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Scale the gradients to a joint norm of at most `max_norm`; return the norm they had."""
    gradients = _gradients(parameters, float(norm_type))
    if not gradients:
        return tag(torch.tensor(0.0))
    # One call for all the tensors is faster, but there is none for global or lazy ones.
    is_local = all(type(g) in (Tensor, torch.Tensor) for g in gradients)
    batched, order = is_local and len({g.device for g in gradients}) == 1, float(norm_type)
    if batched:
        total = torch.linalg.vector_norm(torch.stack(foreach_norm(gradients, order)), order)
        scale = scale_for(total, max_norm)
    else:
        total, scale = clip_coefficient(gradients, max_norm, order)
    if error_if_nonfinite and not total.isfinite():
        raise OptimizerError(f"the gradients' norm of order {order} is {total.item()}")
    if batched:
        foreach_mul_(gradients, scale)
    else:
        for gradient in gradients:
            gradient.mul_(beside(scale, gradient))
    return tag(total)


@torch.no_grad()
def clip_grad_value_(parameters: _Parameters, clip_value: float) -> None:
    """Clamp every element of the gradients to `[-clip_value, clip_value]`."""
    for gradient in _gradients(parameters, None):
        gradient.clamp_(-float(clip_value), float(clip_value))


def _gradients(parameters: _Parameters, order: float | None) -> list[torch.Tensor]:
    """Return the gradients, to clip by a norm of this order or else by value."""
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for parameter in listed:
        # An embedding's shadow has the norm of the rows' gradients as its own.
        name, own_order = vars(parameter).get("_norm_of_rows", (None, order))
        if own_order != order and parameter.grad is not None:
            raise OptimizerError(
                f"the rows of {name} can be clipped only by their norm of order {own_order}: leave "
                "its shadow out, or give its group that clip_grad_norm_type"
            )
    return [gradient for parameter in listed if (gradient := parameter.grad) is not None]
