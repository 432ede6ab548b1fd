"""Settle every value's layout, and insert the conversions that ops need."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from braidflow.compiler.options import Options
from braidflow.compiler.weights import data_axes, only_rearranges
from braidflow.errors import LayoutError
from braidflow.job.ir import (
    Accumulate,
    Cut,
    FromLocal,
    Job,
    Join,
    Op,
    Origin,
    Sharded,
    ToLayout,
    ToLocal,
    Value,
)
from braidflow.job.scope import Scope
from braidflow.sbp.calls import Call
from braidflow.sbp.choice import Choice, choose
from braidflow.sbp.kinds import B, P, Split
from braidflow.sbp.layout import Layout, broadcast_on, moved, shifted
from braidflow.sbp.placement import Placement
from braidflow.tensor.recorder import infer_values, operand_layouts
from braidflow.tensor.relayout import boxed_spec


def insert_boxing(job: Job, options: Options) -> Job:
    builder = _Builder(job, options)
    for op in job.ops:
        builder.add(op)
    end = Origin(Scope("outputs"), phase="update")
    chosen = {op.outputs[0] for op in job.ops if isinstance(op.action, (ToLayout, FromLocal))}
    outputs = []
    for recorded in job.outputs:
        value = builder.final(recorded)
        if value.layout is not None and recorded.layout is not None and recorded in chosen:
            value = builder.converted(value, moved(recorded.layout, value.layout.placement), end)
        elif value.layout is not None and value.spec.shape in ((), (options.micro_batches,)):
            # A reduced loss can be read by one rank alone, and costs nothing in a gradient bucket.
            value = builder.converted(value, value.layout.reduced(), end)
        outputs.append(value)
    origins = {value: op.origin for op in job.ops for value in op.outputs}
    writes = {}
    for target, recorded in job.writes.items():
        value = builder.final(recorded)
        if target.layout is None and value.layout is not None:
            name = next(feed.name for feed in job.feeds if feed.value is target)
            raise LayoutError(f"{name} is a local tensor, and cannot take a global one's values")
        origin = origins.get(recorded, end)
        writes[target] = builder.converted(value, target.layout, origin) if target.layout else value
    ops = _with_shared_draws(builder.ops)
    return replace(job, ops=tuple(ops), outputs=tuple(outputs), writes=writes)


class _Builder:
    def __init__(self, job: Job, options: Options) -> None:
        self.ops: list[Op] = []
        self._sequence_axis = options.sequence_axis
        self._data_axes = functools.cache(functools.partial(data_axes, job))
        self._final: dict[Value, Value] = {}
        self._converted: dict[tuple[Value, Layout], Value] = {}
        self._better: dict[Value, Value] = {}
        """A form of the value that has been paid for, and that later ops can use at less cost."""
        self._weights = {feed.value for feed in job.feeds if feed.kind == "variable"}
        self._unchanging = {feed.value for feed in job.feeds} - set(job.writes)

    def final(self, value: Value) -> Value:
        return self._final.get(value, value)

    def converted(self, value: Value, layout: Layout, origin: Origin, shared: bool = True) -> Value:
        if value.layout is layout or (value.uniform and layout is broadcast_on(layout.placement)):
            return value
        if (result := self._converted.get((value, layout))) is None or not shared:
            result = Value(boxed_spec(value.spec, layout), layout)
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
            case ToLayout(keeps_sbp=True):
                outputs = (self._at_home(op.inputs[0], op.origin.placement, op.origin),)
            case ToLayout():
                outputs = (self._add_conversion(op),)
            case ToLocal(layout=layout):
                piece = self.converted(op.inputs[0], layout, op.origin)
                self.ops.append(replace(op, inputs=(piece,)))
            case FromLocal() if op.inputs[0].layout is not None:
                raise LayoutError("to_global: a write through a view made this tensor global")
            case Cut() | Join() | Accumulate():
                value = self._better.get(op.inputs[0], op.inputs[0])
                axes = op.outputs[0].spec.ndim - value.spec.ndim
                outputs = (Value(op.outputs[0].spec, value.layout and shifted(value.layout, axes)),)
                if isinstance(op.action, Accumulate):
                    outputs = (replace(outputs[0], uniform=value.uniform),)
                self.ops.append(replace(op, inputs=(value,), outputs=outputs))
            case _:
                self.ops.append(op)
        self._final.update(zip(recorded.outputs, outputs, strict=True))

    def _add_conversion(self, op: Op) -> Value:
        (value,), (result,) = op.inputs, op.outputs
        assert result.layout is not None
        layout, is_weight = moved(result.layout, op.origin.placement), value in self._weights
        if is_weight:
            value = self._at_home(value, layout.placement, op.origin)
        if value.layout is None or value.spec != result.spec:
            self.ops.append(replace(op, inputs=(value,), outputs=(replace(result, layout=layout),)))
            return self.ops[-1].outputs[0]
        # ZeRO gathers a weight again so as not to keep it.
        return self.converted(self._better.get(value, value), layout, op.origin, not is_weight)

    def _add_call(self, op: Op, call: Call) -> tuple[Value, ...]:
        homes = (value.layout.placement for value in op.inputs if value.layout)
        if (home := next(homes, None)) is None:
            self.ops.append(replace(op, outputs=infer_values(call, op.inputs)))
            return self.ops[-1].outputs
        operands = [self._at_home(v, op.origin.placement or home, op.origin) for v in op.inputs]
        operands = [self._better.get(value, value) for value in operands]
        choice = self._choose(call, operands)
        if self._sequence_axis is not None and not _only_passes_sums(choice):
            operands = [self._along_sequence(value, op.origin) for value in operands]
            choice = self._choose(call, operands)
        inputs = tuple(
            self._operand(v, a, op.origin) for v, a in zip(operands, choice.inputs, strict=True)
        )
        produced = tuple(map(Value, call.outputs, choice.produced))
        self.ops.append(Op(Sharded(call, choice), inputs, produced, op.origin))
        if only_rearranges(op) and inputs[0] in self._weights:
            self._weights.update(produced)
        return tuple(
            self.converted(value, layout, op.origin)
            for value, layout in zip(produced, choice.outputs, strict=True)
        )

    def _choose(self, call: Call, operands: list[Value]) -> Choice:
        """A weight that is split along a tensor axis stays so: activations move instead."""
        layouts = operand_layouts(call, operands)
        assert layouts is not None
        pinned = frozenset(
            (index, axis)
            for index, value in enumerate(operands)
            if value in self._weights and value.layout
            for axis, sbp in enumerate(value.layout.sbp)
            if isinstance(sbp, Split) and axis not in self._data_axes(value.layout.placement)
        )
        return choose(call, layouts, pinned)

    def _operand(self, value: Value, layout: Layout, origin: Origin) -> Value:
        result = self.converted(value, layout, origin)
        if value.layout is not None and result is not value:
            changes = [(a, b) for a, b in zip(value.layout.sbp, layout.sbp, strict=True) if a != b]
            gathered = self._sequence_axis is not None and all(new == B for _, new in changes)
            if gathered or all(old == P for old, _ in changes):
                self._better[value] = result
        return result

    def _at_home(self, value: Value, home: Placement | None, origin: Origin) -> Value:
        if value.layout is None or home is None or value.layout.placement == home:
            return value
        value = self._better.get(value, value)
        assert value.layout is not None
        once = origin.during("prepare") if value in self._unchanging else origin
        return self.converted(value, moved(value.layout.reduced(), home), once)

    def _along_sequence(self, value: Value, origin: Origin) -> Value:
        """Reduce-scatter an activation that tensor parallelism would otherwise all-reduce."""
        layout, dim = value.layout, self._sequence_axis
        assert dim is not None
        if layout is None or value.spec.ndim < 3 or origin.phase not in ("forward", "backward"):
            return value
        axes = set(layout.partial_axes) - self._data_axes(layout.placement)
        sbp = (Split(dim) if axis in axes else sbp for axis, sbp in enumerate(layout.sbp))
        return self._operand(value, Layout(layout.placement, sbp), origin)


def _only_passes_sums(choice: Choice) -> bool:
    return all(layout.partial_axes for layout in choice.inputs)


def _with_shared_draws(ops: list[Op]) -> list[Op]:
    """Have all ranks draw alike where a local random tensor serves as a broadcast one."""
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


def adopted_values(ops: Sequence[Op]) -> set[Value]:
    """Return the local values that flow into global ones, and so must agree between ranks."""
    adopted: set[Value] = set()
    for op in reversed(ops):
        if isinstance(op.action, (Sharded, ToLayout)) or not adopted.isdisjoint(op.outputs):
            adopted.update(value for value in op.inputs if value.layout is None)
    return adopted
