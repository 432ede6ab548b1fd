"""The three differentiable conversions: global to global, local to global, and global to local.

Each runs at once on an eager tensor, and appends an op to the job for a lazy one.
"""

from __future__ import annotations

from typing import Any, overload

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError
from braidflow._tensor import hyperparameters
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.deferred import DeferredTensor, agreed_formula, deferred_global
from braidflow._tensor.formulas import Formula, Reseeded
from braidflow._tensor.global_tensor import GlobalTensor, GradientAligner, from_whole
from braidflow._tensor.layout.calls import TensorSpec, dtype_name
from braidflow._tensor.layout.layout import B, Layout, P, Split, broadcast_on, checked_layout
from braidflow._tensor.local import Tensor, tag
from braidflow._tensor.wrapper import WrapperTensor, is_recorded, layout_of, spec_of


@overload
def relayout(
    x: GlobalTensor, layout: Layout, grad_layout: Layout | None = None
) -> GlobalTensor: ...
@overload
def relayout(
    x: torch.Tensor, layout: Layout, grad_layout: Layout | None = None
) -> WrapperTensor: ...
def relayout(x: torch.Tensor, layout: Layout, grad_layout: Layout | None = None) -> WrapperTensor:
    """Return the same tensor in another layout. A local `x` must be the same on all ranks."""
    return _Relayout.apply(x, layout, grad_layout)


def from_pieces(x: torch.Tensor, layout: Layout, spec: TensorSpec | None = None) -> WrapperTensor:
    """Join the ranks' local tensors. Unless `spec` describes the whole, the ranks work it out."""
    if spec is None:
        spec, requires_grad = _describe_whole(spec_of(x), x.requires_grad, layout)
        # Backward is collective, so it must run on all ranks or on none.
        if requires_grad != x.requires_grad:
            x = x.detach().to(spec.dtype).requires_grad_(requires_grad)
    return _FromPieces.apply(x, layout, spec, None)


def from_first_rank(x: torch.Tensor, layout: Layout) -> WrapperTensor:
    """Lay out the first rank's local tensor. A deferred one stays deferred."""
    everywhere = broadcast_on(layout.placement)
    if (formula := _first_ranks_formula(x, layout)) is None:
        whole = from_pieces(x, everywhere)
    else:
        whole = _FromPieces.apply(x, everywhere, spec_of(x), formula)
    return whole if layout is everywhere else relayout(whole, layout)


def to_piece(x: torch.Tensor, layout: Layout) -> Tensor:
    """Return this rank's piece under `layout`, as a local tensor."""
    return _ToPiece.apply(x, layout)


def boxed_spec(spec: TensorSpec, layout: Layout) -> TensorSpec:
    """Describe a tensor after boxing, which leaves it dense with its axes in the same order."""
    return spec.resized(spec.shape)._replace(device=world.device_for(layout.placement.type))


def align_gradient(tensor: GlobalTensor) -> None:
    """Make a leaf's gradient arrive in the leaf's own layout."""
    if tensor.is_leaf:
        tensor._aligns_gradient = True
        tensor.register_hook(GradientAligner(tensor._layout, relayout))
        hyperparameters.compare_at_every_step()


# The names of these three classes show in `grad_fn`, where `printing.py` translates them.


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, layout: Layout, grad_layout: Layout | None
    ) -> WrapperTensor:
        ctx.source, ctx.grad_layout = layout_of(x), grad_layout
        spec = boxed_spec(spec_of(x), layout)
        if is_recorded(x):
            return x._record_to_layout(spec, layout)
        if not isinstance(x, GlobalTensor):
            return from_whole(x, layout)
        if not layout.partial_axes and (formula := agreed_formula(x)) is not None:
            return deferred_global(formula, layout)
        shard = x._shard(layout)
        if shard is x._local:
            shard = dense_in_order(shard.clone(), spec.axis_order)
        result = GlobalTensor._of(shard, spec, layout)
        if x._moved_from is not None and x._moved_from.mesh not in (None, layout.placement):
            result._moved_from = x._moved_from
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        target = ctx.grad_layout
        if target is None:
            # Within one placement, the op that reads the gradient can choose its layout best.
            present = layout_of(grad)
            if ctx.source is None or (present and present.placement == ctx.source.placement):
                return grad, None, None
            target = ctx.source.reduced()
        return relayout(grad, target), None, None


class _FromPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, layout: Layout, spec: TensorSpec, formula: Formula | None
    ) -> WrapperTensor:
        ctx.layout, ctx.piece = layout, spec_of(x)
        if formula is not None:
            return deferred_global(formula, layout)
        if is_recorded(x):
            return x._record_from_local(spec, layout)
        with torch_internals.real_tensors():
            return GlobalTensor._of(adopt_piece(spec, layout, x.detach()), spec, layout)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layout = ctx.layout.reduced()
        piece: torch.Tensor = to_piece(grad if layout_of(grad) else relayout(grad, layout), layout)
        if not layout.holds(world.get_rank()):
            piece = piece.sum().to(ctx.piece.dtype).expand(ctx.piece.shape)
        return piece.to(ctx.piece.device), None, None, None


class _ToPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: GlobalTensor, layout: Layout) -> torch.Tensor:
        spec = spec_of(x)
        ctx.layout, ctx.spec = layout, TensorSpec.dense(spec.shape, spec.dtype, spec.device)
        shape = layout.local_shape(spec.shape, world.get_rank())
        if is_recorded(x):
            return x._record_to_local(TensorSpec.dense(shape, spec.dtype, spec.device), layout)
        with torch_internals.real_tensors():
            shard = x._shard(layout)
            return tag((x._local.new_empty(shape) if shard is None else shard).detach())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Each rank used its replica on its own, so broadcast gives partial gradients, and
        # partial gives broadcast ones.
        dual = (P if sbp == B else B if sbp == P else sbp for sbp in ctx.layout.sbp)
        return from_pieces(grad, Layout(ctx.layout.placement, dual), ctx.spec), None


def adopt_piece(spec: TensorSpec, layout: Layout, piece: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's shard. Among replicas, the first rank's piece replaces the others."""
    rank = world.get_rank()
    if not layout.holds(rank):
        return None
    shard = piece.to(spec.device).resolve_conj().resolve_neg().contiguous()
    first, *others = layout.peers(rank, tuple(a for a, sbp in enumerate(layout.sbp) if sbp == B))
    if not others or not shard.numel():
        return shard
    group = groups.group([first, *others], spec.device.type)
    # The first rank copies too, or a later write to its piece would change one replica alone.
    replica = shard.clone() if rank == first else torch.empty_like(shard)
    if rank == first:
        group.exchange(dict.fromkeys(others, replica), {})()
    else:
        group.exchange({}, {first: replica})()
    return replica


def require_one_layout(asked: dict[int, str]) -> None:
    """Raise unless every rank has asked for the same layout."""
    if len(set(asked.values())) > 1:
        raise LayoutError(
            f"to_global: the ranks ask for different layouts: {asked}. Every rank passes the "
            "same placement and sbp, ranks outside the placement too"
        )


def _describe_whole(
    piece: TensorSpec, requires_grad: bool, layout: Layout
) -> tuple[TensorSpec, bool]:
    """Return the whole's spec and `requires_grad`. Every rank raises if the pieces do not fit."""
    dtype = dtype_name(piece.dtype)
    told = groups.gather_values([piece.shape, dtype, repr(layout), requires_grad])
    require_one_layout({rank: entry[2] for rank, entry in told.items()})
    shapes = {rank: tuple(told[rank][0]) for rank in layout.members}
    dtypes = {rank: told[rank][1] for rank in layout.members}
    if len(set(dtypes.values())) > 1:
        raise LayoutError(f"to_global: the ranks' pieces differ in dtype: {dtypes}")
    first = layout.members[0]
    checked_layout(layout.placement, layout.sbp, shapes[first])
    shape = list(shapes[first])
    if len(set(map(len, shapes.values()))) == 1:
        for dim in layout.split_dims:
            along = tuple(axis for axis, sbp in enumerate(layout.sbp) if sbp == Split(dim))
            shape[dim] = sum(shapes[rank][dim] for rank in layout.peers(first, along))
    expected = {rank: layout.local_shape(tuple(shape), rank) for rank in layout.members}
    if shapes != expected:
        raise LayoutError(
            f"to_global: the pieces' shapes by rank are {shapes}, but {layout} of a tensor "
            f"of shape {tuple(shape)} needs {expected}"
        )
    device = world.device_for(layout.placement.type)
    whole = TensorSpec.dense(shape, getattr(torch, dtypes[first]), device)
    return whole, any(told[rank][3] for rank in layout.members)


def _first_ranks_formula(tensor: torch.Tensor, layout: Layout) -> Formula | None:
    """Return what a local tensor holds on the layout's first rank, if every rank can compute it."""
    own = tensor._own_formula() if isinstance(tensor, DeferredTensor) else None
    seeds = () if own is None else own.seeds
    told = groups.gather_values([repr(layout), own and own.digest, len(seeds), seeds])
    require_one_layout({rank: entry[0] for rank, entry in told.items()})
    first = told[layout.members[0]]
    if own is None or any(entry[:3] != first[:3] for entry in told.values()):
        return None
    return Reseeded(own.shape, own.dtype, own, tuple(first[3]))
