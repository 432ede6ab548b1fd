"""The names of `flow.nn` that are functions of blobs in OneFlow 0.4, and classes since.

In a body, `nn.MSELoss(x, target)` gives the loss, and `nn.MSELoss()` still gives the module.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError
from braidflow._eager.functional import widened
from braidflow._eager.nn import layers
from braidflow._eager.nn.module import TORCH_LAYERS
from braidflow._oneflow.global_function.arrays import require_same_shape
from braidflow._oneflow.global_function.body import Blob, named
from braidflow._oneflow.global_function.layers import variable_maker
from braidflow._oneflow.initializer_confs import ones_initializer, zeros_initializer
from braidflow._oneflow.late_names import fits
from braidflow._oneflow.scopes.contexts import namespace


def _reduced(losses: Tensor, reduction: str, name: str | None) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f'reduction is "none", "mean" or "sum", not {reduction!r}')
    return named(losses if reduction == "none" else getattr(losses, reduction)(), name)


def _of_differences(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def loss(
        input: Tensor, target: Tensor, reduction: str = "mean", name: str | None = None
    ) -> Tensor:
        require_same_shape(input, target)
        return _reduced(function(input - target), reduction, name)

    return loss


def _bce_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    require_same_shape(input, target)
    input = widened(input)
    with torch.autocast(input.device.type, enabled=False):  # On a GPU, it would refuse the op.
        losses = F.binary_cross_entropy(input, target.to(input.dtype), reduction="none")
    return _reduced(losses if weight is None else losses * weight, reduction, name)


def _bce_with_logits_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    losses = F.binary_cross_entropy_with_logits(
        input, target, weight, reduction="none", pos_weight=pos_weight
    )
    return _reduced(losses, reduction, name)


def _kl_div_loss(
    input: Tensor,
    target: Tensor,
    log_target: bool = False,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    require_same_shape(input, target)
    target = target if log_target else target.clamp(min=0)
    losses = F.kl_div(input, target, reduction="none", log_target=log_target)
    return _reduced(losses, reduction, name)


def _margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    lead = widened(input1) - input2
    return _reduced((margin - target * lead).clamp(min=0), reduction, name)


def _triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    losses = F.triplet_margin_loss(
        anchor, positive, negative, margin, p, eps, swap, reduction="none"
    )
    return _reduced(losses, reduction, name)


def _group_norm(
    x: Tensor,
    num_groups: int = 32,
    eps: float = 1e-5,
    affine: bool = True,
    name: str | None = None,
) -> Tensor:
    gamma = beta = None
    if affine:
        new = variable_maker(x, trainable=True)
        with namespace(name or "GroupNorm"):
            gamma = new("gamma", x.shape[1:2], ones_initializer())
            beta = new("beta", x.shape[1:2], zeros_initializer())
    return named(F.group_norm(x, num_groups, gamma, beta, eps), name)


def _instance_norm(
    x: Tensor, eps: float = 1e-5, affine: bool = True, name: str | None = None
) -> Tensor:
    return _group_norm(x, x.shape[1], eps, affine, name or "InstanceNorm")


def _pixel_shuffle(input: Tensor, upscale_factor: int, name: str | None = None) -> Tensor:
    return pixel_shuffle(input, upscale_factor, upscale_factor, name)


def pixel_shuffle(
    input: Tensor, h_upscale_factor: int, w_upscale_factor: int, name: str | None = None
) -> Tensor:
    """Move the channels of an NCHW blob into its height and width."""
    factors = h_upscale_factor, w_upscale_factor
    if input.ndim != 4 or min(factors) < 1 or input.shape[1] % math.prod(factors):
        raise ArgumentError(f"cannot shuffle {tuple(input.shape)} by the factors {factors}")
    cells = input.unflatten(1, (-1, *factors)).permute(0, 1, 4, 2, 5, 3)
    return named(cells.flatten(4, 5).flatten(2, 3), name)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "BCELoss": _bce_loss,
    "BCEWithLogitsLoss": _bce_with_logits_loss,
    "GroupNorm": _group_norm,
    **{f"InstanceNorm{axes}d": _instance_norm for axes in (1, 2, 3)},
    "KLDivLoss": _kl_div_loss,
    "L1Loss": _of_differences(torch.abs),
    "MSELoss": _of_differences(torch.square),
    "MarginRankingLoss": _margin_ranking_loss,
    "PixelShuffle": _pixel_shuffle,
    "TripletMarginLoss": _triplet_margin_loss,
}


@functools.cache
def install() -> None:
    """Make each class call its function when it is given blobs."""
    for name, function in _FUNCTIONS.items():
        _also_a_function(getattr(layers, name, None) or TORCH_LAYERS[name], function)


def _also_a_function(layer: type[torch.nn.Module], function: Callable[..., Tensor]) -> None:
    @functools.wraps(layer.__init__)  # For the class's signature.
    def new(cls: type, /, *args: object, **kwargs: object) -> object:
        has_blobs = any(isinstance(each, Blob) for each in (*args, *kwargs.values()))
        if cls is layer and has_blobs and fits(function, args, kwargs):
            return function(*args, **kwargs)
        return object.__new__(cls)

    layer.__new__ = staticmethod(new)  # type: ignore[assignment]
