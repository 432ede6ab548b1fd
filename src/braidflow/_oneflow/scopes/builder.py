"""The instruction builder, through which programs make symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from google.protobuf import text_format

from braidflow._base.errors import ScopeError
from braidflow._compiler.ir import scope as scopes
from braidflow._compiler.ir.scope import Scope
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message, wrapped
from braidflow._oneflow.scopes import devices, symbols


class InstructionsBuilder:
    """A program may remember only a symbol's id. So a derived scope lives as long as its
    parent, and any other symbol for good.
    """

    def GetJobConfSymbol(self, job_conf: Any) -> symbols.JobConfSymbol:
        return symbols.keep(symbols.job_conf_symbol(job_conf))

    def GetParallelDescSymbol(self, parallel_conf: Any) -> devices.ParallelDescSymbol:
        return symbols.keep(devices.parallel_desc_symbol(parallel_conf))

    def GetScopeSymbol(self, scope_proto: Any, parent: Scope | None = None) -> Scope:
        return _kept(scopes.scope_symbol(scope_proto, parent))

    def BuildInitialScope(
        self,
        session_id: int,
        job_conf: Any,
        device_tag: str,
        machine_device_ids: Any,
        hierarchy: Any,
        is_mirrored: bool,
    ) -> Scope:
        conf = devices.parallel_conf(device_tag, machine_device_ids, hierarchy)
        return _kept(scopes.initial_scope(job_conf, conf, is_mirrored, session_id))

    def BuildScopeWithNewParallelDesc(
        self, scope: Scope, device_tag: str, machine_device_ids: Any, hierarchy: Any = None
    ) -> Scope:
        descs = scopes.descs_for(devices.parallel_conf(device_tag, machine_device_ids, hierarchy))
        return _derived(scope, lambda proto: scopes.set_descs(proto, descs, pins=True))

    def BuildScopeWithNewIsMirrored(self, scope: Scope, is_mirrored: bool) -> Scope:
        return _derived(scope, lambda proto: scopes.set_mirrored(proto, is_mirrored))

    def BuildScopeWithNewScopeName(self, scope: Scope, name: str) -> Scope:
        if not isinstance(name, str):
            raise ScopeError(f"a scope's name is a string, not {name!r}")
        return _derived(scope, lambda proto: proto.scope_op_name_prefixes.append(name))

    def BuildScopeByProtoSetter(self, scope: Scope, setter: Callable[[Any], object]) -> Scope:
        return _derived(scope, lambda proto: setter(wrapped(proto)))

    def BuildScopeByProtoStrSetter(self, scope: Scope, setter: Callable[[str], str]) -> Scope:
        def edit(proto: Any) -> None:
            text = setter(text_format.MessageToString(proto))
            proto.CopyFrom(as_message(messages.ScopeProto, text))

        return _derived(scope, edit)


def _derived(scope: Scope, edit: Callable[[Any], object]) -> Scope:
    if not isinstance(scope, Scope):
        raise ScopeError(f"a scope derives from a scope, not from {type(scope).__name__}")
    return _kept(scope.derived(edit))


def _kept(scope: Scope) -> Scope:
    if scope.parent is None:
        return symbols.keep(scope)
    scope.parent._kept_children.add(scope)
    return scope
