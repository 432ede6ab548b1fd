"""Describe an optimizer's update as data, so that a graph can run it on the optimizer's state."""

from __future__ import annotations

import inspect
from itertools import chain
from operator import is_, methodcaller
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._eager.optim.optimizer import Optimizer
from braidflow._eager.optim.slots import whole_slots
from braidflow._eager.optim.standard import StandardOptimizer
from braidflow._eager.optim.updates import ALGORITHMS, Algorithm, Options, Slots
from braidflow._tensor.wrapper import local_piece

__all__ = ["Stepper", "describe"]

_values = methodcaller("values")


class Stepper:
    """What a graph needs to do the work of `optimizer.step()` itself."""

    def __init__(self, optimizer: torch.optim.Optimizer, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self._optimizer = optimizer
        self._state: list[Any] = []
        # By first parameter: the slots' names, the parameters' pieces, and the slots' pieces.
        self._found: dict[int, tuple[Any, list[Tensor], Slots]] = {}

    def notice_changes(self) -> None:
        """Call before each step's `slots`: anyone may have replaced part of `optimizer.state`."""
        if not _same(self._present_state(), self._state):
            self._found.clear()

    def slots(self, group: Options, params: list[Tensor]) -> Slots:
        """This rank's pieces of the slots of `params`, as `optimizer.state` holds them now."""
        names, pieces = self.algorithm.slots(group), [*map(local_piece, params)]
        found = self._found.get(id(params[0]))
        if found is None or found[0] != names or not _same(found[1], pieces):
            whole = whole_slots(self._optimizer, self.algorithm, group, params)
            slots = {name: list(map(local_piece, column)) for name, column in whole.items()}
            found = self._found[id(params[0])] = names, pieces, slots
            self._state = self._present_state()
        return found[2]

    def _present_state(self) -> list[Any]:
        state = self._optimizer.state
        return [*state, *chain.from_iterable(map(_values, state.values()))]

    @property
    def next_step(self) -> int:
        """The number of the coming update, from 1. PyTorch's Adam counts in its slots instead."""
        return self._optimizer._steps_done + 1 if isinstance(self._optimizer, Optimizer) else 0

    def advance(self) -> None:
        """Count an update that has been made."""
        torch_internals.mark_stepped(self._optimizer)
        if isinstance(self._optimizer, Optimizer):
            self._optimizer._steps_done += 1


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def describe(optimizer: torch.optim.Optimizer) -> Stepper | None:
    """Return a stepper for the optimizer, or None if only its own `step()` can do its work."""
    if torch_internals.has_step_hooks(optimizer):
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
