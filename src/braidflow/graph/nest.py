"""Take a graph's nested inputs or outputs apart into tensors and a hashable structure."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow.errors import GraphArgumentError
from braidflow.sbp.kinds import Sbp
from braidflow.sbp.placement import Placement

MAX_DEPTH = 64
TENSOR = "tensor"
_CONSTANTS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, frozenset, enum.Enum),
    *(np.generic, torch.dtype, torch.device, torch.Size, torch.Generator, Placement, Sbp),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, torch.nn.Module),
)


class Constant(NamedTuple):
    kind: type  # 1, 1.0 and True are equal, but build different jobs.
    value: Any


class Container(NamedTuple):
    kind: type
    keys: tuple[Any, ...] | None
    items: tuple[Any, ...]


def flatten(nest: Any, tensors: list[torch.Tensor], depth: int = 0) -> Any:
    """Append the nest's tensors to `tensors`, and return the rest."""
    if isinstance(nest, torch.Tensor):
        tensors.append(nest)
        return TENSOR
    if isinstance(nest, _CONSTANTS):
        return Constant(type(nest), nest)
    if depth > MAX_DEPTH:
        raise GraphArgumentError(f"a graph's inputs and outputs may nest {MAX_DEPTH} deep at most")
    if isinstance(nest, (tuple, list)):
        return Container(type(nest), None, tuple([flatten(x, tensors, depth + 1) for x in nest]))
    fields = nest if isinstance(nest, dict) else _attributes(nest)
    items = tuple([flatten(item, tensors, depth + 1) for item in fields.values()])
    return Container(type(nest), tuple(fields), items)


def rebuild(structure: Any, tensors: Iterator[Any]) -> Any:
    if structure is TENSOR:
        return next(tensors)
    if type(structure) is Constant:
        return structure.value
    kind, keys, parts = structure
    items = [rebuild(part, tensors) for part in parts]
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    nest = kind.__new__(kind)
    for key, item in zip(keys, items, strict=True):
        (nest if isinstance(nest, dict) else vars(nest))[key] = item
    return nest


def argument_leaves(arguments: Container) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of `(args, kwargs)`, each with a path such as `args[0]['rows']`."""
    for name, structure in zip(("args", "kwargs"), arguments.items, strict=True):
        yield from _leaves(structure, name)


def _leaves(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    if type(structure) is not Container:
        yield path, structure
        return
    for index, item in enumerate(structure.items):
        yield from _leaves(item, f"{path}[{structure.keys[index] if structure.keys else index!r}]")


def _attributes(instance: Any) -> dict[str, Any]:
    # Only an object that is nothing but its attributes can be taken apart and made again.
    kind = type(instance)
    plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if not plain or slots or not hasattr(instance, "__dict__"):
        hint = "; use flow.tensor(array)" if isinstance(instance, np.ndarray) else ""
        raise GraphArgumentError(f"a graph cannot take or return a {kind.__name__}{hint}")
    return vars(instance)
