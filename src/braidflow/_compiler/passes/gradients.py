"""The passes between backward and the end of a step: complete the gradients, and apply them.

Backward leaves terms of each gradient: one for each micro-batch, and often for each rank or stage.
A `Gradient` op stands for their sum until `collect_gradients` writes it out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._compiler.ir import analysis
from braidflow._compiler.ir.analysis import OPTIMIZER, from_whole_gradients, only_rearranges
from braidflow._compiler.ir.job import (
    Accumulate,
    Cut,
    Gradient,
    Job,
    Join,
    Op,
    Origin,
    ToLayout,
    Update,
    Value,
    op_type,
)
from braidflow._compiler.ir.options import Options
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.clipping import beside, clip_coefficient, sum_over_placements
from braidflow._tensor.layout.calls import TensorSpec, flattened
from braidflow._tensor.layout.layout import B, Layout, P, Placement, moved
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION, reduced_axes
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.relayout import boxed_spec, relayout

aten = torch.ops.aten

UPDATE = Origin(OPTIMIZER, phase="update")
"""The origin of the ops that run once, at the end of a step."""


def widen_sums(job: Job, options: Options) -> Job:
    """Take backward's half-precision sums over split rows in float32, as recording does forward's.

    A sum that is only a term of a weight's gradient stays in float32, and joins the step's one
    reduction. Any other is reduced and rounded where it stands.
    """
    sums = {op for op in job.ops if _is_half_sum(op)}
    terms = _gradient_terms(job) if sums else set()
    accumulated = terms if options.micro_batches > 1 else set()
    sums = {op for op in sums if _crosses_ranks(op) or op.outputs[0] in accumulated}
    if not sums:
        return job
    recorder, renamed, wide = Recorder.for_replay(job), dict[Value, Value](), set[Value]()
    with recorder, torch.no_grad(), torch_internals.no_autocast():
        for recorded in job.ops:
            op, call = recorded.reading(renamed), recorded.call
            if call is None or (recorded not in sums and wide.isdisjoint(recorded.inputs)):
                recorder.ops.append(op)
                continue
            if recorded in sums:
                call = replace(call, kwargs={**call.kwargs, "dtype": torch.float32})
            with recorder.at(op.origin):
                (result,) = flattened(recorder.replay(call, list(map(recorder.tensor, op.inputs))))
                if (old := op.outputs[0]) not in terms:
                    result = result.to(old.spec.dtype)
            renamed[old] = recorder.value(result)
            if result.dtype != old.spec.dtype:
                wide.add(old)
    return job.rewritten(recorder.ops, renamed)


def _is_half_sum(op: Op) -> bool:
    if op.call is None or base_name(op.call.op) != "sum" or op.origin.phase != "backward":
        return False
    return op.inputs[0].spec.dtype == op.outputs[0].spec.dtype in HALF_PRECISION


def _crosses_ranks(op: Op) -> bool:
    (x,), call = op.inputs, op.call
    assert call is not None
    axes = reduced_axes(x.spec.ndim, call.get("dim"))
    return x.layout is not None and not x.layout.split_dims.isdisjoint(axes)


def _gradient_terms(job: Job) -> set[Value]:
    """Return the values that are only reshaped, cast and added on their way to a gradient."""

    def passed_on(op: Op) -> Sequence[Value]:
        adds = op.call is not None and base_name(op.call.op) in ("add", "clone")
        return op.inputs if len(op.outputs) == 1 and (adds or only_rearranges(op)) else ()

    gradients = [value for op in job.ops if _is_gradient(op) for value in op.inputs]
    terms = analysis.trace_back(job.ops, [*job.gradients.values(), *gradients], passed_on)
    read_otherwise = [*job.outputs, *job.writes.values()]
    for op in job.ops:
        if not _is_gradient(op) and not (passed_on(op) and op.outputs[0] in terms):
            read_otherwise += op.inputs
    return terms - analysis.trace_back(job.ops, read_otherwise, passed_on)


def with_gradient_ops(job: Job, is_total: bool = False) -> Job:
    """Append a `Gradient` op for each gradient that the program has not read itself."""
    whole, names = from_whole_gradients(job), {feed.value: feed.name for feed in job.feeds}
    added = {
        variable: Op(
            Gradient(names[variable], is_total=is_total), (term,), (replace(term),), UPDATE
        )
        for variable, term in job.gradients.items()
        if term not in whole
    }
    gradients = {**job.gradients, **{variable: op.outputs[0] for variable, op in added.items()}}
    return replace(job, ops=(*job.ops, *added.values()), gradients=gradients)


def without_plain_gradient_ops(job: Job) -> Job:
    """Drop each `Gradient` op that only sums one sweep, as the layout search expects."""
    read = {*job.outputs, *job.writes.values(), *(value for op in job.ops for value in op.inputs)}
    whole = from_whole_gradients(job)
    terms = {
        op.outputs[0]: op.inputs[0]
        for op in job.ops
        if isinstance(op.action, Gradient) and not op.action.is_total and len(op.inputs) == 1
        if op.outputs[0] not in read and op.inputs[0] not in whole
    }
    return job.rewritten((op for op in job.ops if terms.keys().isdisjoint(op.outputs)), terms)


def place_gradient_code(job: Job, options: Options) -> Job:
    """Move what `build` does with the gradients, such as clipping, to the end of the step."""
    if options.sweeps or not (whole := from_whole_gradients(job)):
        return job
    if options.micro_batches == 1:  # Another backward pass may follow, and keeps its stages.
        terms = [op.inputs[0] for op in job.ops if _is_gradient(op)]
        staged, parts = analysis.ancestors(job.ops, terms), set[Value]()
    else:
        cuts = [op.outputs[0] for op in job.ops if isinstance(op.action, Cut)]
        staged, parts = set(), analysis.descendants(job.ops, cuts) - whole
        parts |= {op.inputs[0] for op in job.ops if _is_gradient(op)}
    recorder, renamed = Recorder(job.name), dict[Value, Value]()
    with recorder, torch_internals.no_autocast():
        for recorded in job.ops:
            op = recorded.reading(renamed)
            if recorded in staged or whole.isdisjoint(recorded.inputs):
                recorder.ops.append(op)
            elif not parts.isdisjoint(recorded.inputs):
                problem = (
                    f"{op_type(op)} mixes the step's gradients with one micro-batch's values, "
                    "which only set_gradient_accumulation_steps(..., exact=True) can do"
                )
                raise GraphSetupError(op.origin.with_line(problem))
            elif isinstance(op.action, Join):
                with recorder.at(op.origin.during("update")):
                    same = torch.stack([recorder.tensor(op.inputs[0])] * options.micro_batches)
                renamed[op.outputs[0]] = recorder.value(same)
            else:
                recorder.ops.append(replace(op, origin=op.origin.during("update")))
    return job.rewritten(recorder.ops, renamed)


def collect_gradients(job: Job, options: Options) -> Job:
    """Replace each `Gradient` op by the ops that accumulate, reduce and unscale it.

    If steps with an overflow are skipped, a new last output says whether all gradients are finite.
    """
    return _Collector(with_gradient_ops(job), options).run()


class _Collector:
    """Writes out `Gradient` ops. Ranks reduce once a step, but ZeRO 2 and 3 each micro-batch."""

    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._options = job, options
        self._named = {feed.name: feed.value for feed in job.feeds}
        self._layouts = {feed.value: feed.updated.layout for feed in job.feeds}
        self._gathered = {op.inputs[0] for op in job.ops if isinstance(op.action, ToLayout)}
        self._producers = analysis.producers(job.ops)
        self._early: list[Op] = []
        """Ops that go right after the backward op whose result they read."""
        self._recorder = Recorder(job.name, moves_operands=True)
        self._renamed: dict[Value, Value] = {}

    def run(self) -> Job:
        job, options, recorder = self._job, self._options, self._recorder
        trained = {name for group in options.groups for name in group.variables}
        handed_out = {name for g in options.groups if g.algorithm is None for name in g.variables}
        left = handed_out if options.leaves_partial_sums else set()
        read = {*job.outputs, *(value for op in job.ops for value in op.inputs)}
        checked, final = [], set()
        with recorder, torch_internals.no_autocast():
            for op in job.ops:
                if not isinstance(op.action, Gradient):
                    recorder.ops.append(op.reading(self._renamed))
                    continue
                origin = replace(op.origin, scope=OPTIMIZER)
                with recorder.at(origin):
                    is_left = op.action.variable in left and op.outputs[0] not in read
                    whole = self._summed(op.action, op.inputs, origin, is_left)
                    if op.action.variable in trained:
                        checked.append(whole)
                    if options.loss_scale is not None:
                        scale = recorder.tensor(self._named[options.loss_scale])
                        whole = whole / scale.to(whole.device)
                self._renamed[op.outputs[0]] = recorder.value(whole)
                final.add((self._named[op.action.variable], recorder.value(whole)))
            flags = []
            if options.finite_output is not None:
                flags = [self._renamed.get(flag := job.outputs[options.finite_output], flag)]
            elif options.skips_overflow:
                with recorder.at(UPDATE):
                    flags = [recorder.value(all_finite(checked))]
        job = job.rewritten(analysis.inserted_early(recorder.ops, self._early), self._renamed)
        ops = list(job.ops)
        gradients = {
            variable: value
            if (variable, value) in final
            else _converted(value, self._layouts[variable], UPDATE, ops)
            for variable, value in job.gradients.items()
        }
        return replace(job, ops=tuple(ops), outputs=(*job.outputs, *flags), gradients=gradients)

    def _summed(
        self, action: Gradient, terms: Sequence[Value], end: Origin, may_be_partial: bool
    ) -> Tensor:
        """Add up a gradient's terms, in its variable's layout and dtype."""
        options, variable = self._options, self._named[action.variable]
        count, layout = 1 if action.is_total else options.micro_batches, self._layouts[variable]
        shards_first = options.zero and options.zero.stage > 1 and variable in self._gathered
        totals: dict[tuple[int, Placement | None], Value] = {}
        for sweep_term in terms:
            for index, made in enumerate(_terms_by_stage(sweep_term, self._producers)):
                term = self._renamed.get(made, made)
                origin = self._producers[made].origin if made in self._producers else end
                if layout and layout.split_dims and (count == 1 or shards_first):
                    term = _converted(term, moved(layout, origin.placement), origin, self._early)
                key = index, origin.placement
                if count > 1 and origin is not end:
                    total = replace(term, spec=accumulator(term))
                    inputs = (term, totals[key]) if key in totals else (term,)
                    weight = 1 if options.sweeps else 1 / count
                    self._early.append(Op(Accumulate(weight), inputs, (total,), origin))
                    term = total
                totals[key] = term
        recorder, (first, *others) = self._recorder, totals.values()
        if may_be_partial and layout and not others and first.spec.dtype == variable.spec.dtype:
            layout = _with_sums_of(first.layout, layout)
        converted = [_converted(total, layout, end, recorder.ops) for total in totals.values()]
        parts: list[Tensor] = [recorder.tensor(value) for value in converted]
        return sum(parts[1:], parts[0]).to(variable.spec.dtype)


def _with_sums_of(term: Layout | None, layout: Layout) -> Layout:
    """Return a variable's layout, but partial where it is broadcast and its term is partial."""
    if term is None or term.placement != layout.placement:
        return layout
    pairs = enumerate(zip(term.sbp, layout.sbp, strict=True))
    return layout.changed({axis: P for axis, pair in pairs if pair == (P, B)})


def _is_gradient(op: Op) -> bool:
    return isinstance(op.action, Gradient)


def all_finite(grads: Sequence[Tensor]) -> Tensor:
    """Tell every rank whether all gradients are finite, so that all keep one count and scale."""
    sums = [grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in grads]
    everyone = Placement.all(grads[0].device.type)
    return sum_over_placements(sums, everyone).isfinite()


def _terms_by_stage(gradient: Value, producers: dict[Value, Op]) -> list[Value]:
    """Split a tied weight's gradient by stage, so that each accumulates its own until the end."""

    def addends(value: Value) -> Sequence[Value]:
        if (op := producers.get(value)) is None or op.call is None:
            return ()
        is_sum = op.call.op is aten.add.Tensor and op.call["alpha"] == 1 and len(op.inputs) == 2
        if not (is_sum or op.call.op in (aten.clone.default, aten.copy.default)):
            return ()
        operands, own = op.inputs if is_sum else op.inputs[-1:], value.spec
        are_alike = all((v.spec.shape, v.spec.dtype) == (own.shape, own.dtype) for v in operands)
        return operands if are_alike else ()

    def split(value: Value, parts: list[list[Value]]) -> list[Value]:
        terms = [term for part in parts for term in part]
        placements = {producers[term].origin.placement for term in terms if term in producers}
        return terms if len(placements) > 1 else [value]

    return analysis.fold_back(gradient, addends, split)


def _converted(value: Value, layout: Layout | None, origin: Origin, ops: list[Op]) -> Value:
    """Append a conversion to `ops`, unless the layout is None, and return its result."""
    if layout is None:
        return value
    ops.append(Op(ToLayout(), (value,), (Value(boxed_spec(value.spec, layout), layout),), origin))
    return ops[-1].outputs[0]


def accumulator(term: Value) -> TensorSpec:
    """Describe the total of such terms. Half precision stops counting at 256 or 2048."""
    dtype = term.spec.dtype
    dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return term.spec.resized(term.spec.shape)._replace(dtype=dtype)


def add_updates(job: Job, options: Options) -> Job:
    """Append what follows the gradients: clip each parameter group, and update it."""
    recorder, named = Recorder(job.name), {feed.name: feed.value for feed in job.feeds}
    updated, handed_out = {feed.value: feed.updated for feed in job.feeds}, list[Value]()
    with recorder, recorder.at(UPDATE), torch_internals.no_autocast():
        gradients = {v: recorder.tensor(gradient) for v, gradient in job.gradients.items()}
        groups = [[named[name] for name in group.variables] for group in options.groups]
        guard = [recorder.tensor(job.outputs[-1])] if options.skips_overflow else []
        for number, (group, variables) in enumerate(zip(options.groups, groups, strict=True)):
            grads: list[Tensor] = [gradients[variable] for variable in variables]
            if group.clipping is not None:
                _, factor = clip_coefficient(grads, *group.clipping)
                grads = [grad * beside(factor, grad) for grad in grads]
            if group.algorithm is not None or not options.leaves_partial_sums:
                grads = list(map(_in_layout_of, grads, map(updated.__getitem__, variables)))
            if group.algorithm is None:
                handed_out += [recorder.value(grad) for grad in grads]
            else:
                update = Update(group.algorithm, number, guarded=bool(guard))
                recorder.append(update, [*map(recorder.tensor, variables), *grads, *guard], [])
    outputs = (*job.outputs, *handed_out)
    return replace(job, ops=(*job.ops, *recorder.ops), outputs=outputs, gradients={})


def _in_layout_of(grad: Tensor, variable: Value) -> Tensor:
    return grad if variable.layout is None else relayout(grad, variable.layout)
