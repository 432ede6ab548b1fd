"""Contexts that change the scope under which a job's ops are recorded."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from braidflow._compiler.ir.scope import Scope, current_scope, entered
from braidflow._oneflow.scopes import lazy_mode, placement_scopes, runtime_mode
from braidflow._oneflow.scopes.attributes import set_attribute
from braidflow._oneflow.scopes.builder import InstructionsBuilder
from braidflow._oneflow.scopes.session import default_session


def namespace(name: str) -> contextlib.AbstractContextManager[Scope]:
    """Append a prefix to the names of ops."""
    return entered(InstructionsBuilder().BuildScopeWithNewScopeName(current_scope(), name))


def config(**attributes: Any) -> contextlib.AbstractContextManager[Scope]:
    """Set scope attributes, such as `checkpointing=True`."""

    def edit(proto: Any) -> None:
        for name, value in attributes.items():
            set_attribute(proto, name, value)

    return entered(current_scope().derived(edit))


def placement(device_tag: str, machine_device_ids: Any, hierarchy: Any = None) -> Any:
    """Run recorded ops on global tensors on these devices, such as `"0:0-1"`."""
    if device_tag == "gpu" and not torch.cuda.is_available():
        device_tag = "cpu"
    context = placement_scopes.NormalModePlacementScope(device_tag, machine_device_ids, hierarchy)
    if runtime_mode.current_mode() == runtime_mode.GLOBAL_MODE:
        return placement_scopes.GlobalModePlacementScope(context)
    if default_session().is_running or lazy_mode.is_enabled():
        return context
    return placement_scopes.EmptyPlacementScope(device_tag, machine_device_ids, hierarchy)


def mirrored_view_enabled() -> bool:
    """Whether ops are recorded for each device on its own."""
    return current_scope().is_mirrored


def consistent_view_enabled() -> bool:
    """Whether ops are recorded on whole tensors, as for one device."""
    return not current_scope().is_mirrored
