"""The three differentiable conversions (global to global, from local, to local), eager or lazy."""

from __future__ import annotations

from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._compiler.ir.job import FromLocal, ToLayout, ToLocal, Value
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.conversion.pieces import adopt_piece, whole_description
from braidflow._tensor.deferred.deferred_global import (
    agreed_formula,
    deferred_global,
    first_ranks_formula,
)
from braidflow._tensor.deferred.formulas import Formula
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import B, Layout, P, broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.wrapper import layout_of, spec_of


def relayout(x: torch.Tensor, layout: Layout, grad_layout: Layout | None = None) -> Any:
    """Return the same tensor in another layout. A local `x` must be the same on all ranks."""
    return _Relayout.apply(x, layout, grad_layout)


def from_pieces(x: torch.Tensor, layout: Layout, spec: TensorSpec | None = None) -> Any:
    """Join the ranks' local tensors. Unless `spec` describes the whole, the ranks work it out."""
    if spec is None:
        spec, requires_grad = whole_description(spec_of(x), x.requires_grad, layout)
        # Backward is collective, so it must run on all ranks or on none.
        if requires_grad != x.requires_grad:
            x = x.detach().to(spec.dtype).requires_grad_(requires_grad)
    return _FromPieces.apply(x, layout, spec, None)


def from_first_rank(x: torch.Tensor, layout: Layout) -> Any:
    """Lay out the first rank's local tensor. A deferred one stays deferred."""
    everywhere = broadcast_on(layout.placement)
    if (formula := first_ranks_formula(x, layout)) is None:
        whole = from_pieces(x, everywhere)
    else:
        whole = _FromPieces.apply(x, everywhere, spec_of(x), formula)
    return whole if layout is everywhere else relayout(whole, layout)


def to_piece(x: torch.Tensor, layout: Layout) -> Any:
    """Return this rank's piece under `layout`, as a local tensor."""
    return _ToPiece.apply(x, layout)


def boxed_spec(spec: TensorSpec, layout: Layout) -> TensorSpec:
    """Describe a tensor after boxing, which leaves it dense with its axes in the same order."""
    return spec.resized(spec.shape)._replace(device=world.device_for(layout.placement.type))


def _recorded(x: LazyTensor, action: Any, value: Value) -> LazyTensor:
    x._recorder.append(action, [x], [value])
    return x._recorder.tensor(value)


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, layout: Layout, grad_layout: Layout | None) -> Any:
        ctx.source, ctx.grad_layout = layout_of(x), grad_layout
        spec = boxed_spec(spec_of(x), layout)
        if isinstance(x, LazyTensor):
            return _recorded(x, ToLayout(), Value(spec, layout))
        if not isinstance(x, GlobalTensor):
            return from_whole(x, layout)
        if not layout.partial_axes and (formula := agreed_formula(x)) is not None:
            return deferred_global(formula, layout)
        shard = x._shard(layout)
        if shard is x._local:
            shard = dense_in_order(shard.clone(), spec.axis_order)
        return GlobalTensor._of(shard, spec, layout)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        target = ctx.grad_layout
        if target is None:
            # On one placement the next op is the best judge of the gradient's layout.
            present = layout_of(grad)
            if ctx.source is None or (present and present.placement == ctx.source.placement):
                return grad, None, None
            target = ctx.source.reduced()
        return relayout(grad, target), None, None


class _FromPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, layout: Layout, spec: TensorSpec, formula: Formula | None) -> Any:
        ctx.layout, ctx.piece = layout, spec_of(x)
        if formula is not None:
            return deferred_global(formula, layout)
        if isinstance(x, LazyTensor):
            return _recorded(x, FromLocal(), Value(spec, layout))
        with torch_internals.real_tensors():
            return GlobalTensor._of(adopt_piece(spec, layout, x.detach()), spec, layout)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        layout = ctx.layout.reduced()
        piece = to_piece(grad if layout_of(grad) else relayout(grad, layout), layout)
        if not layout.holds(world.get_rank()):
            piece = piece.sum().to(ctx.piece.dtype).expand(ctx.piece.shape)
        return piece.to(ctx.piece.device), None, None, None


class _ToPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, layout: Layout) -> Any:
        spec = spec_of(x)
        ctx.layout, ctx.spec = layout, TensorSpec.dense(spec.shape, spec.dtype, spec.device)
        shape = layout.local_shape(spec.shape, world.get_rank())
        if isinstance(x, LazyTensor):
            local = TensorSpec.dense(shape, spec.dtype, spec.device)
            return _recorded(x, ToLocal(layout), Value(local))
        with torch_internals.real_tensors():
            shard = x._shard(layout)
            return tag((x._local.new_empty(shape) if shard is None else shard).detach())

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        # Each rank used its replica on its own, so their gradients add up; and the reverse.
        dual = (P if sbp == B else B if sbp == P else sbp for sbp in ctx.layout.sbp)
        return from_pieces(grad, Layout(ctx.layout.placement, dual), ctx.spec), None
