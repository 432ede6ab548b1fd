"""Losses over split operands. A mean is a sum over the global count, ignored labels left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._tensor.decompositions.table import decomposes, split_dims, widened
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION
from braidflow._tensor.layout.rules.layers import (
    ELEMENT_LOSS_GRADIENTS,
    ELEMENT_LOSSES,
    MARGIN_LOSS_GRADIENTS,
    MARGIN_LOSSES,
    MEAN,
    NO_REDUCTION,
    SUM,
)

aten = torch.ops.aten


def _takes_steps(x: Tensor, target: Tensor, reduction: int) -> bool:
    """A sum needs none, unless it is in half precision and so has to be taken in float32."""
    rounds = reduction == SUM and x.dtype in HALF_PRECISION
    return (reduction == MEAN or rounds) and bool(split_dims(x, target))


def _register_class_loss(op: torch_internals.OpOverload) -> None:
    @decomposes(op)
    def class_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
        if target.dtype == torch.uint8:  # The kernel takes these, but its fake form does not.
            return op(x, target.long(), weight, reduction, ignored)
        if not _takes_steps(x, target, reduction):
            return NotImplemented
        total, count = op(widened(x), target, widened(weight), SUM, ignored)
        return (total / count if reduction == MEAN else total).to(x.dtype), count.to(x.dtype)


def _register_loss(name: str, count_of: Callable[[Tensor, Tensor], int]) -> None:
    """`count_of` gives the number of terms in the mean, or 0 if the rule cannot split the call."""
    op, backward = getattr(aten, name).default, name.endswith("_backward")
    parameters = torch_internals.schema(op).arguments
    position = [parameter.name for parameter in parameters].index("reduction")
    defaults = [parameter.default_value for parameter in parameters]

    @decomposes(op)
    def loss(*given: Any) -> Any:
        args: list[Any] = [*given, *defaults[len(given) :]]
        x, target = args[backward : backward + 2]
        reduction, count = args[position], count_of(x, target)
        if not count or not _takes_steps(x, target, reduction) or (backward and reduction == SUM):
            return NotImplemented
        args[position] = SUM if backward else NO_REDUCTION
        if backward:
            grad, *others = map(widened, args)
            result = op(grad / count, *others)
            return result.to(x.dtype) if x.dtype in HALF_PRECISION else result
        terms, reduce = op(*args), torch.mean if reduction == MEAN else torch.sum
        return (reduce(terms[0]), *terms[1:]) if isinstance(terms, tuple) else reduce(terms)


@decomposes(aten.nll_loss_backward.default)
def _class_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
    if target.dtype != torch.uint8:
        return NotImplemented
    return aten.nll_loss_backward.default(grad, x, target.long(), *rest)


_register_class_loss(aten.nll_loss_forward.default)
_register_class_loss(aten.nll_loss2d_forward.default)
for _name in ELEMENT_LOSSES + ELEMENT_LOSS_GRADIENTS:
    _register_loss(_name, lambda x, target: x.numel() if x.shape == target.shape else 0)
for _name in MARGIN_LOSSES + MARGIN_LOSS_GRADIENTS:
    _register_loss(_name, lambda x, target: len(x) if x.ndim == 2 else 0)
