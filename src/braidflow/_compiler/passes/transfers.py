"""Lower the ops that communicate: each starts where it stands, and is waited for when it is read.

All ranks wait at the same places in the job, whether or not they take part in the reading op.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import torch

from braidflow._compiler.ir.job import Bucket, Job, Op, Value
from braidflow._compiler.ir.plan import Register
from braidflow._compiler.passes.emitter import Emitter, holds, local_spec
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import async_converter, converter, dense_in_order
from braidflow._tensor.comm.groups import BucketLayout
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.layout import B, broadcast_on
from braidflow._tensor.layout.regions import Window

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
