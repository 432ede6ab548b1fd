"""ZeRO: store parameters sharded over the data axes, and gather them for the ops that read them.

Gradients and optimizer state take their parameter's layout, so they are sharded as well.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from braidflow._compiler.ir.analysis import data_axes, only_rearranges
from braidflow._compiler.ir.job import Job, Op, Origin, ToLayout, Value
from braidflow._compiler.ir.options import Options, Zero
from braidflow._compiler.passes.normalize import prune
from braidflow._tensor.layout.layout import B, Layout, Split
from braidflow._tensor.relayout import boxed_spec


def shard_variables(job: Job, options: Options) -> Job:
    """Shard what `options.zero` allows. Variables that are already stored in shards stay so."""
    zero, axes_of = options.zero, functools.cache(functools.partial(data_axes, job))
    stored: dict[Value, Value] = {}
    for feed in job.feeds:
        variable, layout = feed.value, feed.stored
        if variable.layout is None:
            continue
        if layout is None or layout.placement != variable.layout.placement:
            # Below stage 3 only optimizer state is saved, and a frozen parameter has none.
            wanted = zero and (variable in job.gradients or zero.stage == 3)
            if not (zero and wanted and feed.name in options.parameters):
                continue
            layout = _sharded_layout(variable, axes_of(variable.layout.placement), zero)
        if layout is not variable.layout:
            stored[variable] = replace(variable, layout=layout)
    if not stored:
        return job
    if zero is None or zero.gathers:
        job = job.rewritten(_Gatherer(job, stored, options).run())
    feeds = (replace(f, whole=f.value.layout) if f.value in stored else f for f in job.feeds)
    return prune(replace(job, feeds=tuple(feeds)).with_feeds(stored))


def _sharded_layout(variable: Value, data: set[int], zero: Zero) -> Layout:
    """Split a variable along the `data` mesh axes, or return its layout if none suits."""
    layout, shape = variable.layout, variable.spec.shape
    assert layout is not None
    axes = [a for a, sbp in enumerate(layout.sbp) if sbp == B and layout.mesh[a] > 1]
    axes = [axis for axis in axes if axis in data] if data else axes[:1]
    most = variable.spec.numel // zero.smallest_shard
    while axes and (ranks := math.prod(layout.mesh[axis] for axis in axes)) > most:
        axes.pop()
    # To cut a split vector again would save little, and its gather would cross both mesh axes.
    if not axes or not shape or (len(shape) == 1 and layout.split_dims):
        return layout
    # Best is an axis that is not split yet, that divides evenly, and whose parts are contiguous.
    dim = min(
        range(len(shape)),
        key=lambda d: (
            d in layout.split_dims,
            shape[d] < ranks,
            -(-shape[d] // ranks) / shape[d],
            d,
        ),
    )
    return layout.changed(dict.fromkeys(axes, Split(dim)))


class _Gatherer:
    """Inserts a gather, with the views and casts after it, before the readers of a variable."""

    def __init__(self, job: Job, stored: dict[Value, Value], options: Options) -> None:
        self._job, self._stored = job, stored
        self._keeps = options.zero is not None and options.zero.stage < 3
        """Whether a gathered variable is kept for the whole step. Stage 3 gathers in each phase."""
        self._once = self._keeps and options.micro_batches > 1
        self._views: dict[Value, Op] = {}
        self._whole: dict[tuple[Value, object], Value] = {}
        """The gathered form of a value, by what its readers must share to use the same one."""
        self._ops: list[Op] = []

    def run(self) -> list[Op]:
        for op in self._job.ops:
            source = op.inputs[0] if only_rearranges(op) else None
            if source in self._stored or source in self._views:
                self._views.update(dict.fromkeys(op.outputs, op))
                self._ops.append(op)
            else:
                inputs = tuple(self._gathered(value, op.origin) for value in op.inputs)
                self._ops.append(replace(op, inputs=inputs))
        return self._ops

    def _gathered(self, value: Value, origin: Origin) -> Value:
        key = origin.placement if self._keeps else (origin.stage, origin.phase)
        if (value, key) in self._whole:
            return self._whole[value, key]
        if value in self._stored:
            assert value.layout is not None
            if self._once and value not in self._job.writes:
                origin = replace(origin, phase="prepare")
            whole = Value(boxed_spec(value.spec, value.layout), value.layout)
            self._ops.append(Op(ToLayout(), (value,), (whole,), origin))
            self._whole[value, key] = whole
        elif (view := self._views.get(value)) is not None:
            inputs = (self._gathered(view.inputs[0], origin),)
            outputs = tuple(replace(output) for output in view.outputs)
            self._ops.append(Op(view.action, inputs, outputs, origin))
            self._whole.update({(a, key): b for a, b in zip(view.outputs, outputs, strict=True)})
        return self._whole.get((value, key), value)
