"""Scopes as OneFlow's programs see them: symbols that hold a `ScopeProto`.

The compiler's `Scope` is plain data. `symbol_of` derives its message and gives it an id, the first
time that either is asked for, and `scope_from_message` goes the other way. OneFlow's instruction
builder makes every scope by editing a copy of another's message.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from google.protobuf import text_format

from braidflow._base.errors import MessageError, ScopeError, SymbolError
from braidflow._compiler.ir.scope import Scope
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import MessageSource, as_message, wrapped
from braidflow._oneflow.scopes import symbols
from braidflow._oneflow.scopes.session import (
    CHECKPOINTING,
    STAGE,
    default_session,
    read_attributes,
    set_attribute,
)
from braidflow._oneflow.scopes.symbols import JobConfSymbol, ParallelDescSymbol

_T = TypeVar("_T")
_stored_by_text: dict[str, object] = {}


class SymbolOfScope(symbols.Symbol):
    """A scope's id and message. `members.py` gives `Scope` the same attributes."""

    def __init__(self, symbol_id: int, message: messages.ScopeProto) -> None:
        super().__init__(symbol_id, message)
        self.job_desc_symbol = _linked(message, "job_desc", JobConfSymbol)
        self.device_parallel_desc_symbol = _linked(
            message, "device_parallel_desc", ParallelDescSymbol
        )
        self.host_parallel_desc_symbol = _linked(message, "host_parallel_desc", ParallelDescSymbol)
        self._counter = itertools.count(1)
        self._kept_children: set[Scope] = set()

    @property
    def data(self) -> messages.ScopeProto:
        return self._copy()

    @property
    def session_id(self) -> int:
        return self._message.session_id

    @property
    def is_mirrored(self) -> bool:
        return self._message.opt_mirrored_parallel_conf.HasField("mirrored_parallel")

    @property
    def attributes(self) -> Mapping[str, bool | int]:
        return types.MappingProxyType(read_attributes(self._message))

    @property
    def _proto_str(self) -> str:
        return text_format.MessageToString(self._message)

    def _CloneScopeProto(self) -> messages.ScopeProto:
        return self._copy()

    def auto_increment_id(self) -> int:
        return next(self._counter)


def symbol_of(scope: Scope) -> SymbolOfScope:
    """Return a scope's symbol, which is made at the first call and lives as long as the scope."""
    with symbols.lock:
        if "_symbol" not in vars(scope):
            message, _held = _derived_message(scope)
            symbols.store(message, lambda number: _with_symbol(scope, number, message))
        return vars(scope)["_symbol"]


def scope_from_message(scope_proto: MessageSource, parent: Scope | None = None) -> Scope:
    """Return the scope that a `ScopeProto` describes. The symbols that it names must be alive."""
    message = _normalized(scope_proto)
    if message.HasField("parent_scope_symbol_id"):
        parent = parent or symbols.get_symbol_as(Scope, message.parent_scope_symbol_id)
        if symbol_of(parent).symbol_id != message.parent_scope_symbol_id:
            raise ScopeError(f"{parent} is not the parent, {message.parent_scope_symbol_id}")
    elif parent is not None:
        message.parent_scope_symbol_id = symbol_of(parent).symbol_id
    with symbols.lock:
        if isinstance(found := symbols.find(message), Scope):
            return found
        scope = _plain_scope(message, parent)
        # A scope that `child` could have made must be the very object that `child` gives.
        if _derived_message(scope)[0] != message:
            scope = replace(scope, extras=message.SerializeToString(deterministic=True))
        scope = scope.interned()
        if "_symbol" not in vars(scope):
            symbols.store(message, lambda number: _with_symbol(scope, number, message))
        return scope


def edited_scope(scope: Scope, edit: Callable[[messages.ScopeProto], object]) -> Scope:
    """Return a child of `scope`, made from a copy of its message that `edit` changes in place."""
    outer = symbol_of(scope)
    message = outer.data
    message.parent_scope_symbol_id = outer.symbol_id
    edit(message)
    message.parent_scope_symbol_id = outer.symbol_id
    if message.device_parallel_desc_symbol_id != outer._message.device_parallel_desc_symbol_id:
        message.pins_placement = True
    return scope_from_message(message, scope)


def initial_scope(
    job_conf: MessageSource,
    parallel_conf: MessageSource | None = None,
    is_mirrored: bool = False,
    session_id: int | None = None,
) -> Scope:
    """Return a scope with no parent. Its devices, cpu 0:0 unless given, do not place any op."""
    message, _held = _initial_message(job_conf, parallel_conf)
    if session_id is not None:
        message.session_id = session_id
    _set_mirrored(message, is_mirrored)
    return scope_from_message(message)


def job_scope(job_conf: messages.JobConfigProto) -> Scope:
    """Return the outermost scope of a job's ops, which has the job's name."""
    root = initial_scope(job_conf)
    return edited_scope(root, lambda message: setattr(message, "module_name", job_conf.job_name))


class _EveryScope(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Scope)


class ScopeSymbol(Scope, metaclass=_EveryScope):
    """OneFlow's name for the class of scopes. Calling it makes a scope that is not stored."""

    def __new__(  # type: ignore[misc]
        cls, symbol_id: int, scope_proto: MessageSource, parent_scope_symbol: Scope | None = None
    ) -> Scope:
        message = _normalized(scope_proto)
        return _with_symbol(_plain_scope(message, parent_scope_symbol), symbol_id, message)


class InstructionsBuilder:
    """OneFlow's way to make symbols.

    A program may remember only a symbol's id. So a scope that is made here lives as long as its
    parent, and any other symbol for good.
    """

    def GetJobConfSymbol(self, job_conf: MessageSource) -> JobConfSymbol:
        symbol = symbols.job_conf_symbol(job_conf)
        symbols.keep(symbol.symbol_id)
        return symbol

    def GetParallelDescSymbol(self, parallel_conf: MessageSource) -> ParallelDescSymbol:
        symbol = symbols.parallel_desc_symbol(parallel_conf)
        symbols.keep(symbol.symbol_id)
        return symbol

    def GetScopeSymbol(self, scope_proto: MessageSource, parent: Scope | None = None) -> Scope:
        return _kept(scope_from_message(scope_proto, parent))

    def BuildInitialScope(
        self,
        session_id: int,
        job_conf: MessageSource,
        device_tag: str,
        machine_device_ids: Sequence[str],
        hierarchy: Sequence[int] | None,
        is_mirrored: bool,
    ) -> Scope:
        conf = symbols.parallel_conf(device_tag, machine_device_ids, hierarchy)
        return _kept(initial_scope(job_conf, conf, is_mirrored, session_id))

    def BuildScopeWithNewParallelDesc(
        self,
        scope: Scope,
        device_tag: str,
        machine_device_ids: Sequence[str],
        hierarchy: Sequence[int] | None = None,
    ) -> Scope:
        descs = _descs(symbols.parallel_conf(device_tag, machine_device_ids, hierarchy))
        return _kept_child(scope, lambda message: _pin(message, descs))

    def BuildScopeWithNewIsMirrored(self, scope: Scope, is_mirrored: bool) -> Scope:
        return _kept_child(scope, lambda message: _set_mirrored(message, is_mirrored))

    def BuildScopeWithNewScopeName(self, scope: Scope, name: str) -> Scope:
        if not isinstance(name, str):
            raise ScopeError(f"a scope's name is a string, not {name!r}")
        return _kept_child(scope, lambda message: message.scope_op_name_prefixes.append(name))

    def BuildScopeByProtoSetter(
        self, scope: Scope, setter: Callable[[messages.Cfg], object]
    ) -> Scope:
        return _kept_child(scope, lambda message: setter(wrapped(message)))

    def BuildScopeByProtoStrSetter(self, scope: Scope, setter: Callable[[str], str]) -> Scope:
        def edit(message: messages.ScopeProto) -> None:
            text = setter(text_format.MessageToString(message))
            message.CopyFrom(as_message(messages.ScopeProto, text))

        return _kept_child(scope, edit)


def _kept_child(scope: Scope, edit: Callable[[messages.ScopeProto], object]) -> Scope:
    if not isinstance(scope, Scope):
        raise ScopeError(f"a scope derives from a scope, not from {type(scope).__name__}")
    return _kept(edited_scope(scope, edit))


def _kept(scope: Scope) -> Scope:
    if scope.parent is None:
        symbols.keep(symbol_of(scope).symbol_id)
    else:
        symbol_of(scope.parent)._kept_children.add(scope)
    return scope


# OneFlow also stores scopes under the text format of their messages.


def has_scope(text: str) -> bool:
    return _find_by_text(text) is not None


def get_scope(text: str) -> object:
    if (scope := _find_by_text(text)) is None:
        raise SymbolError(f"no scope is stored under {text!r}")
    return scope


def set_scope(text: str, scope: object) -> None:
    with symbols.lock:
        if has_scope(text):
            raise SymbolError(f"a scope is already stored under {text!r}")
        _stored_by_text[text] = scope


def add_scope(symbol_id: int, text: str) -> None:
    """Store the scope that `text` describes under an id and under that text, unless it is."""
    with symbols.lock:
        if has_scope(text):
            return
        message = _normalized(text)
        held = symbols.get_symbol(symbol_id) if symbols.has_symbol(symbol_id) else None
        if not (isinstance(held, Scope) and symbol_of(held)._message == message):
            parent = _linked(message, "parent_scope", Scope)
            held = _with_symbol(_plain_scope(message, parent), symbol_id, message)
            symbols.set_symbol(symbol_id, held)
        _stored_by_text[text] = held


def _find_by_text(text: str) -> object | None:
    if text in _stored_by_text:
        return _stored_by_text[text]
    try:
        scope = symbols.find(_normalized(text))
    except MessageError:
        return None
    return scope if isinstance(scope, Scope) and symbol_of(scope)._proto_str == text else None


# Between a scope's fields and its message.


def _plain_scope(message: messages.ScopeProto, parent: Scope | None) -> Scope:
    """Return a new scope with those parts of a message that the compiler reads."""
    attributes, prefixes = read_attributes(message), list(message.scope_op_name_prefixes)
    desc = _linked(message, "device_parallel_desc", ParallelDescSymbol)
    return Scope(
        name="-".join(prefixes) or message.module_name,
        parent=parent,
        is_module=prefixes == [message.module_name],
        stage=attributes.get(STAGE),
        checkpointing=bool(attributes[CHECKPOINTING]) if CHECKPOINTING in attributes else None,
        placement=desc.placement if desc and message.pins_placement else None,
    )


def _derived_message(scope: Scope) -> tuple[messages.ScopeProto, Sequence[symbols.Symbol]]:
    """Return the parent's message with the scope's own fields, and the new symbols that it names.

    The caller holds those until a `SymbolOfScope` does, since the table alone would drop them.
    """
    held: Sequence[symbols.Symbol] = ()
    if scope.parent is None:
        message, held = _initial_message(messages.JobConfigProto(job_name="", predict_conf={}))
    else:
        message = symbol_of(scope.parent).data
        message.parent_scope_symbol_id = symbol_of(scope.parent).symbol_id
    if scope.name:
        message.scope_op_name_prefixes[:] = [scope.name]
    if scope.is_module:
        message.module_name = scope.name
    for name, value in ((STAGE, scope.stage), (CHECKPOINTING, scope.checkpointing)):
        if value is not None:
            set_attribute(message, name, value)
    placement = scope.placement
    if placement is not None and placement != (scope.parent and scope.parent.placement):
        # Each rank has one device, which the rank itself chooses.
        names = [f"@{rank}:0" for rank in placement._members]
        descs = _descs(symbols.parallel_conf(placement.type, names, placement._mesh))
        _pin(message, descs)
        held = [*held, *descs]
    return message, held


def _initial_message(
    job_conf: MessageSource, parallel_conf: MessageSource | None = None
) -> tuple[messages.ScopeProto, Sequence[symbols.Symbol]]:
    """Return the message of a scope with no parent, and the symbols that it names."""
    job = symbols.job_conf_symbol(job_conf)
    device, host = _descs(parallel_conf or symbols.parallel_conf("cpu", ["0:0"]))
    message = messages.ScopeProto(
        session_id=default_session().id,
        job_desc_symbol_id=job.symbol_id,
        device_parallel_desc_symbol_id=device.symbol_id,
        host_parallel_desc_symbol_id=host.symbol_id,
    )
    return message, (job, device, host)


def _with_symbol(scope: Scope, symbol_id: int, message: messages.ScopeProto) -> Scope:
    vars(scope)["_symbol"] = SymbolOfScope(symbol_id, message)
    return scope


def _linked(message: messages.ScopeProto, link: str, kind: type[_T]) -> _T:
    """Return the symbol that a message names. Only one written by hand may lack it: then None."""
    field = f"{link}_symbol_id"
    is_set = message.HasField(field)
    return symbols.get_symbol_as(kind, getattr(message, field)) if is_set else cast(_T, None)


def _normalized(scope_proto: MessageSource) -> messages.ScopeProto:
    """Return a copy in a standard form, so that equal scopes have equal messages."""
    message = as_message(messages.ScopeProto, scope_proto)
    message.ClearField("symbol_id")
    values = message.attr_name2attr_value
    for name in [name for name in values if values[name].WhichOneof("value") is None]:
        del values[name]  # Reading a missing key adds it.
    mirrored = message.opt_mirrored_parallel_conf.HasField("mirrored_parallel")
    _set_mirrored(message, mirrored or message.opt_local_parallel_conf.HasField("local_parallel"))
    return message


def _descs(parallel_conf: MessageSource) -> tuple[ParallelDescSymbol, ParallelDescSymbol]:
    """Return the symbols of a set of devices and of their hosts."""
    device = symbols.parallel_desc_symbol(parallel_conf)
    host = device._copy()
    host.device_tag = "cpu"
    return device, symbols.parallel_desc_symbol(host)


def _pin(message: messages.ScopeProto, descs: Sequence[ParallelDescSymbol]) -> None:
    """Have the scope's ops run on these devices, and not where their operands are."""
    message.device_parallel_desc_symbol_id = descs[0].symbol_id
    message.host_parallel_desc_symbol_id = descs[1].symbol_id
    message.pins_placement = True


def _set_mirrored(message: messages.ScopeProto, is_mirrored: bool) -> None:
    message.ClearField("opt_mirrored_parallel_conf")
    message.ClearField("opt_local_parallel_conf")
    if is_mirrored:
        message.opt_mirrored_parallel_conf.mirrored_parallel.SetInParent()
        message.opt_local_parallel_conf.local_parallel.SetInParent()
