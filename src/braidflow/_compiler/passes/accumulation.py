"""Accumulation that gives the whole batch's step: choose the cut, and shape the outputs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from braidflow._base.source_lines import advise
from braidflow._compiler.ir import flow
from braidflow._compiler.ir.job import FromLocal, Gradient, Job, Op, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.ir.text import op_type
from braidflow._compiler.passes.batch_outputs import loss_outputs, output_kinds, reported
from braidflow._compiler.passes.draws import number_draws
from braidflow._compiler.passes.gradients import UPDATE, from_whole_gradients, with_gradient_ops
from braidflow._compiler.passes.normalize import normalize
from braidflow._compiler.passes.row_rewrites import RewrittenRows
from braidflow._compiler.passes.rows import EACH, Content, Rows, is_global, refusal
from braidflow._compiler.passes.simplify import prune, simplify
from braidflow._compiler.passes.sweeps import count_levels, in_sweeps
from braidflow._tensor.inference import uses_batch_statistics
from braidflow._tensor.layout.layout import B

MOST_LEVELS = 4
"""Each level runs the model again. A step that needs more runs on the whole batch instead."""


class _Cut(NamedTuple):
    rows: RewrittenRows
    levels: int
    uncut_share: float
    """The part of the batch's values, by size, that is made for all rows at once."""


def cut_batch(
    job: Job, options: Options, returned: int, losses: Collection[Value]
) -> tuple[Job, Options]:
    """Return a job that takes the same step in micro-batches.

    The first `returned` outputs are the program's. It has called `backward` on the `losses`.
    """
    reported_losses = loss_outputs(job, losses)
    job = number_draws(simplify(normalize(job)), options)
    best = _best_cut(with_gradient_ops(job), options)
    kinds = output_kinds(best.rows, returned, reported_losses)
    if len(best.rows.sizes) < 2 or best.levels > MOST_LEVELS or best.uncut_share == 1:
        _explain_whole_batch(job, best)
        whole = reported(Rows(job, (), options.parameters), kinds, options.micro_batches)
        return whole, replace(options, micro_batches=1)
    if best.uncut_share > 0.5:
        _advise(job, best.rows, "keeps most of the batch's activations at once")
    rows = best.rows
    writes = _with_batches_counted(rows)
    job = replace(reported(rows, kinds, options.micro_batches), writes=writes)
    job, sweeps = in_sweeps(rows, job, _shards(job, rows, options))
    return _without_plain_gradient_ops(prune(job)), replace(options, sweeps=sweeps)


def _best_cut(job: Job, options: Options) -> _Cut:
    """Take the inputs' most common length for the batch's, unless another does better."""
    tried = []
    for count, _ in Counter(value.spec.shape[0] for value in _batches(job)).most_common():
        rows = RewrittenRows(job, _sizes(job, count, options.micro_batches), options.parameters)
        tried.append(cut := _Cut(rows, count_levels(rows, rows.job), _uncut_share(rows)))
        if cut.levels == 1 and cut.uncut_share <= 0.5:
            break
    if not tried:
        return _Cut(RewrittenRows(job, (), options.parameters), 1, 1)
    return min(tried, key=lambda cut: (cut.uncut_share > 0.5, cut.levels, cut.uncut_share == 1))


def _batches(job: Job) -> Iterator[Value]:
    """Yield the inputs that may be batches. A global model's may be made global in `build`."""
    inputs = [feed.value for feed in job.feeds if feed.kind == "input"]
    fed = flow.descendants(job.ops, inputs)
    inputs += [op.outputs[0] for op in job.ops if isinstance(op.action, FromLocal)]
    for value in inputs:
        has_rows = value in fed and value.spec.shape and value.spec.numel
        if has_rows and (value.layout is not None) == is_global(job):
            yield value


def _sizes(job: Job, rows: int, count: int) -> list[int]:
    calls = (op.call for op in job.ops if op.call and uses_batch_statistics(op.call))
    inputs = [call.spec("input").shape for call in calls]
    # Batch norm needs two values for each channel.
    fewest = 1 + any(shape[0] * math.prod(shape[2:]) == rows for shape in inputs if shape[0] > 1)
    count = max(min(count, rows // fewest), 1)
    return [rows // count + (index < rows % count) for index in range(count)]


def _uncut_share(rows: Rows) -> float:
    sizes = [0, 0]
    for op, signature in rows.signatures.items():
        for value in op.outputs:
            fact = rows.facts[value]
            if fact.content is Content.ROWS and rows.is_like_batch(value):
                sizes[set(signature.inputs) != {B}] += value.spec.nbytes
    return sizes[0] / sum(sizes) if sizes[1] else 1


def _has_batch_norm(rows: Rows) -> bool:
    return any(fact.sbp is EACH for fact in rows.facts.values())


def _explain_whole_batch(job: Job, cut: _Cut) -> None:
    if len(cut.rows.sizes) == 1:
        return
    if _has_batch_norm(cut.rows) and (op := _first_coupling(cut.rows)):
        raise refusal(op, "and others need all rows at once, while batch norm takes micro-batches")
    _advise(job, cut.rows, "runs its batch whole, and not in micro-batches")


def _first_coupling(rows: Rows) -> Op | None:
    def gathers(op: Op) -> bool:
        return any(map(rows.is_split, op.inputs)) and set(rows.signatures[op].inputs) == {B}

    return next(rows.coupling_ops(), None) or next(filter(gathers, rows.ops), None)


def _advise(job: Job, rows: Rows, effect: str) -> None:
    op = _first_coupling(rows)
    place = "".join(f"{line}: " for line in op.origin.source[:1]) if op else ""
    cause = f"{op_type(op)} needs all rows" if op else "no input has the batch along axis 0"
    advise(
        f"{place}{job.name} {effect}, since {cause}. The numbers are the whole batch's. To save "
        "the memory, and average the micro-batches' own gradients, pass exact=False to "
        "set_gradient_accumulation_steps"
    )


def _with_batches_counted(rows: RewrittenRows) -> dict[Value, Value]:
    """Return the job's writes, with `num_batches_tracked` counting a batch norm's micro-batches."""
    job = rows.job
    named, writes = {feed.name: feed.value for feed in job.feeds}, dict(job.writes)
    for name, counter in named.items():
        module, _, buffer = name.rpartition(".")
        mean = writes.get(named.get(f"{module}.running_mean", counter))
        if buffer == "num_batches_tracked" and mean is not None and counter in writes:
            advanced = functools.partial(_advanced, rows.norm_updates(mean))
            (writes[counter],) = rows.record(advanced, [counter, writes[counter]], UPDATE)
    return writes


def _advanced(times: int, old: Tensor, new: Tensor) -> Tensor:
    return old + (new - old) * times


def _shards(job: Job, rows: Rows, options: Options) -> int:
    """Return into how many parts to divide the batch before cutting each, so that no row moves.

    Batch norm and positional draws would show which rows share a micro-batch, so they get one.
    """
    draws = any(op.call is not None and op.call.is_random for op in job.ops)
    by_position = options.positional_draws or count_levels(rows, job) > 1
    if _has_batch_norm(rows) or (draws and by_position):
        return 1
    layouts = [value.layout for value in _batches(job) if value.layout and rows.is_split(value)]
    shards = max((layout.parts_along(0) for layout in layouts), default=1)
    return shards if rows.count % (shards * len(rows.sizes)) == 0 else 1


def _without_plain_gradient_ops(job: Job) -> Job:
    """Leave a gradient that is just one sweep's sum as a recorded job has it, for the search."""
    read = {*job.outputs, *job.writes.values(), *(value for op in job.ops for value in op.inputs)}
    whole = from_whole_gradients(job)
    terms = {
        op.outputs[0]: op.inputs[0]
        for op in job.ops
        if isinstance(op.action, Gradient) and not op.action.is_total and len(op.inputs) == 1
        if op.outputs[0] not in read and op.inputs[0] not in whole
    }
    return prune(job.rewritten(job.ops, terms))
