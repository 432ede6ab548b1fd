"""Boxing: fix the layout of every value, and insert the conversions between layouts.

Each ATen call on global tensors becomes a `Sharded` op, with the signature that is cheapest to
reach from its operands' layouts. A `ToLayout` op converts each operand that is not yet in it.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from braidflow._base.errors import LayoutError
from braidflow._base.sizes import estimate
from braidflow._compiler.ir.analysis import (
    adopted_values,
    data_axes,
    gradient_layouts,
    only_rearranges,
    producers,
)
from braidflow._compiler.ir.job import (
    Accumulate,
    Cut,
    FromLocal,
    Job,
    Join,
    Op,
    Origin,
    Planned,
    Sharded,
    ToLayout,
    ToLocal,
    Value,
)
from braidflow._compiler.ir.options import Options
from braidflow._compiler.ir.scope import ROOT
from braidflow._compiler.passes.context import context_axis, sequence_signatures
from braidflow._compiler.passes.normalize import decomposed
from braidflow._compiler.trace.picks import Picks
from braidflow._compiler.trace.recorder import infer_values, operand_layouts
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.choice import Choice, choose
from braidflow._tensor.layout.layout import (
    B,
    Layout,
    P,
    Placement,
    Sbp,
    SequenceSplit,
    Split,
    broadcast_on,
    moved,
    shifted,
)
from braidflow._tensor.layout.signatures import Signature
from braidflow._tensor.relayout import boxed_spec

_ADD, _CAST = torch.ops.aten.add.Tensor, torch.ops.aten._to_copy.default


def insert_boxing(job: Job, options: Options) -> Job:
    """Box every op, and then convert the outputs and the writes to the layouts they need."""
    picks = Picks.of(job)
    while True:
        boxed = _boxed(job, _Boxer(job, options, picks), options)
        if picks.are_proved(boxed.ops, boxed.results):
            return boxed


def _boxed(job: Job, boxer: _Boxer, options: Options) -> Job:
    for op in job.ops:
        boxer.add(op)
    end = Origin(ROOT.child("outputs"), phase="update")
    explicit = {op.outputs[0] for op in job.ops if isinstance(op.action, (ToLayout, FromLocal))}
    outputs = []
    for recorded in job.outputs:
        value = boxer.final(recorded)
        if value.layout is not None and recorded.layout is not None and recorded in explicit:
            value = boxer.converted(value, moved(recorded.layout, value.layout.placement), end)
        elif value.layout is not None and value.spec.shape in ((), (options.micro_batches,)):
            # A reduced loss can be read by one rank alone, and costs nothing in a gradient bucket.
            value = boxer.converted(value, value.layout.reduced(), end)
        elif value.layout and any(isinstance(sbp, SequenceSplit) for sbp in value.layout.sbp):
            value = boxer.converted(value, value.layout.plain(), end)
        outputs.append(value)
    repeated = producers(op for op in job.ops if op.is_per_micro_batch)
    writes = {}
    for target, recorded in job.writes.items():
        value = boxer.final(recorded)
        if target.layout is None and value.layout is not None:
            name = next(feed.name for feed in job.feeds if feed.value is target)
            raise LayoutError(f"{name} is a local tensor, and cannot take a global one's values")
        origin = repeated[recorded].origin if recorded in repeated else end
        writes[target] = boxer.converted(value, target.layout, origin) if target.layout else value
    ops = _with_shared_draws(boxer.ops)
    return replace(job, ops=tuple(ops), outputs=tuple(outputs), writes=writes)


class _Boxer:
    """Takes the ops in order, and appends each to `ops` with the conversions that it needs."""

    def __init__(self, job: Job, options: Options, picks: Picks) -> None:
        self.ops: list[Op] = []
        self._picks = picks
        self._sequence_axis = options.sequence_axis
        self._data_axes = functools.cache(functools.partial(data_axes, job))
        self._context, self._along_context = options.context, sequence_signatures(job, options)
        self._final: dict[Value, Value] = {}
        """Maps each recorded value to the one with its final layout."""
        self._converted: dict[tuple[Value, Layout], Value] = {}
        self._cheaper: dict[Value, Value] = {}
        """Maps a value to a reduced or gathered form that exists already, for later ops to use."""
        self._weights = {feed.value for feed in job.feeds if feed.kind == "variable"}
        """The variables, with their views, casts and conversions."""
        self._gradient_layouts = gradient_layouts(job)
        self._readers = Counter(value for op in job.ops for value in set(op.inputs))
        sums = [op for op in job.ops if op.call is not None and op.call.op is _ADD]
        self._addends = {value for op in sums for value in op.inputs if self._readers[value] == 1}
        """The values that only one addition reads."""
        self._read_by_several: set[Value] = set()
        self._prepared: set[Value] = set()
        """The values that are computed once, before a sweep."""
        self._views: dict[Value, Op] = {}
        """The op behind each activation that is a view of all of another."""
        self._unchanging = {feed.value for feed in job.feeds} - set(job.writes)

    def final(self, value: Value) -> Value:
        return self._final.get(value, value)

    def converted(self, value: Value, layout: Layout, origin: Origin, shared: bool = True) -> Value:
        """Return the value in a layout. If `shared`, one conversion serves all its readers."""
        if value.layout is layout or (value.uniform and layout is broadcast_on(layout.placement)):
            return value
        if (result := self._converted.get((value, layout))) is None or not shared:
            result = Value(boxed_spec(value.spec, layout), layout)
            if value in self._prepared and value not in self._weights and origin.is_repeated:
                origin = origin.during("prepare")  # Such as the batch's count of labels.
                self._prepared.add(result)
            self.ops.append(Op(ToLayout(), (value,), (result,), origin))
            if shared:
                self._converted[value, layout] = result
            if value in self._weights:
                self._weights.add(result)
        return result

    def add(self, recorded: Op) -> None:
        op = recorded.reading(self._final)
        outputs = op.outputs
        match op.action:
            case Call() as call:
                outputs = self._add_call(op, call)
            case Planned(call=call) if self._picks.concern(op):
                outputs = self._add_call(replace(op, action=call), call)
            case Planned() as planned:
                outputs = self._add_planned(op, planned)
            case ToLayout(keeps_sbp=True):
                outputs = (self._on_placement(op.inputs[0], op.origin.placement, op.origin),)
            case ToLayout():
                outputs = (self._add_conversion(op),)
            case ToLocal(layout=layout):
                piece = self.converted(op.inputs[0], layout, op.origin)
                self.ops.append(replace(op, inputs=(piece,)))
            case FromLocal() if op.inputs[0].layout is not None:
                raise LayoutError("to_global: a write through a view made this tensor global")
            case Cut() | Join() | Accumulate():
                value = self._cheaper.get(op.inputs[0], op.inputs[0])
                axes = op.outputs[0].spec.ndim - value.spec.ndim
                along = value.layout and shifted(value.layout, axes)
                outputs = (Value(op.outputs[0].spec, along, value.uniform),)
                before = op.origin.during("prepare")
                start = [self.converted(v, along, before) if along else v for v in op.inputs[1:]]
                self.ops.append(replace(op, inputs=(value, *start), outputs=outputs))
            case _:
                self.ops.append(op)
        for old, new in zip(recorded.outputs, outputs, strict=True):
            self._final[old] = new
            if op.origin.phase == "prepare":
                self._prepared.add(new)
            if self._readers[old] > 1:
                self._read_by_several.add(new)

    def _add_conversion(self, op: Op) -> Value:
        """Add a `ToLayout` op that the program or an earlier pass asked for."""
        (value,), (result,) = op.inputs, op.outputs
        assert result.layout is not None
        layout, is_weight = moved(result.layout, op.origin.placement), value in self._weights
        if is_weight:
            value = self._on_placement(value, layout.placement, op.origin)
        if value.layout is None or value.spec != result.spec:
            self.ops.append(replace(op, inputs=(value,), outputs=(replace(result, layout=layout),)))
            return self.ops[-1].outputs[0]
        # A weight's conversion is not shared: ZeRO gathers it again in order not to keep it.
        return self.converted(self._cheaper.get(value, value), layout, op.origin, not is_weight)

    def _add_call(self, op: Op, call: Call) -> tuple[Value, ...]:
        """Choose a call's layouts. It runs in its stage, or else where its largest operand is."""
        largest_first = sorted(op.inputs, key=lambda value: -estimate(value.spec.numel))
        placements = (value.layout.placement for value in largest_first if value.layout)
        signature = self._along_context.get(op.outputs[0]) if op.outputs else None
        mesh = self._context.placement if self._context and signature else None
        if (placement := next(placements, mesh)) is None:
            self.ops.append(replace(op, outputs=infer_values(call, op.inputs)))
            return self.ops[-1].outputs
        placement = op.origin.placement or placement
        operands = [self._on_placement(value, placement, op.origin) for value in op.inputs]
        operands = [self._cheaper.get(value, value) for value in operands]
        passes_sums = all(value.layout and value.layout.partial_axes for value in operands)
        passes_sums = passes_sums and call.op is not _CAST
        is_inner_sum = call.op is _ADD and op.outputs[0] in self._addends
        reduces = self._sequence_axis is not None and not (passes_sums or is_inner_sum)
        # A partial sum that went on to several ops would be reduced once for each, so do it now.
        operands = [
            self._reduced(value, op.origin) if reduces or value in self._read_by_several else value
            for value in operands
        ]
        axis = context_axis(self._context, placement)
        fixed = None if signature is None or axis is None else (placement, axis, signature)
        has_picks = self._picks.concern(op)
        if fixed and call.op in DECOMPOSITIONS and not has_picks:
            # Whether it decomposes depends on the layouts.
            operands = self._along(operands, *fixed, op.origin)
        if (parts := decomposed(call, operands, op.origin)) is not None:
            for part in parts.ops:
                self.add(part)
            return tuple(map(self.final, parts.outputs))
        if has_picks and (own := self._picks.choose(op, [v.layout for v in operands], placement)):
            taken = (self._for_picks(v, a, op) for v, a in zip(operands, own.inputs, strict=True))
            return self._add_sharded(op, call, own, tuple(taken))
        if is_inner_sum and self._sequence_axis is not None:
            operands = self._as_terms(operands, op.origin)
        choice = self._choose(call, operands, op, fixed)
        inputs = tuple(
            self._operand(v, a, op.origin) for v, a in zip(operands, choice.inputs, strict=True)
        )
        return self._add_sharded(op, call, choice, inputs)

    def _for_picks(self, value: Value, layout: Layout, op: Op) -> Value:
        if not layout.picked or value.layout is layout:
            # A split expert's weights are gathered for each use, so that no rank keeps them all.
            return self.converted(value, layout, op.origin, shared=value not in self._weights)
        whole = self.converted(value, broadcast_on(layout.placement), op.origin)
        self.ops.append(self._picks.from_constant(whole, layout, op.origin))
        return self.ops[-1].outputs[0]

    def _along(
        self,
        operands: list[Value],
        placement: Placement,
        axis: int,
        signature: Signature,
        origin: Origin,
    ) -> list[Value]:
        """Give the operands a signature's SBPs along one mesh axis."""
        whole = broadcast_on(placement)
        return [
            self._operand(value, (value.layout or whole).changed({axis: sbp}), origin)
            for value, sbp in zip(operands, signature.inputs, strict=True)
        ]

    def _add_planned(self, op: Op, planned: Planned) -> tuple[Value, ...]:
        """Add a call in the layouts that the search chose, if they are still legal."""
        placements = [value.layout.placement for value in op.inputs if value.layout]
        if not placements:
            return self._add_call(replace(op, action=planned.call), planned.call)
        placement, asked = op.origin.placement or placements[0], planned.choice
        layouts = [moved(layout, placement) for layout in (*asked.inputs, *asked.produced)]
        pins = {(i, axis, s) for i, each in enumerate(layouts) for axis, s in enumerate(each.sbp)}
        wanted = tuple(layouts[: len(op.inputs)])
        inputs = tuple(self._on_placement(value, placement, op.origin) for value in op.inputs)
        if (axis := context_axis(self._context, placement)) is not None:  # It is not the search's.
            own = (value.layout.sbp[axis] if value.layout else B for value in inputs)
            wanted = tuple(a.changed({axis: sbp}) for a, sbp in zip(wanted, own, strict=True))
        inputs = tuple(self.converted(v, a, op.origin) for v, a in zip(inputs, wanted, strict=True))
        choice = choose(planned.call, wanted, frozenset(pins))
        if axis is not None or choice.inputs != wanted:
            return self._add_call(replace(op, action=planned.call, inputs=inputs), planned.call)
        return self._add_sharded(op, planned.call, choice, inputs)

    def _add_sharded(
        self, op: Op, call: Call, choice: Choice, inputs: tuple[Value, ...]
    ) -> tuple[Value, ...]:
        produced = tuple(map(Value, call.outputs, choice.produced))
        self.ops.append(Op(Sharded(call, choice), inputs, produced, op.origin))
        if only_rearranges(op) and inputs[0] in self._weights:
            self._weights.update(produced)
        elif only_rearranges(op) and [v.spec.nbytes for v in produced] == [inputs[0].spec.nbytes]:
            self._views[produced[0]] = replace(op, inputs=inputs)
        return tuple(
            self.converted(value, layout, op.origin)
            for value, layout in zip(produced, choice.outputs, strict=True)
        )

    def _choose(
        self,
        call: Call,
        operands: list[Value],
        op: Op,
        fixed: tuple[Placement, int, Signature] | None,
    ) -> Choice:
        """Pick a signature. A tensor-parallel weight and its gradient keep their split."""
        layouts = operand_layouts(call, operands)
        if layouts is None:  # An op on local tensors, of which each rank computes only its part.
            assert fixed is not None
            return choose(call, (broadcast_on(fixed[0]),) * len(operands), fixed=fixed)
        placement = layouts[0].placement
        kept = [value.layout if value in self._weights else None for value in operands]
        kept += [self._gradient_layouts.get(value) for value in op.outputs]
        pinned = self._partial_pins(op, layouts) | frozenset(
            (index, axis, sbp)
            for index, layout in enumerate(kept)
            if layout is not None
            for axis, sbp in enumerate(moved(layout, placement).sbp)
            if isinstance(sbp, Split) and axis not in self._data_axes(placement)
        )
        return choose(call, layouts, pinned, fixed)

    def _partial_pins(self, op: Op, layouts: Sequence[Layout]) -> frozenset[tuple[int, int, Sbp]]:
        """Keep a gradient partial through casts and sums, to be reduced once, in float32."""
        assert op.call is not None
        if op.origin.phase != "backward" or op.call.op not in (_CAST, _ADD):
            return frozenset()
        data = self._data_axes(layouts[0].placement)
        wanted = self._gradient_layouts.get(op.outputs[0])
        axes = data if wanted or op.call.op is _CAST else set()
        if wanted is not None:
            whole = moved(wanted, layouts[0].placement).sbp
            axes = axes | {axis for axis, sbp in enumerate(whole) if sbp == B}
        partial = {axis for layout in layouts for axis in layout.partial_axes}
        return frozenset((len(layouts), axis, P) for axis in partial & axes)

    def _operand(self, value: Value, layout: Layout, origin: Origin) -> Value:
        """Convert an operand for a call, and remember the result if later calls can use it."""
        if value.layout is None or value.layout is layout:
            return self.converted(value, layout, origin)
        old, new = value.layout.sbp, layout.sbp
        changed = [axis for axis in range(len(old)) if old[axis] != new[axis]]
        along = context_axis(self._context, layout.placement)
        if along in changed and isinstance(old[along], Split) and new[along] == B:
            # Backward gathers a sequence again, as keys are, so that no rank keeps the whole.
            return self.converted(value, layout, origin, shared=origin.phase != "backward")
        if along in changed and isinstance(old[along], Split) and _is_table_of_ids(value):
            # Which of them change ranks would depend on the length, and so would the plan.
            value = self.converted(value, value.layout.changed({along: B}), origin)
            return self.converted(value, layout, origin)
        gathers = self._sequence_axis is not None and all(new[axis] == B for axis in changed)
        source = value
        if gathers and (view := self._views.get(value)) and (base := view.inputs[0]).layout:
            # Gather the view's base instead, once for all of its views.
            whole = self._operand(base, base.layout.changed(dict.fromkeys(changed, B)), origin)
            assert view.call is not None
            (source,) = self._add_call(replace(view, inputs=(whole,), origin=origin), view.call)
        result = self.converted(source, layout, origin)
        if gathers or all(old[axis] == P for axis in changed):
            self._cheaper[value] = result
        return result

    def _on_placement(self, value: Value, placement: Placement | None, origin: Origin) -> Value:
        """Return a value on a placement. If it has to move, its partial sums are reduced first."""
        if value.layout is None or placement is None or value.layout.placement == placement:
            return value
        value = self._cheaper.get(value, value)
        assert value.layout is not None
        once = origin.during("prepare") if value in self._unchanging else origin
        return self.converted(value, moved(value.layout.reduced(), placement), once)

    def _as_terms(self, operands: list[Value], origin: Origin) -> list[Value]:
        """Make a split addend partial, so that a chain of sums is reduced once, at its end."""
        partial = next((v.layout for v in operands if v.layout and v.layout.partial_axes), None)
        if partial is None or len({value.spec.shape for value in operands}) > 1:
            return operands
        return [self.converted(value, partial, origin) for value in operands]

    def _reduced(self, value: Value, origin: Origin) -> Value:
        """Reduce an activation along the tensor-parallel axes, to a split sequence if asked."""
        layout, dim = value.layout, self._sequence_axis
        if layout is None or origin.phase not in ("forward", "backward"):
            return value
        axes = set(layout.partial_axes) - self._data_axes(layout.placement)
        if dim is not None and value.spec.ndim >= 3:
            return self._operand(value, layout.changed(dict.fromkeys(axes, Split(dim))), origin)
        if value in self._read_by_several:
            return self._operand(value, layout.changed(dict.fromkeys(axes, B)), origin)
        return value


def _is_table_of_ids(value: Value) -> bool:
    """Tell whether a value is like a batch's tokens or labels, which are small."""
    return value.spec.ndim <= 2 and value.spec.dtype in (torch.int32, torch.int64)


def _with_shared_draws(ops: list[Op]) -> list[Op]:
    """Make all ranks draw the same numbers where a local random tensor serves as broadcast."""
    shared = adopted_values(ops)
    result = []
    for op in ops:
        if isinstance(op.action, Call) and op.action.is_random and shared & set(op.outputs):
            everywhere = broadcast_on(Placement.all(op.outputs[0].spec.device.type))
            outputs = (everywhere,) * len(op.outputs)
            choice = Choice((everywhere,) * len(op.inputs), outputs, outputs)
            op = replace(op, action=Sharded(op.action, choice))
        result.append(op)
    return result
