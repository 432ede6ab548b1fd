"""Share out the update of replicated parameters, in plain data parallelism.

A rank gets the sum of only its rows of a gradient, and keeps the optimizer's slots for those. It
updates them in its whole copy of the parameter, and the ranks then gather the new rows. That sends
the bytes of an all-reduce, but the second half of them can travel under the next forward.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import (
    data_axes,
    fold_back,
    from_whole_gradients,
    only_rearranges,
    producers,
)
from braidflow._compiler.ir.job import Gradient, Job, Op, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.gradients import with_gradient_ops
from braidflow._tensor.layout.layout import B, Layout, Placement, Split, moved

_ADD, _LOOKUP = torch.ops.aten.add.Tensor, torch.ops.aten.embedding_dense_backward.default

SMALLEST_SHARE_BYTES = 128 << 10
"""A smaller share would not pay for a gather of its own."""
SHARED_PART = 2 / 3
"""Of the parameters' bytes. Forward then has a third of the traffic, as it has of the time."""


def share_updates(job: Job, options: Options) -> Job:
    """Set `Feed.share` for large variables that the plan itself updates."""
    if options.zero is not None or not any(variable.layout for variable in job.gradients):
        return job
    whole = from_whole_gradients(job)
    if any(value in whole and value.spec.shape for value in job.outputs):
        return job  # A gradient that is returned keeps the layout of its parameter.
    shares = _possible_shares(job, options)
    if options.micro_batches == 1:  # Otherwise the reductions come after backward, and all count.
        shares = _first_read(job, shares)
    return replace(job, feeds=tuple(replace(f, share=shares.get(f.value)) for f in job.feeds))


def _possible_shares(job: Job, options: Options) -> dict[Value, Layout]:
    planned = {name for g in options.groups if g.algorithm is not None for name in g.variables}
    planned -= options.aliased
    named = {f.name: f.value for f in job.feeds if f.name in planned}
    made_by, axes_of = producers(job.ops), functools.cache(functools.partial(data_axes, job))
    shares = {}
    for op in with_gradient_ops(job).ops:
        variable = named.get(op.action.variable) if isinstance(op.action, Gradient) else None
        if variable is None or variable.layout is None or variable in job.writes:
            continue
        terms, placement = _terms(op.inputs[0], made_by), variable.layout.placement
        # Every rank gets all rows of a lookup's gradient, and a gather would send the whole table.
        if options.micro_batches == 1 and all(_is_from(made_by.get(t), _LOOKUP) for t in terms):
            continue
        summed = {a for t in terms if t.layout for a in moved(t.layout, placement).partial_axes}
        if share := _share(variable, summed & axes_of(placement)):
            shares[variable] = share
    return shares


def _first_read(job: Job, shares: dict[Value, Layout]) -> dict[Value, Layout]:
    """Leave out what forward reads last: all of backward is there to hide its all-reduce."""
    kept, rooms = {}, defaultdict[Placement, float](float)
    for variable, share in shares.items():
        rooms[share.placement] += SHARED_PART * variable.spec.nbytes
    for variable in dict.fromkeys(v for op in job.ops for v in op.inputs if v in shares):
        if rooms[(share := shares[variable]).placement] >= variable.spec.nbytes / 2:
            kept[variable] = share
            rooms[share.placement] -= variable.spec.nbytes
    return kept


def _share(variable: Value, summed: set[int]) -> Layout | None:
    """To be gathered in place, shares must be equal blocks of memory, in the ranks' order."""
    layout, spec = variable.layout, variable.spec
    if layout is None or not spec.shape or 0 in layout.split_dims:
        return None
    axes = [a for a in summed if layout.sbp[a] == B and layout.mesh[a] > 1]
    ranks = math.prod(layout.mesh[axis] for axis in axes)
    share = layout.changed(dict.fromkeys(axes, Split(0)))
    size = math.prod(share.local_shape(spec.shape, layout.members[0])) * spec.dtype.itemsize
    is_in_order = spec.axis_order is None and list(layout.members) == sorted(layout.members)
    fits = is_in_order and spec.shape[0] % ranks == 0 and size >= SMALLEST_SHARE_BYTES
    return share if axes and fits else None


def _terms(gradient: Value, made_by: dict[Value, Op]) -> set[Value]:
    """Return what a gradient is the sum of, before any casts and views."""

    def operands(value: Value) -> Sequence[Value]:
        op = made_by.get(value)
        return op.inputs if op and (only_rearranges(op) or _is_from(op, _ADD)) else ()

    return fold_back(gradient, operands, lambda value, parts: set().union(*parts) or {value})


def _is_from(op: Op | None, kind: OpOverload) -> bool:
    return op is not None and op.call is not None and op.call.op is kind
