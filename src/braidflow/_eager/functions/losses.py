"""Losses. OneFlow's have no `size_average` or `reduce`, and take int32 class labels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ShapeError

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "combined_margin_loss",
    "cosine_embedding_loss", "cross_entropy", "hinge_embedding_loss", "kl_div", "l1_loss",
    "margin_ranking_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss",
    "multilabel_soft_margin_loss", "nll_loss", "poisson_nll_loss", "smooth_l1_loss",
    "soft_margin_loss", "sparse_softmax_cross_entropy", "triplet_margin_loss",
]  # fmt: skip

LEGACY_ARGUMENTS = ("size_average", "reduce")


def without_legacy_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """Drop `size_average` and `reduce` from a signature, so that later arguments move up."""
    signature = inspect.signature(function)
    kept = [p for name, p in signature.parameters.items() if name not in LEGACY_ARGUMENTS]
    unmoved = list(signature.parameters).index("size_average")
    signature = signature.replace(parameters=kept)

    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def shifted(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= unmoved and kwargs.keys().isdisjoint(LEGACY_ARGUMENTS):
            return function(*args, **kwargs)
        return function(**signature.bind(*args, **kwargs).arguments)

    shifted.__signature__ = signature  # type: ignore[attr-defined]
    return shifted


def class_labels(target: Tensor) -> Tensor:
    """Widen int32 labels, which PyTorch's kernels refuse. Probabilities pass unchanged."""
    return target.long() if target.dtype == torch.int32 else target


def _on_class_labels(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    shifted = without_legacy_arguments(loss)

    @functools.wraps(shifted)
    def widened(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return shifted(input, class_labels(target), *args, **kwargs)

    return widened


cross_entropy = _on_class_labels(F.cross_entropy)
nll_loss = _on_class_labels(F.nll_loss)
multi_margin_loss = _on_class_labels(F.multi_margin_loss)
multilabel_margin_loss = _on_class_labels(F.multilabel_margin_loss)

binary_cross_entropy = without_legacy_arguments(F.binary_cross_entropy)
binary_cross_entropy_with_logits = without_legacy_arguments(F.binary_cross_entropy_with_logits)
cosine_embedding_loss = without_legacy_arguments(F.cosine_embedding_loss)
hinge_embedding_loss = without_legacy_arguments(F.hinge_embedding_loss)
l1_loss = without_legacy_arguments(F.l1_loss)
margin_ranking_loss = without_legacy_arguments(F.margin_ranking_loss)
mse_loss = without_legacy_arguments(F.mse_loss)
multilabel_soft_margin_loss = without_legacy_arguments(F.multilabel_soft_margin_loss)
poisson_nll_loss = without_legacy_arguments(F.poisson_nll_loss)
soft_margin_loss = without_legacy_arguments(F.soft_margin_loss)
triplet_margin_loss = without_legacy_arguments(F.triplet_margin_loss)


def smooth_l1_loss(
    input: Tensor, target: Tensor, beta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """As in PyTorch, with `beta` before `reduction`."""
    return F.smooth_l1_loss(input, target, reduction=reduction, beta=beta)


def kl_div(
    input: Tensor, target: Tensor, log_target: bool = False, reduction: str = "mean"
) -> Tensor:
    """As in PyTorch, with `log_target` before `reduction`."""
    return F.kl_div(input, target, reduction=reduction, log_target=log_target)


def sparse_softmax_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """The cross entropy of each row, with the classes in the last dimension of `logits`."""
    return -at_labels(torch.log_softmax(logits, -1), labels)


def at_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Each row's score for its label."""
    if labels.shape != scores.shape[:-1] and labels.shape != (*scores.shape[:-1], 1):
        raise ShapeError(
            f"scores of shape {tuple(scores.shape)} need labels of shape "
            f"{tuple(scores.shape[:-1])}, not {tuple(labels.shape)}"
        )
    return scores.gather(-1, class_labels(labels).reshape(*scores.shape[:-1], 1)).squeeze(-1)


def combined_margin_loss(
    x: Tensor, label: Tensor, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0
) -> Tensor:
    """The cosines `x`, with each label's entry replaced by `cos(m1·acos(x) + m2) - m3`."""
    cosine = at_labels(x, label).unsqueeze(-1)
    if (m1, m2) != (1, 0):  # Skipping the identity avoids the infinite slope of acos at ±1.
        cosine = torch.cos(m1 * torch.acos(cosine) + m2)
    return x.scatter(-1, class_labels(label).reshape(cosine.shape), cosine - m3)
