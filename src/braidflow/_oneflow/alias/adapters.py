"""OneFlow's inner calls whose arguments differ from those of the functions behind them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from braidflow._compiler.ir.scope import Scope, current_scope
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.cfg import as_message, wrapped
from braidflow._oneflow.scopes import devices, placement_scopes, runtime_mode
from braidflow._oneflow.scopes.builder import InstructionsBuilder
from braidflow._oneflow.scopes.session import default_session


def run_with_builder(build: Callable[[InstructionsBuilder], object]) -> None:
    build(InstructionsBuilder())


def make_scope(build: Callable[[Scope, InstructionsBuilder], Scope]) -> Scope:
    return build(current_scope(), InstructionsBuilder())


def make_initial_scope(
    job_conf: Any, device_tag: str, machine_device_ids: Any, hierarchy: Any, is_mirrored: bool
) -> Scope:
    return InstructionsBuilder().BuildInitialScope(
        default_session().id, job_conf, device_tag, machine_device_ids, hierarchy, is_mirrored
    )


def make_scope_symbol(job_conf: Any, parallel_conf: Any, is_mirrored: bool) -> int:
    conf = as_message(messages.ParallelConf, parallel_conf)
    names, hierarchy = list(conf.device_name), list(conf.hierarchy.dim) or None
    return make_initial_scope(job_conf, conf.device_tag, names, hierarchy, is_mirrored).symbol_id


def build_initial_scope(
    builder: InstructionsBuilder,
    session_id: int,
    job_conf: Any,
    device_tag: str,
    machine_device_ids: Any,
    is_mirrored: bool,
) -> Scope:
    return builder.BuildInitialScope(
        session_id, job_conf, device_tag, machine_device_ids, None, is_mirrored
    )


def make_parallel_conf(device_tag: str, machine_device_ids: Any) -> Any:
    return wrapped(devices.parallel_conf(device_tag, machine_device_ids))


def scope_to_proto(scope: Scope) -> Any:
    return scope.data


def global_mode_placement_scope(
    device_tag: str, machine_device_ids: Any, hierarchy: Any = None
) -> placement_scopes.GlobalModePlacementScope:
    context = placement_scopes.NormalModePlacementScope(device_tag, machine_device_ids, hierarchy)
    return placement_scopes.GlobalModePlacementScope(context)


def mode_test(mode: str) -> Callable[..., bool]:
    return lambda ctx=None: runtime_mode.current_mode() == mode
