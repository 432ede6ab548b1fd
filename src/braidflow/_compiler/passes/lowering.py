"""Cut this rank's plan out of a job whose layouts are final."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.aliasing import shares_memory
from braidflow._compiler.ir.job import Job, Op, Origin, Value
from braidflow._compiler.ir.plan import Instruction, Plan, Register, needed
from braidflow._compiler.ir.scope import Scope
from braidflow._compiler.passes import plan_calls
from braidflow._compiler.passes.agreement import ranks_of
from braidflow._compiler.passes.emitter import Emitter, holds, local_spec
from braidflow._compiler.passes.transfers import Transfers
from braidflow._tensor.comm import world
from braidflow._tensor.conversion.pieces import adopt_piece
from braidflow._tensor.eager.kernels import rank_kernel
from braidflow._tensor.layout.calls import Call, Operand
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.signatures import Kernel
from braidflow._tensor.random.noise import derived_seed
from braidflow._tensor.random.positional_draws import positional, shared_seed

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
                self.emit(plan_calls.update, operands)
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
                total = self._fold(plan_calls.accumulate, op.inputs[0], *more)
                self._totals[self.define(op.outputs[0])] = total
            case ir.Join() if holds(op.inputs[0]):
                parts = self._fold(plan_calls.append, op.inputs[0], keeps_term=True)
                after = replace(op.origin, phase="prepare", sweep=op.origin.sweep + 1)
                self.origin = after if (after.section, 0) in self._job.order else self._end
                self.emit(torch.stack, [parts], self.define(op.outputs[0]))
                self.origin = op.origin

    def _call(self, op: Op, call: Call, kernel: Kernel, layout: Layout | None) -> None:
        inputs = tuple(self.registers[value] for value in op.inputs)
        if call.op is aten.as_strided.default:
            moved = Register(None, inputs[0])
            self.emit(plan_calls.restride, [inputs[0], call.inputs[0]], moved)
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
