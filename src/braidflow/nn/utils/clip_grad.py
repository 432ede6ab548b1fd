"""Gradient clipping for local and global parameters."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from braidflow._base.errors import OptimizerError
from braidflow._base.torch_internals import foreach_mul_, foreach_norm
from braidflow._tensor.clipping import beside, clip_coefficient, scale_for
from braidflow._tensor.local import Tensor, tag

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
    for gradient in _gradients(parameters):
        gradient.clamp_(-float(clip_value), float(clip_value))


def _gradients(parameters: _Parameters) -> list[torch.Tensor]:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    return [gradient for parameter in listed if (gradient := parameter.grad) is not None]
