"""Take a graph's nested inputs or outputs apart into tensors and a hashable structure."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Final, Literal, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphArgumentError
from braidflow._base.sizes import SYMBOLIC, all_interned, interned
from braidflow._compiler.trace.lazy_floats import LazyFloat
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.supplies import HostValue
from braidflow._tensor.layout.layout import Placement, Sbp
from braidflow._tensor.local import Parameter

_MAX_DEPTH = 64
TENSOR: Final = "tensor"
"""Marks where a tensor was taken out."""
_ITEM: Final = "item"
"""Marks an attribute of a dict that is also its item of the same name."""
_SEQUENCES = (tuple, list, set, slice)
_CONSTANTS = (
    *(type(None), type(...), bool, int, complex, str, bytes, range, frozenset, enum.Enum),
    *(np.generic, torch.dtype, torch.device, torch.Size, torch.Generator, Placement, Sbp),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, torch.nn.Module),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
)


class Constant(NamedTuple):
    kind: type  # 1, 1.0 and True are equal, but build different jobs.
    value: object


class Float(NamedTuple):
    text: str  # As numbers, 0.0 would find the plan of -0.0, and a NaN would not find its own.

    @property
    def value(self) -> float:
        return float(self.text)


class MadeModule(NamedTuple):
    """A module whose tensors `build` has computed. It comes back as a copy with real ones."""

    value: torch.nn.Module
    lazy: tuple[tuple[int, bool | None], ...]
    """The id of each lazy tensor in it, with `requires_grad` for a parameter and else None."""


class Supplied(NamedTuple):
    """An output other than a tensor, which each call makes anew."""

    fetch: Callable[[], object]

    @property
    def value(self) -> object:
        return self.fetch()


class Container(NamedTuple):
    """A list, tuple, dict or plain object, with the structures of its items and attributes."""

    kind: type
    keys: tuple[Hashable, ...] | None
    items: tuple[Structure, ...]
    attributes: tuple[tuple[str, Structure | Literal["item"]], ...] = ()


Leaf = Literal["tensor"] | Constant | Float | MadeModule | Supplied
Structure = Leaf | Container
"""A nest without its tensors."""


def flatten(nest: Any, tensors: list[torch.Tensor], depth: int = 0) -> Structure:
    """Append the nest's tensors to `tensors`, and return its structure."""
    if isinstance(nest, torch.Tensor):
        tensors.append(nest)
        return TENSOR
    if depth > _MAX_DEPTH:
        raise GraphArgumentError(f"a graph's inputs and outputs may nest {_MAX_DEPTH} deep at most")
    kind, depth = type(nest), depth + 1
    if kind is tuple or kind is list:
        return Container(kind, None, tuple([flatten(x, tensors, depth) for x in nest]))
    if kind is dict:
        items = tuple([flatten(x, tensors, depth) for x in nest.values()])
        return Container(kind, tuple(nest), items)
    if kind is float:
        return Float(repr(nest))
    if isinstance(nest, SYMBOLIC):
        return Constant(kind, interned(nest))
    if kind is torch.Size:
        return Constant(kind, torch.Size(all_interned(nest)))
    if isinstance(nest, torch.nn.Module) and (lazy := _lazy_tensors(nest)):
        tensors += lazy
        roles = (x.requires_grad if isinstance(x, torch.nn.Parameter) else None for x in lazy)
        return MadeModule(nest, tuple(zip(map(id, lazy), roles, strict=True)))
    if isinstance(nest, (*_CONSTANTS, float)) and kind is not LazyFloat:
        return Constant(kind, nest)
    if isinstance(nest, HostValue):
        return Supplied(nest._as_output())
    if isinstance(nest, collections.UserDict) and getattr(nest, "encodings", None):
        nest = kind(nest.data)  # A tokenizer's record of the text is new in every batch.
    keys = tuple(nest) if isinstance(nest, dict) else None
    items = tuple([flatten(x, tensors, depth) for x in _items(nest)])
    attributes: list[tuple[str, Structure | Literal["item"]]] = [
        (name, _ITEM if keys and name in keys and nest[name] is x else flatten(x, tensors, depth))
        for name, x in _attributes(nest).items()
    ]
    return Container(kind, keys, items, tuple(attributes))


def flatten_arguments(
    args: tuple[Any, ...], kwargs: dict[str, object], tensors: list[torch.Tensor]
) -> Container:
    """Like `flatten((args, kwargs), tensors)`, but quicker for the usual call."""
    if kwargs or not all(map(isinstance, args, itertools.repeat(torch.Tensor))):
        return Container(tuple, None, (flatten(args, tensors, 1), flatten(kwargs, tensors, 1)))
    tensors += args
    return _only_tensors(len(args))


@functools.cache
def _only_tensors(count: int) -> Container:
    args = Container(tuple, None, tuple(TENSOR for _ in range(count)))
    return Container(tuple, None, (args, Container(dict, (), ())))


def rebuild(structure: Structure, tensors: Iterator[object]) -> Any:
    """Make the nest again, with the next of `tensors` wherever one was taken out."""
    if structure == TENSOR:
        return next(tensors)
    if isinstance(structure, MadeModule):
        return _real_module(structure, tensors)
    if not isinstance(structure, Container):
        return structure.value
    kind: Any = structure.kind
    items = [rebuild(part, tensors) for part in structure.items]
    if issubclass(kind, _SEQUENCES):
        nest = kind(*items) if kind is slice or hasattr(kind, "_make") else kind(items)
    else:
        nest = kind.__new__(kind)
        for key, item in zip(structure.keys or (), items, strict=True):
            nest[key] = item
    for name, part in structure.attributes:
        object.__setattr__(nest, name, nest[name] if part == _ITEM else rebuild(part, tensors))
    return nest


def argument_leaves(arguments: Container) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of `(args, kwargs)`, each with a path such as `args[0]['rows']`."""
    for name, structure in zip(("args", "kwargs"), arguments.items, strict=True):
        yield from _leaves(structure, name)


def _leaves(structure: Structure, path: str) -> Iterator[tuple[str, Leaf]]:
    if not isinstance(structure, Container):
        yield path, structure
        return
    for index, item in enumerate(structure.items):
        yield from _leaves(item, f"{path}[{structure.keys[index] if structure.keys else index!r}]")
    for name, part in structure.attributes:
        if part != _ITEM:
            yield from _leaves(part, f"{path}.{name}")


def _held_tensors(module: torch.nn.Module) -> dict[int, torch.Tensor]:
    parts = [vars(getattr(part, "_block_origin", part)) for part in module.modules()]
    return {id(x): x for x in torch_internals.tree_flatten(parts)[0] if isinstance(x, torch.Tensor)}


def _lazy_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [x for x in _held_tensors(module).values() if isinstance(x, LazyTensor)]


def _real_module(made: MadeModule, tensors: Iterator[Any]) -> torch.nn.Module:
    """Copy the module around the call's results and the real tensors that it has already."""
    real = {key: next(tensors) for key, _ in made.lazy}
    held = _held_tensors(made.value)
    if held.keys().isdisjoint(real):  # It is older than the graph, which has put it back as it was.
        return made.value
    real |= {key: Parameter(real[key], on) for key, on in made.lazy if on is not None}
    return copy.deepcopy(made.value, held | real)


def _items(nest: object) -> Iterable[object]:
    if isinstance(nest, slice):
        return nest.start, nest.stop, nest.step
    if isinstance(nest, dict):
        return nest.values()
    if isinstance(nest, (tuple, list, set)):
        return nest
    # Only an object that is nothing but its attributes can be taken apart and made again.
    kind: Any = type(nest)
    plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
    if not plain or not (hasattr(nest, "__dict__") or hasattr(kind, "__slots__")):
        hint = "use tensors and Python constants, in tuples, lists, dicts or dataclasses"
        if isinstance(nest, np.ndarray):
            hint = "use flow.tensor(array), or mesh.batch(array) for a model on a mesh"
        raise GraphArgumentError(f"a graph cannot take or return a {kind.__name__}; {hint}")
    return ()


def _attributes(instance: object) -> dict[str, object]:
    state = object.__getstate__(instance)
    parts = state if isinstance(state, tuple) else (state,)  # With slots, it is a pair.
    found = {name: value for part in parts for name, value in (part or {}).items()}
    if isinstance(instance, collections.defaultdict):
        found["default_factory"] = instance.default_factory
    return found
