"""The footprint of `build`: guards on the Python state that it read, and effects for what it wrote.

A compiled step does not run `build`. Each call checks the guards instead, and repeats the effects,
such as counting up or appending to a list.
"""

from __future__ import annotations

import functools
import gc
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.sizes import SYMBOLIC, PerSize, Size, interned
from braidflow._base.watch import Read, Watch
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.blocks import Block
from braidflow._compiler.graph.guards.code import Use
from braidflow._compiler.graph.guards.locations import (
    CONTAINERS,
    AnyTensorLike,
    Location,
    contents_location,
    generator_types,
    is_a,
)
from braidflow._compiler.graph.guards.watcher import Usage
from braidflow._compiler.trace.lazy_floats import LazyFloat
from braidflow._compiler.trace.lazy_tensor import LazyTensor

Effect = Any
"""A function of no arguments, or a `PerSize` that makes one."""
_OPAQUE = (type, ModuleType, FrameType, torch.Tensor, torch.nn.Module, Block, LazyFloat)


class AfterStep(functools.partial[object]):
    """An effect that needs floats which the step computes."""


@dataclass
class Footprint:
    """The Python state that one run of `build` has read and changed."""

    guards: Guards
    effects: list[Effect]
    modules: list[torch.nn.Module]
    """All the modules that it reached."""
    modes: dict[torch.nn.Module, bool]
    """The `training` flags that it read."""
    unrepeatable: str | None
    """Why no guard can tell what another run would do, if that is so."""
    needs_numbers: str | None
    """The location that keeps a symbolic size, or the line that asks for a number's exact type."""


class Guards:
    """Locations that must hold what they held when `build` began."""

    def __init__(self, locations: Iterable[Location], by_value: bool) -> None:
        self._locations, self._by_value = list(locations), by_value
        copies = [at for at in self._locations if at.key is None]
        empty = {at for at in copies if isinstance(at.owner, CONTAINERS) and not at.before}
        self._empty: list[Any] = [at.owner for at in empty]
        self._copies = [at for at in copies if at not in empty]
        reads = [(at.get, at.before) for at in self._locations if at.key is not None]
        self._watch = Watch(reads, empty=self._empty)

    def hold(self) -> bool:
        if not self._watch.holds():  # An equal object may do as well.
            return not (any(self._empty) or any(map(self._fails, self._locations)))
        return not (self._copies and any(map(self._fails, self._copies)))

    def as_read(self) -> Read:
        """Return what a `Watch` takes to hold only while the guards do."""
        return (
            self._watch.as_read() if not self._copies and self._watch.holds() else (self.hold, True)
        )

    def owners(self) -> set[int]:
        """Return the ids of the objects that hold the locations."""
        return {id(location.owner) for location in self._locations}

    def extended(self, locations: Iterable[Location]) -> Guards:
        return Guards([*self._locations, *locations], self._by_value)

    def failures(self) -> list[str]:
        """Say in words what has changed."""
        return [location.describe_change() for location in self._locations if self._fails(location)]

    def _fails(self, location: Location) -> bool:
        return location.has_changed(self._by_value)


def guards_and_effects(
    usages: Sequence[Usage], carried: Sequence[Location], unused: Set[int], leaves_hooks: bool
) -> tuple[Guards, list[Effect]]:
    """Undo the changes of `build`, and return its guards and the effects that redo the changes.

    `carried` has the locations whose lazy tensors the step itself replaces with real ones.
    `unused` has the ids of the tensors that the last step left there and this one ignores, so that
    their guards accept any similar tensor. `leaves_hooks` says that `build` has added hooks to its
    modules.
    """
    changed = {u: u.location.get() for u in usages if u.location.has_changed(by_value=False)}
    repeated = _changes_to_repeat(changed, carried, leaves_hooks)
    for usage in reversed(changed):
        usage.location.put(usage.location.before)
    guarded, effects = [], []
    for usage in usages:
        location = usage.location
        # Locations overlap, so one that was found late may have first seen a changed value.
        location.before = location.get()
        if usage in repeated:
            after = changed[usage]
            relative = None if usage.is_input else _relative_effect(usage, after)
            effects.append(relative or _effect(location.put, after))
            needs_guard = usage.is_input or (
                relative is None and usage.use & (Use.COUNT | Use.APPEND)
            )
            if location.key is not None and isinstance(after, CONTAINERS):
                guarded.append(contents_location(after, location.label))
        elif isinstance(location.owner, generator_types()):
            needs_guard = False  # Nothing was drawn.
        else:  # A store that changed nothing cannot be told from one that did not happen.
            needs_guard = usage.is_input or (
                usage.use & (Use.STORE | Use.CLEAR) and usage not in changed
            )
        if needs_guard:
            guarded.append(location)
    for location in guarded if unused else ():
        if any(id(leaf) in unused for leaf in torch_internals.tree_flatten(location.before)[0]):
            location.before = torch_internals.tree_map(
                lambda leaf: AnyTensorLike(leaf) if id(leaf) in unused else leaf, location.before
            )
    # An equal list may replace another, unless the effects go to that very list.
    by_value = not any(isinstance(usage.location.owner, CONTAINERS) for usage in repeated)
    return Guards(guarded, by_value), effects


def followed(usages: Sequence[Usage], writes: int, logs: Collection[Location]) -> list[Usage]:
    """Leave out state outside modules that `build` only writes, which is like its prints.

    Keep what has one of the uses in `writes` and holds no lazy tensor, and the `logs`, which do.
    """
    for usage in usages:
        usage.is_input |= bool(usage.location in logs and usage.use & Use.COUNT)
    return [
        usage
        for usage in usages
        if not is_output(usage)
        or usage.location in logs
        or (usage.use & writes and not holds_proxy(usage.location.get()))
    ]


def is_output(usage: Usage) -> bool:
    return not (usage.in_module or usage.use & Use.READ)


def _changes_to_repeat(
    changed: dict[Usage, object], carried: Sequence[Location], leaves_hooks: bool
) -> set[Usage]:
    """Leave out lazy tensors and hooks, which end with `build`, and flags that say they exist."""
    lazy = {usage for usage, after in changed.items() if holds_proxy(after)}
    caches = [usage for usage in lazy if usage.use & Use.READ and usage.location not in carried]
    fillers = {code for usage in caches for code in usage.writers}
    stores = [u for u in changed if u.use & (Use.STORE | Use.COUNT | Use.UPDATE) == Use.STORE]
    return changed.keys() - lazy - {u for u in stores if leaves_hooks or u.writers & fillers}


def keeper_of_size(usages: Sequence[Usage]) -> str | None:
    """Name a location in which `build` has left a symbolic size, other than by adding it."""
    for usage in usages:
        if not usage.is_input and _added_size(usage, usage.location.get()) is not None:
            continue
        location = usage.location
        is_new = location.has_changed(by_value=False)
        if is_new and next(_held(location.get(), SYMBOLIC), None) is not None:
            return location.label
    return None


def holds_proxy(value: object) -> bool:
    return next(proxies_in(value), None) is not None


def proxies_in(value: Any) -> Iterator[LazyTensor | Block]:
    """Yield the proxies that a value holds: lazy tensors and blocks, useless after `build`."""
    return (x for x in _held(value, (LazyTensor, Block, *SYMBOLIC)) if not is_a(x, SYMBOLIC))


def _held(value: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if is_a(value, kinds):
            yield value
        elif is_a(value, FunctionType):
            pending += value.__closure__ or ()
        elif not is_a(value, _OPAQUE):
            pending += gc.get_referents(value)


def _relative_effect(usage: Usage, after: Any) -> Effect | None:
    """Return an effect that adds or appends, if one fits. It needs no guard on the old value."""
    location, before = usage.location, usage.location.before
    if usage.use == Use.COUNT and _is_finite_number(before) and _is_finite_number(after):
        return functools.partial(_add, location, after - before)
    if (size := _added_size(usage, after)) is not None:
        return PerSize(
            lambda known: functools.partial(_add, location, known(size)), size.symbols, ""
        )
    if usage.use == Use.COUNT and type(after) is LazyFloat and (add := after._as_sum(before)):
        return AfterStep(lambda: location.put(add(location.get())))
    if usage.use == Use.APPEND and all(map(operator.is_, before, after)):
        owner: Any = location.owner
        return _effect(owner.extend, after[len(before) :])
    return None


def _added_size(usage: Usage, after: Any) -> Any:
    """Return the symbolic size by which an integer has been counted up, as in `seen += rows`."""
    if usage.use == Use.COUNT and type(usage.location.before) is int and is_a(after, torch.SymInt):
        return size if isinstance(size := interned(after) - usage.location.before, Size) else None
    return None


def _effect(write: Callable[[Any], object], value: object) -> Effect:
    if not _holds_float(value):
        return functools.partial(write, value)
    make = _maker(value)
    return AfterStep(lambda: write(make()))


def _holds_float(value: object) -> bool:
    return next(_held(value, (LazyFloat,)), None) is not None


def _maker(value: Any) -> Callable[[], object]:
    """Return what copies a value with the latest step's floats. Items with none are shared."""
    if not _holds_float(value):
        return lambda: value
    if (kind := type(value)) is dict:
        named = {key: _maker(item) for key, item in value.items()}
        return lambda: {key: make() for key, make in named.items()}
    if kind is list or kind is tuple:
        makers = list(map(_maker, value))
        return lambda: kind([make() for make in makers])
    tensors: list[torch.Tensor] = []
    structure = functools.cache(lambda: nest.flatten(value, tensors))
    return lambda: nest.rebuild(structure(), iter(tensors))


def _is_finite_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _add(location: Location, step: float) -> None:
    location.put(location.get() + step)
