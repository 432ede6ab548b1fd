"""Parameter groups that a checkpoint has and the resumed program has not added yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from braidflow._base.errors import UnsuitableCheckpointError
from braidflow._eager.optim.groups import parse_group

_METHOD = "add_param_group"


class LaterGroups:
    """Stands in for one optimizer's `add_param_group`, which gives such a group its saved state.

    A program that adds the group at a step that is now past never calls it, so a graph's next
    step adds what is still missing.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, first: int, frozen: Iterable[torch.Tensor]
    ) -> None:
        """Take the loaded groups from `first` on out of the optimizer."""
        earlier = self.of(optimizer)
        self._optimizer, self._frozen = optimizer, set(map(id, frozen))
        self._groups = optimizer.param_groups[first:]
        del optimizer.param_groups[first:]
        self.waiting = list(self._groups)
        params = [param for group in self._groups for param in group["params"]]
        self._slots = {p: optimizer.state.pop(p) for p in params if p in optimizer.state}
        self._first = first
        self._options = self._present_options()
        self.when_complete: dict[int, Callable[[], None]] = earlier.when_complete if earlier else {}
        """What has to be loaded once all groups exist, by the id of its target."""
        vars(optimizer)[_METHOD] = self

    @staticmethod
    def of(optimizer: torch.optim.Optimizer) -> LaterGroups | None:
        found = vars(optimizer).get(_METHOD)
        return found if isinstance(found, LaterGroups) else None

    def __call__(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        given = given if isinstance(given, (torch.Tensor, set)) else list(given)
        params = set(map(id, parse_group({"params": given}, {}).parameters))
        for group in self._groups:
            if params == set(map(id, group["params"])):
                self._groups = [other for other in self._groups if other is not group]
                while any(other is group for other in self.waiting):
                    self._add_next()
                return
        if self.waiting:
            raise UnsuitableCheckpointError(
                f"the loaded state has {len(self.waiting)} more parameter groups, and this one "
                "is none of them: add those first"
            )
        type(self._optimizer).add_param_group(self._optimizer, {**param_group, "params": given})

    def complete(self, is_stepping: bool) -> None:
        """Add the groups that the program has not."""
        if is_stepping and self.waiting and self._present_options() != self._options:
            raise UnsuitableCheckpointError(
                "the program has changed the optimizer's options since loading, while the "
                f"saved parameter group {len(self._optimizer.param_groups)} did not exist: "
                "call add_param_group for it first"
            )
        while self.waiting:
            self._add_next()
        while self.when_complete:
            self.when_complete.popitem()[1]()

    def discard(self) -> None:
        del vars(self._optimizer)[_METHOD]

    def _add_next(self) -> None:
        self._optimizer.param_groups.append(group := self.waiting.pop(0))
        for param in group["params"]:
            param.requires_grad_(id(param) not in self._frozen)
            if param in self._slots:
                self._optimizer.state[param] = self._slots.pop(param)

    def _present_options(self) -> list[str]:
        return [repr({**g, "params": None}) for g in self._optimizer.param_groups[: self._first]]
