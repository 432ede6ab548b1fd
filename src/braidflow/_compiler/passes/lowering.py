"""Write a plan's instructions one by one, and know which register holds each value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.analysis import ranks_of, shares_memory
from braidflow._compiler.ir.job import Bucket, Job, Op, Origin, Value
from braidflow._compiler.ir.plan import Instruction, Plan, Register, needed
from braidflow._compiler.ir.scope import Scope
from braidflow._compiler.runtime import binding
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import async_converter, converter, dense_in_order
from braidflow._tensor.comm.groups import BucketLayout
from braidflow._tensor.dispatch import rank_kernel
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Call, Operand, TensorSpec
from braidflow._tensor.layout.layout import B, Layout, broadcast_on
from braidflow._tensor.layout.regions import Window
from braidflow._tensor.layout.signatures import Kernel
from braidflow._tensor.random_ops import derived_seed, positional, shared_seed
from braidflow._tensor.relayout import adopt_piece


class Emitter:
    def __init__(self, origin: Origin) -> None:
        self.instructions: list[Instruction] = []
        self.registers: dict[Value, Register] = {}
        self.origin = origin
        """That of the next instructions."""

    def emit(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        *outputs: Register,
        has_effect: bool = True,
    ) -> None:
        """Call a function on registers and constants."""
        call = Instruction.calling(function, arguments, outputs, self.origin, has_effect)
        self.instructions.append(call)

    def apply(
        self,
        function: Callable[..., Any],
        values: Sequence[Value],
        result: Value,
        aliases: bool = False,
        has_effect: bool = False,
    ) -> None:
        inputs = [self.registers[value] for value in values]
        output = self.define(result, inputs[0] if aliases else None)
        self.emit(function, inputs, output, has_effect=has_effect)

    def define(self, value: Value, owner: Register | None = None) -> Register:
        self.registers[value] = Register(local_spec(value), owner)
        return self.registers[value]


def holds(value: Value) -> bool:
    return value.layout is None or value.layout.holds(world.get_rank())


def local_spec(value: Value) -> TensorSpec:
    if value.layout is None or not value.layout.split_dims or not holds(value):
        return value.spec
    return value.spec.resized(value.layout.local_shape(value.spec.shape, world.get_rank()))


aten = torch.ops.aten


def lower(job: Job) -> Plan:
    return _Lowering(job).plan()


class _Lowering(Emitter):
    def __init__(self, job: Job) -> None:
        super().__init__(Origin(Scope(job.name), phase="prepare"))
        self._job, self._transfers = job, Transfers(job, self)
        self._end = self.origin.during("update")
        self._updates, self._micro_batch, self._seed = Register(), Register(), Register()
        self._fed = {feed.value: Register(local_spec(feed.value)) for feed in job.feeds}
        self._fed_registers = set(self._fed.values())
        self.registers.update({value: fed for value, fed in self._fed.items() if holds(value)})
        self._carried: dict[Register, Register] = {}
        self._totals: dict[Register, Register] = {}

    def plan(self) -> Plan:
        job, transfers = self._job, self._transfers
        for feed in job.feeds:
            if feed.kind == "input" and holds(feed.value):
                self.apply(torch.Tensor.contiguous, [feed.value], feed.value, aliases=True)
        if any(op.origin.draw is not None for op in job.ops):
            self.emit(shared_seed, [ranks_of(job)], self._seed)
        for op in job.ops:
            if not isinstance(op.action, ir.Update):
                self._enter(op.origin)
                transfers.wait_for(op.inputs)
                self._lower(op)
                for value in op.outputs:
                    transfers.pack(value)
        self._enter(self._end)
        transfers.wait_for_all()
        outputs = self._finish()
        return Plan(
            job.name,
            (*self._fed.values(), self._updates),
            needed(self.instructions, outputs),
            outputs,
            job.order,
            self._carried,
            self._totals,
            self._micro_batch,
        )

    def _enter(self, origin: Origin) -> None:
        if self._job.order and origin.section != self.origin.section:
            self._transfers.wait_for_all()
        self.origin = origin

    def _finish(self) -> tuple[Register | None, ...]:
        """Whatever still has to be read is copied out before any fed tensor changes."""
        job = self._job
        outputs = tuple(self._detached(v, kept=True) if holds(v) else None for v in job.outputs)
        updates = {op: self._operands(op) for op in job.ops if isinstance(op.action, ir.Update)}
        writes = {self._fed[target]: value for target, value in job.writes.items() if holds(target)}
        repeated = {value for op in job.ops if op.is_per_micro_batch for value in op.outputs}
        self._carried |= {fed: self.registers[v] for fed, v in writes.items() if v in repeated}
        for fed, register in [(fed, self._detached(value)) for fed, value in writes.items()]:
            self.emit(torch.Tensor.copy_, [fed, register])
        for op, (variables, grads) in updates.items():
            assert isinstance(op.action, ir.Update)
            if variables:
                self.origin = op.origin
                guard = self.registers[op.inputs[-1]] if op.action.guarded else None
                operands = [self._updates, op.action.number, guard, *variables, *grads]
                self.emit(binding.update, operands)
        return outputs

    def _lower(self, op: Op) -> None:
        match op.action:
            case Call() as call:
                self._call(op, call, Kernel(call.op, call.args, call.kwargs), None)
            case ir.Sharded(call=call, choice=choice):
                layout, kernel = (*choice.produced, *choice.inputs)[0], rank_kernel(call, choice)
                if kernel is not None and layout.holds(world.get_rank()):
                    self._call(op, call, kernel, layout)
                elif kernel is not None and op.origin.draw is None:
                    self.emit(kernel.function, [])
            case ir.ToLayout():
                self._transfers.convert(op)
            case ir.Bucket():
                self._transfers.reduce_bucket(op)
            case ir.FromLocal():
                (whole,) = op.outputs
                assert whole.layout is not None
                if holds(whole):
                    adopt = functools.partial(adopt_piece, whole.spec, whole.layout)
                    self.apply(adopt, op.inputs, whole, aliases=True, has_effect=True)
            case ir.ToLocal() if holds(op.inputs[0]):
                self.apply(torch.Tensor.contiguous, op.inputs, op.outputs[0], aliases=True)
            case ir.ToLocal():
                shape, _, _, dtype, device = op.outputs[0].spec
                empty = functools.partial(torch.empty, shape, dtype=dtype, device=device)
                self.apply(empty, [], op.outputs[0])
            case ir.Cut() if holds(op.inputs[0]):
                stacked = self.registers[op.inputs[0]]
                part = self.define(op.outputs[0], stacked)
                self.emit(operator.getitem, [stacked, self._micro_batch], part, has_effect=False)
            case ir.Accumulate(weight=weight) if holds(op.inputs[0]):
                start = self.registers[op.inputs[1]] if len(op.inputs) > 1 else None
                more = op.outputs[0].spec, weight, start
                total = self._fold(binding.accumulate, op.inputs[0], *more)
                self._totals[self.define(op.outputs[0])] = total
            case ir.Join() if holds(op.inputs[0]):
                parts = self._fold(binding.append, op.inputs[0], keeps_term=True)
                after = replace(op.origin, phase="prepare", sweep=op.origin.sweep + 1)
                self.origin = after if (after.section, 0) in self._job.order else self._end
                self.emit(torch.stack, [parts], self.define(op.outputs[0]))
                self.origin = op.origin

    def _call(self, op: Op, call: Call, kernel: Kernel, layout: Layout | None) -> None:
        inputs = tuple(self.registers[value] for value in op.inputs)
        if call.op is aten.as_strided.default:
            moved = Register(None, inputs[0])
            self.emit(binding.restride, [inputs[0], call.inputs[0]], moved)
            inputs = (moved,)
        shares = shares_memory(call)
        outputs = tuple(self.define(value, inputs[0] if shares else None) for value in op.outputs)
        if op.origin.draw is not None and call.is_random:
            self.emit(derived_seed, [self._seed, op.origin.draw], seed := Register())
            is_repeated = bool(self._job.order) and op.origin.is_repeated
            inputs = (*inputs, seed, *[self._micro_batch] * is_repeated)
            count = len(op.inputs)
            position = Operand(count), Operand(count + 1) if is_repeated else 0
            draw = positional(call, layout, op.origin.rows)
            kernel = Kernel(draw, (*position, *map(Operand, range(count))), {})
        function, args, kwargs = kernel
        self.instructions.append(
            Instruction(
                function, args, inputs, outputs, op.origin, kwargs, call.returns, op.has_effect
            )
        )

    def _fold(
        self, step: Callable[..., Any], term: Value, *more: Any, keeps_term: bool = False
    ) -> Register:
        """Call `step` on its own last result, at first None, and each micro-batch's term."""
        before, after = Register(), Register(None, self.registers[term] if keeps_term else None)
        self.emit(step, [before, self.registers[term], *more], after)
        self._carried[before] = after
        return after

    def _operands(self, update: Op) -> tuple[list[Register], list[Register]]:
        half = len(update.inputs) // 2
        pairs = [
            p for p in zip(update.inputs[:half], update.inputs[half:], strict=False) if holds(p[0])
        ]
        return [self._fed[v] for v, _ in pairs], [self._detached(grad) for _, grad in pairs]

    def _detached(self, value: Value, kept: bool = False) -> Register:
        """Return a register with the value that shares no memory with a fed tensor."""
        register = self.registers[value]
        # A loss that is kept must not keep a whole bucket of gradients alive.
        in_bucket = kept and self._transfers.is_in_bucket(register)
        if not in_bucket and register.root not in self._fed_registers:
            return register
        self.emit(torch.clone, [register], copy := Register(register.spec))
        return copy


_MOST_IN_FLIGHT = 3
"""Each conversion in flight keeps both its source and its result alive."""


class Transfers:
    def __init__(self, job: Job, emitter: Emitter) -> None:
        self._job, self._out = job, emitter
        self._origins = {value: op.origin for op in job.ops for value in op.outputs}
        self._inputs = {feed.value for feed in job.feeds if feed.kind == "input"}
        self._pending: dict[Op, Callable[[], None]] = {}
        self._made_by: dict[Value, Op] = {}
        self._buffers: dict[Op, tuple[BucketLayout, Register]] = {}
        self._packed_into: dict[Value, list[tuple[Op, int]]] = {}
        for op in job.ops:
            for index, value in enumerate(op.inputs) if isinstance(op.action, Bucket) else ():
                if self._is_made_beside(value, op):
                    self._packed_into.setdefault(value, []).append((op, index))

    def convert(self, op: Op) -> None:
        (before,), (after,), out = op.inputs, op.outputs, self._out
        assert after.layout is not None
        source = before.layout or broadcast_on(after.layout.placement)
        rank = world.get_rank()
        sends, receives = source.holds(rank), holds(after)
        steps = boxing_plan.plan(after.spec.shape, source, after.layout)
        if not steps:
            if receives:
                dense = functools.partial(dense_in_order, order=after.spec.axis_order)
                out.apply(dense, [before], after, aliases=True)
            return
        if before in self._inputs and _only_slices(steps) and receives and local_spec(after).numel:
            # The caller keeps the whole anyway, so a view of it costs nothing.
            held, part = (a.region(after.spec.shape, rank) for a in (source, after.layout))
            view = functools.partial(_sliced, Window(held, part), after.spec.axis_order)
            out.apply(view, [before], after, aliases=True)
            return
        shard = out.registers[before] if sends else None
        outputs = [out.define(after)] if receives else []
        if not (isinstance(steps[-1], boxing_plan.Exchange) and steps[-1].elements_moved):
            if sends or receives:
                out.emit(converter(after.spec, source, after.layout), [shard], *outputs)
            return
        # What one stage hands to the next leaves as soon as its section ends.
        made = self._origins.get(before, op.origin)
        hands_over = source.members != after.layout.members
        by_stage = {made.phase, op.origin.phase} <= {"forward", "backward", "weights"}
        if hands_over and self._job.order and by_stage:
            out.origin = made
        flight = Register()
        if sends or receives:
            out.emit(async_converter(after.spec, source, after.layout), [shard, hands_over], flight)
        out.origin = op.origin

        def finish() -> None:
            if sends or receives:
                out.emit(_finish, [flight, shard], *outputs)

        self._start(op, finish)
        # A sender does not read what it sent, and must not go on without pushing all of it out.
        conversions = [each for each in self._pending if not isinstance(each.action, Bucket)]
        self._finish([op] if hands_over else conversions[:-_MOST_IN_FLIGHT])

    def reduce_bucket(self, op: Op) -> None:
        wait = Register()
        if holds(op.inputs[0]):
            for index, value in enumerate(op.inputs):
                if not self._is_made_beside(value, op):
                    self._pack(op, index)
            layout, buffer = self._buffers[op]
            self._out.emit(layout.start, [buffer], wait)

        def finish() -> None:
            if op in self._buffers:
                self._out.emit(operator.call, [wait])

        self._start(op, finish)

    def pack(self, value: Value) -> None:
        """Copy a new value into its buckets at once, so that its own memory can go."""
        for op, index in self._packed_into.get(value, []):
            self.wait_for([value])
            if holds(value):
                self._pack(op, index)

    def wait_for(self, values: Iterable[Value]) -> None:
        self._finish([self._made_by[value] for value in values if value in self._made_by])

    def wait_for_all(self) -> None:
        self._finish(list(self._pending))

    def is_in_bucket(self, register: Register) -> bool:
        return any(register.root is buffer for _, buffer in self._buffers.values())

    def _start(self, op: Op, finish: Callable[[], None]) -> None:
        self._pending[op] = finish
        self._made_by.update(dict.fromkeys(op.outputs, op))

    def _finish(self, ops: list[Op]) -> None:
        for op in ops:
            if op in self._pending:
                self._pending.pop(op)()

    def _is_made_beside(self, value: Value, op: Op) -> bool:
        made = self._origins.get(value)
        return made is not None and (not self._job.order or made.section == op.origin.section)

    def _pack(self, op: Op, index: int) -> None:
        value, out = op.inputs[index], self._out
        if op not in self._buffers:
            assert isinstance(op.action, Bucket) and value.layout is not None
            members = [local_spec(output) for output in op.outputs]
            peers = value.layout.peers(world.get_rank(), op.action.axes)
            layout = BucketLayout(members, peers, boxing_plan.reduction_of(value.layout))
            self._buffers[op] = layout, Register()
            out.emit(layout.allocate, [], self._buffers[op][1], has_effect=False)
        layout, buffer = self._buffers[op]
        part = out.define(op.outputs[index], buffer)
        out.emit(torch.as_strided, [buffer, *layout.geometry(index)], part, has_effect=False)
        out.emit(torch.Tensor.copy_, [part, out.registers[value]])


def _only_slices(steps: tuple[boxing_plan.Step, ...]) -> bool:
    source, target = steps[0].source, steps[-1].target
    changes = [old for old, new in zip(source.sbp, target.sbp, strict=False) if old != new]
    plain = source.placement == target.placement and not target.partial_axes
    return plain and set(changes) == {B} and not steps[0].elements_moved and len(steps) == 1


def _sliced(window: Window, order: Sequence[int] | None, shard: torch.Tensor) -> torch.Tensor:
    return dense_in_order(window.read(shard), order)


def _finish(flight: Callable[[], torch.Tensor | None], sent: object) -> torch.Tensor | None:
    """Takes what is being sent, so that no op writes over it meanwhile."""
    return flight()
