"""Make functions that check a tuning value and do nothing with it."""

from __future__ import annotations

from collections.abc import Callable

from braidflow._base.errors import ArgumentError


def flag(name: str) -> Callable[..., None]:
    def switch(val: bool = True) -> None:
        if not isinstance(val, bool):
            raise ArgumentError(f"{name} takes True or False, not {val!r}")

    return _named(switch, name)


def amount(name: str) -> Callable[..., None]:
    def switch(val: int) -> None:
        if isinstance(val, bool) or not isinstance(val, int) or val < 0:
            raise ArgumentError(f"{name} takes a whole number that is not negative, not {val!r}")

    return _named(switch, name)


def _named(switch: Callable[..., None], name: str) -> Callable[..., None]:
    switch.__name__ = switch.__qualname__ = name
    switch.__doc__ = "Accepted for OneFlow programs. It has no effect on results or on speed."
    return switch
