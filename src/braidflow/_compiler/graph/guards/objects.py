"""The graph of the objects that `build` reaches, and the locations in them.

Attributes and items are looked up here as Python would, but without running the objects' own code.
The edges tell which objects were there before `build`, and so may be there at the next call.
"""

from __future__ import annotations

import argparse
import collections
import functools
import gc
import itertools
import os
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.collector import functions_of
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.graph.guards.code import Link, is_library_object
from braidflow._compiler.graph.guards.locations import (
    ABSENT,
    CONTAINERS,
    Location,
    contents_location,
    entry_location,
    environment_location,
    generator_types,
    is_a,
    list_item_location,
    size_location,
    slot_location,
)

SCALARS = (types.NoneType, int, float, complex, str, bytes, np.generic, torch.dtype, torch.Size)
"""Immutable values, which hold no state."""
COLLECTIONS = (*CONTAINERS, tuple, frozenset, types.MappingProxyType)
STACK = object()
"""The holder of arguments and results, which may be temporary objects."""
UNKNOWN = object()
"""The result of a link that only running code could follow, such as a property."""
Found = tuple[list[Location], Any]
"""The locations that decide a link's result, and that result."""

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_CACHED_FUNCTION = type(functools.cache(id))
_NO_ATTRIBUTES: Mapping[str, object] = {}
_FUNCTION_PARTS: dict[type, Sequence[str]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
}


class ObjectGraph:
    """Objects by id, with who holds whom. It keeps them all alive, so that no id is reused."""

    def __init__(self, blocks: Sequence[ModuleBlock]) -> None:
        """Start from the blocks, whose tensors, children and hooks the step cache checks itself."""
        self.modes: dict[torch.nn.Module, bool] = {}
        """The `training` flag of each module whose flag was read."""
        self.new: set[int] = set()
        """The objects that `build` is known to have made."""
        self._owned = {id(block._block_origin) for block in blocks}
        self._objects: dict[int, tuple[object, str]] = {}
        self._roots: set[int] = set()
        self._children: dict[int, set[int]] = collections.defaultdict(set)
        self._members: dict[int, list[object]] = {}
        self._closures: dict[int, list[FunctionType]] = collections.defaultdict(list)
        self._inner: set[int] = set()
        """The code of the functions that `build` may have defined."""
        self._locations: dict[tuple[int, Hashable], Location] = {}
        for block in blocks:
            label = block._block_settings.name_prefix + block._block_settings.name
            for part in (self.add(None, block, label)._block_origin, block._block_assigned):
                self.add(block, part, label)

    def add(self, holder: object, value: Any, label: str) -> Any:
        """Note that `holder` holds the value, and return the value. With None, it is a root."""
        if is_a(value, SCALARS):
            return value
        (self._roots if holder is None else self._children[id(holder)]).add(id(value))
        if id(value) in self._objects:
            return value
        self._objects[id(value)] = value, label
        if is_a(value, FunctionType):
            if value.__closure__:
                self._closures[id(value.__code__)].append(value)
            for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                self.add(value, default, f"a default of {label}")
        for part in _FUNCTION_PARTS.get(type(value), ()):
            self.add(value, getattr(value, part), label)
        # The interpreter calls methods such as `__call__`, which no chain names.
        if is_a(value, type) and not is_library_object(value):
            for member in list(vars(value).values()):
                if is_a(member, (FunctionType, *_FUNCTION_PARTS)):
                    self.add(value, member, label)
        if is_a(value, type) or is_user_object(value):
            for kind in _classes(value):
                self.add(value, kind, kind.__name__)
        return value

    def label(self, value: object) -> str:
        return self._objects[id(value)][1]

    def modules(self) -> list[torch.nn.Module]:
        """Return the modules that `build` has reached and did not make."""
        return [x for x in self._old() if is_a(x, torch.nn.Module) and not is_a(x, ModuleBlock)]

    def preexisting(self) -> set[int]:
        """Return the objects that were certainly there before `build`."""
        return self._reachable([*self._roots, *map(id, self.modules())])

    def of_unknown_age(self) -> set[int]:
        """Return the objects that may have been there before, such as results of native code."""
        return self._reachable(map(id, filter(is_user_object, self._old())))

    def in_modules(self) -> set[int]:
        """Return the objects that modules hold, directly or through other objects."""
        modules = (id(x) for x in self._old() if is_a(x, torch.nn.Module))
        return self._reachable(modules, ends=(type, FunctionType, ModuleType))

    def members(self, value: Any) -> list[object]:
        """List the objects that native code could take out of this one, such as a list's items."""
        if id(value) in self._members:
            return self._members[id(value)]
        members: Iterable[object]
        if is_a(value, (dict, types.MappingProxyType)):
            items = dict.items(value) if is_a(value, dict) else value.items()
            members = itertools.chain.from_iterable(items)
        elif is_a(value, COLLECTIONS):
            members = value
        elif is_a(value, functools.partial):
            members = value.func, value.args, value.keywords
        elif is_a(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
            members = () if is_a(value.__self__, ModuleType) else (value.__self__,)
        elif type(value) is weakref.ref:
            members = (value(),)
        elif is_a(value, ContextVar):
            members = (value.get(None),)
        elif is_a(value, _CACHED_FUNCTION):  # The results that it keeps.
            parts = (part for part in gc.get_referents(value) if part is not vars(value))
            members = [x for p in parts for x in (p.values() if type(p) is dict else (p,))]
        else:
            return []
        label = f"an item of {self.label(value)}"
        found = [self.add(value, x, label) for x in members if not is_a(x, SCALARS)]
        return self._members.setdefault(id(value), found)

    def cells(self, code: CodeType, values: Mapping[str, object]) -> dict[str, list[Location]]:
        """Return a running function's closure cells by name. Its frame shows only their values."""
        found: dict[str, list[Location]] = collections.defaultdict(list)
        self._inner.update(map(id, code.co_consts))
        is_unknown = id(code) not in self._closures and id(code) not in self._inner
        if is_unknown and set(code.co_freevars) - {"__class__"}:
            # Only native code holds the function, as with a tensor's hook. This is slow, but rare.
            for function in functions_of(code):
                self.add(None, function, code.co_name)
        for function in tuple(self._closures.get(id(code), ())):
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            locations = {name: slot_location(cell, "cell_contents", name) for name, cell in cells}
            if all(
                location.before is values.get(name, ABSENT) for name, location in locations.items()
            ):
                for name, location in locations.items():
                    cell = self.add(function, location.owner, name)
                    found[name].append(
                        self._locations.setdefault((id(cell), location.key), location)
                    )
                    self._value(cell, found[name][-1])
        return found

    def variable(self, namespace: dict[str, object], name: str) -> Found:
        """Look up a global variable."""
        location = self._entry(self.add(None, namespace, ""), namespace, name, name)
        return [location], self._value(namespace, location)

    def environment(self, name: str) -> Location:
        return self._location(
            self.add(None, os.environ, "os.environ"), name, environment_location, name
        )

    def contents(self, owner: object) -> Location:
        return self._location(owner, contents_location, contents_location, self.label(owner))

    def size(self, owner: Any) -> Location:
        """Return the location of a container's length, or of an object's number of attributes."""
        table = owner if is_a(owner, CONTAINERS) else _attributes_of(owner)
        return self._location(owner, size_location, size_location, table, self.label(owner))

    def attribute_names(self, owner: object) -> list[str]:
        kinds = [kind for kind in _classes(owner) if not is_library_object(kind)]
        shared = [name for k in kinds for name, value in vars(k).items() if not callable(value)]
        return [n for n in (*_attributes_of(owner), *shared) if is_a(n, str) and n[:2] != "__"]

    def follow(self, owner: Any, link: Link) -> Found:
        """Take one step along a chain."""
        key: Any = link.key
        if is_a(owner, SCALARS) or owner is ABSENT:
            return [], ABSENT
        if link.kind in ("attribute", "getattr"):
            is_item = is_a(owner, dict) and hasattr(type(owner), "__getattr__")
            return ([], UNKNOWN) if is_item else self.attribute(owner, key)
        label = f"{self.label(owner)}[{key!r}]"
        if link.kind == "len":
            return ([self.size(owner)], ABSENT) if type(owner) in CONTAINERS else ([], UNKNOWN)
        if type(owner) in _DICTS:
            location = self._entry(owner, owner, key, label)
        elif type(owner) is list and type(key) is int:
            location = self._location(owner, key, list_item_location, key, label)
        else:
            return [], UNKNOWN
        return [location], self._value(owner, location)

    def attribute(self, owner: Any, name: str) -> Found:
        """Look up an attribute. Each dict that Python would search gives a location."""
        if is_library_object(owner):
            return [], ABSENT
        if name == "__class__":
            return [], self.add(owner, type(owner), type(owner).__name__)
        if is_a(owner, (*generator_types(), np.ndarray)):
            return [], ABSENT if name in ("shape", "ndim", "size", "dtype") else UNKNOWN
        if is_a(owner, ModuleBlock):
            return self._block_attribute(owner, name)
        table = _attributes_of(owner)
        if is_a(owner, torch.Tensor) and (name not in table or name.startswith("_")):
            return [], ABSENT
        label = f"{self.label(owner)}.{name}"
        if name == "__dict__":
            return [], self.add(owner, table, label)
        if is_a(owner, torch.nn.Module) and (found := self._module_part(owner, name, label)):
            return found
        locations = []
        for holder in _classes(owner) if is_a(owner, type) else (owner, *_classes(owner)):
            table, location = _attributes_of(holder), None
            if table is not _NO_ATTRIBUTES and not is_library_object(holder):
                locations.append(location := self._entry(holder, table, name, label))
            if name not in table:
                continue
            value = (
                self._value(holder, location) if location else self.add(STACK, table[name], label)
            )
            if not (is_a(holder, type) and hasattr(type(value), "__get__")):
                return locations, value
            if is_a(value, types.MemberDescriptorType) and not is_a(owner, type):
                location = self._location(owner, name, slot_location, name, label)
                return [location], self._value(owner, location)
            return locations, value if is_a(value, FunctionType) else UNKNOWN
        return locations, UNKNOWN if hasattr(type(owner), "__getattr__") else ABSENT

    def _block_attribute(self, block: ModuleBlock, name: str) -> Found:
        own, assigned, label = vars(block), block._block_assigned, f"{self.label(block)}.{name}"
        if name in assigned:
            location = self._entry(self.add(block, assigned, label), assigned, name, label)
            return [location], self._value(assigned, location)
        if name == "__dict__" or (name == "training" and name in own):
            return [], ABSENT
        if name in own["_modules"]:
            return [], self.add(block, own["_modules"][name], label)
        return self.attribute(self.add(block, block._block_origin, self.label(block)), name)

    def _module_part(self, module: torch.nn.Module, name: str, label: str) -> Found | None:
        """Look up a module's mode, hooks, tensors or children. Return None for other names."""
        own, is_owned = vars(module), id(module) in self._owned
        if name == "training" and name in own:
            if id(module) not in self.new:
                self.modes.setdefault(module, own[name])
            return [], ABSENT
        if name in own and (
            name in torch_internals.MODULE_TABLES or name in torch_internals.MODULE_HOOKS
        ):
            return [], self.add(module, (*own[name].values(),) if is_owned else own[name], label)
        for table in (
            own[part] for part in torch_internals.MODULE_TABLES if name in own.get(part, ())
        ):
            self.add(module, table, label)
            locations = [] if is_owned else [self._entry(table, table, name, label)]
            return locations, self.add(table, table[name], label)
        return None

    def _value(self, holder: object, location: Location) -> object:
        """Read a location. A value that `build` has put there may be new, so it gets no holder."""
        value = location.get()
        return self.add(holder if value is location.before else STACK, value, location.label)

    def _location(
        self, owner: object, key: Hashable, make: Callable[..., Location], *args: object
    ) -> Location:
        if (location := self._locations.get((id(owner), key))) is None:
            location = self._locations[id(owner), key] = make(owner, *args)
        return location

    def _entry(
        self, owner: object, table: Mapping[Any, Any], key: Hashable, label: str
    ) -> Location:
        """Return one location for a key, whether reached as an attribute, an item or a global."""
        where = id(owner if is_a(owner, type) else table), key
        if where not in self._locations:
            self._locations[where] = entry_location(owner, table, key, label)
        return self._locations[where]

    def _old(self) -> list[Any]:
        return [value for key, (value, _) in self._objects.items() if key not in self.new]

    def _reachable(self, starts: Iterable[int], ends: tuple[type, ...] = ()) -> set[int]:
        found, pending = set(), list(starts)
        while pending:
            if (key := pending.pop()) not in found and not is_a(self._objects[key][0], ends):
                found.add(key)
                pending += self._children.get(key, ())
        return found


def is_user_object(value: object) -> bool:
    """Tell whether an object may have attributes that the program has set."""
    if is_a(value, (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)):
        return True
    return not (is_a(value, (type, ModuleType, torch.Tensor)) or is_library_object(type(value)))


def _classes(owner: Any) -> tuple[type, ...]:
    return (owner if is_a(owner, type) else type(owner)).__mro__


def _attributes_of(owner: object) -> Mapping[str, Any]:
    if is_a(owner, (type, threading.local)):
        return vars(owner)
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES
