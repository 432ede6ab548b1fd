"""Exact accumulation: run a step in micro-batches, and get the numbers of the whole batch.

This runs before the other passes. `rows.py` proves how each value depends on the batch's rows, and
`sweeps.py` writes the loops. This file chooses the cut and shapes the outputs.

An output with rows comes back as the whole batch's. A scalar, or a reduction over the rows, comes
back with an entry for each micro-batch, joined along axis 0. The entries of a plain sum or count
add up to the whole batch's value. Those of a loss, or of anything else, have it as their mean.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from braidflow._base.sizes import estimate
from braidflow._base.source_lines import advise
from braidflow._compiler.ir import analysis
from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.ir.job import (
    FromLocal,
    Job,
    Op,
    ToLayout,
    ToLocal,
    Value,
    op_type,
)
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.gradients import (
    UPDATE,
    with_gradient_ops,
    without_plain_gradient_ops,
)
from braidflow._compiler.passes.normalize import normalize, number_draws, prune, simplify
from braidflow._compiler.passes.rows import (
    EACH,
    Content,
    RewrittenRows,
    Rows,
    inexact_error,
    is_global,
)
from braidflow._compiler.passes.sweeps import count_levels, in_sweeps
from braidflow._compiler.passes.unsorting import unsort
from braidflow._tensor.inference import uses_batch_statistics
from braidflow._tensor.layout.calls import Call, Operand, filled
from braidflow._tensor.layout.layout import B, P, Partial
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.relayout import relayout
from braidflow._tensor.wrapper import layout_of

MOST_LEVELS = 4
"""Each level runs the model again. A step that needs more runs on the whole batch instead."""
_SUMS = ("sum", "nansum", "count_nonzero")
_ADDITIVE = ("add", "sub", "rsub", "neg", "clone", "_to_copy")

_OutputKind = Literal["whole", "sum", "mean"]
"""Whether an output is the whole batch's, or has entries whose sum or mean is."""


class _Cut(NamedTuple):
    """One way to cut the batch, and what it costs."""

    rows: RewrittenRows
    levels: int
    uncut_share: float
    """The fraction of the batch's values, by size, that is computed for all rows at once."""


def cut_batch(
    job: Job, options: Options, returned: int, losses: Collection[Value]
) -> tuple[Job, Options]:
    """Return a job that takes the same step in micro-batches, and the options to compile it with.

    The first `returned` outputs go to the user. `losses` are what `backward` was called on.
    """
    reported_losses = _loss_outputs(job, losses)
    job = number_draws(unsort(simplify(normalize(job))), options)
    best = _best_cut(with_gradient_ops(job), options)
    kinds = _output_kinds(best.rows, returned, reported_losses)
    if len(best.rows.sizes) < 2 or best.levels > MOST_LEVELS or best.uncut_share == 1:
        _explain_whole_batch(job, best)
        whole = _with_entries(Rows(job, (), options.parameters), kinds, options.micro_batches)
        return whole, replace(options, micro_batches=1)
    if best.uncut_share > 0.5:
        _advise(job, best.rows, "keeps most of the batch's activations at once")
    rows = best.rows
    writes = _with_batches_counted(rows)
    job = replace(_with_entries(rows, kinds, options.micro_batches), writes=writes)
    job, sweeps = in_sweeps(rows, job, _shards(job, rows, options))
    job = with_gradient_ops(prune(job), is_total=True)  # For those that `zero_()` has replaced.
    return without_plain_gradient_ops(job), replace(options, sweeps=sweeps)


def _best_cut(job: Job, options: Options) -> _Cut:
    """Take the inputs' most common length as the batch size, unless another cuts better."""
    tried = []
    for count, _ in Counter(value.spec.shape[0] for value in _batches(job)).most_common():
        rows = RewrittenRows(
            job, _sizes(job, int(count), options.micro_batches), options.parameters
        )
        tried.append(cut := _Cut(rows, count_levels(rows, rows.job), _uncut_share(rows)))
        if cut.levels == 1 and cut.uncut_share <= 0.5:
            break
    if not tried:
        return _Cut(RewrittenRows(job, (), options.parameters), 1, 1)
    return min(tried, key=lambda cut: (cut.uncut_share > 0.5, cut.levels, cut.uncut_share == 1))


def _batches(job: Job) -> Iterator[Value]:
    """Yield the inputs that may be batches. A global model's may be made global in `build`."""
    inputs = [feed.value for feed in job.feeds if feed.kind == "input"]
    fed = analysis.descendants(job.ops, inputs)
    inputs += [op.outputs[0] for op in job.ops if isinstance(op.action, FromLocal)]
    for value in inputs:
        has_rows = value in fed and value.spec.shape and value.spec.numel
        if has_rows and (value.layout is not None) == is_global(job):
            yield value


def _sizes(job: Job, rows: int, count: int) -> list[int]:
    """Divide the rows as evenly as possible among at most `count` micro-batches."""
    calls = (op.call for op in job.ops if op.call and uses_batch_statistics(op.call))
    inputs = [call.spec("input").shape for call in calls]
    # Batch norm needs two values for each channel.
    fewest = 1 + any(shape[0] * math.prod(shape[2:]) == rows for shape in inputs if shape[0] > 1)
    count = max(min(count, rows // fewest), 1)
    return [rows // count + (index < rows % count) for index in range(count)]


def _uncut_share(rows: Rows) -> float:
    uncut = cut = 0
    for op, signature in rows.signatures.items():
        for value in op.outputs:
            fact = rows.facts[value]
            if fact.content is Content.ROWS and rows.is_like_batch(value):
                if set(signature.inputs) == {B}:
                    uncut += estimate(value.spec.nbytes)
                else:
                    cut += estimate(value.spec.nbytes)
    return uncut / (uncut + cut) if cut else 1


def _has_batch_norm(rows: Rows) -> bool:
    return any(fact.sbp is EACH for fact in rows.facts.values())


def _explain_whole_batch(job: Job, cut: _Cut) -> None:
    """Warn that the batch is not cut, or refuse if batch norm would then see other rows."""
    if len(cut.rows.sizes) == 1:
        return
    if _has_batch_norm(cut.rows) and (op := _first_coupling(cut.rows)):
        raise inexact_error(
            op, "and others need all rows at once, while batch norm takes micro-batches"
        )
    _advise(job, cut.rows, "runs its batch whole, and not in micro-batches")


def _first_coupling(rows: Rows) -> Op | None:
    """Return the first op that needs all rows at once."""

    def gathers(op: Op) -> bool:
        return any(map(rows.is_split, op.inputs)) and set(rows.signatures[op].inputs) == {B}

    return next(rows.coupling_ops(), None) or next(filter(gathers, rows.ops), None)


def _advise(job: Job, rows: Rows, effect: str) -> None:
    op = _first_coupling(rows)
    cause = f"{op_type(op)} needs all rows" if op else "no input has the batch along axis 0"
    message = (
        f"{job.name} {effect}, since {cause}. The numbers are the whole batch's. To save "
        "the memory, and average the micro-batches' own gradients, pass exact=False to "
        "set_gradient_accumulation_steps"
    )
    advise(op.origin.with_line(message) if op else message)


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


def _loss_outputs(job: Job, losses: Collection[Value]) -> set[int]:
    """Return the numbers of the outputs that are made from a loss, or from one of its addends."""

    def addends(op: Op) -> Sequence[Value]:
        name = base_name(op.call.op) if op.call else "clone"
        scales = name in ("mul", "view", "detach", "alias") and len(op.inputs) == 1
        return op.inputs if scales or name in _ADDITIVE else ()

    made = analysis.descendants(job.ops, analysis.trace_back(job.ops, losses, addends))
    return {number for number, value in enumerate(job.outputs) if value in made}


def _output_kinds(rows: Rows, returned: int, losses: Collection[int]) -> list[_OutputKind]:
    backward = (value for op in rows.ops if op.origin.phase == "backward" for value in op.outputs)
    sums, from_gradients = _plain_sums(rows), analysis.descendants(rows.ops, backward)

    def kind(number: int, value: Value) -> _OutputKind:
        is_reduction = rows.facts[value].content is Content.SUMS and value not in from_gradients
        if number >= returned or (value.spec.shape and not is_reduction):
            return "whole"
        return "sum" if value in sums and number not in losses else "mean"

    return [kind(number, value) for number, value in enumerate(rows.job.outputs)]


def _with_entries(rows: Rows, kinds: Sequence[_OutputKind], count: int) -> Job:
    """Return the job of `rows`, with `count` entries in each output that is not whole."""
    producers, outputs = analysis.producers(rows.ops), []
    for value, kind in zip(rows.job.outputs, kinds, strict=True):
        if kind != "whole":
            parts = _entries(rows, value, kind, producers) if len(rows.sizes) == count else None
            origin = replace(producers[value].origin, node=None) if value in producers else UPDATE
            origin = origin.during("update")
            if parts is None:
                (parts,) = rows.record(functools.partial(_spread, kind, count), [value], origin)
            (value,) = rows.record(lambda x: x.flatten(0, 1) if x.ndim > 1 else x, [parts], origin)
        outputs.append(value)
    return replace(rows.job, outputs=tuple(outputs))


def _plain_sums(rows: Rows) -> set[Value]:
    """Return the sums over rows, and what is made of them without scaling."""
    found: set[Value] = set()
    for op, signature in rows.signatures.items():
        name = base_name(op.call.op) if op.call else ""
        varying = [value for value in op.inputs if not rows.facts[value].is_fixed]
        reads_rows = any(rows.facts[value].content is Content.ROWS for value in varying)
        for value, sbp in zip(op.outputs, signature.outputs, strict=True):
            if reads_rows:
                is_sum = sbp == P or (name in _SUMS and not value.spec.shape)
            else:
                is_count = not value.spec.dtype.is_floating_point
                keeps = _keeps_sums(op) or (name == "mul" and len(varying) == 1 and is_count)
                is_sum = keeps and bool(varying) and found.issuperset(varying)
            if is_sum:
                found.add(value)
    return found


def _keeps_sums(op: Op) -> bool:
    if op.call is None:
        return isinstance(op.action, (ToLayout, ToLocal))
    return shares_memory(op.call) or base_name(op.call.op) in (*_ADDITIVE, *_SUMS, "stack", "cat")


def _entries(
    rows: Rows, output: Value, kind: _OutputKind, producers: dict[Value, Op]
) -> Value | None:
    """Return the micro-batches' own shares of an output, if it is affine in their terms."""
    if kind == "sum":
        is_partial = rows.facts[output].sbp == P
        return rows.stacked(output, producers[output].origin) if is_partial else None
    chain, pending = set(), [output]
    while pending:
        op = producers.get(value := pending.pop())
        if op is not None and op not in chain and rows.facts[value].content is Content.SUMS:
            chain.add(op)
            pending += [] if isinstance(rows.facts[value].sbp, Partial) else _affine_operands(op)
    count, entries = len(rows.sizes), dict[Value, Value]()
    for op in [op for op in rows.ops if op in chain]:
        origin = replace(op.origin, phase="update", node=None)
        shares = [value for value in _affine_operands(op) if value in entries]
        for value in op.outputs:
            if rows.facts[value].sbp == P:
                terms = rows.stacked(value, op.origin)
                (entries[value],) = rows.record(lambda x: x * count, [terms], origin)
            elif shares and op.call is not None:
                # A multiplication is affine in one factor at a time.
                used = shares if base_name(op.call.op) in _ADDITIVE else shares[:1]
                places = [op.inputs.index(v) for v in used] if len(used) < 2 else range(2)
                operands = [entries[v] if n in places else v for n, v in enumerate(op.inputs)]
                (entries[value],) = rows.record(
                    functools.partial(_on_entries, op.call), operands, origin
                )
    return entries.get(output)


def _affine_operands(op: Op) -> list[Value]:
    """Return the operands in each of which an op is affine."""
    call = op.call
    if call is None or len(op.outputs) != 1 or not op.outputs[0].spec.dtype.is_floating_point:
        return []
    name, operands = base_name(call.op), op.inputs
    if name == "div" and not call.get("rounding_mode"):
        operands = operands[:1] if isinstance(call.args[0], Operand) else ()
    elif name not in (*_ADDITIVE, "mul"):
        return []
    return [value for value in operands if value.spec.shape == op.outputs[0].spec.shape]


def _on_entries(call: Call, *operands: Tensor) -> Tensor:
    result = call.op(*filled(call.args, operands), **filled(call.kwargs, operands))
    return result.to(call.outputs[0].dtype)


def _spread(kind: _OutputKind, count: int, whole: Tensor) -> Tensor:
    """Make up `count` entries whose sum or mean is `whole`."""
    rest = whole if kind == "mean" else torch.zeros_like(whole)
    entries = torch.stack([whole, *[rest] * (count - 1)])
    # A reduced loss can be read by one rank alone.
    return relayout(entries, layout.reduced()) if (layout := layout_of(entries)) else entries
