"""Schedulers whose rate is a formula of the initial rate and the step."""

# mypy: disable-error-code="override"
# `get_lr` has OneFlow's signature, not that of its PyTorch ancestor.

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

from torch.optim import Optimizer

from braidflow._base.errors import ArgumentError
from braidflow._eager.schedulers.base import (
    LRScheduler,
    fraction,
    increasing,
    non_negative,
    positive,
)


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class StepLR(LRScheduler):
    """Multiply the rate by `gamma` every `step_size` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        step_size: int,
        gamma: float = 0.1,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size = positive("step_size", step_size)
        self.gamma = positive("gamma", gamma)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return base_lr * self.gamma ** (step // self.step_size)


class MultiStepLR(LRScheduler):
    """Multiply the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones = increasing("milestones", milestones)
        self.gamma = positive("gamma", gamma)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return base_lr * self.gamma ** bisect_right(self.milestones, step)


class ExponentialLR(LRScheduler):
    """Multiply the rate by `gamma` every step."""

    def __init__(
        self, optimizer: Optimizer, gamma: float, last_step: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = positive("gamma", gamma)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return base_lr * self.gamma**step


class ConstantLR(LRScheduler):
    """Scale the rate by `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.factor = fraction("factor", factor)
        self.total_iters = non_negative("total_iters", total_iters)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return base_lr * self.factor if step < self.total_iters else base_lr


class LinearLR(LRScheduler):
    """Move the rate's scale from `start_factor` to `end_factor` over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.start_factor = fraction("start_factor", start_factor)
        self.end_factor = fraction("end_factor", end_factor)
        self.total_iters = non_negative("total_iters", total_iters)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        progress = step / self.total_iters if step < self.total_iters else 1.0
        return base_lr * (self.start_factor + (self.end_factor - self.start_factor) * progress)


class CosineAnnealingLR(LRScheduler):
    """Follow a cosine down to `eta_min` at step `T_max`, and up again after it."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        eta_min: float = 0.0,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max = positive("T_max", T_max)
        self.eta_min = eta_min
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return _cosine(base_lr, self.eta_min, step / self.T_max)


class CosineDecayLR(LRScheduler):
    """Follow a cosine down to `alpha` times the initial rate at `decay_steps`, and stay there."""

    def __init__(
        self,
        optimizer: Optimizer,
        decay_steps: int,
        alpha: float = 0.0,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps = positive("decay_steps", decay_steps)
        self.alpha = alpha
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return base_lr * _cosine(1.0, self.alpha, min(step / self.decay_steps, 1.0))


class PolynomialLR(LRScheduler):
    """Decay to `end_learning_rate` in `decay_batch` steps; with `cycle`, again and again."""

    def __init__(
        self,
        optimizer: Optimizer,
        decay_batch: int,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        self.max_decay_steps = positive("decay_batch", decay_batch)  # its name in OneFlow's files
        self.end_learning_rate = end_learning_rate
        self.power = power
        self.cycle = cycle
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        horizon = self.max_decay_steps
        if self.cycle:
            step = max(step, 1)
            horizon *= math.ceil(step / horizon)
        remaining = (1 - min(step / horizon, 1.0)) ** self.power
        return self.end_learning_rate + (base_lr - self.end_learning_rate) * remaining


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine cycles of `T_0` steps at first, each `T_mult` times as long as the one before.

    Each peak is `decay_rate` times the last. A positive `restart_limit` caps the number of cycles.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        decay_rate: float = 1.0,
        restart_limit: int = 0,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            if value < 1 or value != int(value):
                raise ArgumentError(f"{name} must be a positive integer, not {value}")
        self.T_0, self.T_mult = T_0, T_mult
        self.eta_min = eta_min
        self.decay_rate = decay_rate
        self.restart_limit = restart_limit
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        cycle, length = 0, self.T_0
        if self.T_mult == 1:
            cycle, step = divmod(step, length)
        while step >= length:
            cycle, step, length = cycle + 1, step - length, length * self.T_mult
        if 0 < self.restart_limit <= cycle:
            return self.eta_min
        return _cosine(base_lr * self.decay_rate**cycle, self.eta_min, step / length)


class LambdaLR(LRScheduler):
    """Scale the rate by `lr_lambda(step)`: one function, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = [lr_lambda] * groups if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != groups:
            raise ArgumentError(f"{len(self.lr_lambdas)} functions for {groups} parameter groups")
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        """The rate under the first group's function."""
        return self._group_lr(0, base_lr, step)

    def state_dict(self) -> dict[str, Any]:
        """Functions are left out; of a callable object, the attributes are saved."""
        attributes = [
            None if isinstance(function, FunctionType) else dict(getattr(function, "__dict__", {}))
            for function in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": attributes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})

    def _group_lr(self, group: int, base_lr: float, step: int) -> float:
        # A group that was added later follows the last function.
        return base_lr * self.lr_lambdas[min(group, len(self.lr_lambdas) - 1)](step)
