"""Make one global tensor of the ranks' local tensors."""

from __future__ import annotations

import torch

from braidflow._base.errors import LayoutError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.layout.calls import TensorSpec, dtype_name
from braidflow._tensor.layout.layout import B, Layout, Split, checked_layout


def require_one_layout(asked: dict[int, str]) -> None:
    if len(set(asked.values())) > 1:
        raise LayoutError(
            f"to_global: the ranks ask for different layouts: {asked}. Every rank passes the "
            "same placement and sbp, ranks outside the placement too"
        )


def whole_description(
    piece: TensorSpec, requires_grad: bool, layout: Layout
) -> tuple[TensorSpec, bool]:
    """Work out the whole, and whether it needs a gradient. All raise if the pieces do not fit."""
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
