"""The objects that `build` reaches, and the places in them, found without running their code."""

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
from braidflow._compiler.graph import guards
from braidflow._compiler.graph.accesses import Link
from braidflow._compiler.graph.block import ModuleBlock
from braidflow._compiler.graph.guards import ABSENT, CONTAINERS, Place, generator_types, is_a
from braidflow._compiler.graph.libraries import is_library_object

ATOMS = (types.NoneType, int, float, complex, str, bytes, np.generic, torch.dtype, torch.Size)
COLLECTIONS = (*CONTAINERS, tuple, frozenset, types.MappingProxyType)
STACK = object()
"""The holder of arguments and results, which may be temporary."""
UNKNOWN: Any = object()
"""The result of a link that only running code could follow, such as a property."""
Found = tuple[list[Place], Any]
"""The places that decide a link's result, and that result."""

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_CACHED_FUNCTION = type(functools.cache(id))
_NO_ATTRIBUTES: Mapping[str, Any] = {}
_FUNCTION_PARTS: dict[type, Sequence[str]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
}


class Heap:
    """Objects go by their ids. All are kept alive, so that no id is used twice."""

    def __init__(self, blocks: Sequence[ModuleBlock]) -> None:
        """The tensors, children and hooks of the blocks' modules are followed elsewhere."""
        self.modes: dict[torch.nn.Module, bool] = {}
        """The mode in which each module was, if that was looked up."""
        self.new: set[int] = set()
        """The objects that `build` is known to have made."""
        self._owned = {id(block._block_origin) for block in blocks}
        self._objects: dict[int, tuple[Any, str]] = {}
        self._roots: set[int] = set()
        self._children: dict[int, set[int]] = collections.defaultdict(set)
        self._members: dict[int, list[Any]] = {}
        self._closures: dict[int, list[FunctionType]] = collections.defaultdict(list)
        self._inner: set[int] = set()
        """The code of the functions that `build` may have defined."""
        self._places: dict[tuple[int, Hashable], Place] = {}
        for block in blocks:
            label = block._block_settings.name_prefix + block._block_settings.name
            for part in (self.reach(None, block, label)._block_origin, block._block_assigned):
                self.reach(block, part, label)

    def reach(self, holder: object, value: Any, label: str) -> Any:
        """Note that `holder` holds the value, and return that. None stands for the program."""
        if is_a(value, ATOMS):
            return value
        (self._roots if holder is None else self._children[id(holder)]).add(id(value))
        if id(value) in self._objects:
            return value
        self._objects[id(value)] = value, label
        if is_a(value, FunctionType):
            if value.__closure__:
                self._closures[id(value.__code__)].append(value)
            for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                self.reach(value, default, f"a default of {label}")
        for part in _FUNCTION_PARTS.get(type(value), ()):
            self.reach(value, getattr(value, part), label)
        # The interpreter calls methods such as `__call__`, which no chain names.
        if is_a(value, type) and not is_library_object(value):
            for member in list(vars(value).values()):
                if is_a(member, (FunctionType, *_FUNCTION_PARTS)):
                    self.reach(value, member, label)
        if is_a(value, type) or is_instance(value):
            for kind in _classes(value):
                self.reach(value, kind, kind.__name__)
        return value

    def label(self, value: object) -> str:
        return self._objects[id(value)][1]

    def modules(self) -> list[torch.nn.Module]:
        return [x for x in self._old() if is_a(x, torch.nn.Module) and not is_a(x, ModuleBlock)]

    def lasting(self) -> set[int]:
        """Return the objects that were certainly there before `build`."""
        return self._reachable([*self._roots, *map(id, self.modules())])

    def doubtful(self) -> set[int]:
        """An object that came out of native code may have been there before, or may be new."""
        return self._reachable(map(id, filter(is_instance, self._old())))

    def in_modules(self) -> set[int]:
        modules = (id(x) for x in self._old() if is_a(x, torch.nn.Module))
        return self._reachable(modules, ends=(type, FunctionType, ModuleType))

    def members(self, value: Any) -> list[Any]:
        """List the objects that native code would hand out, given this one."""
        if id(value) in self._members:
            return self._members[id(value)]
        members: Iterable[Any]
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
        found = [self.reach(value, x, label) for x in members if not is_a(x, ATOMS)]
        return self._members.setdefault(id(value), found)

    def cells(self, code: CodeType, values: Mapping[str, Any]) -> dict[str, list[Place]]:
        """A frame shows only the values of its cells, so these are found through its function."""
        found: dict[str, list[Place]] = collections.defaultdict(list)
        self._inner.update(map(id, code.co_consts))
        is_unknown = id(code) not in self._closures and id(code) not in self._inner
        if is_unknown and set(code.co_freevars) - {"__class__"}:
            # Native code holds it, as it does a tensor's hook. This search is slow, and rare.
            for function in gc.get_referrers(code):
                self.reach(None, function if is_a(function, FunctionType) else None, code.co_name)
        for function in tuple(self._closures.get(id(code), ())):
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            places = {name: guards.slot(cell, "cell_contents", name) for name, cell in cells}
            if all(place.before is values.get(name, ABSENT) for name, place in places.items()):
                for name, place in places.items():
                    cell = self.reach(function, place.owner, name)
                    found[name].append(self._places.setdefault((id(cell), place.key), place))
                    self._value(cell, found[name][-1])
        return found

    def variable(self, namespace: dict[str, Any], name: str) -> Found:
        place = self._entry(self.reach(None, namespace, ""), namespace, name, name)
        return [place], self._value(namespace, place)

    def environment(self, name: str) -> Place:
        return self._place(self.reach(None, os.environ, "os.environ"), name, guards.variable, name)

    def contents(self, owner: Any) -> Place:
        return self._place(owner, guards.contents, guards.contents, self.label(owner))

    def size(self, owner: Any) -> Place:
        """The length of a container, or else the number of an object's attributes."""
        table = owner if is_a(owner, CONTAINERS) else _attributes_of(owner)
        return self._place(owner, guards.size, guards.size, table, self.label(owner))

    def attribute_names(self, owner: Any) -> list[str]:
        kinds = [kind for kind in _classes(owner) if not is_library_object(kind)]
        shared = [name for k in kinds for name, value in vars(k).items() if not callable(value)]
        return [n for n in (*_attributes_of(owner), *shared) if is_a(n, str) and n[:2] != "__"]

    def follow(self, owner: Any, link: Link) -> Found:
        key: Any = link.key
        if is_a(owner, ATOMS) or owner is ABSENT:
            return [], ABSENT
        if link.kind in ("attribute", "getattr"):
            is_item = is_a(owner, dict) and hasattr(type(owner), "__getattr__")
            return ([], UNKNOWN) if is_item else self.attribute(owner, key)
        label = f"{self.label(owner)}[{key!r}]"
        if link.kind == "len":
            return ([self.size(owner)], ABSENT) if type(owner) in CONTAINERS else ([], UNKNOWN)
        if type(owner) in _DICTS:
            place = self._entry(owner, owner, key, label)
        elif type(owner) is list and type(key) is int:
            place = self._place(owner, key, guards.list_item, key, label)
        else:
            return [], UNKNOWN
        return [place], self._value(owner, place)

    def attribute(self, owner: Any, name: str) -> Found:
        if is_library_object(owner):
            return [], ABSENT
        if name == "__class__":
            return [], self.reach(owner, type(owner), type(owner).__name__)
        if is_a(owner, (*generator_types(), np.ndarray)):
            return [], ABSENT if name in ("shape", "ndim", "size", "dtype") else UNKNOWN
        if is_a(owner, ModuleBlock):
            return self._block_attribute(owner, name)
        table = _attributes_of(owner)
        if is_a(owner, torch.Tensor) and (name not in table or name.startswith("_")):
            return [], ABSENT
        label = f"{self.label(owner)}.{name}"
        if name == "__dict__":
            return [], self.reach(owner, table, label)
        if is_a(owner, torch.nn.Module) and (found := self._module_part(owner, name, label)):
            return found
        places = []
        for holder in _classes(owner) if is_a(owner, type) else (owner, *_classes(owner)):
            table, place = _attributes_of(holder), None
            if table is not _NO_ATTRIBUTES and not is_library_object(holder):
                places.append(place := self._entry(holder, table, name, label))
            if name not in table:
                continue
            value = self._value(holder, place) if place else self.reach(STACK, table[name], label)
            if not (is_a(holder, type) and hasattr(type(value), "__get__")):
                return places, value
            if is_a(value, types.MemberDescriptorType) and not is_a(owner, type):
                place = self._place(owner, name, guards.slot, name, label)
                return [place], self._value(owner, place)
            return places, value if is_a(value, FunctionType) else UNKNOWN
        return places, UNKNOWN if hasattr(type(owner), "__getattr__") else ABSENT

    def _block_attribute(self, block: ModuleBlock, name: str) -> Found:
        own, assigned, label = vars(block), block._block_assigned, f"{self.label(block)}.{name}"
        if name in assigned:
            place = self._entry(self.reach(block, assigned, label), assigned, name, label)
            return [place], self._value(assigned, place)
        if name == "__dict__" or (name == "training" and name in own):
            return [], ABSENT
        if name in own["_modules"]:
            return [], self.reach(block, own["_modules"][name], label)
        return self.attribute(self.reach(block, block._block_origin, self.label(block)), name)

    def _module_part(self, module: Any, name: str, label: str) -> Found | None:
        own, is_owned = vars(module), id(module) in self._owned
        if name == "training" and name in own:
            if id(module) not in self.new:
                self.modes.setdefault(module, own[name])
            return [], ABSENT
        if name in own and (
            name in torch_internals.MODULE_TABLES or name in torch_internals.MODULE_HOOKS
        ):
            return [], self.reach(module, (*own[name].values(),) if is_owned else own[name], label)
        for table in (
            own[part] for part in torch_internals.MODULE_TABLES if name in own.get(part, ())
        ):
            self.reach(module, table, label)
            places = [] if is_owned else [self._entry(table, table, name, label)]
            return places, self.reach(table, table[name], label)
        return None

    def _value(self, holder: object, place: Place) -> Any:
        """What `build` has put there itself may be a new object."""
        value = place.get()
        return self.reach(holder if value is place.before else STACK, value, place.label)

    def _place(self, owner: Any, key: Hashable, make: Callable[..., Place], *args: Any) -> Place:
        if (place := self._places.get((id(owner), key))) is None:
            place = self._places[id(owner), key] = make(owner, *args)
        return place

    def _entry(self, owner: Any, table: Mapping[Any, Any], key: Hashable, label: str) -> Place:
        """There is one place, whether it is reached as an attribute, an item or a global."""
        where = id(owner if is_a(owner, type) else table), key
        if where not in self._places:
            self._places[where] = guards.entry(owner, table, key, label)
        return self._places[where]

    def _old(self) -> list[Any]:
        return [value for key, (value, _) in self._objects.items() if key not in self.new]

    def _reachable(self, starts: Iterable[int], ends: tuple[type, ...] = ()) -> set[int]:
        found, pending = set(), list(starts)
        while pending:
            if (key := pending.pop()) not in found and not is_a(self._objects[key][0], ends):
                found.add(key)
                pending += self._children.get(key, ())
        return found


def is_instance(value: object) -> bool:
    """Tell whether an object is one that holds a program's attributes."""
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
