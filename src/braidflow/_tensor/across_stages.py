"""Bring an eager op's operands to one placement, once a graph has spread a model over stages.

A variable that has moved carries a `MovedFrom` mark, and so does whatever is computed from it. An
op with a marked operand runs where its weights are, so a call of the model passes from stage to
stage. Without a mark only a scalar moves, such as the factor that clips gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.global_tensor import GlobalTensor, MovedFrom
from braidflow._tensor.layout.calls import Call, flattened
from braidflow._tensor.layout.layout import Placement, moved
from braidflow._tensor.wrapper import spec_of


def are_apart(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the global tensors among these lie on several placements."""
    return len({t._layout.placement for t in tensors if isinstance(t, GlobalTensor)}) > 1


def together(call: Call, tensors: list[Any]) -> list[Any]:
    """Return a call's tensors on one placement, or as they are if they may not move."""
    operands = [each for each in tensors if isinstance(each, GlobalTensor)]
    written = [tensors[at] for at in call.written if isinstance(tensors[at], GlobalTensor)]
    if len({each.placement.type for each in operands}) > 1:
        return tensors
    if not (marked := [each for each in operands if each._moved_from is not None]):
        fixed = written + [each for each in operands if each._spec.shape or each.requires_grad]
    elif not (fixed := written):
        fixed = [max(marked, key=_cost_of_moving)]
    elif _updates_average(call, marked, written):
        for average in written:
            _follow(average, marked[0])
    if are_apart(fixed):
        return tensors
    home = (fixed or operands)[0].placement
    return [_brought(each, home) if isinstance(each, GlobalTensor) else each for each in tensors]


def mark_results(op: OpOverload, operands: Sequence[torch.Tensor], result: object) -> None:
    """Pass the operands' marks on to what an op has made from them."""
    marks = [mark for each in operands if (mark := getattr(each, "_moved_from", None))]
    if not marks or _is_for_lists(op):
        return
    mark = marks[0] if len(operands) == 1 else _joined(op, operands, marks)
    for each in flattened(result):
        is_new = type(each) is GlobalTensor and not any(each is given for given in operands)
        if is_new and each._layout.placement != mark.mesh:  # type: ignore[attr-defined]
            each._moved_from = mark  # type: ignore[attr-defined]


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether this is a variable that has moved, or a view, a cast or an average of one."""
    mark = getattr(tensor, "_moved_from", None)
    return mark is not None and mark.is_weight


def _joined(op: OpOverload, operands: Sequence[torch.Tensor], marks: list[MovedFrom]) -> MovedFrom:
    transfers = max([mark.transfers for mark in marks]) + are_apart(operands)
    mesh = marks[0].mesh
    if not all(mark.is_weight for mark in marks):
        return MovedFrom(mesh, is_weight=False, transfers=transfers)
    shapes = {spec_of(each).shape for each in operands if is_weight(each)}
    others = [each for each in operands if not is_weight(each)]
    alike = {(), *shapes} if _is_elementwise(op) else {()}
    if not all(spec_of(each).shape in alike for each in others):
        return MovedFrom(mesh, is_weight=False, transfers=transfers)
    meets_mesh = any(isinstance(each, GlobalTensor) and each.placement == mesh for each in others)
    return MovedFrom(mesh, meets_mesh or any(mark.is_blend for mark in marks), True, transfers)


@functools.cache
def _is_for_lists(op: OpOverload) -> bool:
    """Whether the op runs tensor by tensor, so that its results have their marks already."""
    return "_foreach_" in op.name()


@functools.cache
def _is_elementwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


def _cost_of_moving(operand: GlobalTensor) -> tuple[bool, int, int]:
    """Weights stay, and then the largest operand. Of two alike, the later stage's stays."""
    mark, spec = operand._moved_from, operand._spec
    assert mark is not None
    return mark.is_weight and bool(spec.shape), spec.nbytes, mark.transfers


def _updates_average(call: Call, marked: list[GlobalTensor], written: list[GlobalTensor]) -> bool:
    """Whether weights are mixed into tensors that are still on their mesh, and free to leave it."""
    marks = [each._moved_from for each in marked if each._moved_from is not None]
    # A plain copy, as in `load_state_dict`, leaves its target where it is.
    if call.op is torch.ops.aten.copy_.default and not any(mark.is_blend for mark in marks):
        return False
    return all(mark.is_weight for mark in marks) and all(
        each.placement == marks[0].mesh and view._spec == each._spec and view._copied is None
        for each in written
        for view in (each, *each._views())
    )


def _follow(average: GlobalTensor, weight: GlobalTensor) -> None:
    """Move a tensor and its aliases to a weight's stage, in place."""
    new, mark = _brought(average, weight.placement), weight._moved_from
    assert mark is not None
    for each in (average, *average._views()):
        each._local, each._formula = new._local, None
        each._moved_from = MovedFrom(mark.mesh, is_weight=average.shape == weight.shape)
        each._take_layout(new._layout)


def _brought(tensor: GlobalTensor, home: Placement) -> GlobalTensor:
    if tensor._layout.placement == home:
        return tensor
    layout = moved(tensor._layout.reduced(), home)
    return GlobalTensor._of(tensor._shard(layout), tensor._spec, layout)
