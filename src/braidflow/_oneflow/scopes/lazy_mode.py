"""Whether this thread's ops go into the open job, instead of running."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _State(threading.local):
    enabled = False


_state = _State()


def is_enabled() -> bool:
    return _state.enabled


@contextlib.contextmanager
def guard(enabled: bool) -> Iterator[None]:
    outer, _state.enabled = _state.enabled, bool(enabled)
    try:
        yield
    finally:
        _state.enabled = outer
