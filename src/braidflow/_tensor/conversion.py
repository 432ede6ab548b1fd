"""`to_global` and `to_local`, for tensors and modules. They check, and `relayout.py` converts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import (
    ArgumentTypeError,
    LayoutError,
    MissingLayoutError,
    TensorKindError,
)
from braidflow._tensor import first_use, hyperparameters
from braidflow._tensor.comm import groups
from braidflow._tensor.deferred import deferred_global, never_deferring
from braidflow._tensor.global_tensor import GlobalTensor, GradientAligner, user_attributes
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.layout import Layout, Placement, checked_layout
from braidflow._tensor.local import Parameter, SbpArgument, Tensor
from braidflow._tensor.relayout import (
    align_gradient,
    from_first_rank,
    from_pieces,
    relayout,
    require_one_layout,
    to_piece,
)
from braidflow._tensor.wrapper import layout_of, spec_of

__all__ = ["global_to_global", "local_to_global", "to_consistent", "to_global", "to_local"]

_Module = TypeVar("_Module", bound=torch.nn.Module)


@overload
def to_global(
    input: torch.Tensor,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **kwargs: Any,
) -> Tensor: ...
@overload
def to_global(
    input: _Module,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **kwargs: Any,
) -> _Module: ...
def to_global(
    input: torch.Tensor | torch.nn.Module,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **kwargs: Any,
) -> Tensor | torch.nn.Module:
    """Make a tensor global, or change its layout. A module is converted in place."""
    if isinstance(input, torch.nn.Module):
        tensors = [*input.parameters(), *input.buffers()]
        # Buffers that a deferred model has computed, such as positions, are whole like the rest.
        if any(getattr(tensor, "_built_deferred", False) for tensor in tensors):
            for tensor in [*tensors, *(each.grad for each in tensors if each.grad is not None)]:
                vars(tensor)["_built_deferred"] = layout_of(tensor) is None
        return _convert_module(input, lambda tensor: to_global(tensor, placement, sbp, **kwargs))
    if layout_of(input) is not None:
        return global_to_global(input, placement, sbp, **kwargs)
    kwargs.pop("grad_sbp", None)
    return local_to_global(input, placement, sbp, **kwargs)


def to_consistent(
    input: torch.Tensor | torch.nn.Module,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    grad_sbp: SbpArgument | None = None,
) -> Tensor | torch.nn.Module:
    """The name of `to_global` up to OneFlow 0.6."""
    return to_global(input, placement, sbp, grad_sbp=grad_sbp)


@never_deferring
def local_to_global(
    input: torch.Tensor,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    *,
    check_meta: bool = True,
    copy: bool = False,
) -> Tensor:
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
    if getattr(x, "_built_deferred", False) and active_recorder() is None:
        checked_layout(placement, sbp, spec_of(x).shape)
        return from_first_rank(x.clone() if copy else x, layout)
    return from_pieces(x.clone() if copy else x, layout)


@never_deferring
def global_to_global(
    input: torch.Tensor,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    *,
    grad_sbp: SbpArgument | None = None,
    check_meta: bool = False,
    copy: bool = False,
) -> Tensor:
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


@overload
def to_local(input: torch.Tensor, *, copy: bool = False) -> Tensor: ...
@overload
def to_local(input: _Module, *, copy: bool = False) -> _Module: ...
@never_deferring
def to_local(
    input: torch.Tensor | torch.nn.Module, *, copy: bool = False
) -> torch.Tensor | torch.nn.Module:
    """Return this rank's piece, sharing memory. A module is converted in place.

    If data had to move to make the piece, as for one row of a split tensor, the piece is a copy.
    It then refuses writes, and also refuses reads once the global tensor has changed.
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


def _operand(x: object, name: str, must_be_global: bool) -> Any:
    """Check the tensor that a conversion is given, and return what is to be converted."""
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(f"{name} takes a tensor, not {type(x).__name__}")
    first_use.determine(x)
    if (layout_of(x) is not None) != must_be_global:
        kinds = ("a global", "a local") if must_be_global else ("a local", "a global")
        raise TensorKindError("{} takes {} tensor, not {} one".format(name, *kinds))
    if (recorder := active_recorder()) is not None:
        return recorder.lazy(x)
    if isinstance(x, GlobalTensor) and x.requires_grad and not x._aligns_gradient:
        align_gradient(x)
    return x


def _convert_module(
    module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """Convert each distinct tensor once and keep its object, so ties and optimizers hold."""
    if active_recorder() is not None:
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


def detached(new: torch.Tensor) -> torch.Tensor:
    """Detach the result of a conversion, without computing a deferred one."""
    if isinstance(new, GlobalTensor) and new._formula is not None and not new._has_values():
        return deferred_global(new._formula, new._layout)
    return new.detach()


def replace_contents(old: torch.Tensor, new: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Make the object `old` hold what `new` holds. It keeps its attributes and its hooks."""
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
            hook.layout, vars(new)["_aligns_gradient"] = layout_of(new), True
    with torch_internals.no_torch_functions():
        torch_internals.swap_contents(old, new)
        old.grad = grad


class CopiedPiece(Tensor):
    """What `to_local` returns where it cannot share memory with the global tensor.

    It raises where it would act unlike shared memory: on a write, and on a read of stale values.
    """

    _is_current: Callable[[], bool] = staticmethod(lambda: True)

    @classmethod
    def _of(cls, piece: torch.Tensor, source: GlobalTensor) -> torch.Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            copy: Any = piece.clone()
        copy.__class__, copy._is_current = cls, _watch_for_writes(source)
        return copy

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type[torch.Tensor]],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        given = torch_internals.tree_flatten((args, kwargs))[0]
        pieces = [leaf for leaf in given if type(leaf) is cls]
        if not all(piece._is_current() for piece in pieces):
            raise LayoutError(
                "this piece is a copy, since data had to move to make it, and the global tensor "
                "has changed since. Call to_local() again, or to_local(copy=True) to keep a copy"
            )
        before = list(map(torch_internals.version, pieces))
        result = super().__torch_function__(func, types, args, kwargs)
        if list(map(torch_internals.version, pieces)) != before:
            raise LayoutError(
                "this piece is a copy, since data had to move to make it, so the write is lost. "
                "Write to the global tensor itself, or take to_local(copy=True) to keep a copy"
            )
        for leaf in torch_internals.tree_flatten(result)[0]:
            for piece in pieces:
                if type(leaf) is Tensor and _address(leaf) == _address(piece):
                    leaf.__class__, vars(leaf)["_is_current"] = cls, piece._is_current
        return result

    def numpy(self, *, force: bool = True) -> np.ndarray:
        array = super().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.as_subclass(Tensor).detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _watch_for_writes(source: GlobalTensor) -> Callable[[], bool]:
    """Return a test that nothing has written to the tensor which holds the source's values."""
    while source._copied is not None:
        source = source._copied._base
    writes, shard = source._writes, source._local

    def counts() -> tuple[int, ...]:
        return writes[0], torch_internals.version(source), torch_internals.version(shard)

    before = counts()
    return lambda: counts() == before


def _address(tensor: torch.Tensor) -> object:
    with torch_internals.no_torch_functions():
        # Empty shards all have the address 0, and nothing is lost by writing to one.
        return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or object()
