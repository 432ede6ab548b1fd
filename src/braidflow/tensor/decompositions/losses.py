"""Mean losses over split operands: sums over the global count, ignored labels left out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from braidflow import _torch
from braidflow.sbp.rules.losses import (
    ELEMENT_LOSS_GRADIENTS,
    ELEMENT_LOSSES,
    MEAN,
    NO_REDUCTION,
    SUM,
)
from braidflow.tensor.decompositions.table import (
    decomposes,
    split_dims,
    widened,
)

aten = torch.ops.aten


def _register_class_loss(op: _torch.OpOverload) -> None:
    @decomposes(op)
    def class_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
        if target.dtype == torch.uint8:  # The kernel takes these, but its fake form does not.
            return op(x, target.long(), weight, reduction, ignored)
        if reduction != MEAN or not split_dims(x, target):
            return NotImplemented
        total, count = op(
            widened(x), target, weight if weight is None else widened(weight), SUM, ignored
        )
        return (total / count).to(x.dtype), count.to(x.dtype)


def _register_element_loss(op: _torch.OpOverload, backward: bool) -> None:
    parameters = _torch.schema(op).arguments
    position = [parameter.name for parameter in parameters].index("reduction")
    defaults = [parameter.default_value for parameter in parameters]

    @decomposes(op)
    def element_loss(*given: Any) -> Any:
        args: list[Any] = [*given, *defaults[len(given) :]]
        x, target = args[backward : backward + 2]
        if args[position] != MEAN or x.shape != target.shape or not split_dims(x, target):
            return NotImplemented
        args[position] = SUM if backward else NO_REDUCTION
        return op(args[0] / x.numel(), *args[1:]) if backward else op(*args).mean()


@decomposes(aten.nll_loss_backward.default)
def _class_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
    if target.dtype != torch.uint8:
        return NotImplemented
    return aten.nll_loss_backward.default(grad, x, target.long(), *rest)


_register_class_loss(aten.nll_loss_forward.default)
_register_class_loss(aten.nll_loss2d_forward.default)
for _name in ELEMENT_LOSSES:
    _register_element_loss(getattr(aten, _name).default, backward=False)
for _name in ELEMENT_LOSS_GRADIENTS:
    _register_element_loss(getattr(aten, _name).default, backward=True)
