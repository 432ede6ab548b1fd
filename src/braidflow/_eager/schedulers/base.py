"""The base class of schedulers, and the argument checks that they share."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch.optim import Optimizer

from braidflow._base.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from braidflow._base.rank_variables import get_rank

__all__ = ["LRScheduler"]


class LRScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's rate to `get_lr(initial_lr, step)`. Subclass it and write `get_lr`.

    Construction applies step `last_step + 1`, so set a subclass's attributes first.
    """

    def __init__(self, optimizer: Optimizer, last_step: int = -1, verbose: bool = False) -> None:
        # PyTorch's constructor is passed over: it wraps `optimizer.step` for its own protocol.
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
        self.step()

    def get_lr(self, base_lr: float, step: int) -> float:  # type: ignore[override]
        """The rate at `step` of a group whose initial rate is `base_lr`."""
        raise UnsupportedError(f"{type(self).__name__} must define get_lr(base_lr, step)")

    def step(self) -> None:  # type: ignore[override]
        """Move on one step, and write the new rates to the optimizer."""
        self.last_step += 1
        groups = self.optimizer.param_groups
        for group in groups[len(self.base_lrs) :]:  # added since the last step
            self.base_lrs.append(group.setdefault("initial_lr", float(group["lr"])))
        self._last_lr = [
            self._group_lr(index, float(base_lr), self.last_step)
            for index, base_lr in enumerate(self.base_lrs)
        ]
        for index, (group, lr) in enumerate(zip(groups, self._last_lr, strict=True)):
            group["lr"] = lr
            if self.verbose:
                announce(self, self.last_step, index, lr)

    def state_dict(self) -> dict[str, Any]:
        return {key: copy.copy(value) for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the position and settings. The current rate is part of the optimizer's state."""
        vars(self).update({key: copy.copy(value) for key, value in state_dict.items()})

    def _group_lr(self, group: int, base_lr: float, step: int) -> float:
        """`get_lr`, for the schedulers that may treat each group in its own way."""
        return self.get_lr(base_lr, step)


def announce(scheduler: object, step: int, group: int, lr: Any) -> None:
    """Print a verbose scheduler's line, once for all ranks."""
    if get_rank() == 0:
        print(f"{type(scheduler).__name__}: step {step}, group {group}: learning rate {lr:.6g}")


def positive(name: str, value: Any) -> Any:
    if not value > 0:
        raise ArgumentError(f"{name} must be positive, not {value}")
    return value


def non_negative(name: str, value: Any) -> Any:
    if not value >= 0:
        raise ArgumentError(f"{name} must be at least 0, not {value}")
    return value


def fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} must be between 0 and 1, not {value}")
    return value


def increasing(name: str, values: Iterable[int]) -> list[int]:
    values = list(values)
    if any(later <= earlier for earlier, later in pairwise(values)):
        raise ArgumentError(f"{name} must be increasing, not {values}")
    return values
