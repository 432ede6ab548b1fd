"""Describe an optimizer's update as data, so that a graph can run it on the optimizer's state."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from operator import is_

import torch
from torch import Tensor

from braidflow import _torch
from braidflow.optim.optimizer import Optimizer
from braidflow.optim.slots import whole_slots
from braidflow.optim.standard import StandardOptimizer
from braidflow.runtime.updates import ALGORITHMS, Algorithm, Options, Slots
from braidflow.tensor.wrapper import local_piece

__all__ = ["Stepper", "describe"]


class Stepper:
    """What a graph needs to do the work of `optimizer.step()` itself."""

    def __init__(self, optimizer: torch.optim.Optimizer, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self._optimizer = optimizer
        # By first parameter: the tensors that were last checked, and the answer made from them.
        self._checked: dict[int, tuple[list[Tensor | None], Slots]] = {}

    def slots(self, group: Options, params: list[Tensor]) -> Slots:
        """This rank's pieces of the slots of `params`, as `optimizer.state` holds them now."""
        names = self.algorithm.slots(group)
        key = id(params[0]) if params else 0
        if key in self._checked:
            checked, pieces = self._checked[key]
            current = self._tensors(names, params)
            if len(current) == len(checked) and all(map(is_, current, checked)):
                return pieces
        whole = whole_slots(self._optimizer, self.algorithm, group, params)
        pieces = {name: list(map(local_piece, column)) for name, column in whole.items()}
        self._checked[key] = self._tensors(names, params), pieces
        return pieces

    @property
    def next_step(self) -> int:
        """The number of the coming update, from 1. PyTorch's Adam counts in its slots instead."""
        return self._optimizer._steps_done + 1 if isinstance(self._optimizer, Optimizer) else 0

    def advance(self) -> None:
        """Count an update that has been made."""
        _torch.mark_stepped(self._optimizer)
        if isinstance(self._optimizer, Optimizer):
            self._optimizer._steps_done += 1

    def _tensors(self, names: Iterable[str], params: list[Tensor]) -> list[Tensor | None]:
        states = map(self._optimizer.state.__getitem__, params)
        slots = [state.get(name) for state in states for name in names]
        return [*map(local_piece, params), *slots]


def describe(optimizer: torch.optim.Optimizer) -> Stepper | None:
    """Return a stepper for the optimizer, or None if only its own `step()` can do its work."""
    if _torch.has_step_hooks(optimizer):
        return None
    if isinstance(optimizer, StandardOptimizer) and _inherits_step(optimizer, StandardOptimizer):
        algorithm = optimizer._algorithm
        return Stepper(optimizer, algorithm) if algorithm.elementwise else None
    if (
        isinstance(optimizer, torch.optim.Adam)
        and _inherits_step(optimizer, torch.optim.Adam)
        and all(map(_is_plain_adam_group, optimizer.param_groups))
    ):
        return Stepper(optimizer, ALGORITHMS["torch_adam"])
    return None


def _inherits_step(optimizer: torch.optim.Optimizer, base: type[torch.optim.Optimizer]) -> bool:
    # PyTorch wraps `step` on each class that it instantiates.
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(base.step)


def _is_plain_adam_group(group: Options) -> bool:
    return not (
        group["capturable"]
        or group["differentiable"]
        or any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        or any(param.is_complex() for param in group["params"])
    )
