"""Write the Python values in a job, such as an op's arguments, as `Datum` messages, and read them.

A message is not trusted. Reading one looks names up in fixed tables, and checks the fields of each
dataclass against its annotations.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import MessageError
from braidflow._compiler.ir import job
from braidflow._compiler.ir.scope import Scope
from braidflow._oneflow.proto import messages
from braidflow._tensor.layout.calls import Operand, TensorSpec, dtype_name
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import (
    Broadcast,
    Layout,
    Partial,
    Placement,
    Sbp,
    SequenceSplit,
    Split,
)
from braidflow._tensor.routing import Routing

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")

_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for group in (typing.get_args(job.Action), (job.Feed, job.Value, job.Origin, Choice))
    for kind in (*group, Split, SequenceSplit, Broadcast, Partial, Routing)
    if kind is not job.HostCall  # A message holds no code.
}
_CONSTANT_TYPES = (torch.dtype, torch.memory_format, torch.layout)
_CONSTANTS = {
    str(value).partition(".")[2]: value
    for value in list(vars(torch).values())
    if type(value) in _CONSTANT_TYPES
}
_SCALARS: dict[type, str] = {bool: "flag", int: "integer", float: "real", str: "text"}
_OP_NAME = re.compile(r"(\w+)\.(\w+)\.(\w+)", re.ASCII)
# Registered like any other, but they reach files, the terminal or raw storage.
_UNSAFE_OPS = frozenset({"from_file", "_print", "set", "set_", "set_data", "_reshape_alias"})


def write(value: Any, datum: messages.Datum, scope_id: Callable[[Scope], int]) -> None:
    """Fill `datum` with a value. A scope is written as the id that `scope_id` gives it."""
    kind = type(value)
    if value is None:
        datum.none = True
    elif kind in _SCALARS:
        setattr(
            datum, "large_integer" if kind is int and value >> 63 > 0 else _SCALARS[kind], value
        )
    elif kind is Operand:
        datum.operand = value.index
    elif kind is TensorSpec:
        spec = datum.spec
        spec.shape[:], spec.stride[:], spec.offset = value.shape, value.stride, value.offset
        spec.dtype, spec.device = dtype_name(value.dtype), str(value.device)
    elif isinstance(value, (list, tuple)):
        items = datum.list if isinstance(value, list) else datum.tuple
        items.SetInParent()
        for item in value:
            write(item, items.item.add(), scope_id)
    elif kind is dict or _RECORDS.get(kind.__name__) is kind:
        datum.record.type = "" if kind is dict else kind.__name__
        for name, item in (value if kind is dict else _set_fields(value)).items():
            write(item, datum.record.entry.add(key=name).value, scope_id)
    elif kind is Layout:
        _write_placement(value.placement, datum.layout.placement)
        for sbp in value.sbp:
            write(sbp, datum.layout.sbp.add(), scope_id)
    elif kind is Placement:
        _write_placement(value, datum.placement)
    elif isinstance(value, Scope):
        datum.scope_symbol_id = scope_id(value)
    elif isinstance(value, torch_internals.OpOverload):
        datum.op = str(value)
    elif kind in _CONSTANT_TYPES:
        datum.constant = str(value).partition(".")[2]
    elif kind is torch.device:
        datum.device = str(value)
    elif kind is complex:
        datum.complex.real, datum.complex.imag = value.real, value.imag
    elif kind is torch.Generator:
        raise MessageError("a message cannot hold an op's own generator: draw from the default one")
    else:
        raise MessageError(f"a message cannot hold a {kind.__name__}")


class Reader:
    """Reads values, given the scopes by id and the libraries whose ops are allowed."""

    def __init__(self, scopes: Mapping[int, object], namespaces: Collection[str]) -> None:
        self._scopes, self._namespaces = scopes, namespaces

    def read(self, datum: messages.Datum, expected: object = Any) -> Any:
        """Return the value, which must fit the annotation `expected`."""
        if (kind := datum.WhichOneof("kind")) is None:
            raise MessageError("a value is missing")
        if not fits(value := self._value(kind, getattr(datum, kind)), expected):
            raise MessageError(f"found a {type(value).__name__} in place of {expected}")
        return value

    def _value(self, kind: str, held: Any) -> object:
        match kind:
            case "none":
                return None
            case "complex":
                return complex(held.real, held.imag)
            case "list":
                return [self.read(item) for item in held.item]
            case "tuple":
                return tuple([self.read(item) for item in held.item])
            case "record":
                return self._record(held)
            case "constant":
                return _known(_CONSTANTS, held, "constant")
            case "device":
                return torch.device(held)
            case "op":
                return self._op(held)
            case "operand":
                return Operand(held)
            case "spec":
                return _spec(held)
            case "placement":
                return _placement(held)
            case "layout":
                return self._layout(held)
            case "scope_symbol_id":
                return _known(self._scopes, held, "scope")
        return held

    def _record(self, record: messages.Datum.Record) -> object:
        if not record.type:
            return {entry.key: self.read(entry.value) for entry in record.entry}
        hints = hints_of(kind := _known(_RECORDS, record.type, "record"))
        return kind(
            **{e.key: self.read(e.value, _known(hints, e.key, "field")) for e in record.entry}
        )

    def _layout(self, held: messages.LayoutDef) -> Layout:
        placement, sbp = _placement(held.placement), [self.read(s, Sbp) for s in held.sbp]
        splits = [s for s in sbp if isinstance(s, Split)]
        if len(sbp) != len(placement._mesh) or any(
            min(s.dim + 1, s.outer, s.inner) < 1 for s in splits
        ):
            raise MessageError(f"{sbp} is no layout on {placement}")
        return Layout(placement, sbp)

    def _op(self, name: str) -> torch_internals.OpOverload:
        parts = _OP_NAME.fullmatch(name)
        allowed = parts and parts[1] in self._namespaces and parts[2] not in _UNSAFE_OPS
        if not (parts and allowed and (op := torch_internals.dispatched_op(*parts.groups()))):
            raise MessageError(f"{name!r} is not a tensor op of {' or '.join(self._namespaces)}")
        return op


def fits(value: object, hint: Any) -> bool:
    """Tell whether a value is of the type that an annotation describes."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return True
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is tuple and type(value) is tuple:
        each = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(each) == len(value) and all(map(fits, value, each))
    return isinstance(value, (int, float) if hint is float else origin or hint)


@functools.cache
def hints_of(kind: type) -> dict[str, object]:
    """Return the annotation of each field of a dataclass."""
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _set_fields(record: Any) -> dict[str, object]:
    """Return the fields that are set, so that adding a field to a class changes no message."""
    found = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {f.name: item for f, item in found.items() if item is not f.default or item}


def _known(table: Mapping[_Key, _Item], key: _Key, what: str) -> _Item:
    if key not in table:
        raise MessageError(f"there is no {what} {key!r}")
    return table[key]


def _spec(held: messages.TensorSpecDef) -> TensorSpec:
    dtype, shape, stride = _CONSTANTS.get(held.dtype), tuple(held.shape), tuple(held.stride)
    if not isinstance(dtype, torch.dtype):
        raise MessageError(f"there is no dtype {held.dtype!r}")
    if len(shape) != len(stride) or min(0, held.offset, *shape, *stride) < 0:
        raise MessageError(f"no tensor has the shape {shape} and the strides {stride}")
    return TensorSpec(shape, stride, held.offset, dtype, torch.device(held.device))


def _write_placement(placement: Placement, held: messages.PlacementDef) -> None:
    held.type, held.ranks[:], held.mesh[:] = placement.type, placement._members, placement._mesh


def _placement(held: messages.PlacementDef) -> Placement:
    return Placement(held.type, list(held.ranks), list(held.mesh))
