"""Advanced indexing and writes by index. The indexed axes stay whole."""

from __future__ import annotations

import torch

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.registry import rule
from braidflow._tensor.layout.rules.lookups import labels_beside_dim
from braidflow._tensor.layout.signatures import Dims, Labels, aligned, axes


@rule("scatter scatter_reduce")
def scatter(call: Call) -> Dims | None:
    if (labels := labels_beside_dim(call)) is None:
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
        return _masked_put(call)
    table, indices, picked, sizes = found
    if not call["accumulate"]:
        indices = [[None] * len(labels) for labels in indices]
        picked = [None if isinstance(label, tuple) else label for label in picked]
    values = aligned(call.spec("values").shape, sizes, picked)
    linear = [[0, len(call.inputs) - 1]]
    return Dims([table, *indices, values], [table], linear=linear, added=[0])


def _masked_put(call: Call) -> Dims | None:
    """`x[mask] = number` writes to each element alone."""
    if len(call.inputs) != 3 or call.inputs[2].numel != 1:
        return None
    table, mask, value = call.inputs
    labels, at = axes(table.ndim), [entry is None for entry in call["indices"]].index(False)
    return Dims([labels, labels[at : at + mask.ndim], [None] * value.ndim], [labels])
