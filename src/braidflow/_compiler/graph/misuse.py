"""Attributes that only explain why a graph does not have them."""

from __future__ import annotations

from typing import Any

from braidflow._base.errors import GraphAttributeError


class Absent:
    """Stands on the class, since a `__getattr__` would slow down every call of a graph.

    An instance or a subclass can still take the name for itself.
    """

    def __init__(self, fix: str) -> None:
        self._fix = fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, graph: Any, owner: type | None = None) -> Any:
        if graph is None:
            return self
        fix = self._fix.format(name=self._name)
        raise GraphAttributeError(f"{type(graph).__name__} has no attribute {self._name!r}: {fix}")


def only_on_modules() -> Any:
    return Absent("a graph is not a module. Call model.{name}(), before the graph's first call")
