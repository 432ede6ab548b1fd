"""Lowering: cut one rank's plan out of a compiled job.

It reads only the job and the rank that it is given. It sends nothing and makes no process group.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from braidflow._base.sizes import estimate
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.analysis import (
    OPTIMIZER,
    producers,
    ranks_of,
    shares_memory,
    sharing_ranks,
)
from braidflow._compiler.ir.job import Job, Op, Origin, Value
from braidflow._compiler.ir.plan import (
    Builtin,
    Convert,
    Instruction,
    Operation,
    Plan,
    PositionalDraw,
    ReadRegion,
    Register,
    ShardKernel,
    StartAllReduce,
    StartBucket,
    StartLossSum,
    StartTransfer,
    needed,
)
from braidflow._compiler.ir.scope import ROOT
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Call, Operand, TensorSpec
from braidflow._tensor.layout.choice import Choice, kernel
from braidflow._tensor.layout.layout import B, Layout, broadcast_on
from braidflow._tensor.routed_ops import ROUTED_OUTER

_MOST_IN_FLIGHT = 3
"""How many conversions, or buckets of them, may be under way. Each holds a source and a result."""
_MOST_BUCKETS_IN_FLIGHT = 2
"""The same for buckets of gathers alone, and for those of reduce-scatters."""
_SHARES_IN_FLIGHT_BYTES = 25 << 20
"""Where updates are shared out, further conversions may be under way until they hold this much."""
_BUCKET_ALIGNMENT = 64
"""In bytes, for each member of a bucket."""


def lower(job: Job, rank: int) -> Plan:
    """Return what `rank` runs of a job that `compile_job` has made."""
    return _Lowering(job, rank).plan()


class _Lowering:
    def __init__(self, job: Job, rank: int) -> None:
        out = self._out = _Emitter(rank, Origin(ROOT.child(job.name), phase="prepare"))
        self._job, self._transfers = job, _Transfers(job, out)
        self._end = out.origin.during("update")
        self._kernel = functools.cache(functools.partial(kernel, rank=rank))
        self._updates, self._micro_batch, self._seed = Register(), Register(), Register()
        self._feeds = {feed.value: Register(out.local_spec(feed.value)) for feed in job.feeds}
        self._feed_registers = set(self._feeds.values())
        out.registers |= {value: fed for value, fed in self._feeds.items() if out.holds(value)}
        self._shared = {f.value: f.updated for f in job.feeds if f.share and out.holds(f.value)}
        self._arrived: dict[tuple[Value, ir.Section | None], Register] = {}
        self._carried: dict[Register, Register] = {}
        self._totals: dict[Register, Register] = {}
        shapes = {feed.value.spec.shape for feed in job.feeds if feed.kind == "variable"} - {()}
        completed = (v for op in job.ops if op.origin.scope is OPTIMIZER for v in op.outputs)
        self._gradients = {value for value in completed if value.spec.shape in shapes}
        """Those that are handed out stay in their buckets."""

    def plan(self) -> Plan:
        job, out, transfers = self._job, self._out, self._transfers
        for feed in job.feeds:
            if feed.kind == "input" and out.holds(feed.value):
                out.view(Builtin.CONTIGUOUS, feed.value, feed.value)
        if any(op.origin.draw is not None for op in job.ops):
            out.emit(Builtin.SHARED_SEED, [ranks_of(job)], self._seed)
        for op in job.ops:
            if not isinstance(op.action, ir.Update):
                self._enter(op.origin)
                transfers.wait_for(op.inputs)
                self._await_shares(op.inputs)
                self._lower(op)
                for value in op.outputs:
                    transfers.pack(value)
        self._enter(self._end)
        transfers.wait_for_all()
        self._await_shares(self._shared)
        outputs = self._finish()
        return Plan(
            job.name,
            out.rank,
            (*self._feeds.values(), self._updates),
            needed(out.instructions, outputs),
            outputs,
            job.order,
            self._carried,
            self._totals,
            self._micro_batch,
        )

    def _enter(self, origin: Origin) -> None:
        """Go on to the next op. No transfer stays in flight from one section to the next."""
        if self._job.order and origin.section != self._out.origin.section:
            self._transfers.wait_for_all()
        self._out.origin = origin

    def _await_shares(self, values: Iterable[Value]) -> None:
        """Wait, where a section first reads a variable, for the rows that other ranks updated."""
        out = self._out
        for value in filter(self._shared.__contains__, values):
            key = value, out.origin.section if self._job.order else None
            if key not in self._arrived:
                fed = self._feeds[value]
                self._arrived[key] = Register(fed.spec, fed)
                out.emit(Builtin.ARRIVED, [fed], self._arrived[key], has_effect=False)
            out.registers[value] = self._arrived[key]

    def _lower(self, op: Op) -> None:
        out = self._out
        match op.action:
            case Call() as call:
                self._call(op, call.op, call.args, call.kwargs)
            case ir.Sharded(call=call, choice=choice):
                self._sharded(op, call, choice)
            case ir.Routed() as routed if out.holds(op.outputs[0]):
                self._routed(op, routed)
            case ir.HostCall(function=function):
                inputs = tuple(out.registers[value] for value in op.inputs)
                outputs = tuple(map(out.define, op.outputs))
                args, returns = _operands(len(inputs)), _operands(len(outputs))
                out.instructions.append(
                    Instruction(function, args, inputs, outputs, op.origin, {}, returns, True)
                )
            case ir.InBucket():
                self._transfers.convert_bucket(op)
            case ir.ToLayout():
                self._transfers.convert(op)
            case ir.Bucket():
                self._transfers.reduce_bucket(op)
            case ir.FromLocal() if out.holds(whole := op.outputs[0]):
                piece = out.registers[op.inputs[0]]
                arguments = [whole.spec, whole.layout, piece]
                out.emit(Builtin.ADOPT_PIECE, arguments, out.define(whole, piece))
            case ir.ToLocal() if out.holds(op.inputs[0]):
                out.view(Builtin.CONTIGUOUS, op.inputs[0], op.outputs[0])
            case ir.ToLocal():
                (local,) = op.outputs
                out.emit(Builtin.EMPTY, [local.spec], out.define(local), has_effect=False)
            case ir.Cut() if out.holds(op.inputs[0]):
                out.view(Builtin.SELECT, op.inputs[0], op.outputs[0], self._micro_batch)
            case ir.Accumulate(weight=weight) if out.holds(op.inputs[0]):
                start = out.registers[op.inputs[1]] if len(op.inputs) > 1 else None
                total, spec = Register(), op.outputs[0].spec
                self._fold(Builtin.ACCUMULATE, total, op.inputs[0], spec, weight, start)
                self._totals[out.define(op.outputs[0])] = total
            case ir.Join() if out.holds(op.inputs[0]):
                parts = Register(None, out.registers[op.inputs[0]])
                self._fold(Builtin.APPEND, parts, op.inputs[0])
                after = replace(op.origin, phase="prepare", sweep=op.origin.sweep + 1)
                out.origin = after if (after.section, 0) in self._job.order else self._end
                out.emit(Builtin.STACK, [parts], out.define(op.outputs[0]))
                out.origin = op.origin

    def _sharded(self, op: Op, call: Call, choice: Choice) -> None:
        layout = (*choice.produced, *choice.inputs)[0]
        if not layout.holds(self._out.rank):
            if call.is_random and op.origin.draw is None:
                # It takes a seed all the same, so that the ranks' generators stay in step.
                self._out.emit(ShardKernel(call, choice), [])
        elif call.is_random:
            self._call(op, ShardKernel(call, choice), _operands(len(op.inputs)), {}, layout)
        else:
            function, args, kwargs = self._kernel(call, choice)
            is_aten = isinstance(function, OpOverload)
            self._call(op, function if is_aten else ShardKernel(call, choice), args, kwargs)

    def _routed(self, op: Op, action: ir.Routed) -> None:
        """Every rank takes each step, even one that has no rows or never reads the result."""
        out, call = self._out, action.call
        inputs = tuple(out.registers[value] for value in op.inputs)
        is_at_experts = action.step != "collect" and not (call and call.op is ROUTED_OUTER)
        if action.step == "route" or (is_at_experts and action.routing.expert_axes):
            # Only the step itself tells how many rows come.
            out.registers |= {value: Register() for value in op.outputs}
        else:
            out.define(op.outputs[0])
        outputs = tuple(out.registers[value] for value in op.outputs)
        args, returns = _operands(len(inputs)), call.returns if call else Operand(0)
        out.instructions.append(
            Instruction(action, args, inputs, outputs, op.origin, {}, returns, True)
        )

    def _call(
        self,
        op: Op,
        operation: Operation,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        layout: Layout | None = None,
    ) -> None:
        """Lower an ATen call. Only a random one needs the `layout` of its result."""
        out, call, origin = self._out, op.call, op.origin
        assert call is not None
        inputs = tuple(out.registers[value] for value in op.inputs)
        if call.op is torch.ops.aten.as_strided.default:
            restrided = Register(None, inputs[0])
            out.emit(Builtin.RESTRIDE, [inputs[0], call.inputs[0]], restrided)
            inputs = (restrided,)
        owner = inputs[0] if shares_memory(call) else None
        outputs = tuple(out.define(value, owner) for value in op.outputs)
        if origin.draw is not None and call.is_random:
            out.emit(Builtin.DERIVED_SEED, [self._seed, origin.draw], seed := Register())
            micro_batch = self._micro_batch if self._job.order and origin.is_repeated else 0
            operation = PositionalDraw(call, layout, origin.rows)
            draw = Instruction.calling(operation, [seed, micro_batch, *inputs], outputs, origin)
            args, kwargs, inputs = draw.args, {}, draw.inputs
        out.instructions.append(
            Instruction(
                operation, args, inputs, outputs, origin, kwargs, call.returns, op.has_effect
            )
        )

    def _fold(self, step: Builtin, result: Register, term: Value, *more: object) -> None:
        """In each micro-batch, apply `step` to its previous result (at first None) and a term."""
        previous = Register()
        self._out.emit(step, [previous, self._out.registers[term], *more], result)
        self._carried[previous] = result

    def _finish(self) -> tuple[Register | None, ...]:
        """Write to the feeds, update the variables, and return the outputs.

        Whatever aliases a feed and is still to be read is copied before any feed changes.
        """
        job, out = self._job, self._out
        outputs = tuple(self._output(value) for value in job.outputs)
        updates = [
            (op.origin, self._update_arguments(op.action, op.inputs))
            for op in job.ops
            if isinstance(op.action, ir.Update)
        ]
        writes = {self._feeds[fed]: value for fed, value in job.writes.items() if out.holds(fed)}
        repeated = {value for op in job.ops if op.is_per_micro_batch for value in op.outputs}
        self._carried |= {fed: out.registers[v] for fed, v in writes.items() if v in repeated}
        sources = {fed: self._apart_from_feeds(value) for fed, value in writes.items()}
        for fed, source in sources.items():
            out.emit(Builtin.COPY, [fed, source])
        for origin, arguments in updates:
            if arguments:
                out.origin = origin
                out.emit(Builtin.UPDATE, arguments)
        return outputs

    def _output(self, value: Value) -> Register | None:
        if not self._out.holds(value):
            return None
        register = self._out.registers[value]
        if self._transfers.is_in_bucket(register) and value not in self._gradients:
            # A loss that the user keeps must not keep a whole bucket of gradients alive.
            return self._cloned(register)
        return self._apart_from_feeds(value)

    def _update_arguments(self, update: ir.Update, inputs: Sequence[Value]) -> list[object]:
        """Return the arguments of `Builtin.UPDATE`, or none if this rank holds no variable."""
        half = len(inputs) // 2
        held = [index for index in range(half) if self._out.holds(inputs[index])]
        if not held:
            return []
        variables = [self._updated_part(inputs[index]) for index in held]
        grads = [self._apart_from_feeds(inputs[half + index]) for index in held]
        flag = self._out.registers[inputs[-1]] if update.guarded else None
        return [self._updates, update.number, flag, *variables, *grads]

    def _updated_part(self, variable: Value) -> Register:
        if (share := self._shared.get(variable)) is None:
            return self._feeds[variable]
        out, whole = self._out, self._out.registers[variable]
        assert share.layout is not None
        peers, part = sharing_ranks(variable, share.layout, out.rank), out.define(share, whole)
        rows = variable.spec.shape[0] // len(peers)
        out.emit(Builtin.OWN_SHARE, [whole, 0, peers.index(out.rank) * rows, rows], part)
        return part

    def _apart_from_feeds(self, value: Value) -> Register:
        """Return a register with the value that shares no memory with a feed."""
        register = self._out.registers[value]
        return self._cloned(register) if register.root in self._feed_registers else register

    def _cloned(self, register: Register) -> Register:
        self._out.emit(Builtin.CLONE, [register], clone := Register(register.spec))
        return clone


class _Emitter:
    """Collects one rank's instructions, and knows which register holds each value."""

    def __init__(self, rank: int, origin: Origin) -> None:
        self.rank = rank
        self.origin = origin
        """The origin of the instructions that come next."""
        self.instructions: list[Instruction] = []
        self.registers: dict[Value, Register] = {}

    def holds(self, value: Value) -> bool:
        return value.layout is None or value.layout.holds(self.rank)

    def local_spec(self, value: Value) -> TensorSpec:
        """Describe this rank's shard of a value."""
        if value.layout is None or not value.layout.split_dims or not self.holds(value):
            return value.spec
        return value.spec.resized(value.layout.local_shape(value.spec.shape, self.rank))

    def define(self, value: Value, owner: Register | None = None) -> Register:
        self.registers[value] = Register(self.local_spec(value), owner)
        return self.registers[value]

    def emit(
        self,
        op: Operation,
        arguments: Sequence[object],
        *outputs: Register,
        has_effect: bool = True,
    ) -> None:
        """Apply an operation to registers and constants."""
        instruction = Instruction.calling(op, arguments, outputs, self.origin, has_effect)
        self.instructions.append(instruction)

    def view(self, op: Operation, source: Value, result: Value, *more: object) -> None:
        """Apply an operation whose result may share the memory of its source."""
        register = self.registers[source]
        self.emit(op, [register, *more], self.define(result, register), has_effect=False)


class _Buffer(NamedTuple):
    """The flat tensor in which a bucket's members are reduced."""

    register: Register
    spec: TensorSpec
    offsets: Sequence[int]


class _Transfers:
    """Lowers the ops that communicate. Each starts where it stands, and is awaited when read.

    All ranks wait at the same places in the job, whether or not they take part in the reading op.
    """

    def __init__(self, job: Job, out: _Emitter) -> None:
        self._job, self._out = job, out
        self._producers = producers(job.ops)
        self._inputs = {feed.value for feed in job.feeds if feed.kind == "input"}
        self._in_flight: dict[Op, Callable[[], None]] = {}
        """For each op that has started, a function that emits its wait."""
        self._spare_bytes = _SHARES_IN_FLIGHT_BYTES * any(feed.share for feed in job.feeds)
        self._buffers: dict[Op, _Buffer] = {}
        self._packed_into: dict[Value, list[tuple[Op, int]]] = {}
        self._members: dict[ir.InBucket, list[Op]] = {}
        for op in job.ops:
            if isinstance(op.action, ir.InBucket):
                self._members.setdefault(op.action, []).append(op)
            elif isinstance(op.action, ir.Bucket):
                for index, value in enumerate(op.inputs):
                    if self._is_made_in_section(value, op):
                        self._packed_into.setdefault(value, []).append((op, index))

    def convert(self, op: Op) -> None:
        (before,), (after,), out = op.inputs, op.outputs, self._out
        spec, target = after.spec, after.layout
        assert target is not None
        source = before.layout or broadcast_on(target.placement)
        sends, receives = source.holds(out.rank), target.holds(out.rank)
        steps = boxing_plan.plan(spec.shape, source, target)
        if not steps:
            if receives:
                out.view(Builtin.IN_ORDER, before, after, spec.axis_order)
            return
        is_slice = before in self._inputs and _only_slices(steps)
        if is_slice and receives and out.local_spec(after).numel:
            # The caller keeps the whole input anyway, so a view of it costs no memory.
            held, part = (layout.region(spec.shape, out.rank) for layout in (source, target))
            out.view(ReadRegion(held, part, spec.axis_order), before, after)
            return
        shard = out.registers[before] if sends else None
        outputs = [out.define(after)] if receives else []
        if not (isinstance(steps[-1], boxing_plan.Exchange) and steps[-1].elements_moved):
            if sends or receives:
                out.emit(Convert(spec, source, target), [shard], *outputs)
            return
        hands_over, transfer = source.members != target.members, Register()
        if sends or receives:
            out.origin = self._sending_origin(op) if hands_over else op.origin
            out.emit(StartTransfer(spec, source, target), [shard, hands_over], transfer)
            out.origin = op.origin

        def wait() -> None:
            if sends or receives:
                out.emit(Builtin.FINISH_TRANSFER, [transfer, shard], *outputs)

        self._in_flight[op] = wait
        # A rank that hands a value over never reads it, but must push it all out before going on.
        self._finish([op] if hands_over else self._oldest_conversions())

    def convert_bucket(self, op: Op) -> None:
        assert isinstance(op.action, ir.InBucket)
        out, members, transfer = self._out, self._members[op.action], Register()
        if op is not members[0]:
            return
        before, after = [m.inputs[0] for m in members], [m.outputs[0] for m in members]
        self.wait_for(before)
        if not out.holds(before[0]):
            self._in_flight[op] = lambda: None
        else:
            conversions = []
            for old, new in zip(before, after, strict=True):
                assert old.layout is not None and new.layout is not None
                conversions.append(Convert(new.spec, old.layout, new.layout))
            out.emit(StartBucket(tuple(conversions)), [out.registers[v] for v in before], transfer)
            outputs = list(map(out.define, after))
            self._in_flight[op] = lambda: out.emit(Builtin.WAIT, [transfer], *outputs)
        kind = op.action.collective
        alike = [
            each
            for each in self._in_flight
            if isinstance(each.action, ir.InBucket) and each.action.collective == kind
        ]
        self._finish([*self._oldest(alike, _MOST_BUCKETS_IN_FLIGHT), *self._oldest_conversions()])

    def reduce_bucket(self, op: Op) -> None:
        out, layout, reducing = self._out, op.inputs[0].layout, Register()
        assert isinstance(op.action, ir.Bucket) and layout is not None
        if layout.holds(out.rank):
            for index, value in enumerate(op.inputs):
                if not self._is_made_in_section(value, op):
                    self._pack(op, index)
            buffer, peers = self._buffers[op], tuple(layout.peers(out.rank, op.action.axes))
            kind = StartLossSum if self._only_reports(op) else StartAllReduce
            start = kind(buffer.spec, peers, boxing_plan.reduction_of(layout))
            out.emit(start, [buffer.register], reducing)

        def wait() -> None:
            if op in self._buffers:
                out.emit(Builtin.WAIT, [reducing])

        self._in_flight[op] = wait

    def _only_reports(self, op: Op) -> bool:
        """Tell whether a bucket is a CPU step's only one, and has scalars that backward ignores."""
        ops, results = self._job.ops, set(op.outputs)
        if any(value.spec.shape or value.spec.device.type != "cpu" for value in results):
            return False
        others = [each for each in ops if each is not op]
        return any(each.origin.phase == "backward" for each in others) and not any(
            isinstance(each.action, ir.Bucket) or results.intersection(each.inputs)
            for each in others
        )

    def pack(self, value: Value) -> None:
        """Copy a new value into its buckets at once, so that its own memory can be freed."""
        for op, index in self._packed_into.get(value, []):
            self.wait_for([value])
            if self._out.holds(value):
                self._pack(op, index)

    def wait_for(self, values: Iterable[Value]) -> None:
        self._finish([self._producers[value] for value in values if value in self._producers])

    def wait_for_all(self) -> None:
        self._finish(list(self._in_flight))

    def is_in_bucket(self, register: Register) -> bool:
        return any(register.root is buffer.register for buffer in self._buffers.values())

    def _finish(self, ops: list[Op]) -> None:
        for op in ops:
            started = self._members[op.action][0] if isinstance(op.action, ir.InBucket) else op
            if started in self._in_flight:
                self._in_flight.pop(started)()

    def _oldest_conversions(self) -> list[Op]:
        """Return those that must finish, for no more than the limit to be under way."""
        conversions = [op for op in self._in_flight if isinstance(op.action, ir.ToLayout)]
        return self._oldest(conversions, _MOST_IN_FLIGHT)

    def _oldest(self, started: list[Op], most: int) -> list[Op]:
        """Return all but the newest `most`, and but the gradients that fit in the spare bytes."""
        ops, room = started[:-most], self._spare_bytes
        while ops and room and ops[-1].origin.scope is OPTIMIZER:
            action = ops[-1].action
            members = self._members[action] if isinstance(action, ir.InBucket) else ops[-1:]
            if (room := room - sum(estimate(m.inputs[0].spec.nbytes) for m in members)) < 0:
                break
            ops.pop()
        return ops

    def _sending_origin(self, op: Op) -> Origin:
        """What one stage hands to the next leaves at the end of the section that computes it."""
        made = self._producers.get(op.inputs[0], op).origin
        return made if self._job.order and made.is_repeated and op.origin.is_repeated else op.origin

    def _is_made_in_section(self, value: Value, op: Op) -> bool:
        """Tell whether a value is computed in the section of `op`."""
        if (producer := self._producers.get(value)) is None:
            return False
        return not self._job.order or producer.origin.section == op.origin.section

    def _pack(self, op: Op, index: int) -> None:
        """Copy one input of a bucket into its part of the buffer."""
        out, result = self._out, op.outputs[index]
        if op not in self._buffers:
            new = self._buffers[op] = _buffer_for([out.local_spec(value) for value in op.outputs])
            out.emit(Builtin.NEW_BUCKET, [new.spec], new.register, has_effect=False)
        buffer, spec = self._buffers[op], out.local_spec(result)
        part = out.define(result, buffer.register)
        arguments = [buffer.register, spec.shape, spec.stride, buffer.offsets[index]]
        out.emit(Builtin.BUCKET_PART, arguments, part, has_effect=False)
        out.emit(Builtin.COPY, [part, out.registers[op.inputs[index]]])


def _buffer_for(members: Sequence[TensorSpec]) -> _Buffer:
    dtype, device = members[0].dtype, members[0].device
    step = max(1, _BUCKET_ALIGNMENT // dtype.itemsize)
    sizes = [(member.numel + step - 1) // step * step for member in members]
    *offsets, size = 0, *itertools.accumulate(sizes)
    return _Buffer(Register(), TensorSpec.dense([size], dtype, device), offsets)


def _only_slices(steps: Sequence[boxing_plan.Step]) -> bool:
    """Tell whether a conversion only takes a part of what each rank already has."""
    source, target = steps[0].source, steps[-1].target
    changes = [old for old, new in zip(source.sbp, target.sbp, strict=False) if old != new]
    plain = source.placement == target.placement and not target.partial_axes
    return plain and set(changes) == {B} and not steps[0].elements_moved and len(steps) == 1


def _operands(count: int) -> tuple[Operand, ...]:
    return tuple(map(Operand, range(count)))
