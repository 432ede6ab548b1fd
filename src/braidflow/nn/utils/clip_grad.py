"""Gradient clipping for local and global parameters."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from braidflow._torch import foreach_mul_, foreach_norm
from braidflow.tensor.local import Tensor, tag

__all__ = ["clip_grad_norm_", "clip_grad_value_"]

_Parameters = torch.Tensor | Iterable[torch.Tensor]


@torch.no_grad()
def clip_grad_norm_(
    parameters: _Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Scale the gradients to a joint norm of at most `max_norm`; return the norm they had."""
    gradients = _gradients(parameters)
    if not gradients:
        return tag(torch.tensor(0.0))
    order = float(norm_type)
    # One call for all the tensors is faster, but there is none for global or lazy ones.
    batched = all(type(g) in (Tensor, torch.Tensor) for g in gradients)
    if batched:
        norms = foreach_norm(gradients, order)
    else:
        norms = tuple(torch.linalg.vector_norm(g, order) for g in gradients)
    total = torch.linalg.vector_norm(torch.stack([_beside(n, norms[0]) for n in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm of order {order} is {total.item()}")

    scale = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    if batched and len({g.device for g in gradients}) == 1:
        foreach_mul_(gradients, scale)
    else:
        for gradient in gradients:
            gradient.mul_(_beside(scale, gradient))
    return tag(total)


@torch.no_grad()
def clip_grad_value_(parameters: _Parameters, clip_value: float) -> None:
    """Clamp every element of the gradients to `[-clip_value, clip_value]`."""
    for gradient in _gradients(parameters):
        gradient.clamp_(-float(clip_value), float(clip_value))


def _gradients(parameters: _Parameters) -> list[torch.Tensor]:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    return [gradient for parameter in listed if (gradient := parameter.grad) is not None]


def _beside(scalar: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`scalar` on the device or placement of `other`, since a model's stages may differ in that."""
    if not (isinstance(scalar, Tensor) and isinstance(other, Tensor) and other.is_global):
        return scalar.to(other.device)
    if scalar.placement == other.placement:
        return scalar
    from braidflow.sbp import broadcast

    return scalar.to_global(other.placement, [broadcast] * len(other.sbp))
