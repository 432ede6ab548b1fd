"""Move a variable to another layout in place, and keep what was made from it working.

Its views, such as those in a `state_dict()`, go on showing its values. A weight average, such as
an EMA, follows the variable to its pipeline stage when it is first updated from there. The average
of a variable that was local stays local, and reads the variable's whole value.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Parameter

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor import inference
from braidflow._tensor.conversion import detached, replace_contents, to_global
from braidflow._tensor.deferred import never_deferring
from braidflow._tensor.dispatch import run_op
from braidflow._tensor.global_tensor import CopiedView, GlobalTensor, MovedFrom
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, moved
from braidflow._tensor.relayout import relayout
from braidflow._tensor.wrapper import layout_of, local_piece

aten = torch.ops.aten

has_moved_variables = False
"""Whether a graph has moved a variable. From then on, ops go through `run_beside_stages`."""

_once_local: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)
"""The variables that have become global, by the storage that each had while it was local."""


def move_in_place(
    tensor: torch.Tensor,
    layout: Layout,
    before_zero: Layout | None = None,
    *,
    is_by_graph: bool = True,
) -> None:
    """Give a variable another layout, keeping its object, so that ties and optimizers hold.

    If ZeRO splits it, `before_zero` is the layout that graphs compute with.
    """
    if layout_of(tensor) is not layout:
        move = _Move(tensor)
        with torch.no_grad():
            new = laid_out(tensor, layout)
            grad = None if tensor.grad is None else laid_out(tensor.grad, layout)
        replace_contents(tensor, detached(new), grad)
        move.finish(is_by_graph)
    if before_zero is not None and before_zero is not layout:
        vars(tensor)["_zero_layouts"] = layout, before_zero


def layout_before_zero(tensor: torch.Tensor) -> Layout | None:
    """Return the layout that graphs compute with, if ZeRO stores the tensor in another."""
    stored, before = vars(tensor).get("_zero_layouts", (None, None))
    return before if stored is layout_of(tensor) else None


@never_deferring
def laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return a tensor in a layout. A local one is the whole, as the first rank has it."""
    if layout_of(tensor) is None:
        tensor = to_global(tensor, layout.placement, broadcast_on(layout.placement).sbp)
    return tensor if layout_of(tensor) is layout else relayout(tensor, layout)


def is_left_behind(tensor: torch.Tensor, only_by_graph: bool = False) -> bool:
    """Whether a local tensor was the view of a variable that has since become global."""
    if torch_internals.is_wrapper(tensor) or tensor.is_sparse:
        return False
    reference = _once_local.get(storage := tensor.untyped_storage())
    variable = reference() if reference else None
    if only_by_graph and getattr(variable, "_moved_from", None) != MovedFrom(None):
        return False
    return variable is not None and local_piece(variable).untyped_storage() is not storage


def is_local_average(local: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
    """Whether `local` may be the weight average of a variable that a graph has made global."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return False
    others = [each for each in operands if isinstance(each, GlobalTensor)]
    were_local = all(
        each._moved_from is not None and each._moved_from.mesh is None for each in others
    )
    fits = any(each.shape == local.shape for each in others)
    return were_local and fits and this_thread.global_mode is None


def run_beside_stages(
    op: OpOverload, args: Sequence[object], kwargs: dict[str, object] | None
) -> object:
    """Run an eager op, in which a tensor on a mesh may meet one that has left it for a stage."""
    operands = _global_tensors((args, kwargs))
    staged = [
        (each._moved_from, each.placement) for each in operands if each._moved_from is not None
    ]
    if not staged or "_foreach_" in op.name():  # Those come back here pair by pair.
        return run_op(op, args, kwargs)
    (mesh, _), stage = staged[0]
    if mesh is None and _is_local_work(op, args, kwargs or {}):
        args, kwargs = torch_internals.tree_map_only(GlobalTensor, _as_local, (args, kwargs or {}))
        return op(*args, **kwargs)
    is_blend = any(moved_from.is_blend for moved_from, _ in staged)
    # A plain copy, as in `load_state_dict`, leaves its target where it is.
    meets_mesh = any(each.placement == mesh for each in operands)
    if mesh is not None and meets_mesh and (is_blend or op != aten.copy_.default):
        args, kwargs = _on_one_placement(op, args, kwargs or {}, mesh, stage)
        is_blend = True
    result = run_op(op, args, kwargs)
    for each in _global_tensors(result):
        if each._layout.placement == stage and not any(each is given for given in operands):
            each._moved_from = MovedFrom(mesh, is_blend)
    return result


class _Move:
    """Carries a variable's views along. Make one before it moves, and call `finish` afterwards."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._views = variable, list[GlobalTensor]()
        self._placement: Placement | None = None
        if isinstance(variable, GlobalTensor):
            views = variable._views() if variable._copied is None else ()
            # An optimizer writes straight to a parameter's shard, so that cannot be a copy.
            self._views = [v for v in views if v is not variable and not isinstance(v, Parameter)]
            self._spec = variable._spec
            self._placement, self._moved_from = variable._layout.placement, variable._moved_from
        elif not torch_internals.is_wrapper(variable):
            _once_local[variable.untyped_storage()] = weakref.ref(variable)

    def finish(self, is_by_graph: bool) -> None:
        """Link the views to the variable. They keep their layouts, which a plan may count on."""
        global has_moved_variables
        variable, before = self._variable, self._placement
        if before is None:
            if is_by_graph:
                variable._moved_from, has_moved_variables = MovedFrom(None), True
            return
        variable._moved_from = self._moved_from
        if before != variable.placement and before.type == variable.placement.type:
            variable._moved_from, has_moved_variables = MovedFrom(before), True
        for view in self._views:
            if view._copied is None and (call := self._view_call(view._spec)):
                view._copied = CopiedView(variable, call, 0)
            if view._copied is not None:
                view._copied.mark_stale()
                view._writes = variable._writes
                variable._note_views(view)

    def _view_call(self, view: TensorSpec) -> Call | None:
        """Return the op that takes the view from the variable, if it lies within that."""
        own = self._spec
        with torch_internals.no_torch_functions():
            if view == own:
                return inference.infer(aten.alias.default, (self._variable,), {})[0]
            if own == self._variable._spec and view.dtype == own.dtype and view.reach <= own.reach:
                return inference.infer(aten.as_strided.default, (self._variable, *view[:3]), {})[0]
        return None


def _is_local_work(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether an op writes a local tensor, or makes a new one from a variable's local average."""
    if torch_internals.schema(op).is_mutable:
        call, tensors = inference.infer(op, args, kwargs)
        return not _global_tensors([tensors[at] for at in call.written])
    tensors = [
        t for t in torch_internals.tree_flatten((args, kwargs))[0] if isinstance(t, torch.Tensor)
    ]
    return any(not isinstance(t, GlobalTensor) and is_local_average(t, tensors) for t in tensors)


def _as_local(each: GlobalTensor) -> torch.Tensor:
    return each._whole().as_subclass(torch.Tensor).to(each.device)


def _on_one_placement(
    op: OpOverload,
    args: Sequence[object],
    kwargs: dict[str, object],
    mesh: Placement,
    stage: Placement,
) -> tuple[Sequence[object], dict[str, object]]:
    """Return the arguments on the stage; or on the mesh, if what is written cannot leave that."""
    written: list[GlobalTensor] = []
    if torch_internals.schema(op).is_mutable:
        call, tensors = inference.infer(op, args, kwargs)
        written = [
            t for t in _global_tensors([tensors[at] for at in call.written]) if t.placement == mesh
        ]
    groups = [[each, *(view for view in each._views() if view is not each)] for each in written]
    can_move = all(t._spec == g[0]._spec and t._copied is None for g in groups for t in g)
    source, target = (mesh, stage) if can_move else (stage, mesh)

    def brought(each: GlobalTensor) -> GlobalTensor:
        if each._layout.placement != source:
            return each
        layout = moved(each._layout.reduced(), target)
        spec, shard = each._spec.resized(each._spec.shape), each._shard(layout)
        return GlobalTensor._of(shard, spec, layout)

    for group in groups if can_move else ():
        new = brought(group[0])
        for each in group:
            each._local, each._formula = new._local, None
            each._take_layout(new._layout)
    return torch_internals.tree_map_only(GlobalTensor, brought, (args, kwargs))


def _global_tensors(nest: object) -> list[GlobalTensor]:
    return [
        leaf for leaf in torch_internals.tree_flatten(nest)[0] if isinstance(leaf, GlobalTensor)
    ]
