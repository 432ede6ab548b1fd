"""Scopes: what an op learns from where it was recorded."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from braidflow.sbp.placement import Placement

CHECKPOINTING = "checkpointing"
STAGE = "pipeline_stage_id_hint"


@dataclass(frozen=True, eq=False)
class Scope:
    """A name and inherited attributes. The compiler learns of modules in no other way."""

    name: str = ""
    attributes: Mapping[str, bool | int] = field(default_factory=dict)
    parent: Scope | None = None
    placement: Placement | None = None
    """Where ops on global tensors run. With None, they run where their operands are."""

    def child(
        self,
        name: str,
        attributes: Mapping[str, bool | int | None] | None = None,
        placement: Placement | None = None,
    ) -> Scope:
        """Derive a scope. What is given as None is inherited."""
        given = {key: value for key, value in (attributes or {}).items() if value is not None}
        return Scope(name, {**self.attributes, **given}, self, placement or self.placement)

    @property
    def checkpointed_block(self) -> Scope | None:
        """The outermost scope of the checkpointed stretch that this one is in."""
        if not self.attributes.get(CHECKPOINTING):
            return None
        return (self.parent and self.parent.checkpointed_block) or self


class _Stack(threading.local):
    top = Scope()


_stack = _Stack()


def current_scope() -> Scope:
    return _stack.top


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    outer, _stack.top = _stack.top, scope
    try:
        yield scope
    finally:
        _stack.top = outer
