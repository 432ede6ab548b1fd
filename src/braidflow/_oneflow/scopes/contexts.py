"""The contexts of `flow.scope`, which change the scope in which ops are recorded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from types import TracebackType
from typing import Any, ClassVar

import torch

from braidflow._base.context import this_thread
from braidflow._compiler.ir.scope import Scope, current_scope, entered
from braidflow._oneflow.proto import messages
from braidflow._oneflow.scopes import runtime_mode, symbols
from braidflow._oneflow.scopes.scope_symbols import InstructionsBuilder, edited_scope, symbol_of
from braidflow._oneflow.scopes.session import default_session, set_attribute


def namespace(name: str) -> contextlib.AbstractContextManager[Scope]:
    """Append a prefix to the names of ops."""
    return entered(InstructionsBuilder().BuildScopeWithNewScopeName(current_scope(), name))


def config(**attributes: bool | int | None) -> contextlib.AbstractContextManager[Scope]:
    """Set scope attributes, such as `checkpointing=True`."""

    def edit(message: messages.ScopeProto) -> None:
        for name, value in attributes.items():
            set_attribute(message, name, value)

    return entered(edited_scope(current_scope(), edit))


def placement(
    device_tag: str, machine_device_ids: str | Sequence[str], hierarchy: Sequence[int] | None = None
) -> EmptyPlacementScope | GlobalModePlacementScope:
    """Run recorded ops on global tensors on these devices, such as `"0:0-1"`."""
    if device_tag == "gpu" and not torch.cuda.is_available():
        device_tag = "cpu"
    context = NormalModePlacementScope(device_tag, machine_device_ids, hierarchy)
    if runtime_mode.current_mode() == runtime_mode.GLOBAL_MODE:
        return GlobalModePlacementScope(context)
    if default_session().is_running or this_thread.lazy_mode:
        return context
    return EmptyPlacementScope(device_tag, machine_device_ids, hierarchy)


def mirrored_view_enabled() -> bool:
    """Whether ops are recorded for each device on its own."""
    return symbol_of(current_scope()).is_mirrored


def consistent_view_enabled() -> bool:
    """Whether ops are recorded on whole tensors, as for one device."""
    return not mirrored_view_enabled()


class _ReusableContext:
    """A context that can be entered many times. Each time it makes a child of the current scope."""

    def _scope(self) -> Scope:
        raise NotImplementedError

    @functools.cached_property
    def _entries(self) -> list[contextlib.AbstractContextManager[Scope]]:
        return []

    def __enter__(self) -> Scope:
        self._entries.append(entered(self._scope()))
        return self._entries[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().__exit__(None, None, None)


class EmptyPlacementScope:
    """What `placement` returns before the session starts.

    It only names devices, as a default for later jobs. Entering it does nothing.
    """

    def __init__(
        self,
        device_tag: str,
        machine_device_ids: str | Sequence[str],
        hierarchy: Sequence[int] | None = None,
    ) -> None:
        ids = [machine_device_ids] if isinstance(machine_device_ids, str) else machine_device_ids
        symbols.parallel_conf(device_tag, ids, hierarchy)
        self.device_tag, self.machine_device_ids, self.hierarchy = device_tag, list(ids), hierarchy

    def __enter__(self) -> Scope:
        return current_scope()

    def __exit__(self, *exception: object) -> None:
        return None


class NormalModePlacementScope(_ReusableContext, EmptyPlacementScope):
    """What `placement` returns once the session runs. Ops within it run on its devices."""

    def _scope(self) -> Scope:
        return InstructionsBuilder().BuildScopeWithNewParallelDesc(
            current_scope(), self.device_tag, self.machine_device_ids, self.hierarchy
        )


class GlobalModePlacementScope:
    """What `placement` returns in the body of a global function. It wraps another context."""

    def __init__(self, scope_ctx: contextlib.AbstractContextManager[Scope]) -> None:
        self._context = scope_ctx

    def __getattr__(self, name: str) -> Any:
        if name not in ("device_tag", "machine_device_ids", "hierarchy"):
            raise AttributeError(name)
        return getattr(self._context, name)

    def __enter__(self) -> Scope:
        return self._context.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._context.__exit__(kind, error, trace)


class View(_ReusableContext):
    """How a global function sees its devices: a context, or the default in a function's config."""

    is_mirrored: ClassVar[bool]

    def _scope(self) -> Scope:
        return InstructionsBuilder().BuildScopeWithNewIsMirrored(current_scope(), self.is_mirrored)


class ConsistentView(View):
    """The body sees whole tensors, which the devices share out."""

    is_mirrored = False


class MirroredView(View):
    """The body applies to each device's own data."""

    is_mirrored = True
