"""OneFlow's protobuf messages, in both of its styles.

Each class and enum of `protos/*.proto` is a name of this module: `ScopeProto`, `DataType`,
`kFloat`. The descriptor pool is our own, so nothing clashes with another library's `oneflow`
messages. `Cfg` is the setter style of OneFlow 0.4 and 0.5, in which a field `x` gives `x()`,
`set_x(v)`, `mutable_x()` and so on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import DecodeError, Message

from braidflow._base.errors import MessageError
from braidflow._checkpoint.snapshots import NUMBER_OF_DTYPE

_M = TypeVar("_M", bound=Message)


def _load() -> dict[str, Any]:
    pool, found = descriptor_pool.DescriptorPool(), dict[str, Any]()
    compiled = (Path(__file__).parent / "protos" / "descriptors.binpb").read_bytes()
    for described in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        file = pool.AddSerializedFile(described.SerializeToString())
        for name, message in file.message_types_by_name.items():
            found[name] = message_factory.GetMessageClass(message)
            found[name].__module__ = __name__  # Where pickle looks for it.
        for name, enum in file.enum_types_by_name.items():
            found[name] = EnumTypeWrapper(enum)
            found.update(found[name].items())
    return found


_NAMES = _load()
globals().update(_NAMES)
__all__ = sorted(_NAMES)


def __getattr__(name: str) -> Any:
    # The classes are made at run time, and this tells type checkers to expect any name.
    raise AttributeError(f"there is no message or enum called {name!r}")


class Cfg:
    """A protobuf message in the setter style. Edits go through to the message."""

    _kind: ClassVar[type[Message]]

    def __init__(self, source: MessageSource | None = None) -> None:
        self._message = self._kind() if source is None else as_message(self._kind, source)

    def CopyFrom(self, source: MessageSource) -> None:
        self._message.CopyFrom(as_message(self._kind, source))

    def HasField(self, name: str) -> bool:
        return self._message.HasField(name)

    def Clear(self) -> None:
        self._message.Clear()

    def __eq__(self, other: object) -> bool:
        return self._message == unwrapped(other)

    def __repr__(self) -> str:
        return text_format.MessageToString(self._message)


MessageSource = Message | Cfg | str | bytes
"""A message in any of its forms: protobuf, setter style, text format or serialized."""


class _CfgContainer:
    """A message's list or map of messages, which it hands out in the setter style."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def Add(self) -> Cfg:
        return wrapped(self._container.add())

    def __getitem__(self, key: int | str) -> Cfg:
        return wrapped(self._container[key])

    def __setitem__(self, key: int | str, value: MessageSource) -> None:
        self[key].CopyFrom(value)

    def __delitem__(self, key: int | str) -> None:
        del self._container[key]

    def __contains__(self, key: object) -> bool:
        return unwrapped(key) in self._container

    def __iter__(self) -> Iterator[Cfg | str]:
        return map(wrapped, self._container)

    def __len__(self) -> int:
        return len(self._container)


def as_message(kind: type[_M], given: object) -> _M:
    """Return a new message of the class `kind`, from any `MessageSource`."""
    given, message = unwrapped(given), kind()
    try:
        if isinstance(given, str):
            text_format.Parse(given, message)
        elif isinstance(given, bytes):
            message.ParseFromString(given)
            _check_text(message)
        elif isinstance(given, kind):
            message.CopyFrom(given)
        else:
            raise MessageError(f"expected a {kind.__name__}, not {type(given).__name__}")
    except (text_format.ParseError, DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MessageError(f"this is not a valid {kind.__name__}: {error}") from None
    return message


def _check_text(message: Message) -> None:
    """Refuse strings that are not UTF-8, which proto2 would accept and hand out as bytes."""
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        if isinstance(value, Message | str | bytes):
            value = [value]
        elif isinstance(value, Mapping):
            value = chain(value, map(value.get, value))
        for item in value:
            if isinstance(item, Message):
                _check_text(item)
            elif isinstance(item, bytes):
                raise DecodeError(f"its {field.name} is not UTF-8 text")


def wrapped(value: object) -> Any:
    """Return a message in the setter style, and any other value as it is."""
    if not isinstance(value, Message):
        return value
    kind: type = type(value)
    view = object.__new__(cfg_class(kind))
    view._message = value
    return view


def unwrapped(value: object) -> Any:
    """Return the protobuf message behind a `Cfg`, and any other value as it is."""
    return value._message if isinstance(value, Cfg) else value


@functools.cache
def cfg_class(kind: type[Message]) -> type[Cfg]:
    """Return the setter-style class for a protobuf class."""
    members: dict[str, object] = {"_kind": kind}
    for field in kind.DESCRIPTOR.fields:
        members |= (_singular_accessors if field.has_presence else _repeated_accessors)(field)
        members[f"clear_{field.name}"] = lambda self, n=field.name: self._message.ClearField(n)
    return type(kind.__name__, (Cfg,), members)


def _singular_accessors(field: Any) -> dict[str, Callable[..., object]]:
    name = field.name

    def get(self: Cfg) -> Any:
        return wrapped(getattr(self._message, name))

    def mutable(self: Cfg) -> Any:
        if field.message_type is not None:
            getattr(self._message, name).SetInParent()
        return get(self)

    def assign(self: Cfg, value: object) -> None:
        if field.message_type is None:
            setattr(self._message, name, value)
        else:
            source = as_message(message_factory.GetMessageClass(field.message_type), value)
            mutable(self).CopyFrom(source)

    def has(self: Cfg) -> bool:
        return self._message.HasField(name)

    return {name: get, f"set_{name}": assign, f"has_{name}": has, f"mutable_{name}": mutable}


def _repeated_accessors(field: Any) -> dict[str, Callable[..., object]]:
    name, entry = field.name, field.message_type
    is_map = entry is not None and entry.GetOptions().map_entry

    def mutable(self: Cfg) -> Any:
        container = getattr(self._message, name)
        return container if entry is None else _CfgContainer(container)

    def get(self: Cfg, index: int | str | None = None) -> object:
        live = mutable(self)
        if index is not None:
            return live[index]
        return {key: live[key] for key in live} if is_map else list(live)

    def add(self: Cfg, value: object = None) -> object:
        if entry is None:
            return mutable(self).append(value)
        added = mutable(self).Add()
        if value is not None:
            added.CopyFrom(value)
        return added

    def assign(self: Cfg, values: Sequence[object]) -> None:
        getattr(self._message, name)[:] = values

    members: dict[str, Callable[..., object]] = {name: get, f"mutable_{name}": mutable}
    members[f"{name}_size"] = lambda self: len(mutable(self))
    members[f"has_{name}"] = lambda self: len(mutable(self)) > 0
    if not is_map:
        members[f"add_{name}"] = add
    if entry is None:
        members[f"set_{name}"] = assign
    return members


def data_type_of(dtype: torch.dtype) -> int:
    """Return the value of the `DataType` enum for a dtype."""
    if dtype not in NUMBER_OF_DTYPE:
        raise MessageError(f"DataType has no value for {dtype!r}")
    return NUMBER_OF_DTYPE[dtype]


def describe_blob(conf: Any, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Fill in a message's `shape` and `data_type`. A dtype that OneFlow lacks is invalid there."""
    conf.shape.SetInParent()
    conf.shape.dim[:] = shape
    conf.data_type = NUMBER_OF_DTYPE.get(dtype, _NAMES["kInvalidDataType"])
