"""Stand in for an optimizer, and for its parameter groups."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from braidflow._base import torch_internals
from braidflow._base.context import replaced
from braidflow._base.errors import JobError
from braidflow._compiler.graph.guards.code import is_library_object
from braidflow._compiler.graph.guards.locations import (
    Location,
    StandIn,
    entry_location,
    is_equivalent,
)
from braidflow._compiler.graph.traced.gradients import Gradients
from braidflow._compiler.graph.traced.overriding import Method
from braidflow._compiler.graph.traced.roster import Roster, SteppedByFunction
from braidflow._compiler.graph.traced.script import Event, Script
from braidflow._compiler.graph.traced.writer import Writer, is_lazy
from braidflow._compiler.ir.job import Value
from braidflow._compiler.trace.lazy_tensor import LazyTensor


class OptimizerStandIn:
    def __init__(
        self, optimizer: Optimizer, roster: Roster, writer: Writer, gradients: Gradients
    ) -> None:
        self.optimizer, self.writer = optimizer, writer
        self._roster, self._gradients = roster, gradients
        self._state, self._has_hooks = optimizer.state, torch_internals.has_step_hooks(optimizer)
        self._steps: list[Event] = []
        self.groups = _Groups(Group(self, n) for n in range(len(optimizer.param_groups)))
        self._params = [param for group in optimizer.param_groups for param in group["params"]]
        self.options_read: list[Location] = []
        self.unrepeatable: str | None = None
        self.has_run_own_code = False
        """Whether a step has run hooks or a class of the program's, which may change anything."""

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        step, zero_grad = Method(self.take_step), Method(self._clear)
        with replaced(self.optimizer, param_groups=self.groups, step=step, zero_grad=zero_grad):
            yield

    def with_gradients(self) -> list[LazyTensor]:
        return self._gradients.having_one(self._params)

    def take_step(self, closure: object = None, *, flag: torch.Tensor | None = None) -> None:
        """Add a step, which is skipped if there is a `flag` and it is false."""
        if closure is not None:
            raise JobError("a graph's optimizer takes no closure: call backward(), and then step()")
        optimizer, writer = self.optimizer, self.writer
        trainer, lazy = self._roster.trainer_of(optimizer), self.with_gradients()
        if any(param._data_assigned for param in lazy):
            raise JobError("a traced function cannot assign `.data` before step(): use copy_()")
        found = writer.recorder.gradients()
        gradients = {variable: found[variable] for variable in map(writer.feed_of, lazy)}
        self._steps.append(event := Event(optimizer, trainer))
        writer.mark(event, [] if flag is None else [flag], gradients, lazy)
        vars(optimizer)["state"] = _StateAfterStep()
        if self._has_hooks or not is_library_object(type(optimizer)):
            self.has_run_own_code = True
            variables = {id(writer.recorder.bound[variable]): variable for variable in gradients}
            parts = trainer, event, writer.script, variables
            writer.defer(optimizer, functools.partial(_follow_replaced, *parts))

    def _clear(self, set_to_none: Any = None) -> None:
        if set_to_none is None:  # OneFlow's optimizers have another default than PyTorch's.
            signature = inspect.signature(type(self.optimizer).zero_grad)
            default = signature.parameters.get("set_to_none")
            set_to_none = default is None or default.default
        self._gradients.clear(self._params, set_to_none)

    def restore_state(self) -> None:
        vars(self.optimizer)["state"] = self._state

    def finish(self) -> None:
        """Tell the steps which other feeds they use, now that all feeds are known."""
        if any(group.was_changed_directly() for group in self.groups):
            raise JobError(
                "a traced function must reach a parameter group that it changes through "
                "optimizer.param_groups"
            )
        with torch_internals.no_torch_functions():
            own: list[object] = [param for param in self._params if param.requires_grad]
        own += [option for group in self.groups for option in group.first.values()]
        own += torch_internals.tree_flatten([*self._state.values()])[0]
        feeds, recorder = self.writer.feeds_among(own), self.writer.recorder
        if self._has_hooks:
            feeds |= {feed.value for feed in recorder.feeds if feed.kind in ("variable", "free")}
        for event in self._steps:
            event.changes |= feeds


def _follow_replaced(
    trainer: SteppedByFunction, step: Event, script: Script, variables: Mapping[int, Value]
) -> None:
    """Deal with the gradients that a step has replaced, as a hook that clears them does."""
    replaced, trainer.replaced = trainer.replaced, {}
    for key, grad in replaced.items():
        variable, later = variables[key], script.events[script.events.index(step) + 1 :]
        uses = [event for event in later if variable in event.gradients]
        if uses == later[-1:] and uses[0].gradients[variable] is step.gradients[variable]:
            script.gradients.replaced[key] = grad
        elif uses:
            raise JobError(
                f"{type(trainer.optimizer).__name__}.step() or one of its hooks has replaced a "
                "gradient that the function goes on to use: leave that to the function"
            )


class _StateAfterStep(StandIn, MutableMapping[Any, Any]):
    def _refuse(self, *_: object) -> NoReturn:
        raise JobError("optimizer.state changes within the step: use it after the call")

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _refuse


class _Groups(StandIn, tuple["Group", ...]):
    pass


class Group(StandIn, MutableMapping[str, Any]):
    """Stands in for a parameter group, so that the step depends only on the options it reads."""

    def __init__(self, owner: OptimizerStandIn, number: int) -> None:
        self.owner, self._number = owner, number
        self._real = owner.optimizer.param_groups[number]
        self.first, self.copy = dict(self._real), copy.copy(self._real)
        self._written: set[str] = set()
        self._is_scheduled, self._is_known = False, True

    def was_changed_directly(self) -> bool:
        return any(self.first.get(key) is not value for key, value in self._real.items())

    def note_scheduler_step(self, is_known: bool) -> None:
        self._is_scheduled, self._is_known = True, self._is_known and is_known
        tensors = {key: x.clone() for key, x in self.copy.items() if isinstance(x, torch.Tensor)}
        self.copy.update(tensors)  # A scheduler writes to these in place.

    def __getitem__(self, key: str) -> Any:
        if key != "params":
            self._note_read(key)
        return self.copy[key]

    def _note_read(self, key: str) -> None:
        owner, optimizer, number = self.owner, self.owner.optimizer, self._number

        def get() -> object:  # Loading a state replaces the groups.
            return optimizer.param_groups[number].get(key)

        def require(assumed: object) -> None:
            if not is_equivalent(get(), assumed):
                raise JobError(
                    f"{type(optimizer).__name__}.step() or one of its hooks has changed {key!r}, "
                    "which the function goes on to read: read it after the call"
                )

        if self._is_scheduled:
            if not self._is_known:
                raise JobError(f"{key!r} depends on a scheduler's metric: read it after the call")
            owner.unrepeatable = f"it reads {key!r} after a scheduler's step; do so outside"
        elif key not in self._written:
            location = entry_location(self._real, self._real, key, f"the option {key!r}")
            location.get, location.before = get, self.first.get(key)
            owner.options_read.append(location)
        assumed = self.copy.get(key)
        if owner.has_run_own_code and not is_lazy(assumed):
            owner.writer.defer(optimizer, require, assumed)

    def __setitem__(self, key: str, value: object) -> None:
        if key == "params" or key.startswith("clip_grad"):
            raise JobError(f"a traced function cannot assign a group's {key!r}")
        optimizer, number = self.owner.optimizer, self._number

        def assign(real: Any) -> None:
            optimizer.param_groups[number][key] = real.item() if torch.is_tensor(real) else real

        self.owner.writer.defer(optimizer, assign, value)
        self._written.add(key)
        self.copy[key] = value

    def __delitem__(self, key: str) -> None:
        raise JobError(f"a traced function cannot delete a group's {key!r}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy)

    def __len__(self) -> int:
        return len(self.copy)

    # As in OneFlow's groups.
    parameters = property(lambda self: self["params"])
    options = property(lambda self: self)
