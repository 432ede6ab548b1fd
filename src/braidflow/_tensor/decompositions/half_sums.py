"""Half-precision sums over a split axis. As in one process, they add in float32 and round once.

A shard's own sum may overflow, or lose digits that the total needs. Matrix products are left as
they are: their terms are most of what a half-precision step sends.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.decompositions.table import decomposes, is_split_along, widened
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION
from braidflow._tensor.wrapper import layout_of

aten = torch.ops.aten


def _may_be_a_gradient(x: Tensor) -> bool:
    """Rounding here would reduce each weight's gradient alone. `widen_sums` sees the whole job."""
    return isinstance(x, LazyTensor) and x._recorder._origin().phase == "backward"


def _sum(
    op: torch_internals.OpOverload,
    x: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    dtype, layout = dtype or x.dtype, layout_of(x)
    if dtype not in HALF_PRECISION or layout is None:
        return NotImplemented
    if not (is_split_along(x, dim) or layout.partial_axes) or _may_be_a_gradient(x):
        return NotImplemented
    return op(x.to(dtype), dim, keepdim, dtype=torch.float32).to(dtype)


def _vector_product(op: torch_internals.OpOverload, *operands: Tensor, **factors: Any) -> Any:
    dtype, *others = {x.dtype for x in operands}
    if dtype not in HALF_PRECISION or others:
        return NotImplemented
    if not any(is_split_along(x, -1) for x in operands[-2:]) or _may_be_a_gradient(operands[0]):
        return NotImplemented
    return op(*map(widened, operands), **factors).to(dtype)


decomposes(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_sum, aten.sum.dim_IntList))
decomposes(aten.nansum.default)(functools.partial(_sum, aten.nansum.default))
for _op in (aten.dot.default, aten.mv.default, aten.addmv.default):
    decomposes(_op)(functools.partial(_vector_product, _op))
