"""Symbol storage, keyed by the text format of a scope."""

from __future__ import annotations

from typing import Any

from braidflow._base.errors import MessageError, SymbolError
from braidflow._compiler.ir.scope import Scope, ScopeSymbol, normalized
from braidflow._oneflow.scopes import symbols

_set_by_hand: dict[str, Any] = {}


def has_scope(text: str) -> bool:
    return _find(text) is not None


def get_scope(text: str) -> Any:
    if (scope := _find(text)) is None:
        raise SymbolError(f"no scope is stored under {text!r}")
    return scope


def set_scope(text: str, scope: Any) -> None:
    with symbols.lock:
        if has_scope(text):
            raise SymbolError(f"a scope is already stored under {text!r}")
        _set_by_hand[text] = scope


def add_scope(symbol_id: int, text: str) -> None:
    """Store the scope that `text` describes under an id and under that text, unless it is."""
    with symbols.lock:
        if has_scope(text):
            return
        proto = normalized(text)
        held = symbols.get_symbol(symbol_id) if symbols.has_symbol(symbol_id) else None
        if not (isinstance(held, Scope) and held.data == proto):
            parent = None
            if proto.HasField("parent_scope_symbol_id"):
                parent = symbols.get_symbol(proto.parent_scope_symbol_id, Scope)
            symbols.set_symbol(symbol_id, held := ScopeSymbol(symbol_id, proto, parent))
        _set_by_hand[text] = held


def _find(text: str) -> Any:
    if text in _set_by_hand:
        return _set_by_hand[text]
    try:
        scope = symbols.find(normalized(text))
    except MessageError:
        return None
    return scope if scope is not None and scope._proto_str == text else None
