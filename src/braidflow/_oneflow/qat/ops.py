"""The quantization ops of `flow._C`. They are formulas, so they run in graphs and on any layout."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, ShapeError


@dataclass(frozen=True)
class Levels:
    """The integers that stand for a tensor's values, and how a scale maps them back."""

    formula: str
    bits: int
    scheme: str

    def __post_init__(self) -> None:
        if self.formula not in ("google", "cambricon"):
            raise ArgumentError(
                f'quantization_formula is "google" or "cambricon", not {self.formula!r}'
            )
        if self.bits not in range(2, 33):
            raise ArgumentError(f"quantization_bit is from 2 to 32, not {self.bits!r}")
        if self.scheme not in ("symmetric", "affine"):
            raise ArgumentError(
                f'quantization_scheme is "symmetric" or "affine", not {self.scheme!r}'
            )

    @property
    def is_affine(self) -> bool:
        return (self.formula, self.scheme) == ("google", "affine")

    @property
    def limits(self) -> tuple[float, float]:
        half = 2.0 ** (self.bits - 1)
        return (0.0, 2 * half - 1) if self.is_affine else (-half, half - 1)

    def observed(self, x: Tensor, per_layer: bool) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest value. Symmetric levels give `max|x|` for both."""
        if x.numel() == 0 or not (per_layer or x.ndim):
            raise ShapeError(f"a tensor of shape {tuple(x.shape)} has no range to observe")
        x = _widened(x).unsqueeze(-1)
        dims = tuple(range(0 if per_layer else 1, x.ndim))
        if self.is_affine:
            return x.amin(dims).reshape(-1), x.amax(dims).reshape(-1)
        largest = x.abs().amax(dims).reshape(-1)
        return largest, largest

    def scale_and_zero_point(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if self.formula == "cambricon":
            return high.log2().floor() - (self.bits - 2), torch.zeros_like(high)
        if not self.is_affine:
            return high / self.limits[1], torch.zeros_like(high)
        # No scale gives back a constant from an empty range, so its range reaches to zero.
        is_empty = low == high
        low, high = low.clamp(max=0).where(is_empty, low), high.clamp(min=0).where(is_empty, high)
        scale = (high - low) / self.limits[1]
        return scale, 0 - _in_steps(low, scale).round()

    def quantize(
        self, x: Tensor, scale: Tensor, zero_point: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        """Return the levels of `x`, with the step and the zero point that map them back."""
        step = _along_first_axis("scale", scale, x)
        step = step.exp2() if self.formula == "cambricon" else step
        zero = _along_first_axis("zero_point", zero_point, x) if self.is_affine else 0
        return (_in_steps(_widened(x), step) + zero).round().clamp(*self.limits), step, zero


def _widened(x: Tensor) -> Tensor:
    """Detach `x`, in at least float32: halves are too coarse to tell 256 levels apart."""
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def _in_steps(x: Tensor, step: Tensor) -> Tensor:
    """Return `x / step`, or 0 where the step is 0, as that of an all-zero tensor is."""
    return x / step.masked_fill(step == 0, torch.inf)


def _along_first_axis(name: str, values: Tensor, x: Tensor) -> Tensor:
    if values.numel() == 1:
        return _widened(values).reshape([1] * x.ndim)
    if x.shape[:1] != (values.numel(),):
        raise ShapeError(
            f"{name} has one element, or one for each index of the first axis of "
            f"{tuple(x.shape)}, not {values.numel()}"
        )
    return _widened(values).reshape(-1, *[1] * (x.ndim - 1))


class _StraightThrough(torch.autograd.Function):
    """Gives the values of its second operand, and passes the gradient to its first."""

    @staticmethod
    def forward(ctx: object, x: Tensor, values: Tensor) -> Tensor:
        return values.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def min_max_observer(
    input: Tensor,
    quantization_formula: str,
    quantization_bit: int,
    quantization_scheme: str,
    per_layer_quantization: bool = True,
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for the whole tensor, or for each index of its first axis."""
    levels = Levels(quantization_formula, quantization_bit, quantization_scheme)
    per_layer = per_layer_quantization or quantization_formula == "cambricon"
    return levels.scale_and_zero_point(*levels.observed(input, per_layer))


def moving_average_min_max_observer(
    input: Tensor,
    current_train_step: Tensor,
    moving_max: Tensor,
    moving_min: Tensor,
    training: bool,
    stop_update_after_iters: int,
    quantization_formula: str,
    quantization_bit: int,
    quantization_scheme: str,
    momentum: float,
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for two moving averages, which are updated first."""
    levels = Levels(quantization_formula, quantization_bit, quantization_scheme)
    if not 0 <= momentum <= 1:
        raise ArgumentError(f"momentum is from 0 to 1, not {momentum!r}")
    # A call during backward is `checkpoint` repeating a batch, which must be rounded as before.
    if training and torch_internals.backward_node_number() is None:
        low, high = levels.observed(input, per_layer=True)
        # One overflow, as mixed precision has, would otherwise stay in the averages for good.
        updates = (current_train_step <= stop_update_after_iters) & (high - low).isfinite()
        for average, seen in ((moving_min, low), (moving_max, high)):
            old = _widened(average)
            new = seen.where(old == 0, momentum * old + (1 - momentum) * seen)
            average.copy_(new.where(updates, old))
    return levels.scale_and_zero_point(_widened(moving_min), _widened(moving_max))


def quantization(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quantization_formula: str,
    quantization_bit: int,
    quantization_scheme: str,
) -> Tensor:
    """Each element's level, as a float without a gradient."""
    levels = Levels(quantization_formula, quantization_bit, quantization_scheme)
    return levels.quantize(input, scale, zero_point)[0]


def fake_quantization(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quantization_formula: str,
    quantization_bit: int,
    quantization_scheme: str,
) -> Tensor:
    """The value of each element's level. The gradient passes unchanged, even where it clamps."""
    if not input.is_floating_point():
        raise ArgumentError(f"fake quantization takes a float tensor, not {input.dtype}")
    levels = Levels(quantization_formula, quantization_bit, quantization_scheme)
    found, step, zero = levels.quantize(input, scale, zero_point)
    return _StraightThrough.apply(input, (found - zero) * step)
