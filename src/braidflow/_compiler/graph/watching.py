"""Find the Python state that `build` uses, by tracing the functions that it runs.

As each function starts, the chains in its bytecode are followed from its arguments, globals and
closure, and each place on the way is noted with its value. A chain that starts at a computed
value is tried on every object that the function has got hold of. That may find too much, which
costs a recording and gives no wrong number. In the end only the lines that have run count.
"""

from __future__ import annotations

import collections
import configparser
import contextlib
import functools
import gc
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
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._compiler.graph.accesses import Access, Link, Use, accesses
from braidflow._compiler.graph.block import ModuleBlock
from braidflow._compiler.graph.guards import ABSENT, CONTAINERS, Place, generator_types, is_a
from braidflow._compiler.graph.heap import ATOMS, COLLECTIONS, STACK, UNKNOWN, Heap, is_instance
from braidflow._compiler.graph.libraries import is_library, is_library_object, is_stateful

_GETTERS, _SETTERS = ("__getattr__", "__getattribute__"), ("__setattr__", "__delattr__")
_GET_ENVIRONMENT = type(os.environ).__getitem__.__code__
_MUTED = ("__torch_dispatch__", "_find_and_load")
"""Nothing below these functions counts: they record an op, or import a module."""
_REPLACES = Use.STORE | Use.CLEAR | Use.FILL
_PRINTERS = ("tqdm", "rich", "loguru")
"""Packages whose state only decides what is printed."""
_FROM_ELSEWHERE = {
    threading.__file__: ("Event.is_set", "Thread.join"),
    queue.__file__: ("Queue.get", "Queue.get_nowait"),
    Future.result.__code__.co_filename: ("Future.result",),
}
"""By file, the functions that bring a value from another thread, which no guard can foresee."""


class Touch(NamedTuple):
    use: int
    code: int
    """The id of the code that touches a place."""
    line: int | None = None
    """None if it is known to have run."""
    is_seen_by_block: bool = False
    """If so, it is a read only if a block has also been asked for the value."""


@dataclass(eq=False)
class Usage:
    """What the lines that have run do with one place."""

    place: Place
    use: int
    is_input: bool
    """Whether the value from before `build` may have been read."""
    is_read_first: bool
    """Whether a block has seen that happen, or a line that reads ran before any that stores."""
    in_module: bool
    writers: set[int]
    """The ids of the code that may have changed it."""


@dataclass
class _Call:
    """One running function."""

    code: int
    lines: dict[int, int] = field(default_factory=dict)
    names: Sequence[str] = ()
    open_chains: list[Access] = field(default_factory=list)
    """Those that start at a computed value."""
    held: dict[int, Any] = field(default_factory=dict)
    is_reading_all: bool = False


class Watch:
    def __init__(self, roots: Mapping[str, object], blocks: Sequence[ModuleBlock]) -> None:
        self.heap = heap = Heap(blocks)
        self.unrepeatable: str | None = None
        """Why no guard can tell what another run of `build` would do."""
        self._touches: dict[Place, set[Touch]] = collections.defaultdict(set)
        self._asked: set[Place] = set()
        self._iterators: list[tuple[object, Touch]] = []
        self._lines: dict[int, dict[int, int]] = collections.defaultdict(dict)
        """For each code, the order in which its lines first ran."""
        self._clock = itertools.count()
        self._sees_lines = True
        self._calls: dict[FrameType, _Call] = {}
        self._outermost = _Call(0)
        self._muted: FrameType | None = None
        for label, root in roots.items():
            heap.reach(None, root, label)
        draws: dict[str, Any] = {"random": random.random, "numpy.random": np.random.random}
        shared = [heap.contents(heap.reach(None, f.__self__, name)) for name, f in draws.items()]
        # An attribute that is assigned to a block later hides the module's.
        own = [block._block_assigned for block in blocks]
        self._touch([*shared, *map(heap.size, own)], Touch(Use.READ, 0))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Beside a debugger or a coverage tool, use the profiler's hook, which shows no lines."""
        self._sees_lines = sys.gettrace() is None or sys.getprofile() is not None
        get = sys.gettrace if self._sees_lines else sys.getprofile
        put: Callable[[Any], None] = sys.settrace if self._sees_lines else sys.setprofile
        outer, hook, collects = get(), self._event, gc.isenabled()
        gc.disable()  # The collector's callbacks and finalizers would pass for part of `build`.
        put(hook)
        try:
            yield
        finally:
            if get() is hook:
                put(outer)
            else:
                self.unrepeatable = "a debugger has interrupted `build`"
            self._calls.clear()
            if collects:
                gc.enable()

    def usages(self) -> list[Usage]:
        """List the places that were there before `build`, and that it has used so far."""
        heap, found = self.heap, []
        lasting, doubtful, in_modules = heap.lasting(), heap.doubtful(), heap.in_modules()
        for iterator, touch in self._iterators:
            if id(iterator) in lasting and self._has_run(touch):
                self.unrepeatable = f"`build` uses the iterator {heap.label(iterator)}"
        ran = {p: [*filter(self._has_run, touches)] for p, touches in list(self._touches.items())}
        writes: dict[int, list[Touch]] = collections.defaultdict(list)
        for place, touches in ran.items():
            writes[id(place.owner)] += [t for t in touches if t.use & _REPLACES]
        for place, touches in ran.items():
            owner = id(place.owner)
            if touches and (owner in lasting or (owner in doubtful and not place.has_changed())):
                found.append(self._usage(place, touches, writes[owner], owner in in_modules))
        # A write to an item is seen by what reads the whole container, and the reverse.
        read = {
            (id(usage.place.owner), usage.place.key is None) for usage in found if usage.is_input
        }
        for usage in found:
            owner, is_whole = id(usage.place.owner), usage.place.key is None
            if (owner, True) in read or (is_whole and (owner, False) in read):
                usage.use, usage.is_input = usage.use | Use.READ, True
        return found

    def _usage(
        self, place: Place, touches: list[Touch], owners_writes: list[Touch], in_module: bool
    ) -> Usage:
        use = functools.reduce(operator.or_, (touch.use for touch in touches))
        direct = [t for t in touches if t.use & Use.WRITE or not t.is_seen_by_block]
        reads, is_asked = [t for t in direct if t.use & Use.READ], place in self._asked
        is_input = bool(reads) or (is_asked and bool(use & Use.READ))
        read = self._first_time(t for t in reads if not t.use & Use.FILL)
        stored = self._first_time(t for t in direct if t.use & Use.STORE)
        if stored == math.inf and is_a(place.owner, CONTAINERS):
            # Any write to the container may be the one, or a method such as `setdefault` is.
            is_read_first = read < math.inf and read <= self._first_time(owners_writes)
        else:
            is_read_first = is_asked or read <= stored < math.inf
        writers = {t.code for t in touches if t.use & Use.WRITE or place.key is None}
        return Usage(place, use, is_input, is_read_first, in_module, writers)

    def _first_time(self, touches: Iterable[Touch]) -> float:
        return min((self._lines[t.code].get(t.line or 0, 0) for t in touches), default=math.inf)

    def _has_run(self, touch: Touch) -> bool:
        return touch.line is None or not self._sees_lines or touch.line in self._lines[touch.code]

    # Following the interpreter.

    def _event(self, frame: FrameType, event: str, result: Any) -> Any:
        if self._muted is not None:
            if event == "return" and frame is self._muted:
                self._muted = None
            return None
        if event == "call":
            name, file = frame.f_code.co_name, frame.f_code.co_filename
            if file == "<string>":  # Generated, as the methods of a dataclass are.
                file = _source_of(frame.f_globals)
            if name in _MUTED:
                self._muted, frame.f_trace_lines = frame, False
            elif name in _GETTERS or name in _SETTERS:
                self._intercept(frame)
                if not is_library(file) and _is_followed(frame, file):
                    self._enter(frame, file)
            elif _is_followed(frame, file):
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
        elif name in _FROM_ELSEWHERE.get(file, ()) and frame.f_back in self._calls:
            self.unrepeatable = f"`build` gets a value from another thread ({name})"

    def _enter(self, frame: FrameType, file: str) -> None:
        heap, code, values = self.heap, frame.f_code, frame.f_locals
        chains, caller = _chains(heap.reach(STACK, code, "")), self._caller(frame)
        open_chains = [access for access in chains if not access.scope]
        call = _Call(id(code), self._lines[id(code)], code.co_names, open_chains)
        self._calls[frame] = call
        first = [heap.reach(STACK, x, code.co_varnames[0]) for x in _arguments(frame)[:1]]
        if code.co_name == "__init__":
            heap.new.update(map(id, first))
        # `super()` and comprehensions get their objects in ways that no chain shows.
        inherited = [*caller.held.values()] if code.co_name.startswith("<") else []
        for value in inherited + first * ("super" in code.co_names):
            self._hold(call, value, None)
        cells = heap.cells(code, values)
        for access in chains:
            name = access.name
            if access.scope == "global":
                places, value = heap.variable(frame.f_globals, name)
                places = [] if is_library(file) else places
            elif access.scope == "namespace":
                places, value = [], heap.reach(None, frame.f_globals, "globals()")
            elif access.scope == "import":
                places, value = [], heap.reach(None, sys.modules.get(name), name)
            elif access.scope == "local" and name in values:
                places, value = cells.get(name, []), heap.reach(STACK, values[name], name)
            else:
                continue
            if places or not (is_a(value, ATOMS) or value is ABSENT):
                self._follow(call, access, value, places)

    def _leave(self, frame: FrameType, result: Any) -> None:
        if frame.f_code.co_name in _GETTERS:  # It may have turned to another name.
            self._intercept(frame)
        call, caller = self._calls.pop(frame), self._caller(frame)
        for value in call.held.values() if is_a(result, (Iterator, MappingView)) else (result,):
            self._hold(caller, self.heap.reach(STACK, value, "a result"), None)

    def _caller(self, frame: FrameType) -> _Call:
        outer = frame.f_back
        while outer is not None and outer not in self._calls:
            outer = outer.f_back
        return self._outermost if outer is None else self._calls[outer]

    def _intercept(self, frame: FrameType) -> None:
        """Methods such as `__getattr__` tell the names that the program computes."""
        owner, name, *_ = *_arguments(frame), None, None
        if type(name) is not str or name.startswith("_block_") or is_a(owner, torch.Tensor):
            return
        if not ((is_direct := frame.f_back in self._calls) or is_a(owner, ModuleBlock)):
            return
        call = self._caller(frame)
        places, value = self.heap.attribute(self.heap.reach(STACK, owner, "an object"), name)
        is_in_chain = is_direct and name in call.names and any(map(self._touches.get, places))
        if frame.f_code.co_name in _SETTERS:
            self._touch(() if is_in_chain else places, Touch(Use.STORE, call.code))
            return
        self._asked.update(place for place in places if place.get() is place.before)
        if not is_in_chain:
            self._touch(places, Touch(Use.READ, call.code, None, _is_asked_for(owner, name)))
            self._hold(call, value, Touch(Use.READ, call.code))

    def _read_environment(self, frame: FrameType) -> None:
        outer = frame.f_back
        while outer is not None and outer.f_code.co_name in ("get", "getenv", "__contains__"):
            outer = outer.f_back
        if outer in self._calls:  # What the libraries read for themselves does not count.
            self._touch([self.heap.environment(frame.f_locals["key"])], Touch(Use.READ, 0))

    # Following chains.

    def _follow(self, call: _Call, access: Access, value: Any, places: list[Place]) -> None:
        use = access.use & ~Use.FILL
        touch = read = Touch(Use.READ, call.code, access.line)
        fills = access.use & (Use.FILL | Use.CLEAR)
        reading = read._replace(use=Use.READ | Use.FILL) if fills else read
        for position, link in enumerate(access.links):
            owner, (found, value) = value, self.heap.follow(value, link)
            is_optional = link.kind == "getattr" and is_instance(owner)
            if value is ABSENT and position == 0 and not (access.scope or is_optional):
                return  # The chain is about some other object.
            self._touch(places, touch)
            places, touch = found, Touch(*read[:3], _is_asked_for(owner, link.key))
            if value is UNKNOWN:
                self._touch(places, touch)
                self._hold(call, owner, reading if position == len(access.links) - 1 else read)
                self._open_chain(call, access, access.links[position + 1 :])
                return
        is_count = use == Use.COUNT and (value is ABSENT or is_a(value, (int, float)))
        if use in (Use.APPEND, Use.CLEAR) and is_a(value, (list, collections.deque)):
            self._touch(places, touch)
            self._touch([self.heap.contents(value)], read._replace(use=use))
        elif is_count or use & (Use.STORE | Use.READ) == Use.STORE:
            self._touch(places, read._replace(use=use))
        else:
            self._touch(places, Touch(use | Use.READ, *touch[1:]))
            if access.links or access.scope:
                self._hold(call, value, reading)
            if use & Use.ANY_ATTRIBUTE and is_a(value, (*COLLECTIONS, FunctionType)):
                self._open_chain(call, access, ())  # It is about an item, or about the result.
            elif use & Use.ANY_ATTRIBUTE:
                self._read_all(call, value, read)

    def _open_chain(self, call: _Call, access: Access, links: tuple[Link, ...]) -> None:
        access = Access(None, "", links, access.use, access.line)
        if (links or access.use & Use.ANY_ATTRIBUTE) and access not in call.open_chains:
            call.open_chains.append(access)
            for value in list(call.held.values()):
                self._follow(call, access, value, [])

    def _hold(self, call: _Call, value: Any, read: Touch | None) -> None:
        """The function has the value in hand, and with `read`, may look at all that it contains."""
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            if id(value) in seen or is_a(value, ATOMS) or value is ABSENT or value is UNKNOWN:
                continue
            seen.add(id(value))
            pending += self.heap.members(value)
            if read is None or is_a(value, (random.SystemRandom, io.IOBase)):
                pass
            elif is_a(value, (*CONTAINERS, *generator_types(), np.ndarray, ContextVar)):
                self._touches[self.heap.contents(value)].add(read)
            elif is_a(value, Iterator):
                self._iterators.append((value, read))
            elif is_a(value, operator.attrgetter):
                self._open_chain(call, Access(None, "", (), Use.ANY_ATTRIBUTE, read.line), ())
            if id(value) not in call.held and not is_a(value, (*COLLECTIONS, FunctionType)):
                call.held[id(value)] = value
                for access in tuple(call.open_chains):
                    self._follow(call, access, value, [])

    def _read_all(self, call: _Call, owner: Any, read: Touch) -> None:
        if call.is_reading_all or is_a(owner, (*ATOMS, torch.Tensor)) or is_library_object(owner):
            return
        if is_a(owner, ModuleBlock) or is_a(type(owner).__getattribute__, FunctionType):
            return  # It will tell which names are read.
        call.is_reading_all = True  # Or else each attribute's attributes would follow.
        for name in () if owner is ABSENT else self.heap.attribute_names(owner):
            places, value = self.heap.attribute(owner, name)
            self._touch([*places, self.heap.size(owner)], read)
            self._hold(call, value, read)
        call.is_reading_all = False

    def _touch(self, places: Iterable[Place], touch: Touch) -> None:
        for place in places:
            self._touches[place].add(touch)


@functools.lru_cache(maxsize=1 << 12)
def _chains(code: CodeType) -> Sequence[Access]:
    """Of the long code that calls each module, only the hooks and `forward` count."""
    if not torch_internals.calls_modules(code):
        return accesses(code)
    shared = [name for name in code.co_names if name in torch_internals.GLOBAL_MODULE_HOOKS]
    own = [
        name for name in code.co_names if name == "forward" or name in torch_internals.MODULE_HOOKS
    ]
    return [
        *(Access("global", name, (), Use.READ, None) for name in shared),
        *(Access("local", "self", (Link("attribute", name),), Use.READ, None) for name in own),
    ]


def _is_followed(frame: FrameType, file: str) -> bool:
    if not is_stateful(file):
        return file == configparser.__file__
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _PRINTERS


def _is_asked_for(owner: object, name: object) -> bool:
    """Tell whether reading the attribute goes through a block's `__getattr__`."""
    return is_a(owner, ModuleBlock) and isinstance(name, str) and not hasattr(type(owner), name)


def _arguments(frame: FrameType) -> list[Any]:
    code, values = frame.f_code, frame.f_locals
    return [values.get(name) for name in code.co_varnames[: code.co_argcount]]


def _takes_entropy(frame: FrameType) -> bool:
    """NumPy, too, gets a missing seed from `SystemRandom`."""
    name = frame.f_code.co_qualname
    return name.startswith("SystemRandom.") or (
        name == "Random.seed" and frame.f_locals["a"] is None
    )


def _source_of(namespace: Mapping[str, Any]) -> str:
    if str(namespace.get("__name__")).startswith("namedtuple_"):
        return "<frozen namedtuple>"
    return namespace.get("__file__") or "<string>"
