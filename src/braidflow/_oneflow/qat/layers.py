"""The modules that observe a tensor's range, and those that quantize it."""

from __future__ import annotations

import torch
from torch import Tensor

from braidflow._eager.nn.module import Module, adopt_tensors
from braidflow._oneflow.qat import ops


class _WithLevels(Module):
    def __init__(
        self,
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
    ) -> None:
        super().__init__()
        self.quantization_formula = quantization_formula
        self.quantization_bit = quantization_bit
        self.quantization_scheme = quantization_scheme
        ops.Levels(*self._levels())  # Checks them.

    def _levels(self) -> tuple[str, int, str]:
        return self.quantization_formula, self.quantization_bit, self.quantization_scheme


class MinMaxObserver(_WithLevels):
    """Gives `(scale, zero_point)` for a whole tensor, or for each index of its first axis."""

    def __init__(
        self,
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
        per_layer_quantization: bool = True,
    ) -> None:
        super().__init__(quantization_formula, quantization_bit, quantization_scheme)
        self.per_layer_quantization = per_layer_quantization

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return ops.min_max_observer(input, *self._levels(), self.per_layer_quantization)


class MovingAverageMinMaxObserver(_WithLevels):
    """Gives `(scale, zero_point)` for moving averages of its inputs' least and greatest values.

    They change in training mode, while `current_train_step <= stop_update_after_iters`.
    """

    moving_max: Tensor
    moving_min: Tensor

    def __init__(
        self,
        stop_update_after_iters: int = 1,
        quantization_formula: str = "google",
        quantization_bit: int = 8,
        quantization_scheme: str = "symmetric",
        momentum: float = 0.95,
    ) -> None:
        super().__init__(quantization_formula, quantization_bit, quantization_scheme)
        self.stop_update_after_iters, self.momentum = stop_update_after_iters, momentum
        self.register_buffer("moving_max", torch.zeros(1))
        self.register_buffer("moving_min", torch.zeros(1))
        adopt_tensors(self)

    def reset_running_stats(self) -> None:
        """Forget the inputs so far."""
        self.moving_max.zero_()
        self.moving_min.zero_()

    def forward(self, input: Tensor, current_train_step: Tensor) -> tuple[Tensor, Tensor]:
        return ops.moving_average_min_max_observer(
            input, current_train_step, self.moving_max, self.moving_min, self.training,
            self.stop_update_after_iters, *self._levels(), self.momentum,
        )  # fmt: skip


class Quantization(_WithLevels):
    """Gives each element's level, as a float without a gradient."""

    def forward(self, input: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return ops.quantization(input, scale, zero_point, *self._levels())


class FakeQuantization(_WithLevels):
    """Rounds each element to the value of its level, and passes the gradient unchanged."""

    def forward(self, input: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return ops.fake_quantization(input, scale, zero_point, *self._levels())
