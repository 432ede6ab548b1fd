"""Symbols, which are immutable messages with an id, and the table that stores them.

There are three kinds: a job's config and a set of devices, both here, and a scope, in
`scope_symbols.py`. The table holds a symbol weakly, so that it is freed with the last job that
uses it, unless `keep` is called.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from google.protobuf.message import Message

from braidflow._base import rank_variables
from braidflow._base.errors import ScopeError, SymbolError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import MessageSource, as_message, wrapped
from braidflow._tensor.layout.layout import Placement

_T = TypeVar("_T")
_DEVICE_NAME = re.compile(r"(@?)([0-9]{1,5}):([0-9]{1,4})(?:-([0-9]{1,4}))?")

lock = threading.RLock()
_ids = itertools.count(1)
_by_id: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_by_content: weakref.WeakValueDictionary[tuple[type, bytes], object] = weakref.WeakValueDictionary()
_kept: dict[int, object] = {}


@dataclass(frozen=True, eq=False)
class Symbol:
    """A message with an id. Ids count from 1, and are unique across the kinds of symbol."""

    symbol_id: int
    _message: Any

    def _copy(self) -> Any:
        return as_message(type(self._message), self._message)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class JobConfSymbol(Symbol):
    """A job's config."""

    @property
    def data(self) -> messages.Cfg:
        return wrapped(self._copy())


class _Device(NamedTuple):
    is_named_by_rank: bool
    rank_or_machine: int
    number: int


@dataclass(frozen=True, eq=False)
class ParallelDescSymbol(Symbol):
    """A set of devices, named as in `["0:0-3"]`."""

    _devices: tuple[_Device, ...]

    @property
    def device_tag(self) -> str:
        return self._message.device_tag

    @property
    def parallel_conf(self) -> messages.Cfg:
        return wrapped(self._copy())

    data = parallel_conf

    @property
    def parallel_num(self) -> int:
        return len(self._devices)

    @property
    def hierarchy(self) -> torch.Size:
        return torch.Size(self._message.hierarchy.dim or [self.parallel_num])

    @property
    def machine_id2device_id_list(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for _, machine, number in self._devices:
            found.setdefault(machine, []).append(number)
        return found

    @functools.cached_property
    def placement(self) -> Placement:
        """The placement with one rank for each device. The run need not have all those ranks."""
        per_node = rank_variables.get_world_size() // rank_variables.get_node_size()
        per_node = max(per_node, *(device.number + 1 for device in self._devices))
        ranks = [at if is_rank else at * per_node + n for is_rank, at, n in self._devices]
        return Placement(self.device_tag, ranks, self.hierarchy)


def job_conf_symbol(job_conf: MessageSource) -> JobConfSymbol:
    message = as_message(messages.JobConfigProto, job_conf)
    return intern(message, lambda number: JobConfSymbol(number, message))


def parallel_desc_symbol(conf: MessageSource) -> ParallelDescSymbol:
    message = as_message(messages.ParallelConf, conf)
    hierarchy = list(message.hierarchy.dim) or None
    devices = _checked_devices(message.device_tag, list(message.device_name), hierarchy)
    return intern(message, lambda number: ParallelDescSymbol(number, message, devices))


def intern(message: Message, make: Callable[[int], _T]) -> _T:
    """Return the symbol with this content. If there is none, store what `make` makes."""
    with lock:
        found = find(message)
        return store(message, make) if found is None else cast(_T, found)


def store(message: Message, make: Callable[[int], _T]) -> _T:
    """Call `make` with an unused id, and store the result under that id and under `message`."""
    with lock:
        number = next(number for number in _ids if not has_symbol(number))
        _by_id[number] = symbol = make(number)
        _by_content.setdefault(_key(message), symbol)
        return symbol


def find(message: Message) -> object | None:
    return _by_content.get(_key(message))


def keep(symbol_id: int) -> None:
    """Hold a symbol for good, since the program may remember only its id."""
    _kept[symbol_id] = get_symbol(symbol_id)


def has_symbol(symbol_id: int) -> bool:
    return symbol_id in _kept or symbol_id in _by_id


def get_symbol(symbol_id: int) -> object:
    if (symbol := _kept.get(symbol_id, _by_id.get(symbol_id))) is None:
        raise SymbolError(f"no symbol has the id {symbol_id!r}")
    return symbol


def get_symbol_as(kind: type[_T], symbol_id: int) -> _T:
    if not isinstance(symbol := get_symbol(symbol_id), kind):
        raise SymbolError(f"symbol {symbol_id} is a {type(symbol).__name__}, not a {kind.__name__}")
    return symbol


def set_symbol(symbol_id: int, symbol: Any) -> None:
    """Store any object under an id that the program has chosen."""
    with lock:
        if has_symbol(symbol_id):
            raise SymbolError(f"the id {symbol_id} already holds a symbol")
        _kept[symbol_id] = symbol
        if hasattr(symbol, "_message") and getattr(symbol, "symbol_id", None) == symbol_id:
            _by_content.setdefault(_key(symbol._message), symbol)


def _key(message: Message) -> tuple[type, bytes]:
    return type(message), message.SerializeToString(deterministic=True)


def parallel_conf(
    device_tag: str, machine_device_ids: Sequence[str], hierarchy: Sequence[int] | None = None
) -> messages.ParallelConf:
    """Check a set of devices, and return it as a message."""
    _checked_devices(device_tag, machine_device_ids, hierarchy)
    conf = messages.ParallelConf(device_tag=device_tag, device_name=machine_device_ids)
    if hierarchy is not None:
        conf.hierarchy.dim.extend(hierarchy)
    return conf


def default_devices(resource: messages.Resource) -> tuple[str, list[str]]:
    """Return the tag and the names of all the devices in a session's `resource`."""
    tag = "gpu" if resource.gpu_device_num > 0 else "cpu"
    if (count := getattr(resource, f"{tag}_device_num")) < 1:
        raise ScopeError("the resource has neither a GPU nor a CPU device")
    return tag, [f"{machine}:0-{count - 1}" for machine in range(resource.machine_num)]


def _checked_devices(tag: str, names: object, hierarchy: object) -> tuple[_Device, ...]:
    if tag not in ("cpu", "gpu", "cuda"):
        raise ScopeError(f'a device tag is "cpu", "gpu" or "cuda", not {tag!r}')
    if not isinstance(names, (list, tuple)) or not names:
        raise ScopeError(f'devices are a list or tuple such as ["0:0-3"], not {names!r}')
    devices = tuple(device for name in names for device in _devices_in(name))
    if len(set(devices)) != len(devices):
        raise ScopeError(f"a device is repeated in {names!r}")
    if hierarchy is not None and not (
        isinstance(hierarchy, Sequence)
        and all(type(size) is int and size > 0 for size in hierarchy)
        and math.prod(hierarchy) == len(devices)
    ):
        raise ScopeError(f"the hierarchy {hierarchy!r} does not fit {len(devices)} device(s)")
    return devices


def _devices_in(name: object) -> list[_Device]:
    parts = _DEVICE_NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None or int(parts[3]) > (last := int(parts[4] or parts[3])):
        raise ScopeError(
            f'devices are named "machine:device", "machine:first-last" or "@rank:device", '
            f"not {name!r}"
        )
    return [_Device(bool(parts[1]), int(parts[2]), n) for n in range(int(parts[3]), last + 1)]
