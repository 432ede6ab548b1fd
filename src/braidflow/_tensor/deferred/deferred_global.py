"""Global tensors that have a formula and no shard yet, and so change layout for nothing."""

from __future__ import annotations

from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._tensor.comm import groups, world
from braidflow._tensor.conversion.pieces import require_one_layout
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor
from braidflow._tensor.deferred.formula_ops import FILLS, formula_of
from braidflow._tensor.deferred.formulas import Formula, Reseeded
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.random.positional_draws import shared_seed

aten = torch.ops.aten

_SCALINGS = frozenset({aten.mul_.Tensor, aten.div_.Tensor})


def deferred_global(formula: Formula, layout: Layout) -> GlobalTensor:
    """`formula` describes the whole, and is the same on every rank."""
    spec = TensorSpec.dense(formula.shape, formula.dtype, world.device_for(layout.placement.type))
    tensor = GlobalTensor._described(spec, layout)
    tensor._formula, tensor._writes = formula, [0]
    return tensor


def agreed_formula(tensor: torch.Tensor) -> Formula | None:
    """Return a global tensor's formula if no rank has made its shard. All ranks must call.

    One rank alone may have looked at its piece, and even changed it.
    """
    if not isinstance(tensor, GlobalTensor) or tensor._formula is None:
        return None
    if any(groups.gather_values(tensor._has_values()).values()):
        tensor._materialize()
        tensor._formula = None
    return tensor._formula


def first_ranks_formula(tensor: torch.Tensor, layout: Layout) -> Formula | None:
    """Return what a local tensor holds on the layout's first rank, if every rank can compute it."""
    own = tensor._own_formula() if isinstance(tensor, DeferredTensor) else None
    seeds = () if own is None else own.seeds
    told = groups.gather_values([repr(layout), own and own.digest, len(seeds), seeds])
    require_one_layout({rank: entry[0] for rank, entry in told.items()})
    first = told[layout.members[0]]
    if own is None or any(entry[:3] != first[:3] for entry in told.values()):
        return None
    return Reseeded(own.shape, own.dtype, own, tuple(first[3]))


def rewrote_formula(op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Apply a fill or a scaling to the formula of the first argument, if it still has one."""
    if op not in FILLS and (op not in _SCALINGS or isinstance(args[1], torch.Tensor)):
        return False
    if (old := agreed_formula(args[0])) is None:
        return False
    ranks = range(world.get_world_size())
    with torch_internals.real_tensors():
        new = formula_of(op, (old, *args[1:]), kwargs, lambda own: shared_seed(ranks, own))
    if new is not None:
        args[0]._formula = new
    return new is not None
