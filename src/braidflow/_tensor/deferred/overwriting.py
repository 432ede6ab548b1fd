"""Give a tensor of any kind the values of a formula, in place and shard by shard."""

from __future__ import annotations

import torch

from braidflow._base import torch_internals
from braidflow._oneflow.undetermined import pending
from braidflow._tensor.comm import world
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor
from braidflow._tensor.deferred.formulas import Cast, Formula, evaluate_into, everything
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.wrapper import spec_of


def overwrite(tensor: torch.Tensor, formula: Formula) -> None:
    """`formula` has the shape of the whole, and the tensor is no partial sum. Nothing is sent."""
    pending.determine(tensor)
    spec, rank = spec_of(tensor), world.get_rank()
    formula = Cast(spec.shape, spec.dtype, formula)
    if isinstance(tensor, GlobalTensor):
        if not tensor._has_values():
            tensor._formula = formula
            return
        if (shard := tensor._shard()) is not None:
            evaluate_into(shard, formula, tensor._layout.region(spec.shape, rank))
        tensor._note_write()
    elif not isinstance(tensor, DeferredTensor):
        evaluate_into(tensor, formula, everything(spec.shape))
    elif tensor._own_formula() is None:
        evaluate_into(tensor._values(), formula, everything(spec.shape))
    else:
        tensor._memory.write(spec, formula)
    with torch_internals.no_torch_functions():
        if not tensor.is_inference():  # So that a backward which saved the old values fails.
            torch.autograd.graph.increment_version(tensor)
