"""Slicing, splitting and joining along an axis.

A split of that very axis survives if every cut falls between two of its outer blocks: a fused
projection laid out as (3, heads, head size) falls into three tensors that are split by heads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.kinds import Sbp, Split
from braidflow._tensor.layout.regions import shape_of
from braidflow._tensor.layout.registry import base_name, rule
from braidflow._tensor.layout.rules.positions import Positions
from braidflow._tensor.layout.signatures import Dims, Kernel, Shard, Signature, axes

aten = torch.ops.aten


@dataclass(frozen=True)
class _Cut:
    others: Dims
    """The signatures that keep the axis whole."""
    dim: int
    borders: Sequence[int]
    """Where the pieces start and end, beside the lengths of the tensors themselves."""

    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterator[Signature]:
        yield from self.others.signatures(call, present)
        specs = (*call.inputs, *call.outputs)
        if not all(spec.numel for spec in specs):
            return
        lengths = [spec.shape[self.dim] for spec in specs]
        for length, sbp in dict.fromkeys(zip(lengths, present, strict=False)):
            if isinstance(sbp, Split) and sbp.dim == self.dim:
                block = length // sbp.outer
                if all(border % block == 0 for border in (*lengths, *self.borders)):
                    splits = tuple(Split(self.dim, n // block, sbp.inner) for n in lengths)
                    yield Signature(splits[: len(present)], splits[len(present) :])


def _along(call: Call, *whole: int) -> Dims:
    ndim = call.outputs[0].ndim
    labels = axes(ndim, *whole)
    # An empty vector may be joined to tensors of any rank.
    inputs = [labels if spec.ndim == ndim else [None] for spec in call.inputs]
    return Dims(inputs, [labels] * len(call.outputs), linear=[range(len(inputs))])


def _cut(call: Call, *borders: int) -> _Cut:
    return _Cut(_along(call, call["dim"]), call["dim"] % call.outputs[0].ndim, borders)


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
    start, end, _ = slice(call["start"], call["end"]).indices(length)
    return start, end, length


def _slice_kernel(call: Call, shard: Shard) -> Kernel:
    start, end, length = _bounds(call)
    region = (shard.outputs if _is_backward(call) else shard.inputs)[0]
    held = Positions(length, region[call["dim"]])
    sizes = {"input_sizes": list(shape_of(region))} if _is_backward(call) else {}
    return Kernel(call.op, *call.replacing(start=held.before(start), end=held.before(end), **sizes))


@rule("slice slice_scatter slice_backward", _slice_kernel)
def slice_(call: Call) -> Dims | _Cut:
    start, end, length = _bounds(call)
    if call["step"] != 1:
        return _along(call, call["dim"])
    # `x[:, 0]` slices all of axis 0 first, which must not cost its split.
    return _along(call) if (start, end) == (0, length) else _cut(call, start, end)
