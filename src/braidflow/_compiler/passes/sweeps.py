"""Exact accumulation, step 2: rewrite a job on the whole batch as sweeps over micro-batches.

A sweep is one loop over micro-batches of equal size, and nearly every step takes just one. A loss
that couples rows takes one for each level of the proof in `rows.py`. An earlier sweep computes what
a later one needs whole, and the later one runs the forward pass again, so that no sweep keeps
another's activations. Micro-batches of two sizes take two sweeps for each level.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.ir import analysis
from braidflow._compiler.ir.analysis import only_rearranges
from braidflow._compiler.ir.job import (
    Accumulate,
    Cut,
    Gradient,
    Job,
    Join,
    Op,
    Origin,
    ToLayout,
    Value,
    stack_of,
)
from braidflow._compiler.ir.scope import ROOT
from braidflow._compiler.passes.gradients import accumulator
from braidflow._compiler.passes.rows import EACH, Rows
from braidflow._compiler.trace.recorder import Recorder, smallest_placement
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.layout.calls import TensorSpec, filled, flattened
from braidflow._tensor.layout.choice import is_partial_max_or_min
from braidflow._tensor.layout.layout import (
    B,
    Layout,
    P,
    Partial,
    Placement,
    Sbp,
    Split,
    moved,
    shifted,
)
from braidflow._tensor.layout.signatures import Kernel, Signature, base_name
from braidflow._tensor.relayout import boxed_spec, relayout

aten = torch.ops.aten


class Run(NamedTuple):
    """Consecutive micro-batches of one size."""

    first_row: int
    rows: int
    length: int


def count_levels(rows: Rows, job: Job) -> int:
    """Return how often the step has to go through its micro-batches."""
    checked = [value for op in job.ops if not op.outputs for value in op.inputs]
    levels = (rows.facts[value].whole_level for value in (*job.results, *checked))
    return max(1, *levels, *rows.host_levels.values())


def in_sweeps(rows: Rows, job: Job, shards: int) -> tuple[Job, tuple[int, ...]]:
    """Return the job in sweeps, and the number of micro-batches in each.

    `job` has the ops of `rows`. A micro-batch takes rows from each of `shards` equal parts.
    """
    return _SweepWriter(rows, job, _Demands(rows, job), shards).run()


class _Demands:
    """Decides when each op runs: as late as it can, and in every sweep that reads its results.

    Computing a value twice may round it in two ways. That matters where the backward of a maximum
    looks for the elements that equal it, so a value that exists whole is cut, not recomputed.
    """

    def __init__(self, rows: Rows, job: Job) -> None:
        self.levels = count_levels(rows, job)
        self.once: dict[Op, int] = {}
        """The ops that run on the whole batch, and before which level."""
        self.repeated: dict[tuple[Op, int], dict[Signature, None]] = defaultdict(dict)
        """The signatures with which an op runs in each micro-batch of a level."""
        self.whole = dict.fromkeys(job.results, self.levels)
        """The values that are needed whole, and before which level."""
        self._parts: dict[Value, dict[tuple[int, Sbp], None]] = defaultdict(dict)
        """The levels in which a micro-batch reads a value, and under which SBP."""
        self._rows, self._producers = rows, analysis.producers(job.ops)
        for op in reversed(job.ops):
            self._place(op)

    def _place(self, op: Op) -> None:
        """Decide when an op runs. All readers of its results have been placed."""
        own, facts = self._rows.signatures[op], [self._rows.facts[value] for value in op.outputs]
        for index, value in enumerate(op.outputs):
            self._place_parts(op, index, value)
        deadlines = [self.whole[value] for value in op.outputs if value in self.whole]
        if facts and facts[0].only_in_parts:
            for deadline in deadlines:
                self._repeat(op, deadline - 1, own)
                if deadline < self.levels and is_partial_max_or_min(own.outputs[0]):
                    self._need_whole(self._exact_source(op.inputs[0]), deadline)
        elif op in self._rows.host_levels:  # As early as it can, which keeps such calls in order.
            self.once[op] = self._rows.host_levels[op]
            for value in op.inputs:
                self._need_whole(value, self.once[op])
        elif deadlines or not op.outputs:
            deadline = self.once[op] = min(deadlines, default=self.levels)
            if _collects(op, own):
                self._parts[op.inputs[0]][deadline - 1, own.inputs[0]] = None
            else:
                for value in op.inputs:
                    self._need_whole(value, deadline)

    def _place_parts(self, op: Op, index: int, value: Value) -> None:
        """Serve the micro-batches that read one result: repeat the op, or cut the whole value."""
        fact, own = self._rows.facts[value], self._rows.signatures[op]
        is_drawn_whole = op.call is not None and op.call.is_random and not fact.only_in_parts
        ways: list[tuple[int, Sbp, Signature]] = []
        for level, sbp in self._parts[value]:
            sbp = B if sbp == P and fact.sbp != P else sbp
            way = None
            if sbp == own.outputs[index] and (sbp != B or fact.is_fixed or fact.only_in_parts):
                way = None if is_drawn_whole else own
            elif isinstance(sbp, Split) and not fact.only_in_parts:
                way = self._rows.signature_giving(op, index, sbp)
            if way is None:
                self._need_whole(value, level)
            else:
                ways.append((level, sbp, way))
        may_round = value.spec.dtype.is_floating_point and not fact.is_fixed
        for level, sbp, way in ways:
            if fact.only_in_parts:
                is_cut = self.whole.get(value, math.inf) <= level
            else:
                is_cut = may_round and value in self.whole
            if is_cut and isinstance(sbp, Split):
                self._need_whole(value, level)
            else:
                self._repeat(op, level, way)

    def _exact_source(self, value: Value) -> Value:
        """Return the earliest value from which this one follows without rounding."""
        while (op := self._producers.get(value)) is not None and op.call is not None:
            is_exact = only_rearranges(op) or base_name(op.call.op) in ("abs", "neg", "clone")
            if not is_exact or not self._rows.facts[op.inputs[0]].only_in_parts:
                break
            value = op.inputs[0]
        return value

    def _repeat(self, op: Op, level: int, signature: Signature) -> None:
        self.repeated[op, level][signature] = None
        for value, sbp in zip(op.inputs, signature.inputs, strict=True):
            self._parts[value][level, sbp] = None

    def _need_whole(self, value: Value, level: int) -> None:
        self.whole[value] = min(level, self.whole.get(value, level))


class _SweepWriter:
    """Writes the new job level by level: the ops that run once, and then the sweeps."""

    def __init__(self, rows: Rows, job: Job, demands: _Demands, shards: int) -> None:
        self._rows, self._job, self._demands, self._shards = rows, job, demands, shards
        self._runs, self._scope = _runs(rows.sizes), ROOT.child(job.name)
        self._recorder = Recorder.for_replay(job, keeps_batch_norm=False)
        self._wholes = {feed.value: feed.value for feed in job.feeds}
        """The new form of each value that exists for the whole batch."""
        self._parts: list[dict[tuple[Value, Sbp], Value]] = []
        """For each sweep, the micro-batch's form of a value under an SBP."""
        self._collected: dict[Value, list[Value]] = defaultdict(list)
        """Each sweep's sum or stack of a value's parts, until they are put together."""
        self._producers = analysis.producers(job.ops)
        draws = [op for (op, _), ways in demands.repeated.items() for _ in ways if op.has_effect]
        again = [op for op, count in Counter(draws).items() if count > 1]
        self._replayed = {op: number for number, op in enumerate(again)}
        """Random ops that several sweeps run, and that must draw the same each time."""

    def run(self) -> tuple[Job, tuple[int, ...]]:
        job, demands, recorder = self._job, self._demands, self._recorder
        with recorder, torch.no_grad(), torch_internals.no_autocast():
            for level in range(demands.levels + 1):
                for op in job.ops:
                    if demands.once.get(op) == level:
                        self._write_once(op)
                for run in self._runs if level < demands.levels else ():
                    self._parts.append({})
                    for op in job.ops:
                        for signature in demands.repeated.get((op, level), ()):
                            self._write_repeated(op, signature, level, run)
            results = {value: self._whole(value) for value in job.results}
        sweeps = tuple(run.length for run in self._runs) * demands.levels
        return job.rewritten(recorder.ops, results), sweeps

    def _before(self, origin: Origin, sweep: int) -> Origin:
        """Return the origin of an op that runs once, before a sweep or after the last."""
        if sweep == len(self._runs) * self._demands.levels:
            return replace(origin, phase="update", sweep=0, node=None, rows=None)
        return replace(origin, phase="prepare", sweep=sweep, node=None, rows=None)

    def _write_once(self, op: Op) -> None:
        origin, own = self._before(op.origin, len(self._parts)), self._rows.signatures[op]
        if not _collects(op, own):
            if isinstance(op.action, Gradient):
                op = replace(op, action=replace(op.action, is_total=True))
            operands = [self._whole(value) for value in op.inputs]
            results = _record_again(self._recorder, op, operands, origin)
        else:
            sweeps = self._parts[-len(self._runs) :]
            terms = [parts[op.inputs[0], own.inputs[0]] for parts in sweeps]
            if isinstance(op.action, Gradient):
                results = [replace(op.outputs[0])]
                self._recorder.ops.append(Op(op.action, tuple(terms), tuple(results), origin))
            else:
                first = len(self._parts) - len(self._runs)
                stacks = [
                    self._fold(op.inputs[0], t, first + n, False) for n, t in enumerate(terms)
                ]
                with self._recorder.at(origin):
                    results = [self._recorder.value(_cat(list(map(self._recorder.tensor, stacks))))]
        self._wholes.update(zip(op.outputs, results, strict=True))

    def _write_repeated(self, op: Op, signature: Signature, level: int, run: Run) -> None:
        sweep, origin = len(self._parts) - 1, replace(op.origin, sweep=len(self._parts) - 1)
        if not origin.is_repeated:
            origin = origin.during("forward")
        pairs = zip(op.inputs, signature.inputs, strict=True)
        operands = [self._part(value, sbp, origin, run) for value, sbp in pairs]
        split = signature.outputs[0]
        if op.has_effect and isinstance(split, Split):
            length, start = self._rows.count * split.inner, run.first_row * split.inner
            number = self._replayed.get(op) if origin.draw is None else origin.draw
            if number is not None:
                origin = replace(origin, draw=number, rows=(split.dim, split.outer, length, start))
        sbps = (*signature.inputs, *signature.outputs)
        if op.call is not None and any(isinstance(sbp, Split) for sbp in sbps):
            kernel = self._rows.kernel(op.call, signature, run.rows)
            results = _record_kernel(self._recorder, op, kernel, operands, origin)
        else:
            results = _record_again(self._recorder, op, operands, origin)
        is_own = signature == self._rows.signatures[op]
        for value, sbp, result in zip(op.outputs, signature.outputs, results, strict=True):
            if is_own or isinstance(sbp, Split):
                self._parts[-1][value, sbp] = result
            is_wanted = self._demands.whole.get(value) == level + 1
            if is_wanted and self._rows.facts[value].only_in_parts:
                self._collected[value].append(self._fold(value, result, sweep, sbp == P))

    def _fold(self, value: Value, part: Value, sweep: int, adds: bool) -> Value:
        """Add up, or else stack, a value's parts in the micro-batches of one sweep."""
        origin = replace(self._producers[value].origin, sweep=sweep, draw=None, rows=None)
        origin = origin if origin.is_repeated else origin.during("forward")
        count = self._runs[sweep % len(self._runs)].length
        result = replace(part, spec=accumulator(part)) if adds else stack_of(part, count)
        self._recorder.ops.append(Op(Accumulate() if adds else Join(), (part,), (result,), origin))
        return result

    def _whole(self, value: Value) -> Value:
        """Return a value for the whole batch, putting it together from its parts if need be."""
        if value not in self._wholes:
            recorder, sbp = self._recorder, self._rows.facts[value].sbp
            sweep = self._demands.whole[value] * len(self._runs)
            parts = [recorder.tensor(each) for each in self._collected.pop(value)]
            origin = self._before(self._producers[value].origin, sweep)
            with recorder.at(replace(origin, draw=None)):
                if isinstance(sbp, Split):
                    whole = self._joined(parts, sbp, value)
                elif sbp == P:
                    whole = sum(parts[1:], parts[0]).to(value.spec.dtype)
                elif isinstance(sbp, Partial):
                    whole = _cat(parts).amax(0) if sbp.reduction == "max" else _cat(parts).amin(0)
                elif sbp is EACH:
                    raise JobError(
                        self._producers[value].origin.with_line(
                            "with accumulation, batch norm's forward and backward passes cannot "
                            "have an optimizer's step between them: call the model again after it"
                        )
                    )
                else:
                    whole = parts[0][0]
            self._wholes[value] = recorder.value(whole)
        return self._wholes[value]

    def _joined(self, stacks: Sequence[Tensor], split: Split, value: Value) -> Tensor:
        """Undo `_cut`: put the sweeps' stacks of rows back in the batch's order."""
        shape, dim, blocks = value.spec.shape, split.dim, split.outer * self._shards
        before, after = shape[:dim], shape[dim + 1 :]
        runs = [
            stack.view(len(stack), *before, blocks, stack.shape[dim + 1] // blocks, *after)
            .movedim(0, dim + 1)
            .contiguous()
            .flatten(dim + 1, dim + 2)
            for stack in stacks
        ]
        whole = _cat(runs, dim + 1).view(shape)
        made = self._recorder.value(whole).layout
        if made is None or value.layout is None:
            return whole
        return relayout(whole, moved(value.layout.plain().reduced(), made.placement))

    def _part(self, value: Value, sbp: Sbp, origin: Origin, run: Run) -> Value:
        """Return the current micro-batch's form of a value under an SBP."""
        parts, recorder = self._parts[-1], self._recorder
        if (value, sbp) in parts:
            return parts[value, sbp]
        if isinstance(sbp, Split):
            parts[value, sbp] = self._cut(self._whole(value), sbp, origin, run)
        elif sbp == P:  # It must enter the sum once: in the first micro-batch.
            term = recorder.tensor(self._part(value, B, origin, run))
            with recorder.at(self._before(origin, origin.sweep)):
                is_first = torch.arange(run.length, device=term.device) + run.first_row == 0
            is_first = recorder.tensor(self._taken(recorder.value(is_first), origin))
            with recorder.at(origin):
                parts[value, sbp] = recorder.value(term.masked_fill(~is_first, 0))
        else:
            return self._whole(value)
        return parts[value, sbp]

    def _cut(self, whole: Value, split: Split, origin: Origin, run: Run) -> Value:
        """Return a micro-batch's rows of a whole value, which is restacked before the sweep."""
        shape, dim, blocks = whole.spec.shape, split.dim, split.outer * self._shards
        before, after, size = shape[:dim], shape[dim + 1 :], run.rows * split.inner // self._shards
        # An input belongs to no stage, and each stage that reads it cuts it for itself.
        origin = Origin(self._scope, origin.source, sweep=origin.sweep)
        with self._recorder.at(self._before(origin, origin.sweep)):
            x: Tensor = self._recorder.tensor(whole)
            x = x.reshape(*before, blocks, shape[dim] // blocks, *after)
            if len(self._runs) > 1:
                x = x.narrow(dim + 1, run.first_row * split.inner, run.length * size)
            x = x.unflatten(dim + 1, (run.length, size)).movedim(dim + 1, 0).contiguous()
            x = x.view(run.length, *before, blocks * size, *after)
            if whole.layout is not None:
                x = relayout(x, shifted(_plain_along(whole.layout, dim).reduced(), 1))
        return self._taken(self._recorder.value(x), origin)

    def _taken(self, stack: Value, origin: Origin) -> Value:
        """Return the current micro-batch's entry of a stack."""
        spec = TensorSpec.dense(stack.spec.shape[1:], stack.spec.dtype, stack.spec.device)
        part = Value(spec, stack.layout and shifted(stack.layout, -1), stack.uniform)
        self._recorder.ops.append(Op(Cut(), (stack,), (part,), origin))
        return part


def _record_again(
    recorder: Recorder, op: Op, operands: Sequence[Value], origin: Origin
) -> Sequence[Value]:
    """Record an op on other operands, which may have fewer rows or other strides."""
    call, specs = op.call, tuple(value.spec for value in operands)
    differs = call is not None and (call.op in DECOMPOSITIONS or specs != call.inputs)
    # `as_strided` stays as recorded, and lowering lays its operand out in memory to suit.
    if call is not None and differs and call.op is not aten.as_strided.default:
        kernel = Kernel(call.op, call.args, call.kwargs)
        return _record_kernel(recorder, op, kernel, operands, origin)
    results = tuple(replace(value) for value in op.outputs)
    if isinstance(op.action, ToLayout):
        results = (_converted(op, operands[0]),)
    recorder.ops.append(Op(op.action, tuple(operands), results, origin))
    return results


def _record_kernel(
    recorder: Recorder, op: Op, kernel: Kernel, operands: Sequence[Value], origin: Origin
) -> Sequence[Value]:
    """Record a kernel in the place of an op, on the op's placement if an operand is there."""
    function, args, kwargs = kernel
    assert isinstance(function, torch_internals.OpOverload)
    tensors = [recorder.tensor(value) for value in operands]
    own = next((value.layout.placement for value in op.outputs if value.layout), None)

    def choose_placement(placements: list[Placement]) -> Placement:
        return own if own is not None and own in placements else smallest_placement(placements)

    recorder.choose_placement = choose_placement
    with recorder.at(origin):
        result = recorder.record(function, filled(args, tensors), filled(kwargs, tensors))
    recorder.choose_placement = smallest_placement
    return [recorder.value(tensor) for tensor in flattened(result)]


def _converted(op: Op, operand: Value) -> Value:
    """Return the result of a conversion, for another operand."""
    before, after = op.inputs[0].layout, op.outputs[0].layout
    assert after is not None
    moves = before is not None and before.placement != after.placement
    if before and operand.layout and moves and moved(before, after.placement).plain() is after:
        after = moved(operand.layout, after.placement)  # Only the placement was asked for.
    if operand.spec.shape != op.inputs[0].spec.shape:
        after = after.plain()
    return Value(boxed_spec(operand.spec, after), after)


def _collects(op: Op, signature: Signature) -> bool:
    """Tell whether an op runs once, on what every micro-batch has made."""
    return isinstance(op.action, (Join, Gradient)) and signature.inputs != (B,)


def _plain_along(layout: Layout, dim: int) -> Layout:
    """Return the layout with its splits of `dim` as plain contiguous ones."""
    sbps = (Split(dim) if isinstance(s, Split) and s.dim == dim else s for s in layout.sbp)
    return Layout(layout.placement, sbps)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _runs(sizes: Sequence[int]) -> list[Run]:
    runs, first = [], 0
    for size, equal in itertools.groupby(sizes):
        runs.append(Run(first, size, len(list(equal))))
        first += size * runs[-1].length
    return runs
