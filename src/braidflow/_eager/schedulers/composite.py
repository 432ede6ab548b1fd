"""Schedulers made of other schedulers."""

# mypy: disable-error-code="override"
# `get_lr` has OneFlow's signature, not that of its PyTorch ancestor.

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from torch.optim import Optimizer

from braidflow._base.errors import ArgumentError, ArgumentTypeError
from braidflow._eager.schedulers.base import LRScheduler, fraction, increasing, non_negative


class _Composite(LRScheduler):
    """Asks its parts for their formulas. The parts themselves never advance."""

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
        self.milestones = increasing("milestones", milestones)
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
        self.warmup_factor = fraction("warmup_factor", warmup_factor)
        self.warmup_iters = non_negative("warmup_iters", warmup_iters)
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
