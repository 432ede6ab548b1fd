"""Give a variable another layout, keeping its object, so that ties and optimizers hold."""

from __future__ import annotations

from typing import Any

import torch

from braidflow._tensor.conversion.convert import detached, replace_contents, to_global
from braidflow._tensor.conversion.following import Move
from braidflow._tensor.conversion.relayout import relayout
from braidflow._tensor.deferred.mode import never_deferring
from braidflow._tensor.layout.layout import Layout, broadcast_on
from braidflow._tensor.wrapper import layout_of


def move_in_place(
    tensor: Any, layout: Layout, before_zero: Layout | None = None, *, is_by_graph: bool = True
) -> None:
    """A local tensor is taken as the whole value, from the placement's first rank."""
    if layout_of(tensor) is not layout:
        move = Move(tensor)
        with torch.no_grad():
            new = laid_out(tensor, layout)
            grad = None if tensor.grad is None else laid_out(tensor.grad, layout)
        replace_contents(tensor, detached(new), grad)
        move.finish(is_by_graph)
    if before_zero is not None and before_zero is not layout:
        tensor._zero_layouts = layout, before_zero


def layout_before_zero(tensor: torch.Tensor) -> Layout | None:
    """Return the layout that graphs compute with, if ZeRO stores the tensor in another."""
    stored, before = vars(tensor).get("_zero_layouts", (None, None))
    return before if stored is layout_of(tensor) else None


@never_deferring
def laid_out(tensor: Any, layout: Layout) -> Any:
    if layout_of(tensor) is None:
        tensor = to_global(tensor, layout.placement, broadcast_on(layout.placement).sbp)
    return tensor if layout_of(tensor) is layout else relayout(tensor, layout)
