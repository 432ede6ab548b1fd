"""`x[arange(len(x)), index]` in a graph, as a gather or scatter within each row.

A rule must assume that an index may pick any row. Only the job shows that this one picks its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._compiler.ir.job import Value
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.decompositions.table import decomposes
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten
_KEEP_ORDER = ("alias", "detach", "expand", "slice", "unsqueeze", "view", "_to_copy")


@decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Any]) -> Any:
    if (shape := _picked_from_own_rows(x, indices)) is None:
        return NotImplemented
    rows, columns = _as_rows(x, indices, shape)
    return rows.gather(1, columns).reshape(shape)


@decomposes(aten.index_put.default, aten._index_put_impl.default)
def _index_put(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    shape = _picked_from_own_rows(x, indices)
    if shape is None or values.ndim > len(shape) or values.device != x.device:
        return NotImplemented
    rows, columns = _as_rows(x, indices, shape)
    write = rows.scatter_add if accumulate else rows.scatter
    return write(1, columns, values.expand(shape).reshape(columns.shape)).reshape(x.shape)


def _picked_from_own_rows(x: Tensor, indices: Sequence[Any]) -> tuple[int, ...] | None:
    """Return the shape of `x[indices]`, if each of its rows comes from the same row of `x`."""
    if len(indices) < 2 or not all(isinstance(index, LazyTensor) for index in indices):
        return None
    if any(index.dtype != torch.int64 or index.device != x.device for index in indices):
        return None
    first, picked = indices[0], torch.broadcast_shapes(*(index.shape for index in indices))
    if first.ndim != len(picked) or not first.shape[:1] == x.shape[:1] == (first.numel(),):
        return None
    if picked[0] != len(x) or not (x.numel() and picked.numel() and _is_arange(first)):
        return None
    return (*picked, *x.shape[len(indices) :])


def _is_arange(index: LazyTensor) -> bool:
    """Tell whether the elements are 0, 1, 2 and so on, by the ops that have been recorded."""
    counting: set[Value] = set()
    sharing: set[Value] = set()
    for op in index._recorder.ops:
        if (call := op.call) and any(op.inputs[written] in sharing for written in call.written):
            return False
        if call is None or not op.outputs:
            continue
        name, result = base_name(call.op), op.outputs[0]
        if name == "arange":
            counts = call.get("start", 0) == 0 and call.get("step", 1) == 1
        else:
            counts = name in _KEEP_ORDER and op.inputs[0] in counting
        if counts and result.spec.numel == index.numel() and result.spec.dtype == torch.int64:
            counting.add(result)
        if result in counting or (call.op.is_view and op.inputs[0] in sharing):
            sharing.update(op.outputs)
    return index._value in counting


def _as_rows(x: Tensor, indices: Sequence[Tensor], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Join the other indexed axes of `x` into one, and return it with the index along that axis."""
    columns = None
    for index, length in zip(indices[1:], x.shape[1:], strict=False):
        index = torch.where(index < 0, index + length, index)
        if columns is not None:  # An index that is out of range must stay so.
            index = torch.where((index >= 0) & (index < length), columns * length + index, -1)
        columns = index
    assert columns is not None
    rest = x.shape[len(indices) :]
    columns = columns.expand(shape[: len(shape) - len(rest)]).reshape(len(x), -1, *[1] * len(rest))
    return x.flatten(1, len(indices) - 1), columns.expand(-1, -1, *rest)
