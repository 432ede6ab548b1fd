"""Learning rates as functions of the step, which counts from 0."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence

import torch

from braidflow._base.errors import ArgumentError
from braidflow._base.missing_names import FixedAttributes
from braidflow._oneflow.global_function.optimizer.warmup import _Warmup


class Scheduler(FixedAttributes):
    """The rate follows the warmup while that lasts, and `curve` after it."""

    def __init__(
        self, base_lr: float, curve: Callable[[int], float], warmup: _Warmup | None
    ) -> None:
        if not base_lr >= 0:
            raise ArgumentError(f"a learning rate is at least 0, not {base_lr}")
        if warmup is not None and not isinstance(warmup, _Warmup):
            raise ArgumentError(f"warmup is one of flow.optimizer.warmup, not {warmup!r}")
        self._base_lr, self._curve, self._warmup = base_lr, curve, warmup

    def _rate(self, step: int) -> float:
        if self._warmup is not None and step < self._warmup.steps:
            return self._base_lr * self._warmup.factor(step)
        return self._curve(step)


class PiecewiseConstantScheduler(Scheduler):
    """`values[i]` for the first `i` with `step <= boundaries[i]`, and then the last value."""

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float], warmup: _Warmup | None = None
    ) -> None:
        ends, rates = list(boundaries), list(values)
        if len(rates) != len(ends) + 1 or ends != sorted(ends) or min(rates) < 0:
            raise ArgumentError(
                f"expected rising boundaries and one more rate from 0, not {ends} and {rates}"
            )
        super().__init__(rates[0], lambda step: rates[bisect.bisect_left(ends, step)], warmup)


class PiecewiseScalingScheduler(PiecewiseConstantScheduler):
    """After each boundary, `base_lr` times that boundary's scale."""

    def __init__(
        self,
        base_lr: float,
        boundaries: Sequence[int],
        scale: float | Sequence[float],
        warmup: _Warmup | None = None,
    ) -> None:
        scales = scale if isinstance(scale, Sequence) else [scale] * len(boundaries)
        super().__init__(boundaries, [base_lr * factor for factor in (1, *scales)], warmup)


class CosineScheduler(Scheduler):
    """Decay along half a cosine, down to `alpha * base_lr` after `steps` steps."""

    def __init__(
        self, base_lr: float, steps: int, alpha: float = 0.0, warmup: _Warmup | None = None
    ) -> None:
        def curve(step: int) -> float:
            fall = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
            return base_lr * (alpha + (1 - alpha) * fall)

        _require_steps(steps)
        super().__init__(base_lr, curve, warmup)


class PolynomialScheduler(Scheduler):
    """Decay to `end_learning_rate` in `steps` steps, or with `cycle` in their next multiple."""

    def __init__(
        self,
        base_lr: float,
        steps: int,
        end_learning_rate: float = 1e-4,
        power: float = 1.0,
        cycle: bool = False,
        warmup: _Warmup | None = None,
    ) -> None:
        def curve(step: int) -> float:
            length = steps * max(math.ceil(step / steps), 1) if cycle else steps
            left = 1 - min(step / length, 1)
            return end_learning_rate + (base_lr - end_learning_rate) * left**power

        _require_steps(steps)
        super().__init__(base_lr, curve, warmup)


class ExponentialScheduler(Scheduler):
    """Multiply the rate by `decay_rate` over every `steps` steps."""

    def __init__(
        self,
        base_lr: float,
        steps: int,
        decay_rate: float,
        staircase: bool = False,
        warmup: _Warmup | None = None,
    ) -> None:
        def curve(step: int) -> float:
            return base_lr * decay_rate ** (step // steps if staircase else step / steps)

        _require_steps(steps)
        super().__init__(base_lr, curve, warmup)


class Schedule:
    """Keeps an optimizer at a scheduler's rate."""

    def __init__(self, scheduler: Scheduler, optimizer: torch.optim.Optimizer) -> None:
        self._scheduler, self._optimizer, self._step = scheduler, optimizer, -1
        self.step()

    def step(self) -> None:
        self._step += 1
        for group in self._optimizer.param_groups:
            group["lr"] = self._scheduler._rate(self._step)


def _require_steps(steps: int) -> None:
    if not steps > 0:
        raise ArgumentError(f"steps must be positive, not {steps}")
