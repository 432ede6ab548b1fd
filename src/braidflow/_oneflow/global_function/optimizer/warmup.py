"""`flow.optimizer.warmup`: a factor on the base rate during the first `steps` steps."""

from __future__ import annotations

from dataclasses import dataclass

from braidflow._base.errors import ArgumentError

__all__ = ["constant", "linear"]


@dataclass(frozen=True)
class _Warmup:
    steps: int
    start: float
    end: float

    def __post_init__(self) -> None:
        if not (self.steps >= 0 and self.start >= 0):
            raise ArgumentError(f"a warmup takes numbers from 0, not {self.steps} and {self.start}")

    def factor(self, step: int) -> float:
        return self.start + (self.end - self.start) * step / self.steps


def constant(steps: int, multiplier: float) -> _Warmup:
    """Use `multiplier` times the base rate for the first `steps` steps."""
    return _Warmup(steps, multiplier, multiplier)


def linear(steps: int, start_multiplier: float) -> _Warmup:
    """Rise from `start_multiplier` times the base rate to that rate, in `steps` steps."""
    return _Warmup(steps, start_multiplier, 1)
