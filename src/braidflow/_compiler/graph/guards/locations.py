"""Locations: the attributes, items, cells and contents in which Python state is held.

A location is read and written without running any of its owner's code, such as a property or an
overridden `__getitem__`.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import operator
import random
import reprlib
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._compiler.runtime.executable import traits

CONTAINERS = (list, dict, set, collections.deque, bytearray)
_EQUAL_BY_VALUE = (int, str, bytes, range, set, frozenset, torch.device, torch.Size)
_EQUAL_BY_TEXT = (float, complex, np.generic)  # As numbers, 0.0 is -0.0, and a NaN is not itself.


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()
"""The value of a location that holds nothing, such as a missing attribute."""


class StandIn:
    """Takes an attribute's place while `build` runs, and so is no state to guard."""


class AnyTensorLike:
    """In a guard, matches any tensor with this one's shape, dtype and layout."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch_internals.no_torch_functions():
            self.traits = traits(tensor)


@dataclass(eq=False)
class Location:
    """Something that holds a value, with the functions that read and write it."""

    owner: object
    key: Hashable
    """None if the location is the whole object. Then `get` returns a copy or a size."""
    label: str
    """Its name in messages, such as `model.scale`."""
    get: Callable[[], Any]
    put: Callable[[Any], object]
    before: Any = field(init=False)
    """The value when the location was first seen."""

    def __post_init__(self) -> None:
        self.before = self.get()

    def has_changed(self, by_value: bool = True) -> bool:
        by_value = by_value or isinstance(self.owner, generator_types())
        return not is_equivalent(self.get(), self.before, by_value, self.key is None)

    def describe_change(self) -> str:
        if isinstance(self.owner, generator_types()):
            return f"`build` draws from {self.label}"
        if self.key is None and not isinstance(self.owner, CONTAINERS):
            return f"{self.label} has changed"
        return f"{self.label} was {_brief(self.before)} and is now {_brief(self.get())}"


@functools.cache
def generator_types() -> tuple[type, ...]:
    """Return the classes of random generators. A constant would import `numpy.random` early."""
    return random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, but never runs a `__class__` property, which a proxy may have."""
    return issubclass(type(value), kinds)


def entry_location(owner: object, table: Mapping[Any, Any], key: Hashable, label: str) -> Location:
    """Return the location of a key in a dict, which is `owner` or holds its attributes."""
    kind: Any = dict if isinstance(table, dict) else type(table)
    writable: Any = table

    def put(value: object) -> None:
        if isinstance(owner, type):
            _set_attribute(owner, key, value)
        elif value is ABSENT:
            writable.pop(key, None)
        else:
            writable[key] = value

    return Location(owner, key, label, functools.partial(kind.get, table, key, ABSENT), put)


def list_item_location(items: list[object], index: int, label: str) -> Location:
    def get() -> object:
        return items[index] if -len(items) <= index < len(items) else ABSENT

    def put(value: object) -> None:
        if value is not ABSENT and get() is not ABSENT:
            items[index] = value

    return Location(items, index, label, get, put)


def slot_location(owner: object, name: str, label: str) -> Location:
    """Return the location of an attribute that is in no dict, such as a cell's `cell_contents`."""

    def get() -> object:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):
            return ABSENT

    return Location(owner, name, label, get, functools.partial(_set_attribute, owner, name))


def environment_location(environment: Mapping[str, str], name: str) -> Location:
    def get() -> object:
        return sys.intern(environment[name]) if name in environment else ABSENT

    return Location(environment, name, f"the environment variable {name}", get, lambda _: None)


def size_location(owner: object, table: Sized, label: str) -> Location:
    return Location(owner, None, f"the size of {label}", table.__len__, lambda _: None)


def contents_location(owner: Any, label: str) -> Location:
    """Return the location of all that a container, array, context variable or generator holds."""
    get: Callable[[], object]
    put: Callable[..., object]
    if isinstance(owner, CONTAINERS):
        get, put = functools.partial(_copy, owner), functools.partial(refill, owner)
    elif isinstance(owner, np.ndarray):
        get, put = owner.copy, functools.partial(np.copyto, owner)
    elif isinstance(owner, ContextVar):
        get, put = functools.partial(owner.get, ABSENT), lambda _: None
    elif isinstance(owner, random.Random):
        get, put = owner.getstate, owner.setstate
    elif isinstance(owner, np.random.RandomState):
        get, put = functools.partial(owner.get_state, legacy=False), owner.set_state
    else:
        bits = getattr(owner, "bit_generator", owner)
        get, put = lambda: bits.state, functools.partial(setattr, bits, "state")
    return Location(owner, None, label, get, put)


def refill(container: Any, items: Any) -> None:
    """Replace a container's items in place."""
    kind = _built_in(container)
    kind.clear(container)
    if isinstance(container, dict):
        for key, item in items.items():
            kind.__setitem__(container, key, item)
    else:
        (kind.update if kind is set else kind.extend)(container, items)


def _copy(container: Iterable[object]) -> object:
    if isinstance(container, dict):
        return dict(_built_in(container).items(container))
    return set(container) if isinstance(container, set) else list(container)


def _built_in(container: object) -> Any:
    """Return the built-in base class. A subclass's methods may do anything, such as load items."""
    return next(k for k in (collections.OrderedDict, *CONTAINERS) if isinstance(container, k))


def is_equivalent(a: Any, b: Any, by_value: bool = True, is_copy: bool = False) -> bool:
    """Tell whether code would do the same with either value.

    Without `by_value`, two containers must be the same object, unless `is_copy` says that the
    outermost ones are copies.
    """
    if a is b:
        return True
    if (kind := type(a)) is not type(b):
        return (
            type(b) is AnyTensorLike
            and is_a(a, torch.Tensor)
            and AnyTensorLike(a).traits == b.traits
        )
    if issubclass(kind, _EQUAL_BY_TEXT):
        return repr(a) == repr(b)
    if kind is types.MethodType:
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    if not (by_value or is_copy) and issubclass(kind, (*CONTAINERS, np.ndarray)):
        return False
    if kind in _EQUAL_BY_VALUE:
        return bool(a == b)
    if issubclass(kind, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if kind is dict:
        a, b = [*a, *a.values()], [*b, *b.values()]
    elif kind is not list and not issubclass(kind, tuple):
        return False
    if len(a) != len(b):
        return False
    return all(map(operator.is_, a, b)) or all(map(is_equivalent, a, b, itertools.repeat(by_value)))


def _set_attribute(owner: object, name: Hashable, value: object) -> None:
    kind: Any = type if isinstance(owner, type) else object
    if value is ABSENT:
        kind.__delattr__(owner, name)
    else:
        kind.__setattr__(owner, name, value)


def _brief(value: object) -> str:
    """Describe a value. Objects are not printed, since printing a global tensor is a collective."""
    items = value if isinstance(value, (*CONTAINERS, tuple)) else [value]
    plain = (types.NoneType, _Absent, enum.Enum, torch.dtype, *_EQUAL_BY_VALUE, *_EQUAL_BY_TEXT)
    if all(isinstance(x, plain) for x in (items.values() if isinstance(items, dict) else items)):
        return reprlib.repr(value)
    return f"a {type(value).__name__} " + (
        f"of {len(items)}" if items is value else f"at {id(value):#x}"
    )
