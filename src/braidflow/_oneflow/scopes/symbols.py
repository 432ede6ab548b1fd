"""Symbols, which are immutable messages with an id, and the storage that interns them.

Storage holds a symbol weakly, so that it goes with the last job that uses it, unless it is kept.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from braidflow._base.errors import SymbolError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message, wrapped

_S = TypeVar("_S", bound="Symbol")

lock = threading.RLock()
_ids = itertools.count(1)
_by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_by_content: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_kept: dict[int, Any] = {}


class Symbol:
    symbol_id: int = 0
    """Ids count from 1."""
    _message: Any

    def _fill(self, **fields: Any) -> Self:
        vars(self).update(fields)
        return self

    def _copy(self) -> Any:
        return as_message(type(self._message), self._message)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a symbol is immutable, so {name!r} cannot be set")

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class JobConfSymbol(Symbol):
    @property
    def data(self) -> Any:
        return wrapped(self._copy())


def job_conf_symbol(job_conf: Any) -> JobConfSymbol:
    message = as_message(messages.JobConfigProto, job_conf)
    return intern(message, lambda n: JobConfSymbol()._fill(symbol_id=n, _message=message))


def intern(message: Any, make: Callable[[int], _S]) -> _S:
    """Return the symbol with this content. If there is none, `make` is given a new id."""
    key = _key(message)
    with lock:
        if (symbol := _by_content.get(key)) is None:
            symbol = make(next(number for number in _ids if not has_symbol(number)))
            _by_id[symbol.symbol_id] = _by_content[key] = symbol
        return symbol


def find(message: Any) -> Any:
    return _by_content.get(_key(message))


def keep(symbol: _S) -> _S:
    """Hold a symbol for good, since the program may remember only its id."""
    _kept[symbol.symbol_id] = symbol
    return symbol


def has_symbol(symbol_id: int) -> bool:
    return symbol_id in _kept or symbol_id in _by_id


def get_symbol(symbol_id: int, kind: type = object) -> Any:
    if (symbol := _kept.get(symbol_id, _by_id.get(symbol_id))) is None:
        raise SymbolError(f"no symbol has the id {symbol_id!r}")
    if not isinstance(symbol, kind):
        raise SymbolError(f"symbol {symbol_id} is a {type(symbol).__name__}, not a {kind.__name__}")
    return symbol


def set_symbol(symbol_id: int, symbol: Any) -> None:
    with lock:
        if has_symbol(symbol_id):
            raise SymbolError(f"the id {symbol_id} already holds a symbol")
        _kept[symbol_id] = symbol
        if isinstance(symbol, Symbol) and symbol.symbol_id == symbol_id:
            _by_content.setdefault(_key(symbol._message), symbol)


def _key(message: Any) -> tuple[type, bytes]:
    return type(message), message.SerializeToString(deterministic=True)
