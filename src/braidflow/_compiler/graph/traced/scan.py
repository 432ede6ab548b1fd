"""Look for the objects of a training loop in a function's closure, globals and bound arguments."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from braidflow._base import torch_internals
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.graph.guards.code import accesses
from braidflow._compiler.graph.guards.locations import ABSENT, is_a, slot_location
from braidflow._compiler.graph.guards.objects import UNKNOWN, ObjectGraph

_CALLABLES = (FunctionType, MethodType, functools.partial)
_MOST_ITEMS = 64
"""A longer list or dict is taken for data, and is not searched."""


def is_stepped(value: object) -> bool:
    """Tell whether a value is an optimizer, a scheduler, or a scaler that is turned on."""
    if isinstance(value, GradScaler):
        return value.is_enabled()
    return is_optimizer(value) or is_a(value, LRScheduler)


def is_optimizer(value: object) -> bool:
    """One that only wraps another is recorded like any code, up to the other's `step`."""
    return is_a(value, torch.optim.Optimizer) and torch_internals.is_set_up(value)


def is_wanted(value: Any) -> bool:
    if is_a(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) and value.requires_grad
    if is_a(value, torch.nn.Module):
        tensors = [*value.parameters(), *value.buffers()]
        return bool(tensors) and not any(map(torch.nn.parameter.is_lazy, tensors))
    return is_a(value, (torch.optim.Optimizer, LRScheduler, GradScaler)) and is_stepped(value)


def name_in(expression: str) -> str:
    """Return `net` for `self.net`, `nets_0` for `nets[0]`, and `model` for `self`."""
    name = "_".join(re.findall(r"\w+", expression.rpartition(".")[2]))
    return "model" if name == "self" else name or "module"


def unbound(function: Any) -> tuple[Any, dict[str, object]]:
    """Return what is within decorators, methods and partials, and the arguments that they bind."""
    args: tuple[object, ...] = ()
    named: dict[str, object] = {}
    while is_a(function, _CALLABLES):
        if is_a(function, MethodType):
            function, args = function.__func__, (function.__self__, *args)
        elif is_a(function, functools.partial):
            args, named = (*function.args, *args), function.keywords | named
            function = function.func
        elif is_a(wrapped := vars(function).get("__wrapped__"), _CALLABLES):
            function = wrapped
        else:
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            return function, dict(zip(names, args, strict=False)) | named
    return function, {}


class Scan:
    """Follows the chains in a function's code, and in that of the helpers in its file."""

    def __init__(self, function: object) -> None:
        self.found: list[tuple[str, Any]] = []
        self._objects, self._seen = ObjectGraph([]), set[tuple[int, ...]]()
        self._file = unbound(function)[0].__code__.co_filename
        self._visit(function, "", None)

    def _visit(self, value: Any, text: str, owner: object) -> bool:
        """Look at a value, and tell whether a chain should go on from it."""
        if is_a(value, ModuleBlock):
            value = value._block_origin
        if is_wanted(value):
            self.found.append((name_in(text), value))
            return text == "self" and is_a(value, torch.nn.Module)  # It may hold its optimizer.
        if is_a(value, _CALLABLES):
            is_method = owner is not None and is_a(value, FunctionType)
            function, bound = unbound(MethodType(value, owner) if is_method else value)
            if inspect.isfunction(function) and function.__code__.co_filename == self._file:
                self._enter(function, bound)
        return value is not ABSENT and value is not UNKNOWN

    def _enter(self, function: FunctionType, bound: Mapping[str, object]) -> None:
        if (key := (id(function), *map(id, bound.values()))) in self._seen:
            return
        self._seen.add(key)
        code, local = function.__code__, dict(function.__kwdefaults__ or {})
        names = code.co_varnames[: code.co_argcount]
        local.update(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            local[name] = slot_location(cell, "cell_contents", name).before
        starts = {"local": {**local, **bound}, "global": function.__globals__}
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
