"""Rules for lookups, their gradients, advanced indexing and writes by index.

A lookup's table may be split along the indexed axis, as a vocabulary is. Each rank then answers for
the rows that it holds and gives zeros for the others, so the result is a partial sum and the table
never moves. In advanced indexing and overwrites, the indexed axes stay whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.regions import ELSEWHERE, Positions
from braidflow._tensor.layout.signatures import (
    Dims,
    Kernel,
    Labels,
    Localize,
    Shard,
    aligned,
    axes,
    rule,
)


def _labels_beside_dim(call: Call) -> Labels | None:
    """Name the axes that the operands of a gather or scatter share."""
    shapes = [spec.shape for spec in call.inputs]
    if len({len(shape) for shape in shapes}) != 1:
        return None
    # Along the other axes an index may cover only a corner, and then the shards would differ.
    uneven = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return axes(len(shapes[0]), call["dim"], *uneven)


def _with_dim_named(call: Call, labels: Labels, name: str) -> Labels:
    return [name if axis == call["dim"] % len(labels) else n for axis, n in enumerate(labels)]


def _on_held_rows(function: Callable[..., Tensor], table_is_result: bool = False) -> Localize:
    """Run `function(rows, op, *args)` in place of the op on a rank that lacks some rows."""

    def localize(call: Call, shard: Shard) -> Kernel:
        specs, held = (
            (call.outputs, shard.outputs) if table_is_result else (call.inputs, shard.inputs)
        )
        dim = call.get("dim", 0)
        rows = Positions(specs[0].shape[dim], held[0][dim])
        if rows.is_whole:
            return Kernel(call.op, call.args, call.kwargs)
        return Kernel(functools.partial(function, rows, call.op), call.args, call.kwargs)

    return localize


def _viewed_along(mask: Tensor, dim: int, ndim: int) -> Tensor:
    return mask.view([-1 if axis == dim % ndim else 1 for axis in range(ndim)])


def _embed(rows: Positions, op: OpOverload, table: Tensor, indices: Tensor, *_: object) -> Tensor:
    positions = rows.of(indices)
    return op(table, positions.clamp(min=0)).masked_fill_((positions == ELSEWHERE)[..., None], 0)


@rule("embedding", _on_held_rows(_embed))
def embedding(call: Call) -> Dims:
    indices = axes(call.spec("indices").ndim)
    return Dims([["rows", "width"], indices], [[*indices, "width"]], linear=[[0]])


def _embed_backward(
    rows: Positions,
    op: OpOverload,
    grad: Tensor,
    indices: Tensor,
    _: int,
    padding: int,
    by_count: bool,
) -> Tensor:
    positions = rows.of(indices)
    # What this rank skips goes to a padding row past its last one.
    positions.masked_fill_((positions == ELSEWHERE) | (indices == padding), rows.count)
    return op(grad, positions, rows.count + 1, rows.count, by_count)[: rows.count]


@rule("embedding_dense_backward", _on_held_rows(_embed_backward, table_is_result=True))
def embedding_backward(call: Call) -> Dims:
    ndim = call.spec("indices").ndim
    indices: Labels = [None] * ndim if call["scale_grad_by_freq"] else axes(ndim)
    return Dims([[*indices, "width"], indices], [["rows", "width"]], linear=[[0]])


def _select(rows: Positions, op: OpOverload, table: Tensor, dim: int, index: Tensor) -> Tensor:
    positions = rows.of(index)
    absent = _viewed_along(positions == ELSEWHERE, dim, table.ndim)
    return op(table, dim, positions.clamp(min=0)).masked_fill_(absent, 0)


@rule("index_select", _on_held_rows(_select))
def index_select(call: Call) -> Dims | None:
    if not (labels := axes(call.inputs[0].ndim)) or call.inputs[1].ndim != 1:
        return None
    table, picked = _with_dim_named(call, labels, "rows"), _with_dim_named(call, labels, "picked")
    return Dims([table, ["picked"]], [picked], linear=[[0]])


def _add_slices(
    rows: Positions,
    op: OpOverload,
    table: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    **alpha: float,
) -> Tensor:
    positions = rows.of(index)
    if not table.numel():
        return table.clone()
    source = source.masked_fill(_viewed_along(positions == ELSEWHERE, dim, table.ndim), 0)
    return op(table, dim, positions.clamp(min=0), source, **alpha)


@rule("index_add", _on_held_rows(_add_slices))
def index_add(call: Call) -> Dims | None:
    if not (labels := axes(call.inputs[0].ndim)) or call.inputs[1].ndim != 1:
        return None
    table, picked = _with_dim_named(call, labels, "rows"), _with_dim_named(call, labels, "picked")
    return Dims([table, ["picked"], picked], [table], linear=[[0, 2]], added=[0])


def _gather(
    rows: Positions, op: OpOverload, table: Tensor, dim: int, index: Tensor, **_: object
) -> Tensor:
    positions = rows.of(index)
    return op(table, dim, positions.clamp(min=0)).masked_fill_(positions == ELSEWHERE, 0)


@rule("gather", _on_held_rows(_gather))
def gather(call: Call) -> Dims | None:
    if not (labels := _labels_beside_dim(call)):
        return None
    picked = _with_dim_named(call, labels, "picked")
    return Dims([_with_dim_named(call, labels, "rows"), picked], [picked], linear=[[0]])


def _add_elements(
    rows: Positions, op: OpOverload, table: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor:
    positions = rows.of(index)
    if not table.numel():
        return table.clone()
    source = source[tuple(map(slice, index.shape))].masked_fill(positions == ELSEWHERE, 0)
    return op(table, dim, positions.clamp(min=0), source)


@rule("scatter_add", _on_held_rows(_add_elements))
def scatter_add(call: Call) -> Dims | None:
    if not (labels := _labels_beside_dim(call)):
        return None
    table, (_, index, source) = _with_dim_named(call, labels, "rows"), call.inputs
    if index.shape[call["dim"]] == source.shape[call["dim"]]:
        labels = _with_dim_named(call, labels, "picked")
    return Dims([table, labels, labels], [table], linear=[[0, 2]], added=[0])


@rule("scatter scatter_reduce")
def scatter(call: Call) -> Dims | None:
    if (labels := _labels_beside_dim(call)) is None:
        return None
    linear = [[0, 2]] if len(call.inputs) == 3 and call.get("reduce") is None else []
    return Dims([labels] * len(call.inputs), [labels], linear=linear)


@rule("index_copy index_fill")
def overwrite_slices(call: Call) -> Dims:
    labels = axes(call.inputs[0].ndim, call["dim"])
    inputs: list[Labels] = [labels, *([None] * spec.ndim for spec in call.inputs[1:])]
    if call.get("source") is not None and call.spec("source").ndim == len(labels):
        inputs[2] = labels
    return Dims(inputs, [labels])


def _advanced(call: Call) -> tuple[Labels, list[Labels], Labels, tuple[int, ...]] | None:
    """Return the labels of the table, of each index and of the result, and the result's shape."""
    table, entries = call.inputs[0].shape, call["indices"]
    indices = [call.inputs[entry.index] for entry in entries if entry is not None]
    if not indices or any(spec.dtype.itemsize == 1 for spec in indices):
        return None  # A mask picks a number of elements that depends on its values.
    used = [axis for axis, entry in enumerate(entries) if entry is not None]
    shape = tuple(torch.broadcast_shapes(*(spec.shape for spec in indices)))
    names = [("picked", axis) for axis in range(len(shape))]
    kept = [axis for axis in range(len(table)) if axis not in used]
    at = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    picked = [*kept[:at], *names, *kept[at:]]
    sizes = (*(table[axis] for axis in kept[:at]), *shape, *(table[axis] for axis in kept[at:]))
    return axes(len(table), *used), [aligned(s.shape, shape, names) for s in indices], picked, sizes


@rule("index.Tensor _unsafe_index.Tensor")
def index(call: Call) -> Dims | None:
    if (found := _advanced(call)) is None:
        return None
    table, indices, picked, _ = found
    return Dims([table, *indices], [picked], linear=[[0]])


@rule("index_put _index_put_impl _unsafe_index_put")
def index_put(call: Call) -> Dims | None:
    if (found := _advanced(call)) is None:
        return _masked_put(call)
    table, indices, picked, sizes = found
    if not call["accumulate"]:
        indices = [[None] * len(labels) for labels in indices]
        picked = [None if isinstance(label, tuple) else label for label in picked]
    values = aligned(call.spec("values").shape, sizes, picked)
    linear = [[0, len(call.inputs) - 1]]
    return Dims([table, *indices, values], [table], linear=linear, added=[0])


def _masked_put(call: Call) -> Dims | None:
    """Describe `x[mask] = number`, which is pointwise."""
    if len(call.inputs) != 3 or call.inputs[2].numel != 1:
        return None
    table, mask, value = call.inputs
    labels, at = axes(table.ndim), [entry is None for entry in call["indices"]].index(False)
    return Dims([labels, labels[at : at + mask.ndim], [None] * value.ndim], [labels])
