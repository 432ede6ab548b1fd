"""Lookups by index, and the scatters that are their gradients."""

from __future__ import annotations

import torch

from braidflow.sbp.calls import Call
from braidflow.sbp.registry import rule
from braidflow.sbp.signatures import Dims, Labels, aligned, axes


@rule("embedding")
def embedding(call: Call) -> Dims:
    indices = axes(call.spec("indices").ndim)
    return Dims([[None, "width"], indices], [[*indices, "width"]], linear=[[0]])


@rule("embedding_dense_backward")
def embedding_backward(call: Call) -> Dims:
    ndim = call.spec("indices").ndim
    indices: Labels = [None] * ndim if call["scale_grad_by_freq"] else axes(ndim)
    return Dims([[*indices, "width"], indices], [[None, "width"]], linear=[[0]])


@rule("gather scatter.src scatter.value scatter_add")
def along_axis(call: Call) -> Dims | None:
    shapes = [spec.shape for spec in call.inputs]
    if len({len(shape) for shape in shapes}) != 1:
        return None
    # Along the other axes an index may cover only a corner, and then the shards would differ.
    uneven = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    labels = axes(len(shapes[0]), call["dim"], *uneven)
    values = [index for index in range(len(shapes)) if index != 1]
    linear = [values] if call.get("value") is None else []
    return Dims([labels] * len(shapes), [labels], linear=linear)


@rule("index_select")
def index_select(call: Call) -> Dims | None:
    ndim = call.inputs[0].ndim
    if not ndim or call.inputs[1].ndim != 1:
        return None
    source = axes(ndim, call["dim"])
    result = ["picked" if label is None else label for label in source]
    return Dims([source, ["picked"]], [result], linear=[[0]])


@rule("index_add")
def index_add(call: Call) -> Dims | None:
    ndim = call.inputs[0].ndim
    if not ndim or call.inputs[1].ndim != 1:
        return None
    table = axes(ndim, call["dim"])
    source = ["picked" if label is None else label for label in table]
    return Dims([table, ["picked"], source], [table], linear=[[0, 2]], added=[0])


def _advanced(call: Call) -> tuple[Labels, list[Labels], Labels, tuple[int, ...]] | None:
    """Name the axes of the indexed tensor, of each index and of the picked elements."""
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
        return None
    table, indices, picked, sizes = found
    if not call["accumulate"]:
        indices = [[None] * len(labels) for labels in indices]
        picked = [None if isinstance(label, tuple) else label for label in picked]
    values = aligned(call.spec("values").shape, sizes, picked)
    linear = [[0, len(call.inputs) - 1]]
    return Dims([table, *indices, values], [table], linear=linear, added=[0])
