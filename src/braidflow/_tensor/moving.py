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
from braidflow._tensor import across_stages, inference
from braidflow._tensor.conversion import detached, replace_contents, to_global
from braidflow._tensor.deferred import never_deferring
from braidflow._tensor.dispatch import run_op
from braidflow._tensor.global_tensor import CopiedView, GlobalTensor, MovedFrom
from braidflow._tensor.layout.calls import Call, TensorSpec, flattened
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on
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
    were_local = all(map(_was_local, others)) and all(map(across_stages.is_weight, others))
    fits = any(each.shape == local.shape for each in others)
    return were_local and fits and this_thread.global_mode is None


def run_beside_stages(
    op: OpOverload, args: Sequence[object], kwargs: dict[str, object] | None
) -> object:
    """Run an eager op whose operands may come from variables that a graph has moved."""
    operands = flattened((*args, *kwargs.values()) if kwargs else args)
    if any(map(_was_local, operands)) and _is_local_work(op, operands):
        given = args, kwargs or {}
        args, kwargs = torch_internals.tree_map_only(GlobalTensor, GlobalTensor._plain_whole, given)
        return op(*args, **kwargs)
    result = run_op(op, args, kwargs)
    across_stages.mark_results(op, operands, result)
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
            mesh = (self._moved_from and self._moved_from.mesh) or before
            variable._moved_from = None if mesh == variable.placement else MovedFrom(mesh)
            has_moved_variables = True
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


def _was_local(tensor: torch.Tensor) -> bool:
    mark = getattr(tensor, "_moved_from", None)
    return mark is not None and mark.mesh is None


def _is_local_work(op: OpOverload, tensors: list[torch.Tensor]) -> bool:
    """Whether an op makes a new local tensor from a variable's local average."""
    if "_foreach_" in op.name() or torch_internals.schema(op).is_mutable:
        return False  # The first come back pair by pair, and a local target stays local anyway.
    return any(not isinstance(t, GlobalTensor) and is_local_average(t, tensors) for t in tensors)
