"""Ops that rearrange tensors. They are linear, and keep the axes they work on whole."""

from __future__ import annotations

from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.registry import base_name, rule, sized
from braidflow._tensor.layout.signatures import Dims, Labels, aligned, axes


def _moving(call: Call, inputs: list[Labels], output: Labels) -> Dims:
    return Dims(inputs, [output] * len(call.outputs), linear=[range(len(inputs))])


def _along(call: Call, *dims: int) -> Dims:
    labels = axes(call.inputs[0].ndim, *dims)
    return _moving(call, [labels] * len(call.inputs), labels)


def _without(labels: Labels, dim: int) -> Labels:
    return [label for axis, label in enumerate(labels) if axis != dim % len(labels)]


@rule("t transpose permute")
def permute(call: Call) -> Dims:
    ndim = call.inputs[0].ndim
    order = list(range(ndim))
    if base_name(call.op) == "permute":
        order = [dim % ndim for dim in call["dims"]]
    elif ndim > 1:
        first, second = call.get("dim0", 0), call.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return _moving(call, [axes(ndim)], order)


@rule("expand", sized("size"))
def expand(call: Call) -> Dims:
    (before,), (after,) = call.inputs, call.outputs
    # A partial sum is cheaper to reduce before it grows.
    linear = [[0]] if after.numel <= before.numel else []
    return Dims([aligned(before.shape, after.shape)], [axes(after.ndim)], linear=linear)


@rule("select unbind")
def select(call: Call) -> Dims:
    labels = axes(call.inputs[0].ndim, call["dim"])
    return _moving(call, [labels], _without(labels, call["dim"]))


@rule("select_backward", sized("input_sizes"))
def select_backward(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _moving(call, [_without(labels, call["dim"])], labels)


@rule("select_scatter")
def select_scatter(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _moving(call, [labels, _without(labels, call["dim"])], labels)


@rule("stack")
def stack(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _moving(call, [_without(labels, call["dim"])] * len(call.inputs), labels)


@rule("flip roll rot90")
def reorder(call: Call) -> Dims:
    return _along(call, *(call["dims"] or range(call.inputs[0].ndim)))


@rule("tril triu")
def triangle(call: Call) -> Dims:
    return _along(call, -2, -1)


@rule("repeat")
def repeat(call: Call) -> Dims:
    labels = [axis if count == 1 else None for axis, count in enumerate(call["repeats"])]
    extra = len(labels) - call.inputs[0].ndim
    return _moving(call, [labels[extra:]], [None] * extra + labels[extra:])


@rule("constant_pad_nd")
def pad(call: Call) -> Dims:
    padded = [-1 - index // 2 for index, amount in enumerate(call["pad"]) if amount]
    labels = axes(call.inputs[0].ndim, *padded)
    return Dims([labels], [labels], linear=[[0]] if call["value"] == 0 else [])


@rule("view_as_real view_as_complex")
def complex_pairs(call: Call) -> Dims:
    before, after = call.inputs[0].ndim, call.outputs[0].ndim
    labels = [*axes(min(before, after)), None]
    return Dims([labels[:before]], [labels[:after]])


@rule("unfold")
def windows(call: Call) -> Dims:
    labels = axes(call.inputs[0].ndim, call["dimension"])
    return _moving(call, [labels], [*labels, None])


@rule("unfold_backward", sized("input_sizes"))
def windows_backward(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _moving(call, [[*labels, None]], labels)


def _diagonal_labels(call: Call, matrices: TensorSpec) -> tuple[Labels, Labels]:
    """Name the axes of the matrices, and of their diagonals."""
    labels = axes(matrices.ndim, call["dim1"], call["dim2"])
    return labels, [*(label for label in labels if label is not None), None]


@rule("diagonal")
def diagonal(call: Call) -> Dims:
    matrices, diagonals = _diagonal_labels(call, call.inputs[0])
    return _moving(call, [matrices], diagonals)


@rule("diagonal_backward", sized("input_sizes"))
@rule("diag_embed diagonal_scatter")
def onto_diagonal(call: Call) -> Dims:
    matrices, diagonals = _diagonal_labels(call, call.outputs[0])
    return _moving(call, [matrices, diagonals][-len(call.inputs) :], matrices)
