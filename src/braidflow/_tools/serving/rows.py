"""Tell whether a model treats each row alone, so that requests may share a batch.

That is so if its inputs, split by rows over two ranks, give outputs split by rows with no
communication, and if no rank needs to know which rows it has. The SBP rules answer this.
"""

from __future__ import annotations

from braidflow._compiler.ir.job import Op, Value
from braidflow._tensor.layout.choice import choose, kernel
from braidflow._tensor.layout.layout import B, Layout, Placement, Split
from braidflow._tensor.layout.signatures import base_name
from braidflow._tools.serving import slopes as _slopes
from braidflow._tools.serving.model import Model

_FILLS = ("full", "ones", "zeros", "empty", "new_full", "new_ones", "new_zeros", "new_empty")
_REPEATS = (*_FILLS, "expand")
_TAKES_SIZES = (*_REPEATS, "view", "unsafe_view")
_SIZES = 2, 3


def rows_are_independent(model: Model) -> bool:
    if not model.is_uniform():
        return False
    job, larger = map(model.job, _SIZES)
    slopes = _slopes.fit(job, larger)
    if _slopes.difference(job, slopes, 1, larger):
        return False
    ranks = Placement("cpu", [0, 1])
    whole, by_rows = Layout(ranks, [B]), Layout(ranks, [Split(0)])
    layouts: dict[Value, Layout] = {
        feed.value: whole if feed.value.spec.shape == other.value.spec.shape else by_rows
        for feed, other in zip(job.feeds, larger.feeds, strict=True)
    }
    for op, other in zip(job.ops, larger.ops, strict=True):
        assert op.call is not None
        name, present = base_name(op.call.op), tuple(layouts[value] for value in op.inputs)
        if op in slopes and name.lstrip("_") not in _TAKES_SIZES:
            return False
        if name in _FILLS or all(layout == whole for layout in present):
            if (grown := _grown_axes(op, other)) and (name not in _REPEATS or len(grown) > 1):
                return False
            layouts.update(dict.fromkeys(op.outputs, whole))
            if grown:  # Every row is the same, so each rank can make its own.
                if op.outputs[0].spec.shape[grown[0]] != _SIZES[0]:
                    return False
                layouts[op.outputs[0]] = Layout(ranks, [Split(grown[0])])
        elif op.outputs:
            choice = choose(op.call, present)
            if choice.inputs != present or any(each.partial_axes for each in choice.produced):
                return False
            own = kernel(op.call, choice, 1)
            reshapes = name.lstrip("_") in (*_TAKES_SIZES, "squeeze", "unsqueeze")
            if not reshapes and own != (op.call.op, op.call.args, op.call.kwargs):
                return False
            layouts.update(zip(op.outputs, choice.outputs, strict=True))
    return all(
        layouts[value].plain() == by_rows
        and (value.spec.shape[0], other.spec.shape)
        == (_SIZES[0], (_SIZES[1], *value.spec.shape[1:]))
        for value, other in zip(job.outputs, larger.outputs, strict=True)
    )


def _grown_axes(op: Op, larger: Op) -> list[int]:
    return [
        axis
        for value, other in zip(op.outputs, larger.outputs, strict=True)
        for axis, (a, b) in enumerate(zip(value.spec.shape, other.spec.shape, strict=True))
        if a != b
    ]
