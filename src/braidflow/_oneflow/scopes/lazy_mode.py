"""OneFlow's `lazy_mode`: whether this thread's ops go into the open job, instead of running."""

from __future__ import annotations

from contextlib import AbstractContextManager

from braidflow._base.context import this_thread


def is_enabled() -> bool:
    return this_thread.lazy_mode


def guard(enabled: bool) -> AbstractContextManager[None]:
    return this_thread.using(lazy_mode=bool(enabled))
