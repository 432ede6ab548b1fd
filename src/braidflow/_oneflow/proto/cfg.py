"""The setter style of messages: a field `x` gives `x()`, `set_x(v)`, `mutable_x()` and so on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, ClassVar

from google.protobuf import message_factory, text_format
from google.protobuf.message import DecodeError, Message

from braidflow._base.errors import MessageError


class Cfg:
    """A live view of a protobuf message."""

    _kind: ClassVar[Any]

    def __init__(self, source: Any = None) -> None:
        self._message = self._kind() if source is None else as_message(self._kind, source)

    def CopyFrom(self, source: Any) -> None:
        self._message.CopyFrom(as_message(self._kind, source))

    def HasField(self, name: str) -> bool:
        return self._message.HasField(name)

    def Clear(self) -> None:
        self._message.Clear()

    def __eq__(self, other: object) -> bool:
        return self._message == unwrapped(other)

    def __repr__(self) -> str:
        return text_format.MessageToString(self._message)


class _Messages:
    """A live list or map of messages, whose members come out in the setter style."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def Add(self) -> Any:
        return wrapped(self._container.add())

    def __getitem__(self, key: Any) -> Any:
        return wrapped(self._container[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].CopyFrom(value)

    def __delitem__(self, key: Any) -> None:
        del self._container[key]

    def __contains__(self, key: Any) -> bool:
        return unwrapped(key) in self._container

    def __iter__(self) -> Iterator[Any]:
        return map(wrapped, self._container)

    def __len__(self) -> int:
        return len(self._container)


def as_message(kind: Any, given: Any) -> Any:
    """Return a new message of the class `kind`, from a protobuf or cfg message, text or bytes."""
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
    """proto2 parses a string that is not UTF-8, and then hands it out as bytes."""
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


def wrapped(value: Any) -> Any:
    if not isinstance(value, Message):
        return value
    kind: Any = type(value)
    view = object.__new__(cfg_class(kind))
    view._message = value
    return view


def unwrapped(value: Any) -> Any:
    return value._message if isinstance(value, Cfg) else value


@functools.cache
def cfg_class(kind: Any) -> type[Cfg]:
    members: dict[str, Any] = {"_kind": kind}
    for field in kind.DESCRIPTOR.fields:
        members |= (_singular if field.has_presence else _repeated)(field)
        members[f"clear_{field.name}"] = lambda self, n=field.name: self._message.ClearField(n)
    return type(kind.__name__, (Cfg,), members)


def _singular(field: Any) -> dict[str, Callable[..., Any]]:
    name = field.name

    def get(self: Cfg) -> Any:
        return wrapped(getattr(self._message, name))

    def mutable(self: Cfg) -> Any:
        if field.message_type is not None:
            getattr(self._message, name).SetInParent()
        return get(self)

    def assign(self: Cfg, value: Any) -> None:
        if field.message_type is None:
            setattr(self._message, name, value)
        else:
            source = as_message(message_factory.GetMessageClass(field.message_type), value)
            mutable(self).CopyFrom(source)

    def has(self: Cfg) -> bool:
        return self._message.HasField(name)

    return {name: get, f"set_{name}": assign, f"has_{name}": has, f"mutable_{name}": mutable}


def _repeated(field: Any) -> dict[str, Callable[..., Any]]:
    name, entry = field.name, field.message_type
    is_map = entry is not None and entry.GetOptions().map_entry

    def mutable(self: Cfg) -> Any:
        container = getattr(self._message, name)
        return container if entry is None else _Messages(container)

    def get(self: Cfg, index: Any = None) -> Any:
        live = mutable(self)
        if index is not None:
            return live[index]
        return {key: live[key] for key in live} if is_map else list(live)

    def add(self: Cfg, value: Any = None) -> Any:
        if entry is None:
            return mutable(self).append(value)
        added = mutable(self).Add()
        if value is not None:
            added.CopyFrom(value)
        return added

    def assign(self: Cfg, values: Any) -> None:
        getattr(self._message, name)[:] = values

    members: dict[str, Callable[..., Any]] = {name: get, f"mutable_{name}": mutable}
    members[f"{name}_size"] = lambda self: len(mutable(self))
    members[f"has_{name}"] = lambda self: len(mutable(self)) > 0
    if not is_map:
        members[f"add_{name}"] = add
    if entry is None:
        members[f"set_{name}"] = assign
    return members
