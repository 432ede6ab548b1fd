"""`to_global` and `to_local`, for tensors and modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import (
    ArgumentTypeError,
    LayoutError,
    MissingLayoutError,
    TensorKindError,
)
from braidflow._compiler.trace.recorder import current_recorder
from braidflow._oneflow.undetermined import pending
from braidflow._tensor import hyperparameters
from braidflow._tensor.comm import groups
from braidflow._tensor.conversion.copied_piece import CopiedPiece
from braidflow._tensor.conversion.pieces import require_one_layout
from braidflow._tensor.conversion.relayout import from_first_rank, from_pieces, relayout, to_piece
from braidflow._tensor.deferred.deferred_global import deferred_global
from braidflow._tensor.deferred.mode import never_deferring
from braidflow._tensor.global_tensor import GlobalTensor, GradientAligner, user_attributes
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.layout import Layout, checked_layout
from braidflow._tensor.local import Parameter
from braidflow._tensor.wrapper import layout_of, spec_of

__all__ = ["global_to_global", "local_to_global", "to_consistent", "to_global", "to_local"]


def to_global(input: Any, placement: Any = None, sbp: Any = None, **kwargs: Any) -> Any:
    """Make a tensor global, or change its layout. A module is converted in place."""
    if isinstance(input, torch.nn.Module):
        tensors: list[Any] = [*input.parameters(), *input.buffers()]
        # Buffers that a deferred model has computed, such as positions, are whole like the rest.
        if any(getattr(tensor, "_built_deferred", False) for tensor in tensors):
            for tensor in [*tensors, *(each.grad for each in tensors if each.grad is not None)]:
                tensor._built_deferred = layout_of(tensor) is None
        return _convert_module(input, lambda tensor: to_global(tensor, placement, sbp, **kwargs))
    if layout_of(input) is not None:
        return global_to_global(input, placement, sbp, **kwargs)
    kwargs.pop("grad_sbp", None)
    return local_to_global(input, placement, sbp, **kwargs)


def to_consistent(input: Any, placement: Any = None, sbp: Any = None, grad_sbp: Any = None) -> Any:
    """The name of `to_global` up to OneFlow 0.6."""
    return to_global(input, placement, sbp, grad_sbp=grad_sbp)


@never_deferring
def local_to_global(
    input: torch.Tensor,
    placement: Any = None,
    sbp: Any = None,
    *,
    check_meta: bool = True,
    copy: bool = False,
) -> Any:
    """Join each rank's piece into a global tensor. The ranks' arguments are always compared.

    A tensor built under `deferred()` is not a piece but the whole.
    """
    x = _operand(input, "local_to_global", must_be_global=False)
    if placement is None or sbp is None:
        raise MissingLayoutError(
            "a local tensor needs both a placement and an sbp to be global: pass both, as in "
            "to_global(placement, flow.sbp.broadcast)"
        )
    if spec_of(x).device.type == "meta":
        raise TensorKindError(
            "a tensor on the meta device has no values to lay out: build the model under "
            "`with flow.deferred():` instead, which allocates nothing either"
        )
    layout = checked_layout(placement, sbp)
    if getattr(x, "_built_deferred", False) and current_recorder() is None:
        checked_layout(placement, sbp, spec_of(x).shape)
        return from_first_rank(x.clone() if copy else x, layout)
    return from_pieces(x.clone() if copy else x, layout)


@never_deferring
def global_to_global(
    input: torch.Tensor,
    placement: Any = None,
    sbp: Any = None,
    *,
    grad_sbp: Any = None,
    check_meta: bool = False,
    copy: bool = False,
) -> Any:
    """Return the same value in another layout. An omitted argument is kept."""
    x = _operand(input, "global_to_global", must_be_global=True)
    shape = spec_of(x).shape
    placement = x.placement if placement is None else placement
    layout = checked_layout(placement, x.sbp if sbp is None else sbp, shape)
    grad_layout = None if grad_sbp is None else checked_layout(x.placement, grad_sbp, shape)
    if check_meta:
        require_one_layout(groups.gather_values(repr(layout)))
    if layout is x._layout and grad_layout is None:
        return x.clone() if copy else x
    return relayout(x, layout, grad_layout)


@never_deferring
def to_local(input: Any, *, copy: bool = False) -> Any:
    """Return this rank's piece, sharing memory. A module is converted in place.

    If data had to move to make the piece, as for one row of a split tensor, it refuses writes,
    and reads once the global tensor has changed.
    """
    if isinstance(input, torch.nn.Module):
        return _convert_module(
            input, lambda t: to_local(t, copy=copy or _piece_is_a_copy(t)) if layout_of(t) else t
        )
    x = _operand(input, "to_local", must_be_global=True)
    layout: Layout = x._layout
    piece = to_piece(x, layout.plain())
    if copy:
        return piece.clone()
    return CopiedPiece._of(piece, x) if _piece_is_a_copy(x) else piece


def _piece_is_a_copy(x: torch.Tensor) -> bool:
    if not isinstance(x, GlobalTensor):
        return False
    return x._copied is not None or bool(
        boxing_plan.plan(x._spec.shape, x._layout, x._layout.plain())
    )


def _operand(x: Any, name: str, must_be_global: bool) -> Any:
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(f"{name} takes a tensor, not {type(x).__name__}")
    pending.determine(x)
    if (layout_of(x) is not None) != must_be_global:
        kinds = ("a global", "a local") if must_be_global else ("a local", "a global")
        raise TensorKindError("{} takes {} tensor, not {} one".format(name, *kinds))
    if (recorder := current_recorder()) is not None:
        return recorder.lazy(x)
    if isinstance(x, GlobalTensor) and x.requires_grad and not x._aligns_gradient:
        x._align_gradient()
    return x


def _convert_module(module: torch.nn.Module, convert: Callable[[Any], Any]) -> torch.nn.Module:
    """Convert each distinct tensor once and keep its object, so ties and optimizers hold."""
    if current_recorder() is not None:
        raise LayoutError("convert a module before the graph is built, not in `build`")
    tensors = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    with torch.no_grad():
        # All are converted before any is replaced, so an error leaves the module as it was.
        converted = [
            (old, convert(old), None if old.grad is None else convert(old.grad))
            for old in tensors.values()
        ]
    for old, new, grad in converted:
        if new is not old:
            replace_contents(old, detached(new), grad)
    return module


def detached(new: Any) -> Any:
    """Detach the result of a conversion, which is dropped, without making a deferred one real."""
    if isinstance(new, GlobalTensor) and new._formula is not None and not new._has_values():
        return deferred_global(new._formula, new._layout)
    return new.detach()


def replace_contents(old: Any, new: Any, grad: torch.Tensor | None) -> None:
    attributes = user_attributes(old)
    attributes.pop("_is_param", None)
    if isinstance(old, torch.nn.Parameter) and isinstance(new, GlobalTensor):
        new.requires_grad_(old.requires_grad)._is_param = True
        hyperparameters.compare_at_every_step()  # An optimizer may have it already.
    elif isinstance(old, torch.nn.Parameter):
        new = Parameter(new, old.requires_grad)
    vars(new).update(attributes)
    for hook in torch_internals.gradient_hooks(old):
        if isinstance(hook, GradientAligner):
            hook.layout, new._aligns_gradient = layout_of(new), True
    with torch_internals.no_torch_functions():
        torch_internals.swap_contents(old, new)
        old.grad = grad
