"""Hold off Python's garbage collector, and ask it for objects."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TypeVar

_T = TypeVar("_T")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Finalizers would look like part of `build`, and compiling makes many objects that last."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def collect_all() -> None:
    """Free every dropped object, or one might still count on some ranks and not on others."""
    gc.unfreeze()  # The collector neither frees nor lists what `gc.freeze` has set aside.
    gc.collect()


def live_instances(kind: type[_T]) -> list[_T]:
    """Return every instance of a class that the program can still reach. This is slow."""
    collect_all()
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def functions_of(code: CodeType) -> list[FunctionType]:
    """Return the functions that run a piece of code. This is slow."""
    gc.unfreeze()
    return [each for each in gc.get_referrers(code) if type(each) is FunctionType]
