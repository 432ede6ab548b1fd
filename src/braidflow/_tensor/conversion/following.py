"""What a program has made from a variable keeps working when a graph moves that variable.

Its views, such as those in a `state_dict()`, go on showing its values. A weight average comes to
the variable's stage when it is first updated from there. That of a variable that was local stays
local, and reads the variable's whole value.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from braidflow._base import torch_internals
from braidflow._tensor import inference
from braidflow._tensor.eager import shortcuts
from braidflow._tensor.eager.views import CopiedView
from braidflow._tensor.global_tensor import GlobalTensor, is_local_twin
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, moved
from braidflow._tensor.wrapper import local_piece

aten = torch.ops.aten

_once_local: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


class Origin(NamedTuple):
    """Marks a variable that has left a mesh for a stage, and what is computed from it."""

    mesh: Placement | None
    """None if the variable was local."""
    is_blend: bool = False
    """Whether a tensor that is still on the mesh went into it too."""


class Move:
    """Make one before a variable moves, and call `finish` afterwards."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._views = variable, list[GlobalTensor]()
        self._placement: Placement | None = None
        if isinstance(variable, GlobalTensor):
            views = variable._views() if variable._copied is None else ()
            # An optimizer writes straight to a parameter's shard, so that cannot be a copy.
            self._views = [v for v in views if v is not variable and not isinstance(v, Parameter)]
            self._spec = variable._spec
            self._placement, self._origin = variable._layout.placement, variable._origin
        elif not torch_internals.is_wrapper(variable):
            _once_local[variable.untyped_storage()] = weakref.ref(variable)

    def finish(self, is_by_graph: bool) -> None:
        """Views keep their layouts, which a plan may count on, and are read anew after a write."""
        variable, before = self._variable, self._placement
        if before is None:
            if is_by_graph:
                variable._origin, GlobalTensor._run_beside_stages = Origin(None), _run
            return
        variable._origin = self._origin
        if before != variable.placement and before.type == variable.placement.type:
            variable._origin, GlobalTensor._run_beside_stages = Origin(before), _run
        for view in self._views:
            if view._copied is None and (call := self._taking(view._spec)):
                view._copied = CopiedView(variable, call, 0)
            if view._copied is not None:
                view._copied._seen, view._writes = (-1, -1, -1), variable._writes
                variable._note_views(view)

    def _taking(self, view: TensorSpec) -> Call | None:
        """Return the op that takes the view from the variable, if it lies within that."""
        own = self._spec
        with torch_internals.no_torch_functions():
            if view == own:
                return inference.infer(aten.alias.default, (self._variable,), {})[0]
            if own == self._variable._spec and view.dtype == own.dtype and view.reach <= own.reach:
                return inference.infer(aten.as_strided.default, (self._variable, *view[:3]), {})[0]
        return None


def is_left_behind(tensor: torch.Tensor, only_by_graph: bool = False) -> bool:
    """Whether a local tensor was the view of a variable that has since become global."""
    if torch_internals.is_wrapper(tensor) or tensor.is_sparse:
        return False
    reference = _once_local.get(storage := tensor.untyped_storage())
    variable = reference() if reference else None
    if only_by_graph and getattr(variable, "_origin", None) != Origin(None):
        return False
    return variable is not None and local_piece(variable).untyped_storage() is not storage


def _run(op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Run an eager op, in which a tensor on a mesh may meet one that has left it for a stage."""
    operands = _global_tensors((args, kwargs))
    staged = [each for each in operands if each._origin is not None]
    if not staged or "_foreach_" in op.name():  # Those come back here pair by pair.
        return shortcuts.run(op, args, kwargs)
    mesh, stage = staged[0]._origin.mesh, staged[0]._layout.placement
    if mesh is None and _is_local_work(op, args, kwargs or {}):
        args, kwargs = torch_internals.tree_map(_as_local, (args, kwargs or {}))
        return op(*args, **kwargs)
    is_blend = any(each._origin.is_blend for each in staged)
    # A plain copy, as in `load_state_dict`, leaves its target where it is.
    meets_mesh = any(each.placement == mesh for each in operands)
    if mesh is not None and meets_mesh and (is_blend or op != aten.copy_.default):
        args, kwargs = _joined(op, args, kwargs or {}, mesh, stage)
        is_blend = True
    result = shortcuts.run(op, args, kwargs)
    for each in _global_tensors(result):
        if each._layout.placement == stage and not any(each is given for given in operands):
            each._origin = Origin(mesh, is_blend)
    return result


def _is_local_work(op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an op writes a local tensor, or makes a new one from a variable's local twin."""
    if torch_internals.schema(op).is_mutable:
        call, tensors = inference.infer(op, args, kwargs)
        return not _global_tensors([tensors[at] for at in call.written])
    tensors = [
        t for t in torch_internals.tree_flatten((args, kwargs))[0] if isinstance(t, torch.Tensor)
    ]
    return any(not isinstance(t, GlobalTensor) and is_local_twin(t, tensors) for t in tensors)


def _as_local(each: Any) -> Any:
    if not isinstance(each, GlobalTensor):
        return each
    return each._whole().as_subclass(torch.Tensor).to(each.device)


def _joined(
    op: torch_internals.OpOverload, args: Any, kwargs: Any, mesh: Placement, stage: Placement
) -> Any:
    """Return the arguments on the stage; or on the mesh, if what is written cannot leave that."""
    written: list[Any] = []
    if torch_internals.schema(op).is_mutable:
        call, tensors = inference.infer(op, args, kwargs)
        written = [
            t for t in _global_tensors([tensors[at] for at in call.written]) if t.placement == mesh
        ]
    groups = [[each, *(view for view in each._views() if view is not each)] for each in written]
    can_move = all(t._spec == g[0]._spec and t._copied is None for g in groups for t in g)
    source, target = (mesh, stage) if can_move else (stage, mesh)

    def brought(each: Any) -> Any:
        if not isinstance(each, GlobalTensor) or each._layout.placement != source:
            return each
        layout: Layout = moved(each._layout.reduced(), target)
        spec, shard = each._spec.resized(each._spec.shape), each._shard(layout)
        return GlobalTensor._of(shard, spec, layout)

    for group in groups if can_move else ():
        new = brought(group[0])
        for each in group:
            each._local, each._formula = new._local, None
            each._take_layout(new._layout)
    return torch_internals.tree_map(brought, (args, kwargs))


def _global_tensors(nest: Any) -> list[Any]:
    return [
        leaf for leaf in torch_internals.tree_flatten(nest)[0] if isinstance(leaf, GlobalTensor)
    ]
