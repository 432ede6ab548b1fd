"""Scopes: the name and the settings that an op takes from the place where it is recorded."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from braidflow._base.context import this_thread
from braidflow._base.errors import ScopeError
from braidflow._tensor.layout.layout import Placement

_lock = threading.RLock()
_interned: weakref.WeakValueDictionary[tuple[object, ...], Scope] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Scope:
    """All that the compiler knows of modules. Make one with `child`, from `ROOT` or another.

    Equal scopes are one object, so they are compared by identity.
    """

    name: str = ""
    """The prefix of its ops' names. For a module, that is its path, such as "model.layers.0"."""
    parent: Scope | None = None
    is_module: bool = False
    stage: int | None = None
    """The pipeline stage. It counts only together with a placement."""
    checkpointing: bool | None = None
    """Whether backward recomputes the ops, instead of keeping their results."""
    placement: Placement | None = None
    """Where ops on global tensors run. With None, they run where their operands are."""
    extras: bytes = b""
    """What else a front end knows of the scope. To the compiler it only tells scopes apart."""

    def child(
        self,
        name: str,
        *,
        stage: int | None = None,
        checkpointing: bool | None = None,
        placement: Placement | None = None,
        is_module: bool = False,
    ) -> Scope:
        """Return a scope within this one. It inherits each setting that is given as None."""
        return Scope(
            name,
            self,
            is_module,
            self.stage if stage is None else stage,
            self.checkpointing if checkpointing is None else checkpointing,
            placement or self.placement,
        ).interned()

    def interned(self) -> Scope:
        """Return the one object with these fields, which is this one if it is the first."""
        # Holding the parent in the key would keep it alive for good if it holds its children.
        settings = self.is_module, self.stage, self.checkpointing, self.placement
        with _lock:
            return _interned.setdefault((id(self.parent), self.name, *settings, self.extras), self)

    @property
    def checkpointed_block(self) -> Scope | None:
        """The outermost of the checkpointed scopes around this one, which is recomputed whole."""
        if not self.checkpointing:
            return None
        return (self.parent and self.parent.checkpointed_block) or self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<scope {self.name!r} stage={self.stage} checkpointing={self.checkpointing}>"


ROOT = Scope().interned()
"""The scope outside all others."""


def current_scope() -> Scope:
    """Return the innermost scope of this thread."""
    return this_thread.scope or ROOT


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    """Make a scope the current one for a `with` block."""
    if not isinstance(scope, Scope):
        raise ScopeError(f"only a scope can be entered, not {type(scope).__name__}")
    with this_thread.using(scope=scope):
        yield scope
