"""Rules for ops that rearrange elements: views, reshapes, slices and concatenation.

These ops are linear, and most keep the axes that they work on whole.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from braidflow._base.sizes import gcd, surely_divides, surely_equal
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.layout import B, P, Sbp, SequenceSplit, Split
from braidflow._tensor.layout.regions import Positions, Shape, shape_of
from braidflow._tensor.layout.signatures import (
    Dims,
    Kernel,
    Labels,
    Shard,
    Signature,
    aligned,
    axes,
    base_name,
    rule,
    sized,
)

aten = torch.ops.aten


def _rearranging(call: Call, inputs: list[Labels], output: Labels) -> Dims:
    return Dims(inputs, [output] * len(call.outputs), linear=[range(len(inputs))])


def _along(call: Call, *dims: int) -> Dims:
    labels = axes(call.inputs[0].ndim, *dims)
    return _rearranging(call, [labels] * len(call.inputs), labels)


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
    return _rearranging(call, [axes(ndim)], order)


@rule("expand", sized("size"))
def expand(call: Call) -> Dims:
    (before,), (after,) = call.inputs, call.outputs
    # A partial sum is cheaper to reduce before it grows.
    linear = [[0]] if after.numel <= before.numel else []
    return Dims([aligned(before.shape, after.shape)], [axes(after.ndim)], linear=linear)


@rule("select unbind")
def select(call: Call) -> Dims:
    labels = axes(call.inputs[0].ndim, call["dim"])
    return _rearranging(call, [labels], _without(labels, call["dim"]))


@rule("select_backward", sized("input_sizes"))
def select_backward(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _rearranging(call, [_without(labels, call["dim"])], labels)


@rule("select_scatter")
def select_scatter(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _rearranging(call, [labels, _without(labels, call["dim"])], labels)


@rule("stack")
def stack(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _rearranging(call, [_without(labels, call["dim"])] * len(call.inputs), labels)


@rule("flip roll rot90")
def reorder(call: Call) -> Dims:
    return _along(call, *(call["dims"] or range(call.inputs[0].ndim)))


def _triangle_kernel(call: Call, shard: Shard) -> Kernel:
    top, left = (runs[0][0] if runs else 0 for runs in shard.inputs[0][-2:])
    return Kernel(call.op, *call.replacing(diagonal=call["diagonal"] + top - left))


@rule("tril triu", _triangle_kernel)
def triangle(call: Call) -> Dims:
    return _along(call, -2, -1)


@rule("repeat")
def repeat(call: Call) -> Dims:
    labels = [axis if count == 1 else None for axis, count in enumerate(call["repeats"])]
    extra = len(labels) - call.inputs[0].ndim
    return _rearranging(call, [labels[extra:]], [None] * extra + labels[extra:])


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
    return _rearranging(call, [labels], [*labels, None])


@rule("unfold_backward", sized("input_sizes"))
def windows_backward(call: Call) -> Dims:
    labels = axes(call.outputs[0].ndim, call["dim"])
    return _rearranging(call, [[*labels, None]], labels)


def _diagonal_labels(call: Call, matrices: TensorSpec) -> tuple[Labels, Labels]:
    """Name the axes of the matrices, and of their diagonals."""
    labels = axes(matrices.ndim, call["dim1"], call["dim2"])
    return labels, [*(label for label in labels if label is not None), None]


@rule("diagonal")
def diagonal(call: Call) -> Dims:
    matrices, diagonals = _diagonal_labels(call, call.inputs[0])
    return _rearranging(call, [matrices], diagonals)


@rule("diagonal_backward", sized("input_sizes"))
@rule("diag_embed diagonal_scatter")
def onto_diagonal(call: Call) -> Dims:
    matrices, diagonals = _diagonal_labels(call, call.outputs[0])
    return _rearranging(call, [matrices, diagonals][-len(call.inputs) :], matrices)


class _Reshape:
    """A split is a factor of the flat index. It survives if it lies within one new axis."""

    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterator[Signature]:
        before, after = call.inputs[0].shape, call.outputs[0].shape
        yield Signature((P,), (P,))
        if not math.prod(before):
            return
        factors = list(_common_factors(before, after))
        if isinstance(split := present[0], Split):
            outer = math.prod(before[: split.dim]) * split.outer
            size = before[split.dim] // (split.outer * split.inner)
            if target := placed(after, outer, size):
                same = replace(split, dim=target.dim, outer=target.outer, inner=target.inner)
                yield Signature((split,), (same,))
        for outer, size in factors:
            source, target = placed(before, outer, size), placed(after, outer, size)
            if source and target:
                yield Signature((source,), (target,))


def _common_factors(before: Shape, after: Shape) -> Iterator[tuple[int, int]]:
    """Yield (outer size, size) of the largest factor that starts at each axis border."""
    borders = [{math.prod(shape[:n]) for n in range(len(shape) + 1)} for shape in (before, after)]
    for start in sorted(borders[0] | borders[1])[:-1]:
        ends = [min(border for border in side if border > start) for side in borders]
        if all(surely_divides(start, end) for end in ends) and (size := gcd(*ends) // start) > 1:
            yield start, size


def placed(shape: Shape, outer: int, size: int) -> Split | None:
    """Return the split of `shape` for the factor of `size` that follows `outer` elements.

    There is none if the factor does not lie within one axis.
    """
    for dim, length in enumerate(shape):
        start = math.prod(shape[:dim])
        if surely_divides(start, outer) and surely_divides(outer * size, start * length):
            return Split(dim, outer // start, start * length // (outer * size))
    return None


def _reshape_kernel(call: Call, shard: Shard) -> Kernel:
    # Not the op itself: `squeeze` would also drop an axis of which this rank has one index.
    return Kernel(torch.ops.aten.reshape.default, (call.args[0], list(shard.output_shapes[0])), {})


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze", _reshape_kernel)
def reshape(call: Call) -> _Reshape:
    return _Reshape()


@dataclass(frozen=True)
class _Cut:
    """Slicing, splitting or joining along `dim`.

    A split of that same axis survives if every cut falls between two of its outer blocks: a fused
    projection laid out as (3, heads, head size) falls into three tensors split by heads.
    """

    others: Dims
    """The signatures that keep the axis whole."""
    dim: int
    borders: Sequence[int]
    """Where the pieces start and end along `dim`."""

    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterator[Signature]:
        yield from self.others.signatures(call, present)
        specs = (*call.inputs, *call.outputs)
        if not all(spec.numel for spec in specs):
            return
        lengths = [spec.shape[self.dim] for spec in specs]
        for length, sbp in dict.fromkeys(zip(lengths, present, strict=False)):
            if isinstance(sbp, Split) and sbp.dim == self.dim:
                block = length // sbp.outer
                if all(surely_divides(block, border) for border in (*lengths, *self.borders)):
                    splits = tuple(Split(self.dim, n // block, sbp.inner) for n in lengths)
                    yield Signature(splits[: len(present)], splits[len(present) :])


def _cut_dims(call: Call, *whole: int) -> Dims:
    """Describe a cut or join in which the axes `whole` are not split."""
    ndim = call.outputs[0].ndim
    labels = axes(ndim, *whole)
    # An empty vector may be joined to tensors of any rank.
    inputs = [labels if spec.ndim == ndim else [None] for spec in call.inputs]
    return Dims(inputs, [labels] * len(call.outputs), linear=[range(len(inputs))])


def _cut(call: Call, *borders: int) -> _Cut:
    return _Cut(_cut_dims(call, call["dim"]), call["dim"] % call.outputs[0].ndim, borders)


@rule("cat")
def cat(call: Call) -> _Cut:
    return _cut(call)


def _split_kernel(call: Call, shard: Shard) -> Kernel:
    sizes = [shape[call["dim"]] for shape in shard.output_shapes]
    return Kernel(aten.split_with_sizes.default, (call["self"], sizes, call["dim"]), {})


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes", _split_kernel)
def split(call: Call) -> _Cut:
    return _cut(call, *itertools.accumulate(spec.shape[call["dim"]] for spec in call.outputs))


def _is_backward(call: Call) -> bool:
    return base_name(call.op) == "slice_backward"


def _bounds(call: Call) -> tuple[int, int, int]:
    """Return where a slice starts and ends, and the length of the axis that it is cut from."""
    length = (call.outputs if _is_backward(call) else call.inputs)[0].shape[call["dim"]]

    def position(index: int) -> int:
        if surely_equal(index, sys.maxsize):
            return length
        return max(index + length, 0) if index < 0 else min(length, index)

    end = length if call["end"] is None else position(call["end"])
    return position(call["start"] or 0), end, length


def _slice_kernel(call: Call, shard: Shard) -> Kernel:
    start, end, length = _bounds(call)
    region = (shard.outputs if _is_backward(call) else shard.inputs)[0]
    held = Positions(length, region[call["dim"]])
    sizes = {"input_sizes": list(shape_of(region))} if _is_backward(call) else {}
    # An open end also serves packed rows, of which there may be more than the axis had.
    end = sys.maxsize if surely_equal(end, length) else held.before(end)
    return Kernel(call.op, *call.replacing(start=held.before(start), end=end, **sizes))


@rule("slice slice_scatter slice_backward", _slice_kernel)
def slice_(call: Call) -> Dims | _Cut:
    start, end, length = _bounds(call)
    if call["step"] != 1:
        return _cut_dims(call, call["dim"])
    # `x[:, 0]` slices all of axis 0 first, which must not lose its split.
    return _cut_dims(call) if (start, end) == (0, length) else _cut(call, start, end)


def along_sequence(call: Call, split: Split) -> Signature | None:
    """Return a signature that only a context axis takes, for an op whose operand has `split`.

    A slice of the split axis leaves each element where it is, and so does its gradient. A triangle
    is cut from each rank's own rows or columns. An empty cache adds nothing to a sequence.
    """
    name = base_name(call.op)
    if name == "cat" and sum(bool(spec.numel) for spec in call.inputs) == 1:
        if split.dim != call["dim"] % call.outputs[0].ndim:
            return None
        return Signature(tuple(split if spec.numel else B for spec in call.inputs), (split,))
    if name in ("tril", "triu"):
        return Signature((split,), (split,)) if split == Split(split.dim) else None
    if name not in ("slice", "slice_backward") or call["step"] != 1:
        return None
    if split.dim != call["dim"] % call.inputs[0].ndim or (split.outer, split.inner) != (1, 1):
        return None
    start, end, length = _bounds(call)
    if end <= start:
        return None
    own = split if isinstance(split, SequenceSplit) else SequenceSplit(split.dim)
    before, after = own.margins
    if _is_backward(call):
        before, after = max(before - start, 0), max(after - (length - end), 0)
    whole = SequenceSplit.of(split, (before, after), own.folded)
    part = SequenceSplit.of(split, (before + start, after + length - end), own.folded)
    return Signature((part,), (whole,)) if _is_backward(call) else Signature((whole,), (part,))
