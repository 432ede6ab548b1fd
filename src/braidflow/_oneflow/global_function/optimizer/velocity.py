"""Momentum with the learning rate inside the velocity, which differs once that rate changes."""

from __future__ import annotations

from typing import Any

from braidflow._base import torch_internals
from braidflow._eager.optim.standard import StandardOptimizer
from braidflow._eager.optim.updates import Algorithm, Options, Slots, Tensors


def _update(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    if not params:
        return
    if decay := options["weight_decay"]:
        torch_internals.foreach_mul_(params, 1 - options["lr"] * decay)
    if not options["momentum"]:
        torch_internals.foreach_add_(params, grads, alpha=-options["lr"])
        return
    torch_internals.foreach_mul_(slots["velocity"], options["momentum"])
    torch_internals.foreach_add_(slots["velocity"], grads, alpha=-options["lr"])
    torch_internals.foreach_add_(params, slots["velocity"])


def _slots(options: Options) -> dict[str, float]:
    return {"velocity": 0.0} if options["momentum"] else {}


class VelocitySGD(StandardOptimizer):
    _algorithm = Algorithm("velocity_sgd", _update, _slots, elementwise=True)

    def __init__(self, params: Any, momentum: float) -> None:
        super().__init__(params, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})
