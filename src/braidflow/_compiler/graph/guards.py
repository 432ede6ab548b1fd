"""The Python state that a plan depends on, and the changes that its `build` makes to that state."""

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


ABSENT: Any = _Absent()


class AnyLike:
    """Stands, in a guard, for a tensor whose values `build` has not used."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch_internals.no_torch_functions():
            self.traits = traits(tensor)


@dataclass(eq=False)
class Place:
    """Something that holds a value: an attribute, an item, a cell, or the contents of an object."""

    owner: object
    key: Hashable
    """None if it is about the whole object, and then `get` returns a copy or a size."""
    label: str
    get: Callable[[], Any]
    put: Callable[[Any], object]
    before: Any = field(init=False)

    def __post_init__(self) -> None:
        self.before = self.get()

    def has_changed(self, by_value: bool = True) -> bool:
        by_value = by_value or isinstance(self.owner, generator_types())
        return not same(self.get(), self.before, by_value, self.key is None)

    def describe_change(self) -> str:
        if isinstance(self.owner, generator_types()):
            return f"`build` draws from {self.label}"
        if self.key is None and not isinstance(self.owner, CONTAINERS):
            return f"{self.label} has changed"
        return f"{self.label} was {_brief(self.before)} and is now {_brief(self.get())}"


@functools.cache
def generator_types() -> tuple[type, ...]:
    """A function, so that importing braidflow does not import `numpy.random`."""
    return random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator


def is_a(value: object, kinds: Any) -> bool:
    """As `isinstance`, which would run a proxy's `__class__`."""
    return issubclass(type(value), kinds)


def entry(owner: object, table: Mapping[Any, Any], key: Hashable, label: str) -> Place:
    """A key of a dict, which may hold the attributes of `owner`."""
    kind: Any = dict if isinstance(table, dict) else type(table)
    writable: Any = table

    def put(value: Any) -> None:
        if isinstance(owner, type):
            _set_attribute(owner, key, value)
        elif value is ABSENT:
            writable.pop(key, None)
        else:
            writable[key] = value

    return Place(owner, key, label, functools.partial(kind.get, table, key, ABSENT), put)


def list_item(items: list[Any], index: int, label: str) -> Place:
    def get() -> Any:
        return items[index] if -len(items) <= index < len(items) else ABSENT

    def put(value: Any) -> None:
        if value is not ABSENT and get() is not ABSENT:
            items[index] = value

    return Place(items, index, label, get, put)


def slot(owner: object, name: str, label: str) -> Place:
    """An attribute that has no entry in a dict, such as a closure's `cell_contents`."""

    def get() -> Any:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):
            return ABSENT

    return Place(owner, name, label, get, functools.partial(_set_attribute, owner, name))


def variable(environment: Mapping[str, str], name: str) -> Place:
    def get() -> Any:
        return sys.intern(environment[name]) if name in environment else ABSENT

    return Place(environment, name, f"the environment variable {name}", get, lambda _: None)


def size(owner: object, table: Sized, label: str) -> Place:
    return Place(owner, None, f"the size of {label}", table.__len__, lambda _: None)


def contents(owner: Any, label: str) -> Place:
    """What a container, an array, a context variable or a random generator holds."""
    get: Callable[[], Any]
    put: Callable[[Any], object]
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
    return Place(owner, None, label, get, put)


def refill(container: Any, items: Any) -> None:
    kind = _built_in(container)
    kind.clear(container)
    if isinstance(container, dict):
        for key, item in items.items():
            kind.__setitem__(container, key, item)
    else:
        (kind.update if kind is set else kind.extend)(container, items)


def _copy(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(_built_in(container).items(container))
    return set(container) if isinstance(container, set) else list(container)


def _built_in(container: object) -> Any:
    """The methods of a subclass may do anything, such as loading items on demand."""
    return next(k for k in (collections.OrderedDict, *CONTAINERS) if isinstance(container, k))


def same(a: Any, b: Any, by_value: bool = True, is_copy: bool = False) -> bool:
    """Tell whether code would do the same with either. `by_value` admits equal lists and dicts."""
    if a is b:
        return True
    if (kind := type(a)) is not type(b):
        return type(b) is AnyLike and is_a(a, torch.Tensor) and AnyLike(a).traits == b.traits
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
    return all(map(operator.is_, a, b)) or all(map(same, a, b, itertools.repeat(by_value)))


class Guards:
    """Places that must hold what they held when `build` began."""

    def __init__(self, places: Iterable[Place], by_value: bool) -> None:
        self._places, self._by_value = list(places), by_value
        # Nearly every call finds the very same objects, which needs no loop in Python.
        single = [p for p in self._places if p.key is not None]
        self._getters, self._values = [p.get for p in single], [p.before for p in single]
        copies = [p for p in self._places if p.key is None]
        empty = {p for p in copies if isinstance(p.owner, CONTAINERS) and not p.before}
        self._empty = [p.owner for p in empty]
        self._copies = [p for p in copies if p not in empty]

    def hold(self) -> bool:
        if any(self._empty):
            return False
        if not all(map(operator.is_, map(operator.call, self._getters), self._values)):
            return not any(map(self._fails, self._places))
        return not (self._copies and any(map(self._fails, self._copies)))

    def failures(self) -> list[str]:
        return [place.describe_change() for place in self._places if self._fails(place)]

    def _fails(self, place: Place) -> bool:
        return place.has_changed(self._by_value)


def _set_attribute(owner: Any, name: Any, value: Any) -> None:
    kind: Any = type if isinstance(owner, type) else object
    if value is ABSENT:
        kind.__delattr__(owner, name)
    else:
        kind.__setattr__(owner, name, value)


def _brief(value: object) -> str:
    """Objects are not printed: with a global tensor inside, that would be a collective."""
    items = value if isinstance(value, (*CONTAINERS, tuple)) else [value]
    plain = (types.NoneType, _Absent, enum.Enum, torch.dtype, *_EQUAL_BY_VALUE, *_EQUAL_BY_TEXT)
    if all(isinstance(x, plain) for x in (items.values() if isinstance(items, dict) else items)):
        return reprlib.repr(value)
    return f"a {type(value).__name__} " + (
        f"of {len(items)}" if items is value else f"at {id(value):#x}"
    )
