"""Scopes: what an op learns from where it was recorded."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from google.protobuf import text_format

from braidflow._base.errors import ScopeError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message
from braidflow._oneflow.scopes import devices, symbols
from braidflow._oneflow.scopes.attributes import (
    CHECKPOINTING,
    STAGE,
    read_attributes,
    set_attribute,
)
from braidflow._oneflow.scopes.session import default_session
from braidflow._tensor.layout.layout import Placement

__all__ = ["CHECKPOINTING", "STAGE", "Scope", "current_scope", "entered"]


class Scope(symbols.Symbol):
    """An interned `ScopeProto`. The compiler learns of modules in no other way."""

    name: str
    attributes: Mapping[str, bool | int]
    parent: Scope | None
    placement: Placement | None
    """Where ops on global tensors run. With None, they run where their operands are."""
    job_desc_symbol: symbols.JobConfSymbol
    device_parallel_desc_symbol: devices.ParallelDescSymbol
    host_parallel_desc_symbol: devices.ParallelDescSymbol
    _counter: Iterator[int]
    _kept_children: set[Scope]

    def __new__(cls, name: str = "") -> Scope:
        """Return a scope with only a name, for the ops that a pass adds."""
        return _BOTTOM.child(name) if name else _BOTTOM

    def child(
        self,
        name: str,
        attributes: Mapping[str, bool | int | None] | None = None,
        placement: Placement | None = None,
        is_module: bool = False,
    ) -> Scope:
        """Derive a scope with another name. What is given as None is inherited."""
        descs = placement and descs_for(devices.conf_of(placement))

        def edit(proto: Any) -> None:
            proto.scope_op_name_prefixes[:] = [name]
            if is_module:
                proto.module_name = name
            for key, value in (attributes or {}).items():
                if value is not None:
                    set_attribute(proto, key, value)
            if descs:
                set_descs(proto, descs, pins=True)

        return self.derived(edit)

    def derived(self, edit: Callable[[Any], object]) -> Scope:
        """Derive a scope from a copy of this one's message, which `edit` changes in place."""
        proto = self._CloneScopeProto()
        proto.parent_scope_symbol_id = self.symbol_id
        edit(proto)
        proto.parent_scope_symbol_id = self.symbol_id
        if proto.device_parallel_desc_symbol_id != self._message.device_parallel_desc_symbol_id:
            proto.pins_placement = True
        return scope_symbol(proto, self)

    @property
    def checkpointed_block(self) -> Scope | None:
        """The outermost scope of the checkpointed stretch that this one is in."""
        if not self.attributes.get(CHECKPOINTING):
            return None
        return (self.parent and self.parent.checkpointed_block) or self

    @property
    def is_mirrored(self) -> bool:
        return self._message.opt_mirrored_parallel_conf.HasField("mirrored_parallel")

    @property
    def data(self) -> Any:
        return self._copy()

    @property
    def session_id(self) -> int:
        return self._message.session_id

    @property
    def parent_scope_symbol(self) -> Scope | None:
        return self.parent

    @property
    def _proto_str(self) -> str:
        return text_format.MessageToString(self._message)

    def _CloneScopeProto(self) -> Any:
        return self._copy()

    def auto_increment_id(self) -> int:
        return next(self._counter)

    def __repr__(self) -> str:
        return f"<scope {self.symbol_id} {self.name!r} {dict(self.attributes)}>"


class ScopeSymbol(Scope):
    """The class of every scope. Calling it makes one that is not interned."""

    def __new__(
        cls, symbol_id: int, scope_proto: Any, parent_scope_symbol: Scope | None = None
    ) -> ScopeSymbol:
        proto = normalized(scope_proto)

        def linked(field: str, kind: type) -> Any:
            return (
                symbols.get_symbol(getattr(proto, field), kind) if proto.HasField(field) else None
            )

        desc = linked("device_parallel_desc_symbol_id", devices.ParallelDescSymbol)
        return object.__new__(cls)._fill(
            symbol_id=symbol_id,
            name="-".join(proto.scope_op_name_prefixes) or proto.module_name,
            attributes=types.MappingProxyType(read_attributes(proto)),
            parent=parent_scope_symbol,
            placement=desc.placement if desc and proto.pins_placement else None,
            job_desc_symbol=linked("job_desc_symbol_id", symbols.JobConfSymbol),
            device_parallel_desc_symbol=desc,
            host_parallel_desc_symbol=linked(
                "host_parallel_desc_symbol_id", devices.ParallelDescSymbol
            ),
            _message=proto,
            _counter=itertools.count(1),
            _kept_children=set(),
        )


def scope_symbol(scope_proto: Any, parent: Scope | None = None) -> Scope:
    proto = normalized(scope_proto)
    if proto.HasField("parent_scope_symbol_id"):
        parent = parent or symbols.get_symbol(proto.parent_scope_symbol_id, Scope)
        if parent.symbol_id != proto.parent_scope_symbol_id:
            raise ScopeError(f"{parent} is not the parent, {proto.parent_scope_symbol_id}")
    elif parent is not None:
        proto.parent_scope_symbol_id = parent.symbol_id
    return symbols.intern(proto, lambda number: ScopeSymbol(number, proto, parent))


def initial_scope(
    job_conf: Any, parallel_conf: Any = None, is_mirrored: bool = False, session_id: Any = None
) -> Scope:
    """Return a root scope. Its devices, cpu 0:0 unless given, pin nothing."""
    job = symbols.job_conf_symbol(job_conf)
    descs = descs_for(parallel_conf or devices.parallel_conf("cpu", ["0:0"]))
    proto = messages.ScopeProto(job_desc_symbol_id=job.symbol_id)
    proto.session_id = default_session().id if session_id is None else session_id
    set_descs(proto, descs, pins=False)
    set_mirrored(proto, is_mirrored)
    return scope_symbol(proto)


def job_scope(job_conf: Any) -> Scope:
    """Return the scope that a graph's ops start from, which has its name."""
    root = initial_scope(job_conf)
    return root.derived(lambda proto: setattr(proto, "module_name", job_conf.job_name))


def normalized(scope_proto: Any) -> Any:
    """Return a copy without the differences that mean nothing."""
    proto = as_message(messages.ScopeProto, scope_proto)
    proto.ClearField("symbol_id")
    values = proto.attr_name2attr_value
    for name in [name for name in values if values[name].WhichOneof("value") is None]:
        del values[name]  # Reading a missing key adds it.
    mirrored = proto.opt_mirrored_parallel_conf.HasField("mirrored_parallel")
    set_mirrored(proto, mirrored or proto.opt_local_parallel_conf.HasField("local_parallel"))
    return proto


def descs_for(parallel_conf: Any) -> list[devices.ParallelDescSymbol]:
    """Return the symbols of the devices and of their hosts. Hold them until a scope does."""
    device = devices.parallel_desc_symbol(parallel_conf)
    host = device._copy()
    host.device_tag = "cpu"
    return [device, devices.parallel_desc_symbol(host)]


def set_descs(proto: Any, descs: list[devices.ParallelDescSymbol], pins: bool) -> None:
    proto.device_parallel_desc_symbol_id = descs[0].symbol_id
    proto.host_parallel_desc_symbol_id = descs[1].symbol_id
    if pins:
        proto.pins_placement = True


def set_mirrored(proto: Any, is_mirrored: bool) -> None:
    proto.ClearField("opt_mirrored_parallel_conf")
    proto.ClearField("opt_local_parallel_conf")
    if is_mirrored:
        proto.opt_mirrored_parallel_conf.mirrored_parallel.SetInParent()
        proto.opt_local_parallel_conf.local_parallel.SetInParent()


_BOTTOM = initial_scope(messages.JobConfigProto(job_name="", predict_conf={}))


class _Stack(threading.local):
    top = _BOTTOM


_stack = _Stack()


def current_scope() -> Scope:
    """Return the innermost scope of this thread."""
    return _stack.top


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    if not isinstance(scope, Scope):
        raise ScopeError(f"only a scope can be entered, not {type(scope).__name__}")
    outer, _stack.top = _stack.top, scope
    try:
        yield scope
    finally:
        _stack.top = outer


class Reentrant:
    """A context that derives a scope anew each time that it is entered."""

    def _scope(self) -> Scope:
        raise NotImplementedError

    @functools.cached_property
    def _entries(self) -> list[contextlib.AbstractContextManager[Scope]]:
        return []

    def __enter__(self) -> Scope:
        self._entries.append(entered(self._scope()))
        return self._entries[-1].__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._entries.pop().__exit__(*exception)
