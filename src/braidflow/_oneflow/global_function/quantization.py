"""`flow.quantization`: OneFlow 0.4's observers and fake quantization, with their own order."""

from __future__ import annotations

import torch
from torch import Tensor

from braidflow._oneflow.global_function.body import body, is_training, named
from braidflow._oneflow.global_function.variables import get_variable, overwrite
from braidflow._oneflow.initializer_confs import zeros_initializer
from braidflow._oneflow.qat import ops
from braidflow._oneflow.scopes.contexts import namespace

__all__ = ["fake_quantization", "min_max_observer", "moving_average_min_max_observer"]


def min_max_observer(
    input: Tensor,
    quantization_bit: int = 8,
    quantization_scheme: str = "symmetric",
    quantization_formula: str = "google",
    per_layer_quantization: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for the whole blob, or for each index of its first axis."""
    levels = quantization_formula, quantization_bit, quantization_scheme
    scale, zero_point = ops.min_max_observer(input, *levels, per_layer_quantization)
    return named(scale, name), zero_point


def moving_average_min_max_observer(
    input: Tensor,
    quantization_bit: int = 8,
    quantization_scheme: str = "symmetric",
    quantization_formula: str = "google",
    momentum: float = 0.95,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for the variables `<name>-moving_max` and `-moving_min`, which training updates.

    Functions share an observer only if they give it a name.
    """
    job = body("moving_average_min_max_observer")
    name = name or f"{job.name}-MovingAverageMinMaxObserver_{len(job.variables)}"
    dtype, parts = torch.promote_types(input.dtype, torch.float32), ("moving_max", "moving_min")
    with namespace(name):
        # The op's own write would miss a variable that lives on other devices.
        high, low = (
            get_variable(part, (1,), dtype, zeros_initializer(), trainable=False).clone()
            for part in parts
        )
        scale, zero_point = ops.moving_average_min_max_observer(
            input, torch.zeros_like(high), high, low, is_training(), 1,
            quantization_formula, quantization_bit, quantization_scheme, momentum,
        )  # fmt: skip
        if is_training():
            overwrite("moving_max", high)
            overwrite("moving_min", low)
    return named(scale, name), zero_point


def fake_quantization(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quantization_bit: int = 8,
    quantization_scheme: str = "symmetric",
    quantization_formula: str = "google",
    name: str | None = None,
) -> Tensor:
    """The value of each element's level. The gradient passes unchanged."""
    levels = quantization_formula, quantization_bit, quantization_scheme
    return named(ops.fake_quantization(input, scale, zero_point, *levels), name)
