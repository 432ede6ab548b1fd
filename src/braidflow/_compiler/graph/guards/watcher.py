"""Find the Python state that `build` uses, by watching the functions that it runs.

As each function starts, the chains in its bytecode (`code.py`) are followed from its arguments,
globals and closure (`objects.py`), and each location on the way is noted with its value. A chain
that starts at a computed value is tried on every object that the function has obtained. That may
find too much, which at worst costs another recording. At the end, only the lines that ran count.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import math
import operator
import os
import queue
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.collector import collector_paused
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.graph.guards.code import (
    Access,
    Link,
    Use,
    accesses,
    exact_type_checks,
    is_library,
    is_library_object,
    is_watched,
    source_file,
)
from braidflow._compiler.graph.guards.locations import (
    ABSENT,
    CONTAINERS,
    Location,
    StandIn,
    generator_types,
    is_a,
)
from braidflow._compiler.graph.guards.objects import (
    COLLECTIONS,
    SCALARS,
    STACK,
    UNKNOWN,
    ObjectGraph,
    is_user_object,
)

_GETTERS, _SETTERS = ("__getattr__", "__getattribute__"), ("__setattr__", "__delattr__")
_GET_ENVIRONMENT = type(os.environ).__getitem__.__code__
_LOOP_CALLS = ("step", "zero_grad", "scale", "unscale_", "update")
_IGNORED = (
    *("__torch_dispatch__", "read_values", "_find_and_load"),
    *("rehearse_call", "rehearse_step", "undo_rehearsals"),
)
"""Nothing within these functions counts: they record an op, compute a value or import a module.
Nor does what PyTorch does with symbolic sizes, which fills SymPy's caches."""
_REPLACES = Use.STORE | Use.CLEAR | Use.FILL
_FROM_OTHER_THREADS = {
    threading.__file__: ("Event.is_set", "Thread.join"),
    queue.__file__: ("Queue.get", "Queue.get_nowait"),
    Future.result.__code__.co_filename: ("Future.result",),
}
"""By file, the functions that bring a value from another thread, which no guard can check."""


class Touch(NamedTuple):
    """One line's use of a location. It counts only if the line turns out to run."""

    use: int
    code: int
    """The id of the line's code object."""
    line: int | None = None
    """None if the use is known to have happened."""
    goes_through_block: bool = False
    """If so, it counts as a read only if a block's `__getattr__` was really called."""


@dataclass(eq=False)
class Usage:
    """All that one run of `build` did with one location."""

    location: Location
    use: int
    is_input: bool
    """Whether the value from before `build` may have been read."""
    is_read_first: bool
    """Whether it was read before any store: by the order of the lines, or as a block saw."""
    in_module: bool
    """Whether a module holds the location, directly or through other objects."""
    writers: set[int]
    """The ids of the code objects that may have changed it."""


@dataclass
class _Call:
    """One running function."""

    code: int
    lines: dict[int, int] = field(default_factory=dict)
    names: Sequence[str] = ()
    computed_chains: list[Access] = field(default_factory=list)
    """The chains that start at a computed value. Each is tried on all that is `held`."""
    held: dict[int, object] = field(default_factory=dict)
    """The objects that the function has obtained so far, by id."""
    is_reading_all: bool = False


class Watcher:
    """Watches one run of `build`. Run it within `watching()`, and then ask for `usages()`."""

    def __init__(self, roots: Mapping[str, object], blocks: Sequence[ModuleBlock]) -> None:
        self.objects = objects = ObjectGraph(blocks)
        self.unrepeatable: str | None = None
        """Why no guard can tell what another run of `build` would do."""
        self.on_loop_call: Callable[[object, str], None] | None = None
        """Is told of each call of a method that optimizers, schedulers or scalers have."""
        self._touches: dict[Location, set[Touch]] = collections.defaultdict(set)
        self._fetched: set[Location] = set()
        """The locations whose old value was really read through a `__getattr__`."""
        self._iterators: list[tuple[object, Touch]] = []
        self._lines: dict[int, dict[int, int]] = collections.defaultdict(dict)
        """For each code object, when each of its lines first ran."""
        self._type_checks: dict[str, tuple[Touch, set[str]]] = {}
        self._clock = itertools.count()
        self._sees_lines = True
        self._calls: dict[FrameType, _Call] = {}
        self._outermost = _Call(0)
        self._ignored: FrameType | None = None
        for label, root in roots.items():
            objects.add(None, root, label)
        # The global generators are drawn from in native code, which no hook sees.
        draws: dict[str, Any] = {"random": random.random, "numpy.random": np.random.random}
        generators = [objects.add(None, draw.__self__, name) for name, draw in draws.items()]
        # An attribute that is assigned to a block later hides the module's.
        own = [block._block_assigned for block in blocks]
        self._touch(
            [*map(objects.contents, generators), *map(objects.size, own)], Touch(Use.READ, 0)
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Install Python's trace hook.

        If a debugger or a coverage tool has that, use the profile hook, which reports no lines.
        """
        self._sees_lines = sys.gettrace() is None or sys.getprofile() is not None
        get = sys.gettrace if self._sees_lines else sys.getprofile
        put: Callable[[Any], None] = sys.settrace if self._sees_lines else sys.setprofile
        outer, hook = get(), self._event
        with collector_paused():
            put(hook)
            try:
                yield
            finally:
                if get() is hook:
                    put(outer)
                else:
                    self.unrepeatable = "a debugger has interrupted `build`"
                self._calls.clear()

    def usages(self) -> list[Usage]:
        """List the locations that were there before `build`, and that it has used so far."""
        objects, found = self.objects, []
        preexisting, of_unknown_age = objects.preexisting(), objects.of_unknown_age()
        in_modules = objects.in_modules()
        for iterator, touch in self._iterators:
            if id(iterator) in preexisting and self._has_run(touch):
                self.unrepeatable = f"`build` uses the iterator {objects.label(iterator)}"
        ran = {at: [*filter(self._has_run, touches)] for at, touches in list(self._touches.items())}
        writes: dict[int, list[Touch]] = collections.defaultdict(list)
        for location, touches in ran.items():
            writes[id(location.owner)] += [t for t in touches if t.use & _REPLACES]
        for location, touches in ran.items():
            owner = id(location.owner)
            if is_a(location.before, StandIn):
                continue
            if touches and (
                owner in preexisting or (owner in of_unknown_age and not location.has_changed())
            ):
                found.append(self._usage(location, touches, writes[owner], owner in in_modules))
        # A write to an item is seen by what reads the whole container, and the reverse.
        read = {
            (id(usage.location.owner), usage.location.key is None)
            for usage in found
            if usage.is_input
        }
        for usage in found:
            owner, is_whole = id(usage.location.owner), usage.location.key is None
            if (owner, True) in read or (is_whole and (owner, False) in read):
                usage.use, usage.is_input = usage.use | Use.READ, True
        return found

    def exact_type_check(self, types: Iterable[str] = ("int", "float")) -> str | None:
        """Name a line that has run, and that may have told a symbolic size from a number."""
        for at, (touch, names) in self._type_checks.items():
            if not names.isdisjoint(types) and self._has_run(touch):
                return at
        return None

    def _usage(
        self, location: Location, touches: list[Touch], owners_writes: list[Touch], in_module: bool
    ) -> Usage:
        use = functools.reduce(operator.or_, (touch.use for touch in touches))
        direct = [t for t in touches if t.use & Use.WRITE or not t.goes_through_block]
        reads, is_fetched = [t for t in direct if t.use & Use.READ], location in self._fetched
        is_input = bool(reads) or (is_fetched and bool(use & Use.READ))
        read = self._first_time(t for t in reads if not t.use & Use.FILL)
        stored = self._first_time(t for t in direct if t.use & Use.STORE)
        if stored == math.inf and is_a(location.owner, CONTAINERS):
            # Any write to the container may have stored it, as may a method like `setdefault`.
            is_read_first = read < math.inf and read <= self._first_time(owners_writes)
        else:
            is_read_first = is_fetched or read <= stored < math.inf
        writers = {t.code for t in touches if t.use & Use.WRITE or location.key is None}
        return Usage(location, use, is_input, is_read_first, in_module, writers)

    def _first_time(self, touches: Iterable[Touch]) -> float:
        return min((self._lines[t.code].get(t.line or 0, 0) for t in touches), default=math.inf)

    def _has_run(self, touch: Touch) -> bool:
        return touch.line is None or not self._sees_lines or touch.line in self._lines[touch.code]

    # Following the interpreter.

    def _event(self, frame: FrameType, event: str, result: object) -> Callable[..., object] | None:
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
            return None
        if event == "call":
            name, file = frame.f_code.co_name, source_file(frame)
            if name in _LOOP_CALLS and self.on_loop_call is not None:
                for owner in _arguments(frame)[:1]:
                    if id(owner) not in self.objects.new:
                        self.on_loop_call(self.objects.add(STACK, owner, "an object"), name)
            if name in _IGNORED or file.startswith(torch_internals.SYMBOLIC_FILES):
                self._ignored, frame.f_trace_lines = frame, False
            elif name in _GETTERS or name in _SETTERS:
                self._note_attribute_call(frame)
                if not is_library(file) and is_watched(frame, file):
                    self._enter(frame, file)
            elif is_watched(frame, file):
                self._enter(frame, file)
            else:
                self._note_library_call(frame, file)
                return None
        elif (call := self._calls.get(frame)) is not None:
            if event == "line":
                call.lines.setdefault(frame.f_lineno, next(self._clock))
            elif event == "return":
                self._leave(frame, result)
        return self._event

    def _note_library_call(self, frame: FrameType, file: str) -> None:
        name = frame.f_code.co_qualname
        if frame.f_code is _GET_ENVIRONMENT:
            self._read_environment(frame)
        elif file == random.__file__ and _takes_entropy(frame):
            self.unrepeatable = "`build` draws from a random generator that has no seed"
        elif name in _FROM_OTHER_THREADS.get(file, ()) and frame.f_back in self._calls:
            self.unrepeatable = f"`build` gets a value from another thread ({name})"

    def _enter(self, frame: FrameType, file: str) -> None:
        """Follow the chains of a function that is starting."""
        objects, code, values = self.objects, frame.f_code, frame.f_locals
        for line, names in exact_type_checks(code).items():
            self._type_checks[f"{file}:{line}"] = Touch(Use.READ, id(code), line), names
        chains, caller = accesses(objects.add(STACK, code, "")), self._caller(frame)
        computed_chains = [access for access in chains if not access.start]
        call = _Call(id(code), self._lines[id(code)], code.co_names, computed_chains)
        self._calls[frame] = call
        first = [objects.add(STACK, x, code.co_varnames[0]) for x in _arguments(frame)[:1]]
        if code.co_name in ("__init__", "__setstate__"):
            objects.new.update(map(id, first))
        # `super()` and comprehensions get their objects in ways that no chain shows.
        inherited = [*caller.held.values()] if code.co_name.startswith("<") else []
        for value in inherited + first * ("super" in code.co_names):
            self._hold(call, value, None)
        cells = objects.cells(code, values)
        for access in chains:
            name = access.name
            if access.start == "global":
                locations, value = objects.variable(frame.f_globals, name)
                locations = [] if is_library(file) else locations
            elif access.start == "namespace":
                locations, value = [], objects.add(None, frame.f_globals, "globals()")
            elif access.start == "import":
                locations, value = [], objects.add(None, sys.modules.get(name), name)
            elif access.start == "local" and name in values:
                locations, value = cells.get(name, []), objects.add(STACK, values[name], name)
            else:
                continue
            if locations or not (is_a(value, SCALARS) or value is ABSENT):
                self._follow(call, access, value, locations)

    def _leave(self, frame: FrameType, result: object) -> None:
        """Hand a function's result to its caller. An iterator may yield anything that it held."""
        if frame.f_code.co_name in _GETTERS:  # It may have changed `name` and looked that up.
            self._note_attribute_call(frame)
        call, caller = self._calls.pop(frame), self._caller(frame)
        for value in call.held.values() if is_a(result, (Iterator, MappingView)) else (result,):
            self._hold(caller, self.objects.add(STACK, value, "a result"), None)

    def _caller(self, frame: FrameType) -> _Call:
        outer = frame.f_back
        while outer is not None and outer not in self._calls:
            outer = outer.f_back
        return self._outermost if outer is None else self._calls[outer]

    def _note_attribute_call(self, frame: FrameType) -> None:
        """Note a call of `__getattr__` or the like, which reveals a computed attribute name."""
        owner, name, *_ = *_arguments(frame), None, None
        if type(name) is not str or name.startswith("_block_") or is_a(owner, torch.Tensor):
            return
        if not ((is_direct := frame.f_back in self._calls) or is_a(owner, ModuleBlock)):
            return
        call = self._caller(frame)
        locations, value = self.objects.attribute(self.objects.add(STACK, owner, "an object"), name)
        is_in_chain = is_direct and name in call.names and any(map(self._touches.get, locations))
        if frame.f_code.co_name in _SETTERS:
            self._touch(() if is_in_chain else locations, Touch(Use.STORE, call.code))
            return
        self._fetched.update(at for at in locations if at.get() is at.before)
        if not is_in_chain:
            self._touch(
                locations, Touch(Use.READ, call.code, None, _goes_through_block(owner, name))
            )
            self._hold(call, value, Touch(Use.READ, call.code))

    def _read_environment(self, frame: FrameType) -> None:
        outer = frame.f_back
        while outer is not None and outer.f_code.co_name in ("get", "getenv", "__contains__"):
            outer = outer.f_back
        if outer in self._calls:  # What the libraries read for themselves does not count.
            self._touch([self.objects.environment(frame.f_locals["key"])], Touch(Use.READ, 0))

    # Following chains.

    def _follow(
        self, call: _Call, access: Access, value: object, locations: list[Location]
    ) -> None:
        """Walk a chain from `value`, which `locations` hold, and touch each location on the way."""
        use = access.use & ~Use.FILL
        touch = read = Touch(Use.READ, call.code, access.line)
        fills = access.use & (Use.FILL | Use.CLEAR)
        reading = read._replace(use=Use.READ | Use.FILL) if fills else read
        for position, link in enumerate(access.links):
            owner, (found, value) = value, self.objects.follow(value, link)
            is_optional = link.kind == "getattr" and is_user_object(owner)
            if value is ABSENT and position == 0 and not (access.start or is_optional):
                return  # The chain is about some other object.
            self._touch(locations, touch)
            locations, touch = found, Touch(*read[:3], _goes_through_block(owner, link.key))
            if value is UNKNOWN:
                self._touch(locations, touch)
                self._hold(call, owner, reading if position == len(access.links) - 1 else read)
                self._add_computed_chain(call, access, access.links[position + 1 :])
                return
        is_count = use & ~Use.STORE == Use.COUNT and (value is ABSENT or is_a(value, (int, float)))
        if use == Use.STORE | Use.COUNT:  # The end of `variable += ...`.
            use = Use.COUNT if is_count else Use.STORE | Use.UPDATE
        if use in (Use.APPEND, Use.CLEAR) and is_a(value, (list, collections.deque)):
            self._touch(locations, touch)
            self._touch([self.objects.contents(value)], read._replace(use=use))
        elif is_count or use & (Use.STORE | Use.READ) == Use.STORE:
            self._touch(locations, read._replace(use=use))
        else:
            self._touch(locations, Touch(use | Use.READ, *touch[1:]))
            if access.links or access.start:
                self._hold(call, value, reading)
            if use & Use.ANY_ATTRIBUTE and is_a(value, (*COLLECTIONS, FunctionType)):
                # What is inspected is one of the items, or the function's result.
                self._add_computed_chain(call, access, ())
            elif use & Use.ANY_ATTRIBUTE:
                self._read_all(call, value, read)

    def _add_computed_chain(self, call: _Call, access: Access, links: tuple[Link, ...]) -> None:
        access = Access(None, "", links, access.use, access.line)
        if (links or access.use & Use.ANY_ATTRIBUTE) and access not in call.computed_chains:
            call.computed_chains.append(access)
            for value in list(call.held.values()):
                self._follow(call, access, value, [])

    def _hold(self, call: _Call, value: object, read: Touch | None) -> None:
        """Note that a function has obtained a value. With `read`, it may read all the contents."""
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            if id(value) in seen or is_a(value, SCALARS) or value is ABSENT or value is UNKNOWN:
                continue
            seen.add(id(value))
            pending += self.objects.members(value)
            if read is None or is_a(value, (random.SystemRandom, io.IOBase)):
                pass
            elif is_a(value, (*CONTAINERS, *generator_types(), np.ndarray, ContextVar)):
                self._touches[self.objects.contents(value)].add(read)
            elif is_a(value, Iterator):
                self._iterators.append((value, read))
            elif is_a(value, operator.attrgetter):
                self._add_computed_chain(
                    call, Access(None, "", (), Use.ANY_ATTRIBUTE, read.line), ()
                )
            if id(value) not in call.held and not is_a(value, (*COLLECTIONS, FunctionType)):
                call.held[id(value)] = value
                for access in tuple(call.computed_chains):
                    self._follow(call, access, value, [])

    def _read_all(self, call: _Call, owner: object, read: Touch) -> None:
        """Touch every attribute of an object."""
        if call.is_reading_all or is_a(owner, (*SCALARS, torch.Tensor)) or is_library_object(owner):
            return
        if is_a(owner, ModuleBlock) or is_a(type(owner).__getattribute__, FunctionType):
            return  # `_note_attribute_call` will see which names are read.
        call.is_reading_all = True  # Stop at the attributes, and do not read theirs.
        for name in () if owner is ABSENT else self.objects.attribute_names(owner):
            locations, value = self.objects.attribute(owner, name)
            self._touch([*locations, self.objects.size(owner)], read)
            self._hold(call, value, read)
        call.is_reading_all = False

    def _touch(self, locations: Iterable[Location], touch: Touch) -> None:
        for location in locations:
            self._touches[location].add(touch)


def _goes_through_block(owner: object, name: object) -> bool:
    """Tell whether reading the attribute goes through a block's `__getattr__`."""
    return is_a(owner, ModuleBlock) and isinstance(name, str) and not hasattr(type(owner), name)


def _arguments(frame: FrameType) -> list[object]:
    code, values = frame.f_code, frame.f_locals
    return [values.get(name) for name in code.co_varnames[: code.co_argcount]]


def _takes_entropy(frame: FrameType) -> bool:
    """Tell whether a generator is being seeded by the system. NumPy's use `SystemRandom` too."""
    name = frame.f_code.co_qualname
    return name.startswith("SystemRandom.") or (
        name == "Random.seed" and frame.f_locals["a"] is None
    )
