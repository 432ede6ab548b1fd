"""Settle every value's layout, and insert the conversions that ops need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from braidflow.errors import LayoutError
from braidflow.job.ir import FromLocal, Job, Op, Origin, Sharded, ToLayout, ToLocal, Value
from braidflow.job.scope import Scope
from braidflow.sbp.calls import Call
from braidflow.sbp.choice import Choice, choose
from braidflow.sbp.layout import Layout, broadcast_on
from braidflow.sbp.placement import Placement
from braidflow.tensor.recorder import infer_values, operand_layouts
from braidflow.tensor.relayout import boxed_spec


def insert_boxing(job: Job) -> Job:
    builder = _Builder()
    for op in job.ops:
        builder.add(op)
    end = Origin(Scope("outputs"), phase="update")
    chosen = {value for op in job.ops if op.call is None for value in op.outputs}
    outputs = []
    for recorded in job.outputs:
        value = builder.final(recorded)
        # A reduced loss can be read by one rank alone, and costs nothing in a gradient bucket.
        if value.layout is not None and not value.spec.shape and recorded not in chosen:
            value = builder.converted(value, value.layout.reduced(), end)
        outputs.append(value)
    writes = {}
    for target, recorded in job.writes.items():
        value = builder.final(recorded)
        if target.layout is None and value.layout is not None:
            name = next(feed.name for feed in job.feeds if feed.value is target)
            raise LayoutError(f"{name} is a local tensor, and cannot take a global one's values")
        writes[target] = builder.converted(value, target.layout, end) if target.layout else value
    ops = _with_shared_draws(builder.ops)
    return replace(job, ops=tuple(ops), outputs=tuple(outputs), writes=writes)


class _Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._final: dict[Value, Value] = {}
        self._converted: dict[tuple[Value, Layout], Value] = {}

    def final(self, value: Value) -> Value:
        return self._final.get(value, value)

    def converted(self, value: Value, layout: Layout, origin: Origin) -> Value:
        if value.layout is layout or (value.uniform and layout is broadcast_on(layout.placement)):
            return value
        if (value, layout) not in self._converted:
            self._converted[value, layout] = Value(boxed_spec(value.spec, layout), layout)
            self.ops.append(Op(ToLayout(), (value,), (self._converted[value, layout],), origin))
        return self._converted[value, layout]

    def add(self, recorded: Op) -> None:
        op = recorded.reading(self._final)
        outputs = op.outputs
        match op.action:
            case Call() as call:
                outputs = self._add_call(op, call)
            case ToLayout() if op.inputs[0].layout and op.inputs[0].spec == op.outputs[0].spec:
                assert op.outputs[0].layout is not None
                outputs = (self.converted(op.inputs[0], op.outputs[0].layout, op.origin),)
            case ToLocal(layout=layout):
                self.ops.append(
                    replace(op, inputs=(self.converted(op.inputs[0], layout, op.origin),))
                )
            case FromLocal() if op.inputs[0].layout is not None:
                raise LayoutError("to_global: a write through a view made this tensor global")
            case _:
                self.ops.append(op)
        self._final.update(zip(recorded.outputs, outputs, strict=True))

    def _add_call(self, op: Op, call: Call) -> tuple[Value, ...]:
        if (layouts := operand_layouts(call, op.inputs)) is None:
            self.ops.append(replace(op, outputs=infer_values(call, op.inputs)))
            return self.ops[-1].outputs
        choice = choose(call, layouts)
        inputs = [
            self.converted(v, a, op.origin) for v, a in zip(op.inputs, choice.inputs, strict=True)
        ]
        produced = tuple(map(Value, call.outputs, choice.produced))
        self.ops.append(Op(Sharded(call, choice), tuple(inputs), produced, op.origin))
        return tuple(
            self.converted(value, layout, op.origin)
            for value, layout in zip(produced, choice.outputs, strict=True)
        )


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
