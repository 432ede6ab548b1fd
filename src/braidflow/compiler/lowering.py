"""Cut this rank's plan out of a job whose layouts are final."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braidflow.comm import world
from braidflow.comm.boxing import converter, in_order
from braidflow.comm.buckets import BucketLayout
from braidflow.compiler.plan import Instruction, Plan, Register
from braidflow.job.ir import (
    Bucket,
    FromLocal,
    Job,
    Op,
    Origin,
    Sharded,
    ToLayout,
    ToLocal,
    Update,
    Value,
)
from braidflow.job.scope import Scope
from braidflow.sbp import boxing
from braidflow.sbp.calls import Call, Operand, TensorSpec
from braidflow.sbp.layout import broadcast_on
from braidflow.sbp.registry import base_name
from braidflow.sbp.signatures import Kernel
from braidflow.tensor.kernels import rank_kernel
from braidflow.tensor.pieces import adopt_piece

aten = torch.ops.aten
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def lower(job: Job) -> Plan:
    return _Lowering(job).plan()


class _Lowering:
    def __init__(self, job: Job) -> None:
        self._job, self._rank = job, world.get_rank()
        self._instructions: list[Instruction] = []
        self._origin = Origin(Scope(job.name))
        self._updates = Register()
        self._fed = {feed.value: Register(self._local_spec(feed.value)) for feed in job.feeds}
        self._registers = {value: fed for value, fed in self._fed.items() if self._holds(value)}
        # All-reduces: each value's bucket, each bucket's buffer, and the waits still owed.
        self._packed_into: dict[Value, list[tuple[Op, int]]] = {}
        self._buffers: dict[Op, tuple[BucketLayout, Register]] = {}
        self._waits: dict[Value, tuple[Op, Register]] = {}
        for op in job.ops:
            if isinstance(op.action, Bucket):
                for index, value in enumerate(op.inputs):
                    self._packed_into.setdefault(value, []).append((op, index))

    def plan(self) -> Plan:
        job = self._job
        for feed in job.feeds:
            if feed.kind == "input" and self._holds(feed.value):
                self._apply(torch.Tensor.contiguous, [feed.value], feed.value, aliases=True)
            self._pack(feed.value)
        for op in job.ops:
            if not isinstance(op.action, Update):
                self._origin = op.origin
                self._lower(op)
                for value in op.outputs:
                    self._pack(value)
        # Whatever still has to be read is copied out before any fed tensor changes.
        outputs = tuple(
            self._detached(v, outlives_step=True) if self._holds(v) else None for v in job.outputs
        )
        updates = [op for op in job.ops if isinstance(op.action, Update)]
        calls = [self._update_operands(op) for op in updates]
        writes = [(t, self._detached(v)) for t, v in job.writes.items() if self._holds(t)]
        for target, register in writes:
            self._emit(torch.Tensor.copy_, [self._fed[target], register])
        for op, operands in zip(updates, calls, strict=True):
            self._origin = op.origin
            self._update(op, operands)
        while self._waits:
            self._read(next(iter(self._waits)))
        instructions = _needed(self._instructions, outputs)
        return Plan(job.name, tuple(self._fed.values()), self._updates, instructions, outputs)

    def _lower(self, op: Op) -> None:
        match op.action:
            case Call() as call:
                self._call(op, call, Kernel(call.op, call.args, call.kwargs))
            case Sharded(call=call, choice=choice):
                if (kernel := rank_kernel(call, choice)) is None:
                    return
                if (*choice.inputs, *choice.produced)[0].holds(self._rank):
                    self._call(op, call, kernel)
                else:
                    self._emit(kernel.function, [])
            case ToLayout():
                self._convert(*op.inputs, *op.outputs)
            case FromLocal():
                (whole,) = op.outputs
                assert whole.layout is not None
                if self._holds(whole):
                    adopt = functools.partial(adopt_piece, whole.spec, whole.layout)
                    self._apply(adopt, op.inputs, whole, aliases=True, has_effect=True)
            case ToLocal() if self._holds(op.inputs[0]):
                self._apply(torch.Tensor.contiguous, op.inputs, op.outputs[0], aliases=True)
            case ToLocal():
                spec = op.outputs[0].spec
                empty = functools.partial(
                    torch.empty, spec.shape, dtype=spec.dtype, device=spec.device
                )
                self._apply(empty, [], op.outputs[0])
            case Bucket() if self._holds(op.inputs[0]):
                layout, buffer = self._buffers[op]
                self._emit(layout.start, [buffer], wait := Register())
                self._waits.update(dict.fromkeys(op.outputs, (op, wait)))

    def _call(self, op: Op, call: Call, kernel: Kernel) -> None:
        inputs = tuple(map(self._read, op.inputs))
        if call.op is aten.as_strided.default:
            self._emit(_restrided(call.inputs[0]), inputs, moved := Register(None, inputs[0]))
            inputs = (moved,)
        shares = call.op.is_view or base_name(call.op) in _UNDECLARED_VIEWS
        outputs = tuple(self._define(value, inputs[0] if shares else None) for value in op.outputs)
        function, args, kwargs = kernel
        self._instructions.append(
            Instruction(
                function, args, inputs, outputs, op.origin, kwargs, call.returns, op.has_effect
            )
        )

    def _convert(self, before: Value, after: Value) -> None:
        assert after.layout is not None
        source = before.layout or broadcast_on(after.layout.placement)
        sends, receives = source.holds(self._rank), self._holds(after)
        if not boxing.plan(after.spec.shape, source, after.layout):
            if receives:
                dense = functools.partial(in_order, order=after.spec.axis_order)
                self._apply(dense, [before], after, aliases=True)
        elif sends or receives:
            convert = converter(after.spec, source, after.layout)
            inputs = [self._read(before)] if sends else []
            outputs = [self._define(after)] if receives else []
            self._emit(convert if sends else functools.partial(convert, None), inputs, *outputs)

    def _pack(self, value: Value) -> None:
        """Copy a value into its bucket at once, so that its own memory can go."""
        for op, index in self._packed_into.get(value, []) if self._holds(value) else []:
            if op not in self._buffers:
                assert isinstance(op.action, Bucket) and value.layout is not None
                members = [self._local_spec(output) for output in op.outputs]
                peers = value.layout.peers(self._rank, op.action.axes)
                layout = BucketLayout(members, peers, boxing.reduction_of(value.layout))
                self._buffers[op] = layout, Register()
                self._emit(layout.allocate, [], self._buffers[op][1])
            layout, buffer = self._buffers[op]
            part = self._define(op.outputs[index], buffer)
            args = (Operand(0), *layout.geometry(index))
            self._instructions.append(
                Instruction(torch.as_strided, args, (buffer,), (part,), self._origin)
            )
            self._emit(torch.Tensor.copy_, [part, self._read(value)])

    def _update_operands(self, op: Op) -> list[tuple[Register, Register]]:
        half = len(op.inputs) // 2
        pairs = zip(op.inputs[:half], op.inputs[half:], strict=True)
        return [(self._fed[v], self._detached(grad)) for v, grad in pairs if self._holds(v)]

    def _update(self, op: Op, pairs: list[tuple[Register, Register]]) -> None:
        assert isinstance(op.action, Update)
        inputs = (self._updates, *(p for p, _ in pairs), *(g for _, g in pairs))
        operands = [Operand(index) for index in range(1, len(inputs))]
        args = (Operand(0), op.action.number, operands[: len(pairs)], operands[len(pairs) :])
        if pairs:
            self._instructions.append(
                Instruction(_run_update, args, inputs, (), op.origin, returns=None, has_effect=True)
            )

    def _read(self, value: Value) -> Register:
        if value in self._waits:
            bucket, wait = self._waits[value]
            self._emit(operator.call, [wait])
            for output in bucket.outputs:
                del self._waits[output]
        return self._registers[value]

    def _detached(self, value: Value, outlives_step: bool = False) -> Register:
        """Return a register with the value that shares no memory with a fed tensor."""
        register = self._read(value)
        # A loss that is kept must not keep a whole bucket of gradients alive.
        in_bucket = outlives_step and any(
            register.root is buffer for _, buffer in self._buffers.values()
        )
        if not in_bucket and register.root not in self._fed_registers:
            return register
        self._emit(torch.clone, [register], copy := Register(register.spec))
        return copy

    @functools.cached_property
    def _fed_registers(self) -> set[Register]:
        return set(self._fed.values())

    def _apply(
        self,
        function: Callable[..., Any],
        values: Sequence[Value],
        result: Value,
        aliases: bool = False,
        has_effect: bool = False,
    ) -> None:
        inputs = tuple(map(self._read, values))
        output = self._define(result, inputs[0] if aliases else None)
        self._emit(function, inputs, output, has_effect=has_effect)

    def _emit(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Register],
        *outputs: Register,
        has_effect: bool = True,
    ) -> None:
        args = tuple(map(Operand, range(len(inputs))))
        returns = Operand(0) if outputs else None
        self._instructions.append(
            Instruction(
                function, args, tuple(inputs), outputs, self._origin, {}, returns, has_effect
            )
        )

    def _define(self, value: Value, owner: Register | None = None) -> Register:
        self._registers[value] = Register(self._local_spec(value), owner)
        return self._registers[value]

    def _holds(self, value: Value) -> bool:
        return value.layout is None or value.layout.holds(self._rank)

    def _local_spec(self, value: Value) -> TensorSpec:
        if value.layout is None or not value.layout.split_dims:
            return value.spec
        return value.spec.resized(value.layout.local_shape(value.spec.shape, self._rank))


def _run_update(updates: Sequence[Callable[..., None]], number: int, *tensors: Any) -> None:
    updates[number](*tensors)


def _restrided(spec: TensorSpec) -> Callable[[torch.Tensor], torch.Tensor]:
    """`as_strided` addresses memory, so its operand must lie there as it was recorded."""

    def restride(x: torch.Tensor) -> torch.Tensor:
        if x.stride() == spec.stride and x.storage_offset() == spec.offset:
            return x
        memory = x.new_zeros(spec.reach)
        return memory.as_strided(spec.shape, spec.stride, spec.offset).copy_(x)

    return restride


def _needed(
    instructions: Sequence[Instruction], outputs: Sequence[Register | None]
) -> tuple[Instruction, ...]:
    needed = set(outputs)
    kept = []
    for instruction in reversed(instructions):
        if instruction.has_effect or not needed.isdisjoint(instruction.outputs):
            kept.append(instruction)
            needed.update(instruction.inputs)
    return tuple(reversed(kept))
