"""What `flow.scope.placement` returns: before the session starts, after, and in a job's body."""

from __future__ import annotations

from typing import Any

from braidflow._compiler.ir.scope import Reentrant, Scope, current_scope
from braidflow._oneflow.scopes import devices
from braidflow._oneflow.scopes.builder import InstructionsBuilder


class EmptyPlacementScope:
    """Only names devices, as a default for later jobs. Entering it does nothing."""

    def __init__(self, device_tag: str, machine_device_ids: Any, hierarchy: Any = None) -> None:
        ids = [machine_device_ids] if isinstance(machine_device_ids, str) else machine_device_ids
        devices.parallel_conf(device_tag, ids, hierarchy)
        self.device_tag, self.machine_device_ids, self.hierarchy = device_tag, list(ids), hierarchy

    def __enter__(self) -> Scope:
        return current_scope()

    def __exit__(self, *exception: Any) -> None:
        return None


class NormalModePlacementScope(Reentrant, EmptyPlacementScope):
    """Enters a child, on these devices, of the scope that is current then."""

    def _scope(self) -> Scope:
        return InstructionsBuilder().BuildScopeWithNewParallelDesc(
            current_scope(), self.device_tag, self.machine_device_ids, self.hierarchy
        )


class GlobalModePlacementScope:
    """Wraps a scope context that is made in the body of a global function."""

    def __init__(self, scope_ctx: Any) -> None:
        self._context = scope_ctx

    def __getattr__(self, name: str) -> Any:
        if name not in ("device_tag", "machine_device_ids", "hierarchy"):
            raise AttributeError(name)
        return getattr(self._context, name)

    def __enter__(self) -> Scope:
        return self._context.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)
