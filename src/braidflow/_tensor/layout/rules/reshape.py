"""Reshapes. A split is a factor of the flat index, and survives if it lies within one axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.kinds import P, Sbp, Split
from braidflow._tensor.layout.regions import Shape
from braidflow._tensor.layout.registry import rule
from braidflow._tensor.layout.signatures import Kernel, Shard, Signature


class _Reshape:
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
                yield Signature((split,), (target,))
        for outer, size in factors:
            source, target = placed(before, outer, size), placed(after, outer, size)
            if source and target:
                yield Signature((source,), (target,))


def _common_factors(before: Shape, after: Shape) -> Iterator[tuple[int, int]]:
    """Yield (elements outside, size) for the largest factor that starts at each axis border."""
    borders = [{math.prod(shape[:n]) for n in range(len(shape) + 1)} for shape in (before, after)]
    for start in sorted(borders[0] | borders[1])[:-1]:
        ends = [min(border for border in side if border > start) for side in borders]
        if all(end % start == 0 for end in ends) and (size := math.gcd(*ends) // start) > 1:
            yield start, size


def placed(shape: Shape, outer: int, size: int) -> Split | None:
    """Find the axis of `shape` that holds a factor of `size` with `outer` elements outside."""
    for dim, length in enumerate(shape):
        start = math.prod(shape[:dim])
        if outer % start == 0 and (start * length) % (outer * size) == 0:
            return Split(dim, outer // start, start * length // (outer * size))
    return None


def _reshape_kernel(call: Call, shard: Shard) -> Kernel:
    # Not the op itself: `squeeze` would also drop an axis of which this rank has one index.
    return Kernel(torch.ops.aten.reshape.default, (call.args[0], list(shard.output_shapes[0])), {})


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze", _reshape_kernel)
def reshape(call: Call) -> _Reshape:
    return _Reshape()
