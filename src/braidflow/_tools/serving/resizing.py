"""Give a global function another batch size. It is recorded once, so its sizes stay as written."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.analysis import RESHAPES
from braidflow._compiler.ir.job import Op, Value
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.signatures import base_name
from braidflow._tools.serving.net import ADDRESSING, CallArguments

aten = torch.ops.aten


class ResizedArguments:
    """Gives `replay` each op's saved arguments, and refuses ops that would hide a stale size."""

    def __init__(self, leading_size_is_batch: bool) -> None:
        self._leading_size_is_batch = leading_size_is_batch
        self._stale_counts: dict[Value, int] = {}

    def __call__(self, op: Op, specs: Sequence[TensorSpec]) -> CallArguments:
        call = op.call
        assert call is not None
        # A mean over a batch that was split over ranks is recorded so.
        if base_name(call.op) == "div" and self._stale_counts.get(op.inputs[0]) == call.args[1]:
            raise SavedModelError("it divides a sum over the batch by the saved batch size")
        if all(old.shape == new.shape for old, new in zip(call.inputs, specs, strict=True)):
            return call.args, call.kwargs
        old, new = call.inputs[0].shape, specs[0].shape
        if call.op in ADDRESSING or len(old) != len(new) or _indexes_other_rows(call, specs):
            raise SavedModelError("it has the saved batch size built in")
        if self._leading_size_is_batch and call.op in RESHAPES:
            first, *rest = call["size"] or [None]
            if first == old[0] and -1 in rest:
                return call.replacing(size=[new[0], *rest])
        if call.op is aten.sum.dim_IntList:
            axes = call["dim"] or range(len(old))
            if (count := math.prod(old[a] for a in axes)) != math.prod(new[a] for a in axes):
                self._stale_counts[op.outputs[0]] = count
        return call.args, call.kwargs


def _indexes_other_rows(call: Call, specs: Sequence[TensorSpec]) -> bool:
    """Gather and scatter accept an index that is smaller than their operand, and skip the rest."""
    if not base_name(call.op).startswith(("gather", "scatter")):
        return False
    before, after = (zip(a.shape, b.shape, strict=True) for a, b, *_ in (call.inputs, specs))
    return any(
        a == b and c != d and axis != call["dim"] % specs[0].ndim
        for axis, ((a, b), (c, d)) in enumerate(zip(before, after, strict=True))
    )
