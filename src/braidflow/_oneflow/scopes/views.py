"""The two ways in which a global function can see its devices."""

from __future__ import annotations

from typing import ClassVar

from braidflow._compiler.ir.scope import Reentrant, Scope, current_scope
from braidflow._oneflow.scopes.builder import InstructionsBuilder


class View(Reentrant):
    """Sets the scope's mirrored flag while it is entered, or is a function's default."""

    is_mirrored: ClassVar[bool]

    def _scope(self) -> Scope:
        return InstructionsBuilder().BuildScopeWithNewIsMirrored(current_scope(), self.is_mirrored)


class ConsistentView(View):
    """The body sees whole tensors, which the devices share out."""

    is_mirrored = False


class MirroredView(View):
    """The body applies to each device's own data."""

    is_mirrored = True
