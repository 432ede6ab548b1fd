"""Whether this thread describes new tensors, or allocates them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _State(threading.local):
    is_deferring = False


state = _State()


@contextlib.contextmanager
def deferring(enabled: bool) -> Iterator[None]:
    outer, state.is_deferring = state.is_deferring, enabled
    try:
        yield
    finally:
        state.is_deferring = outer


def never_deferring(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions that need real buffers, even when they are called under `deferred()`."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not state.is_deferring:
            return function(*args, **kwargs)
        with deferring(False):
            return function(*args, **kwargs)

    return wrapped
