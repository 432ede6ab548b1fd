"""The modules, optimizers, schedulers and loss scalers that a traced function reaches.

They are looked for in its closure, globals and arguments, without running it. What that misses is
added when a recording meets it, and the recording then starts again.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._checkpoint.plain_state import scheduler_state
from braidflow._checkpoint.restoring import LoadPlan, resume_scheduler
from braidflow._compiler.graph.blocks import ModuleBlock, block_for
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.guards.code import accesses
from braidflow._compiler.graph.guards.locations import ABSENT, is_a, slot_location
from braidflow._compiler.graph.guards.objects import UNKNOWN, ObjectGraph
from braidflow._compiler.runtime.optimizers import Trainer, checked_trainer

_LOOSE = "loose_parameters"
"""The name of the module that holds the parameters which are in no other."""
_OTHER_STATE = "System-Train-State-"
_MOST_ITEMS = 64
"""A longer list or dict is taken for data, and is not searched before the function runs."""


class RosterChanged(BaseException):
    """Ends a recording, which must start again. The program's `except Exception` lets it pass."""


class _SteppedByFunction(Trainer):
    """The function steps the scheduler itself, which is here only for its state."""

    @property
    def _steps_scheduler(self) -> bool:
        return False


class Roster:
    """Keeps a graph's `blocks` and `trainers` in line with what its function reaches."""

    def __init__(
        self,
        function: FunctionType,
        blocks: dict[str, ModuleBlock],
        trainers: list[Trainer],
        config: GraphConfig,
        is_reserved: Callable[[str], bool],
    ) -> None:
        self.function, self._is_reserved = function, is_reserved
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
        for name, value in _Scan(self.function).found:
            if not any(value is other for other in found.values()):
                found[self._unused(name, found)] = value
        return self._add_all(found.items(), is_scanned=True)

    def add_arguments(self, leaves: Mapping[str, object]) -> bool:
        """Add a call's arguments, given by their paths. Modules count only if something trains."""
        code = inspect.unwrap(self.function).__code__
        named = dict(enumerate(code.co_varnames[: code.co_argcount]))
        found = [
            (re.sub(r"^args\[(\d+)\]", lambda at: named.get(int(at[1]), at[0]), path), value)
            for path, value in leaves.items()
            if _is_wanted(value)
        ]
        trains = self._config.training or any(_is_optimizer(value) for _, value in found)
        return trains and self.add(found)

    def add(self, found: Iterable[tuple[str, Any]]) -> bool:
        """Add objects, each with an expression that gives it. Tell whether any is new."""
        return self._add_all([(_name_in(text), value) for text, value in found], is_scanned=False)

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
        if len(namesakes) > _MOST_ITEMS:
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
        optimizers = [each for each in self.others.values() if _is_optimizer(each)]
        self._trainers[:] = [
            known.get(id(each)) or _SteppedByFunction(each, None) for each in optimizers
        ]
        self._config._training |= bool(optimizers)
        for trainer in self._trainers:
            own = (s for s in self.of_kind(LRScheduler) if s.optimizer is trainer.optimizer)
            trainer.scheduler = next(own, None)

    def of_kind(self, kind: type) -> list[Any]:
        return [each for each in self.others.values() if isinstance(each, kind)]

    def trainer_of(self, optimizer: torch.optim.Optimizer) -> Trainer:
        checked_trainer(optimizer, None)
        return next(trainer for trainer in self._trainers if trainer.optimizer is optimizer)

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


def is_stepped(value: object) -> bool:
    """Tell whether a value is an optimizer, a scheduler, or a scaler that is turned on."""
    if isinstance(value, GradScaler):
        return value.is_enabled()
    return _is_optimizer(value) or is_a(value, LRScheduler)


def _is_optimizer(value: object) -> bool:
    """One that only wraps another is recorded like any code, up to the other's `step`."""
    return is_a(value, torch.optim.Optimizer) and torch_internals.is_set_up(value)


def _is_wanted(value: Any) -> bool:
    if is_a(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) and value.requires_grad
    if is_a(value, torch.nn.Module):
        tensors = [*value.parameters(), *value.buffers()]
        return bool(tensors) and not any(map(torch.nn.parameter.is_lazy, tensors))
    return is_a(value, (torch.optim.Optimizer, LRScheduler, GradScaler)) and is_stepped(value)


def _name_in(expression: str) -> str:
    """Return `model` for `self.model`, and `nets_0` for `nets[0]`."""
    return "_".join(re.findall(r"\w+", expression.rpartition(".")[2])) or "module"


class _Scan:
    """Follows the chains in a function's code, and in that of the helpers in its file."""

    def __init__(self, function: FunctionType) -> None:
        self.found: list[tuple[str, Any]] = []
        self._objects, self._seen = ObjectGraph([]), set[tuple[int, int]]()
        self._file = inspect.unwrap(function).__code__.co_filename
        self._visit(function, "", None)

    def _visit(self, value: Any, text: str, owner: object) -> bool:
        """Look at a value, and tell whether a chain should go on from it."""
        if is_a(value, ModuleBlock):
            value = value._block_origin
        if _is_wanted(value):
            self.found.append((_name_in(text), value))
            return False
        if is_a(value, FunctionType) and (key := (id(value), id(owner))) not in self._seen:
            self._seen.add(key)
            if (function := inspect.unwrap(value)).__code__.co_filename == self._file:
                self._enter(function, owner)
        elif inspect.ismethod(value):
            self._visit(value.__func__, text, value.__self__)
        return value is not ABSENT and value is not UNKNOWN

    def _enter(self, function: FunctionType, owner: object) -> None:
        code, local = function.__code__, dict[str, object]()
        names = code.co_varnames[: code.co_argcount]
        local.update(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            local[name] = slot_location(cell, "cell_contents", name).before
        if owner is not None and names:
            local[names[0]] = owner
        starts = {"local": local, "global": function.__globals__}
        for access in (each for part in _with_inner(code) for each in accesses(part)):
            text, holder = access.name, None
            value: Any = starts.get(access.start or "", {}).get(text, ABSENT)
            for link in access.links:
                if not self._visit(value, text, holder):
                    break
                text += f"[{link.key}]" if link.kind in ("item", "get") else f".{link.key}"
                is_instance = not is_a(value, type) and not inspect.ismodule(value)
                holder = value if is_instance and link.kind == "attribute" else None
                value = self._objects.follow(self._objects.add(None, value, text), link)[1]
            else:
                self._visit(value, text, holder)
                self._visit_items(value, text)

    def _visit_items(self, value: Any, text: str) -> None:
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                self._visit(item, f"{text}[{key}]", None)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
