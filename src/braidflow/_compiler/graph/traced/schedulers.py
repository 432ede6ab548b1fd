"""Stand in for the steps of schedulers.

Each step is also rehearsed on copies of the groups, for a function that goes on to read a rate.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence, Set
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from braidflow._base import torch_internals
from braidflow._base.context import replaced
from braidflow._base.errors import JobError
from braidflow._checkpoint.plain_state import load_scheduler, scheduler_state
from braidflow._compiler.graph.traced.optimizers import Group, OptimizerStandIn
from braidflow._compiler.graph.traced.roster import Roster, RosterChanged
from braidflow._compiler.graph.traced.scan import is_stepped
from braidflow._compiler.graph.traced.writer import as_number, is_lazy


class Schedulers:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._is_rehearsing = roster, False
        self._rehearsed: dict[LRScheduler, object] = {}
        """The state that each had before."""
        self._unknown: set[int] = set()
        """The ids of those that could not be rehearsed, for lack of their metric."""

    def take_step(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        if self._is_rehearsing:  # It is a part of another scheduler.
            return type(scheduler).step(scheduler, *args, **kwargs)
        bound = inspect.signature(type(scheduler).step).bind(scheduler, *args, **kwargs)
        args, kwargs, owner = bound.args[1:], bound.kwargs, self._owner_of(scheduler)
        owner.writer.defer(owner.optimizer, lambda a, k: scheduler.step(*a, **k), args, kwargs)
        self.rehearse_step(scheduler, args, kwargs)

    def rehearse_step(
        self, scheduler: LRScheduler, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        is_known = not is_lazy((args, kwargs))
        with torch_internals.real_tensors():
            for group in self._owner_of(scheduler).groups:
                group.note_scheduler_step(is_known)
            with self._on_copies(scheduler):
                if scheduler not in self._rehearsed:
                    self._rehearsed[scheduler] = scheduler_state(scheduler)
                if is_known:
                    scheduler.step(*map(as_number, args), **kwargs)
                else:
                    self._unknown.add(id(scheduler))

    def undo_rehearsals(self) -> None:
        with torch_internals.real_tensors():
            for scheduler, state in self._rehearsed.items():
                with self._on_copies(scheduler):
                    load_scheduler(scheduler, state)

    def unrepeatable(self, read: Set[int]) -> str | None:
        """Say why no guard suffices, given the ids of the objects that the function has read."""
        if read & self._unknown:
            raise JobError("a scheduler's state depends on its metric: read it after the call")
        if read.isdisjoint(map(id, self._rehearsed)):
            return None
        return "it reads a scheduler that it steps; do so outside the function"

    def _owner_of(self, scheduler: LRScheduler) -> OptimizerStandIn:
        """Return the one that has the groups, also if the scheduler was given a wrapper of it."""
        optimizer = scheduler.optimizer
        if isinstance(group := optimizer.param_groups[0], Group):
            return group.owner
        if is_stepped(optimizer) and self._roster.add([("optimizer", optimizer)]):
            raise RosterChanged
        raise JobError("a traced function must step an optimizer before that optimizer's scheduler")

    @contextlib.contextmanager
    def _on_copies(self, scheduler: LRScheduler) -> Iterator[None]:
        owner = self._owner_of(scheduler)
        self._is_rehearsing = True
        try:
            with (
                replaced(owner.optimizer, param_groups=[group.copy for group in owner.groups]),
                warnings.catch_warnings(action="ignore"),
            ):
                yield
        finally:
            self._is_rehearsing = False
