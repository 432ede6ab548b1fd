"""The two ways in which a global function can see its devices."""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

from braidflow.job.builder import InstructionsBuilder
from braidflow.job.scope import Scope, current_scope, entered


class View:
    """Sets the scope's mirrored flag while it is entered, or is a function's default."""

    is_mirrored: ClassVar[bool]

    def __init__(self) -> None:
        self._entries: list[contextlib.AbstractContextManager[Scope]] = []

    def __enter__(self) -> Scope:
        scope = InstructionsBuilder().BuildScopeWithNewIsMirrored(current_scope(), self.is_mirrored)
        self._entries.append(entered(scope))
        return self._entries[-1].__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._entries.pop().__exit__(*exception)


class ConsistentView(View):
    """The body sees whole tensors, which the devices share out."""

    is_mirrored = False


class MirroredView(View):
    """The body applies to each device's own data."""

    is_mirrored = True
