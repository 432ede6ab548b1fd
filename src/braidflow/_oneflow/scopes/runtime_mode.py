"""Whether this thread is in plain code, or in the body of a global function."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from braidflow._base.errors import ScopeError

NORMAL_MODE, GLOBAL_MODE, DEVICE_MODE = _MODES = "NORMAL_MODE", "GLOBAL_MODE", "DEVICE_MODE"


class _State(threading.local):
    mode = NORMAL_MODE


_state = _State()


def current_mode() -> str:
    return _state.mode


@contextlib.contextmanager
def mode_scope(mode: str) -> Iterator[None]:
    if mode not in _MODES:
        raise ScopeError(f"a runtime mode is one of {_MODES}, not {mode!r}")
    outer, _state.mode = _state.mode, mode
    try:
        yield
    finally:
        _state.mode = outer
