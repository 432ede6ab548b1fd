"""Whether this thread is in plain code, or in the body of a global function."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from braidflow._base.context import this_thread
from braidflow._base.errors import ScopeError

NORMAL_MODE, GLOBAL_MODE, DEVICE_MODE = _MODES = "NORMAL_MODE", "GLOBAL_MODE", "DEVICE_MODE"


def current_mode() -> str:
    return this_thread.runtime_mode


@contextlib.contextmanager
def mode_scope(mode: str) -> Iterator[None]:
    if mode not in _MODES:
        raise ScopeError(f"a runtime mode is one of {_MODES}, not {mode!r}")
    with this_thread.using(runtime_mode=mode):
        yield
