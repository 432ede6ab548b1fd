"""The modules, optimizers, schedulers and loss scalers that a traced function reaches.

`scan.py` finds most of them without running it. What that misses is added when a recording meets
it, and the recording then starts again.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from braidflow._base.errors import GraphSetupError
from braidflow._checkpoint.plain_state import scheduler_state
from braidflow._checkpoint.restoring import LoadPlan, resume_scheduler
from braidflow._compiler.graph.blocks import ModuleBlock, block_for
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.traced.scan import (
    Scan,
    is_optimizer,
    is_stepped,
    is_wanted,
    name_in,
    unbound,
)
from braidflow._compiler.runtime.optimizers import Trainer, checked_trainer
from braidflow._tensor.wrapper import layout_of

_LOOSE = "loose_parameters"
"""The name of the module that holds the parameters which are in no other."""
_OTHER_STATE = "System-Train-State-"
_MOST_NAMESAKES = 64


class RosterChanged(BaseException):
    """Ends a recording, which must start again. The program's `except Exception` lets it pass."""


class SteppedByFunction(Trainer):
    """The function steps the scheduler itself, which is here only for its state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, None)
        self.replaced: dict[int, torch.Tensor | None] = {}
        """By parameter id, what the latest step has put in the place of a gradient."""

    @property
    def _steps_scheduler(self) -> bool:
        return False

    def step_eagerly(self) -> None:
        given = [(p, p.grad) for group in self.optimizer.param_groups for p in group["params"]]
        super().step_eagerly()
        self.replaced = {id(p): p.grad for p, old in given if old is not None and p.grad is not old}


class Roster:
    """Keeps a graph's `blocks` and `trainers` in line with what its function reaches."""

    def __init__(
        self,
        function: Callable[..., object],
        blocks: dict[str, ModuleBlock],
        trainers: list[Trainer],
        config: GraphConfig,
        is_reserved: Callable[[str], bool],
    ) -> None:
        self.function, self._is_reserved = function, is_reserved
        inner, arguments = unbound(function)
        self.bound = {inner.__name__: inner, **arguments}
        """The function within a method or a `partial`, and the arguments that those give it."""
        self._blocks, self._trainers, self._config = blocks, trainers, config
        self.others: dict[str, Any] = {}
        """The optimizers, schedulers and scalers, by name."""
        self.takes_steps = True
        """False after `add_optimizer`: the graph then takes the steps, and the function none."""
        self._scanned: set[str] = set()
        self._met: list[str] = []

    def leave_steps_to_graph(self) -> None:
        if self.takes_steps:
            self.takes_steps, self.others, self._trainers[:] = False, {}, []

    def note_training(self) -> bool:
        """Note that the function trains. Tell whether that is news which changes its recording."""
        is_news, self._config._training = not self._config.training, True
        return is_news and self._config._options.micro_batches > 1

    def scan(self) -> bool:
        """Add what the function names. An object replaces the one that had its name before."""
        found: dict[str, Any] = {}
        for name, value in Scan(self.function).found:
            if not any(value is other for other in found.values()):
                found[self._unused(name, found)] = value
        return self._add_all(found.items(), is_scanned=True)

    def add_arguments(self, leaves: Mapping[str, object]) -> bool:
        """Add a call's arguments, given by their paths.

        Modules count only if something trains, or if one is cut into stages.
        """
        parameters = inspect.signature(self.function).parameters.values()
        named = dict(enumerate(p.name for p in parameters if p.kind < p.VAR_POSITIONAL))
        found = [
            (re.sub(r"^args\[(\d+)\]", lambda at: named.get(int(at[1]), at[0]), path), value)
            for path, value in leaves.items()
            if is_wanted(value)
        ]
        trains = self._config.training or any(is_optimizer(value) for _, value in found)
        return (trains or any(_has_stages(value) for _, value in found)) and self.add(found)

    def add(self, found: Iterable[tuple[str, Any]]) -> bool:
        """Add objects, each with an expression that gives it. Tell whether any is new."""
        return self._add_all([(name_in(text), value) for text, value in found], is_scanned=False)

    def assign(self, name: str, value: object) -> bool:
        """Take an attribute of the graph, if it is an optimizer, a scheduler or a scaler."""
        if not (self.takes_steps and is_stepped(value)):
            return False
        self.others = {key: other for key, other in self.others.items() if other is not value}
        self._put(name, value)
        return True

    def note_assigned(self, name: str, module: torch.nn.Module) -> None:
        """The program has given the graph a module, which so needs no other name."""
        self._scanned.discard(name)
        for other in (self._scanned | set(self._met)) & self._blocks.keys() - {name}:
            if any(self._blocks[other]._block_origin is part for part in module.modules()):
                self._remove(other)

    def spare_modules(self) -> set[str]:
        """Name the modules that a state may lack: found ones, unless the function trains them."""
        return set() if self.takes_steps and self._config.training else {*self._scanned, _LOOSE}

    def _add_all(self, found: Iterable[tuple[str, Any]], is_scanned: bool) -> bool:
        def wholes_first(entry: tuple[str, Any]) -> int:
            return -len([*entry[1].modules()]) if isinstance(entry[1], torch.nn.Module) else 0

        is_new = False
        for name, value in sorted(found, key=wholes_first):
            if self._has(value) or (is_stepped(value) and not self.takes_steps):
                continue
            is_new = True
            if isinstance(value, torch.Tensor):
                self._add_loose(name, value)
            elif is_scanned and name in self._scanned:
                self._remove(name)
                self._put(name, value)
            else:
                name = self._unused(name, self._blocks | self.others)
                self._scanned.add(name) if is_scanned else self._note_met(name)
                self._put(name, value)
        return is_new

    def _note_met(self, name: str) -> None:
        """Let go of the oldest namesake, or a function that is given new models would keep all."""
        self._met.append(name)
        base = name.rstrip("0123456789_")
        namesakes = [other for other in self._met if other.rstrip("0123456789_") == base]
        if len(namesakes) > _MOST_NAMESAKES:
            self._met.remove(namesakes[0])
            self._remove(namesakes[0])

    def _has(self, value: object) -> bool:
        roots = [block._block_origin for block in self._blocks.values()]
        held: Iterable[object] = self.others.values()
        if isinstance(value, torch.nn.Module):
            held = (part for root in roots for part in root.modules())
        elif isinstance(value, torch.Tensor):
            held = (param for root in roots for param in root.parameters())
        return any(value is each for each in held)

    def _unused(self, name: str, taken: Mapping[str, object]) -> str:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        return next(each for each in names if each not in taken and not self._is_reserved(each))

    def _put(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            self._blocks[name] = block_for(value, "", name, self._config)
        else:
            self.others[name] = value
            self._match_trainers()

    def _remove(self, name: str) -> None:
        self._blocks.pop(name, None)
        if self.others.pop(name, None) is not None:
            self._match_trainers()

    def _add_loose(self, name: str, parameter: Any) -> None:
        if _LOOSE not in self._blocks:
            self._put(_LOOSE, torch.nn.Module())
        table = self._blocks[_LOOSE]._block_origin._parameters
        table[self._unused(name, table)] = parameter

    def _match_trainers(self) -> None:
        """Have one trainer for each optimizer, with the first of its schedulers."""
        known = {id(trainer.optimizer): trainer for trainer in self._trainers}
        optimizers = [each for each in self.others.values() if is_optimizer(each)]
        self._trainers[:] = [known.get(id(each)) or SteppedByFunction(each) for each in optimizers]
        self._config._training |= bool(optimizers)
        for trainer in self._trainers:
            own = (s for s in self.of_kind(LRScheduler) if s.optimizer is trainer.optimizer)
            trainer.scheduler = next(own, None)

    def of_kind(self, kind: type) -> list[Any]:
        return [each for each in self.others.values() if isinstance(each, kind)]

    def trainer_of(self, optimizer: torch.optim.Optimizer) -> SteppedByFunction:
        checked_trainer(optimizer, None)
        own = (trainer for trainer in self._trainers if isinstance(trainer, SteppedByFunction))
        return next(trainer for trainer in own if trainer.optimizer is optimizer)

    # The state that the trainers leave out: that of scalers, and of further schedulers.

    def _with_own_state(self) -> dict[str, Any]:
        covered = {id(each) for t in self._trainers for each in (t.optimizer, t.scheduler)}
        return {
            _OTHER_STATE + n: each for n, each in self.others.items() if id(each) not in covered
        }

    def state_dict(self) -> dict[str, object]:
        return {key: scheduler_state(each) for key, each in self._with_own_state().items()}

    def plan_load(self, plan: LoadPlan, saved: Mapping[str, object]) -> None:
        targets = self._with_own_state()
        for key in (key for key in saved if key.startswith(_OTHER_STATE)):
            if key in targets:
                plan.call(
                    functools.partial(resume_scheduler, targets[key], plan.values(saved[key]))
                )
            elif plan.strict:
                name = key.removeprefix(_OTHER_STATE)
                raise GraphSetupError(
                    f"the state has that of {name!r}, which the function does not name: assign it "
                    f"first, as in graph.{name} = {name}"
                )


def _has_stages(value: object) -> bool:
    layouts = map(layout_of, value.parameters()) if isinstance(value, torch.nn.Module) else ()
    return len({layout.placement for layout in layouts if layout}) > 1
