"""Turn what one run of `build` has used into guards, and into changes that each call repeats."""

from __future__ import annotations

import functools
import gc
import math
import operator
from collections.abc import Callable, Iterator, Sequence, Set
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._compiler.graph import guards
from braidflow._compiler.graph.accesses import Use
from braidflow._compiler.graph.block_base import Block
from braidflow._compiler.graph.guards import (
    CONTAINERS,
    AnyLike,
    Guards,
    Place,
    generator_types,
    is_a,
)
from braidflow._compiler.graph.watching import Usage
from braidflow._compiler.trace.lazy_tensor import LazyTensor

Effect = Callable[[], object]


def settle(
    usages: Sequence[Usage], carried: Sequence[Place], unused: Set[int], leaves_hooks: bool
) -> tuple[Guards, list[Effect]]:
    """Undo the changes of `build`, and return its guards and the means to make them again.

    Outside modules, what it only writes is left alone, as what it prints is. `carried` has the
    places whose lazy tensors the step itself will replace with real ones. `unused` has the ids of
    the tensors that the last step left there and this one ignores, so that any like them will do.
    """
    usages = [usage for usage in usages if usage.in_module or usage.use & Use.READ]
    changed = {u: u.place.get() for u in usages if u.place.has_changed(by_value=False)}
    kept = _kept(changed, carried, leaves_hooks)
    for usage in reversed(changed):
        usage.place.put(usage.place.before)
    watched, effects = [], []
    for usage in usages:
        place = usage.place
        place.before = place.get()  # Places overlap, and a later one may have seen a change.
        if usage in kept:
            after = changed[usage]
            relative = None if usage.is_input else _relative_effect(usage, after)
            effects.append(relative or functools.partial(place.put, after))
            matters = usage.is_input or (relative is None and usage.use & (Use.COUNT | Use.APPEND))
            if place.key is not None and isinstance(after, CONTAINERS):
                watched.append(guards.contents(after, place.label))
        elif isinstance(place.owner, generator_types()):
            matters = False  # Nothing was drawn.
        else:  # A store that changed nothing cannot be told from one that did not happen.
            matters = usage.is_input or (
                usage.use & (Use.STORE | Use.CLEAR) and usage not in changed
            )
        if matters:
            watched.append(place)
    for place in watched if unused else ():
        if any(id(leaf) in unused for leaf in torch_internals.tree_flatten(place.before)[0]):
            place.before = torch_internals.tree_map(
                lambda leaf: AnyLike(leaf) if id(leaf) in unused else leaf, place.before
            )
    # An equal list may replace another, unless the effects go to that very list.
    by_value = not any(isinstance(usage.place.owner, CONTAINERS) for usage in kept)
    return Guards(watched, by_value), effects


def _kept(changed: dict[Usage, Any], carried: Sequence[Place], leaves_hooks: bool) -> set[Usage]:
    """Lazy tensors and hooks do not outlast `build`, nor may a flag that says they exist."""
    lazy = {usage for usage, after in changed.items() if holds_stand_in(after)}
    caches = [usage for usage in lazy if usage.use & Use.READ and usage.place not in carried]
    fillers = {code for usage in caches for code in usage.writers}
    stores = [u for u in changed if u.use & (Use.STORE | Use.COUNT | Use.UPDATE) == Use.STORE]
    return changed.keys() - lazy - {u for u in stores if leaves_hooks or u.writers & fillers}


def holds_stand_in(value: object) -> bool:
    return next(stand_ins(value), None) is not None


def stand_ins(value: Any) -> Iterator[Any]:
    """Yield the lazy tensors and blocks that a value holds, which mean nothing after `build`."""
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if is_a(value, (LazyTensor, Block)):
            yield value
        elif is_a(value, FunctionType):
            pending += value.__closure__ or ()
        elif not is_a(value, (type, ModuleType, FrameType, torch.Tensor, torch.nn.Module)):
            pending += gc.get_referents(value)


def _relative_effect(usage: Usage, after: Any) -> Effect | None:
    """A count or a log that nothing reads goes on from any value, and so needs no guard."""
    place, before = usage.place, usage.place.before
    if usage.use == Use.COUNT and _is_finite_number(before) and _is_finite_number(after):
        return functools.partial(_add, place, after - before)
    if usage.use == Use.APPEND and all(map(operator.is_, before, after)):
        owner: Any = place.owner
        return functools.partial(owner.extend, after[len(before) :])
    return None


def _is_finite_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _add(place: Place, step: float) -> None:
    place.put(place.get() + step)
