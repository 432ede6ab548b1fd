"""Learning rate schedulers.

In all but `ReduceLROnPlateau`, the rate is a function of the initial rate and the step.
"""

# mypy: disable-error-code="override"
# `get_lr` has OneFlow's signature, not that of its PyTorch ancestor.

from __future__ import annotations

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from types import FunctionType
from typing import Any, Literal, TypeVar

import torch
from torch.optim import Optimizer

from braidflow._base.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from braidflow._base.rank_variables import get_rank
from braidflow._eager.optim.optimizer import with_builtin_containers

# OneFlow's names for two of PyTorch's attributes.
_TORCH_NAMES = {"last_step": "last_epoch", "num_bad_steps": "num_bad_epochs"}
_Number = TypeVar("_Number", int, float)


class LRScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's rate to `get_lr(initial_lr, step)`. Subclass it and write `get_lr`.

    Construction applies step `last_step + 1`, so set a subclass's attributes first.
    """

    _earlier_updates = 0
    """How many updates the optimizer had made before this schedule's step 0."""
    _resumed_at = 0
    """The step that `last_step` or a loaded state has given, until a graph takes it up."""

    def __init__(self, optimizer: Optimizer, last_step: int = -1, verbose: bool = False) -> None:
        # PyTorch's constructor is skipped: it wraps `optimizer.step` for its own protocol.
        if not isinstance(optimizer, Optimizer):
            raise ArgumentTypeError(
                f"a scheduler needs an optimizer, not {type(optimizer).__name__}"
            )
        for index, group in enumerate(optimizer.param_groups):
            if last_step != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"resuming at last_step={last_step} needs 'initial_lr' in parameter group "
                    f"{index}; load the optimizer's state first"
                )
            group.setdefault("initial_lr", float(group["lr"]))
        self.optimizer = optimizer
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_step = last_step
        self.verbose = verbose
        if (earlier := getattr(optimizer, "_steps_done", 0) - (last_step + 1)) > 0:
            self._earlier_updates = earlier
        if last_step >= 0:
            self._resumed_at = last_step + 1
        self.step()

    def get_lr(self, base_lr: float, step: int) -> float:
        """The rate at `step` of a group whose initial rate is `base_lr`."""
        raise UnsupportedError(f"{type(self).__name__} must define get_lr(base_lr, step)")

    def step(self) -> None:
        """Move on one step, and write the new rates to the optimizer."""
        self.last_step += 1
        self._last_lr = [*self._rates_at(self.last_step)]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        return {
            key: _saved(value)
            for key, value in vars(self).items()
            if key not in ("optimizer", "_resumed_at")
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the position and settings. The current rate is part of the optimizer's state."""
        vars(self).pop("_earlier_updates", None)
        vars(self).update({key: copy.copy(value) for key, value in state_dict.items()})
        # With `_earlier_updates`, the position follows from the optimizer's count of updates.
        self._resumed_at = 0 if "_earlier_updates" in state_dict else self.last_step

    def _rates_at(self, step: int) -> list[float]:
        """Each group's rate at a step. A verbose scheduler prints them."""
        groups = self.optimizer.param_groups
        for group in groups[len(self.base_lrs) :]:  # added since the last step
            self.base_lrs.append(group.setdefault("initial_lr", float(group["lr"])))
        rates = [self._group_lr(i, float(self.base_lrs[i]), step) for i in range(len(groups))]
        for index, lr in enumerate(rates) if self.verbose else ():
            _announce(self, step, index, lr)
        return rates

    def _move_to(self, step: int) -> None:
        self.last_step = step - 1
        self.step()

    def _group_lr(self, group: int, base_lr: float, step: int) -> float:
        """`get_lr`, for the schedulers that may treat each group in its own way."""
        return self.get_lr(base_lr, step)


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
        self.step_size = _positive("step_size", step_size)
        self.gamma = _positive("gamma", gamma)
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
        self.milestones = _increasing("milestones", milestones)
        self.gamma = _positive("gamma", gamma)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return base_lr * self.gamma ** bisect_right(self.milestones, step)


class ExponentialLR(LRScheduler):
    """Multiply the rate by `gamma` every step."""

    def __init__(
        self, optimizer: Optimizer, gamma: float, last_step: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = _positive("gamma", gamma)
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
        self.factor = _fraction("factor", factor)
        self.total_iters = _non_negative("total_iters", total_iters)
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
        self.start_factor = _fraction("start_factor", start_factor)
        self.end_factor = _fraction("end_factor", end_factor)
        self.total_iters = _non_negative("total_iters", total_iters)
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
        self.T_max = _positive("T_max", T_max)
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
        self.decay_steps = _positive("decay_steps", decay_steps)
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
        self.max_decay_steps = _positive("decay_batch", decay_batch)  # its name in OneFlow's files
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


class _Composite(LRScheduler):
    """A scheduler made of others. It uses their formulas, and never steps them."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], last_step: int, verbose: bool
    ) -> None:
        if any(part.optimizer is not optimizer for part in schedulers):
            raise ArgumentError("all the schedulers must belong to the same optimizer")
        self.schedulers = list(schedulers)
        super().__init__(optimizer, last_step, verbose)

    def get_lr(self, base_lr: float, step: int) -> float:
        return self._group_lr(0, base_lr, step)

    def state_dict(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in self.schedulers]
        return {**super().state_dict(), "schedulers": parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["schedulers"]
        if len(saved) != len(self.schedulers):
            raise ArgumentError(
                f"the state has {len(saved)} schedulers, not {len(self.schedulers)}"
            )
        for part, state in zip(self.schedulers, saved, strict=True):
            part.load_state_dict(state)
        super().load_state_dict({**state_dict, "schedulers": self.schedulers})


def _parts(schedulers: Iterable[LRScheduler]) -> list[LRScheduler]:
    parts = list(schedulers)
    if not parts:
        raise ArgumentError("schedulers is empty")
    for part in parts:
        if not isinstance(part, LRScheduler):
            raise ArgumentTypeError(
                f"only schedulers with get_lr(base_lr, step) can be combined, not "
                f"{type(part).__module__}.{type(part).__name__}"
            )
    return parts


class SequentialLR(_Composite):
    """Switch to the next scheduler at each milestone.

    It sees the global step, unless `interval_rescaling` (one bool, or one for each milestone)
    restarts the count at 0.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        interval_rescaling: bool | Sequence[bool] = False,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        parts = _parts(schedulers)
        self.milestones = _increasing("milestones", milestones)
        switches = len(parts) - 1
        if isinstance(interval_rescaling, bool):
            interval_rescaling = [interval_rescaling] * switches
        self.interval_rescaling = list(interval_rescaling)
        for name in ("milestones", "interval_rescaling"):
            if len(given := getattr(self, name)) != switches:
                raise ArgumentError(
                    f"{name} must have length {switches}, one for each switch: {given}"
                )
        super().__init__(optimizer, parts, last_step, verbose)

    def _group_lr(self, group: int, base_lr: float, step: int) -> float:
        passed = bisect_right(self.milestones, step)
        if passed and self.interval_rescaling[passed - 1]:
            step -= self.milestones[passed - 1]
        return self.schedulers[passed]._group_lr(group, base_lr, step)


class ChainedScheduler(_Composite):
    """Apply every scheduler at every step, each to the result of the one before."""

    def __init__(self, schedulers: Sequence[LRScheduler]) -> None:
        parts = _parts(schedulers)
        super().__init__(parts[0].optimizer, parts, last_step=-1, verbose=False)

    def _group_lr(self, group: int, base_lr: float, step: int) -> float:
        for part in self.schedulers:
            base_lr = part._group_lr(group, base_lr, step)
        return base_lr


class WarmupLR(_Composite):
    """Start at `warmup_factor` times the rate, and hand over after `warmup_iters` steps.

    With `warmup_prefix` the inner scheduler starts from its step 0 at the handover.
    """

    def __init__(
        self,
        scheduler_or_optimizer: LRScheduler | Optimizer,
        warmup_factor: float = 1 / 3,
        warmup_iters: int = 5,
        warmup_method: str = "linear",
        warmup_prefix: bool = False,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        if warmup_method not in ("linear", "constant"):
            raise ArgumentError(f"warmup_method is 'linear' or 'constant', not {warmup_method!r}")
        self.warmup_factor = _fraction("warmup_factor", warmup_factor)
        self.warmup_iters = _non_negative("warmup_iters", warmup_iters)
        self.warmup_method = warmup_method
        self.warmup_prefix = warmup_prefix
        if isinstance(scheduler_or_optimizer, Optimizer):
            super().__init__(scheduler_or_optimizer, [], last_step, verbose)
        else:
            parts = _parts([scheduler_or_optimizer])
            super().__init__(parts[0].optimizer, parts, last_step, verbose)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["schedulers"]
        if len(saved) == len(self.schedulers) + 1:  # OneFlow saves the warm-up as a first part
            saved = saved[1:]
        super().load_state_dict({**state_dict, "schedulers": saved})

    def _group_lr(self, group: int, base_lr: float, step: int) -> float:
        if step >= self.warmup_iters:
            inner_step = step - self.warmup_iters if self.warmup_prefix else step
            return self._inner_lr(group, base_lr, inner_step)
        start = base_lr * self.warmup_factor
        if self.warmup_method == "constant":
            return start
        end = base_lr if self.warmup_prefix else self._inner_lr(group, base_lr, self.warmup_iters)
        return start + (end - start) * step / self.warmup_iters

    def _inner_lr(self, group: int, base_lr: float, step: int) -> float:
        return self.schedulers[0]._group_lr(group, base_lr, step) if self.schedulers else base_lr


class ReduceLROnPlateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """Multiply the rate by `factor` once the metric given to `step` stops improving."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | list[float] = 0,
        eps: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        settings = (mode, factor, patience, threshold, threshold_mode, cooldown, min_lr, eps)
        super().__init__(optimizer, *settings)
        self.verbose = verbose

    @property
    def last_step(self) -> int:
        return self.last_epoch

    @property
    def num_bad_steps(self) -> int:
        return self.num_bad_epochs

    def step(self, metrics: float | torch.Tensor) -> None:
        before = [float(group["lr"]) for group in self.optimizer.param_groups]
        super().step(metrics.item() if isinstance(metrics, torch.Tensor) else metrics)
        for index, (old, new) in enumerate(zip(before, self.get_last_lr(), strict=True)):
            if self.verbose and new != old:
                _announce(self, self.last_step, index, new)

    def state_dict(self) -> dict[str, Any]:
        ours = {theirs: name for name, theirs in _TORCH_NAMES.items()}
        return {ours.get(key, key): value for key, value in super().state_dict().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({_TORCH_NAMES.get(k, k): v for k, v in state_dict.items()})


def _saved(setting: object) -> object:
    """Copy a setting. A mapping keeps its class, since a subclass may read it by attribute."""
    return copy.copy(with_builtin_containers(setting) if isinstance(setting, Sequence) else setting)


def _announce(scheduler: object, step: int, group: int, lr: float | torch.Tensor) -> None:
    """Print a verbose scheduler's line, once for all ranks."""
    if get_rank() == 0:
        print(f"{type(scheduler).__name__}: step {step}, group {group}: learning rate {lr:.6g}")


def _positive(name: str, value: _Number) -> _Number:
    if not value > 0:
        raise ArgumentError(f"{name} must be positive, not {value}")
    return value


def _non_negative(name: str, value: _Number) -> _Number:
    if not value >= 0:
        raise ArgumentError(f"{name} must be at least 0, not {value}")
    return value


def _fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} must be between 0 and 1, not {value}")
    return value


def _increasing(name: str, values: Iterable[int]) -> list[int]:
    values = list(values)
    if any(later <= earlier for earlier, later in pairwise(values)):
        raise ArgumentError(f"{name} must be increasing, not {values}")
    return values


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
