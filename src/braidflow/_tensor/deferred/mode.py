"""Whether this thread describes new tensors, or allocates them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from braidflow._base.context import this_thread

_P = ParamSpec("_P")
_R = TypeVar("_R")


def never_deferring(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions that need real buffers, even when they are called under `deferred()`."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not this_thread.is_deferring:
            return function(*args, **kwargs)
        with this_thread.using(is_deferring=False):
            return function(*args, **kwargs)

    return wrapped
