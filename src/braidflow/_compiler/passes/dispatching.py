"""Write out each routed op's trip, and keep the rows at their experts for as long as they can be.

By itself, a routed product dispatches its rows, multiplies them, and collects the results. But an
op that treats each row alike can run wherever the rows are. So the activation between two products
runs at the experts, in forward and in backward, and only a layer's input and output travel.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from braidflow._base.sizes import estimate, surely_divides
from braidflow._compiler.ir.job import Job, Op, Origin, Routed, Sharded, ToLayout, Value
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.choice import Choice, row_wise_signature
from braidflow._tensor.layout.layout import B, Layout, P, Split
from braidflow._tensor.routed_ops import IDS, ROUTED, ROUTED_MM, routing_of, row_operands
from braidflow._tensor.routing import Routing

_ADD = torch.ops.aten.add.Tensor


def dispatch_rows(job: Job) -> Job:
    """Replace the routed ops of a boxed job. Pruning then drops the way of each value not taken."""
    if not any(op.call is not None and op.call.op in ROUTED for op in job.ops):
        return job
    ops: list[Op] = []
    trips: dict[object, _Trip] = {}
    trip_of: dict[Value, _Trip] = {}
    sources: dict[Value, Value] = {}
    """What a value is converted from, if that leaves every rank the same shard."""
    for op in job.ops:
        loop = op.origin.is_repeated, op.origin.sweep
        if op.call is not None and op.call.op in ROUTED:
            routing, ids = routing_of(op.call, _simplest_layouts(op)), op.inputs[IDS]
            if (key := (sources.get(ids, ids), routing, loop)) not in trips:
                trips[key] = _Trip(op, routing, ops, sources)
            trips[key].add_routed(op, op.call)
            if op.call.op is ROUTED_MM:
                trip_of[op.outputs[0]] = trips[key]
            continue
        if isinstance(op.action, ToLayout) and _moves_nothing(op):
            sources[op.outputs[0]] = sources.get(op.inputs[0], op.inputs[0])
        trip = next((trip_of[value] for value in op.inputs if value in trip_of), None)
        if trip is not None and trip.loop == loop and trip.add_twin(op):
            trip_of.update(dict.fromkeys(op.outputs, trip))
            if trip.is_sum_of_collected(op):
                trip.collect(op.outputs[0], op.origin)
                continue
        ops.append(op)
    return job.rewritten(ops)


def _moves_nothing(op: Op) -> bool:
    layouts = _simplest_layouts(op)
    return len(layouts) == 2 and layouts[0] is layouts[1]


def _layouts(op: Op) -> tuple[Layout, ...]:
    """Return the layouts of a call's operands and results, or none if it is local."""
    if not isinstance(op.action, Sharded):
        return ()
    return *op.action.choice.inputs, *op.action.choice.produced


def _simplest_layouts(op: Op) -> tuple[Layout, ...]:
    """Also for a conversion, and with a plain split of the rows where that gives equal shards."""
    values = (*op.inputs, *op.outputs)
    layouts = [value.layout for value in values] if op.call is None else _layouts(op)
    found = []
    for value, layout in zip(values, layouts, strict=False):
        if layout is not None:
            axes = [a for a, sbp in enumerate(layout.sbp) if isinstance(sbp, Split) and not sbp.dim]
            splits = {layout.sbp[axis] for axis in axes}
            if len(splits) == 1 and type(split := splits.pop()) is Split and split.outer == 1:
                unit = split.inner * math.prod(layout.mesh[axis] for axis in axes)
                if surely_divides(unit, value.spec.shape[0]):
                    layout = layout.changed(dict.fromkeys(axes, Split(0)))
            found.append(layout)
    return tuple(found)


class _Trip:
    """The ops that share one route. A value's twin is its rows as they lie at their experts.

    Along an axis on which every rank has all rows and picks those of its own experts, a value may
    be a partial sum. Its twin is then that of the total.
    """

    def __init__(
        self, first: Op, routing: Routing, ops: list[Op], sources: Mapping[Value, Value]
    ) -> None:
        self.loop = first.origin.is_repeated, first.origin.sweep
        self._routing, self._ops, self._sources = routing, ops, sources
        self._picking = set(routing.expert_axes) - set(routing.travel_axes)
        self._twins: dict[Value, Value] = {}
        self._collected: set[Value] = set()
        ids = first.inputs[IDS]
        self._route = Value(ids.spec, routing.rows, ids.uniform)
        ops.append(Op(Routed("route", routing), (ids,), (self._route,), first.origin))

    def add_routed(self, op: Op, call: Call) -> None:
        inputs, layouts, (result,) = list(op.inputs[:IDS]), _layouts(op), op.outputs
        for position in row_operands(call):
            inputs[position] = self._twin(inputs[position], layouts[position:], op.origin)
        # A weight that only tells the layout has served its purpose.
        call = replace(call, args=call.args[:4], inputs=call.inputs[: IDS + 1])
        made = self._at_experts(result, result.layout) if call.op is ROUTED_MM else result
        compute = Routed("compute", self._routing, call)
        self._ops.append(Op(compute, (*inputs, self._route), (made,), op.origin))
        if call.op is ROUTED_MM:
            self._twins[result] = made
            self.collect(result, op.origin)

    def collect(self, value: Value, origin: Origin) -> None:
        """Make a value from its twin."""
        inputs = self._twins[value], self._route
        self._ops.append(Op(Routed("collect", self._routing), inputs, (value,), origin))
        self._collected.add(value)

    def is_sum_of_collected(self, op: Op) -> bool:
        """Tell whether an op adds two products, which had better come back as one."""
        is_sum = op.call is not None and op.call.op is _ADD and len(op.inputs) == 2
        return is_sum and self._collected.issuperset(op.inputs)

    def add_twin(self, op: Op) -> bool:
        """Repeat an op on its operands' twins, if that gives the twins of its results."""
        if isinstance(op.action, ToLayout):
            return self._add_conversion(op)
        if not isinstance(op.action, Sharded if self._routing.rows else Call):
            return False
        if (rows := self._rows_of(op)) is None:
            return False
        layouts = _layouts(op)
        inputs = tuple(
            self._twin(value, layouts[position:], op.origin) if position in rows else value
            for position, value in enumerate(op.inputs)
        )
        outputs = tuple(replace(v, layout=v.layout and self._moved(v.layout)) for v in op.outputs)
        action: Call | Sharded | Routed = op.action
        if self._routing.expert_axes:
            held = [self._moved(a) if at in rows else a for at, a in enumerate(layouts)]
            made = tuple(map(self._moved, layouts[len(inputs) :]))
            choice = Choice(tuple(held[: len(inputs)]), made, made)
            action = Routed("compute", self._routing, op.call, choice)
        self._ops.append(Op(action, inputs, outputs, op.origin))
        self._twins.update(zip(op.outputs, outputs, strict=True))
        return True

    def _add_conversion(self, op: Op) -> bool:
        """Pass a twin on through a conversion that moves no row."""
        (before,), (after,), layouts = op.inputs, op.outputs, _simplest_layouts(op)
        if len(layouts) < 2 or layouts[0].placement != layouts[1].placement:
            return False
        for axis, (old, new) in enumerate(zip(layouts[0].sbp, layouts[1].sbp, strict=True)):
            is_same = old == new or layouts[0].mesh[axis] == 1
            if not (is_same or (axis in self._picking and {old, new} == {B, P})):
                return False
        twin = self._twins[after] = self._twins[before]
        if not self._routing.expert_axes:
            self._twins[after] = replace(after)
            self._ops.append(Op(op.action, (twin,), (self._twins[after],), op.origin))
        return True

    def _rows_of(self, op: Op) -> set[int] | None:
        """Return the positions of the operands that have rows, if the op can run at the experts.

        Beside twins, it may read a narrower value, such as a row's weight, which then travels too.
        """
        call, layouts = op.call, _simplest_layouts(op)
        assert call is not None
        widest = max((estimate(value.spec.nbytes) for value in op.outputs), default=0)
        twins = {position for position, value in enumerate(op.inputs) if value in self._twins}
        narrow = {
            position
            for position, value in enumerate(op.inputs)
            if value.spec.ndim == op.inputs[min(twins)].spec.ndim
            and estimate(value.spec.shape[0]) == estimate(self._route.spec.shape[0])
            and estimate(value.spec.nbytes) < widest
        }
        results = set(range(len(op.inputs), len(layouts)))
        for rows in () if op.has_effect else (twins, twins | narrow):
            present = [Split(0) if position in rows else B for position in range(len(op.inputs))]
            found = row_wise_signature(call, present)
            if found is None or set(found.outputs) != {Split(0)}:
                continue
            tensors = enumerate(layouts)
            if all(self._fits(a, at in rows | results, at in twins | results) for at, a in tensors):
                return rows
        return None

    def _fits(self, layout: Layout, has_rows: bool, may_be_partial: bool) -> bool:
        """Tell whether a tensor is split as the route's rows are, or else whole along its axes."""
        assert self._routing.rows is not None
        for axis, (sbp, rows) in enumerate(zip(layout.sbp, self._routing.rows.sbp, strict=True)):
            if axis in self._picking:
                fits = sbp == B or (sbp == P and may_be_partial)
            elif isinstance(rows, Split):
                fits = sbp == (rows if has_rows else B)
            else:
                fits = not (has_rows and isinstance(sbp, Split) and sbp.dim == 0)
            if not fits and layout.mesh[axis] > 1:
                return False
        return layout.placement == self._routing.rows.placement

    def _twin(self, value: Value, layouts: tuple[Layout, ...], origin: Origin) -> Value:
        """Return a value's twin, by dispatching it if need be. Its layout is the first given."""
        if value not in self._twins and self._routing.expert_axes:
            value = self._sources.get(value, value)
        if value not in self._twins:
            twin = self._twins[value] = self._at_experts(value, layouts[0] if layouts else None)
            dispatch = Routed("dispatch", self._routing)
            self._ops.append(Op(dispatch, (value, self._route), (twin,), origin))
        return self._twins[value]

    def _at_experts(self, value: Value, layout: Layout | None) -> Value:
        spec = TensorSpec.dense(value.spec.shape, value.spec.dtype, value.spec.device)
        return Value(spec, layout and self._moved(layout), value.uniform and layout is None)

    def _moved(self, layout: Layout) -> Layout:
        """Return a twin's layout. With split experts it is an estimate: that of an even load."""
        if not (axes := self._routing.expert_axes):
            return layout
        rows = [axis for axis, sbp in enumerate(layout.sbp) if getattr(sbp, "dim", None) == 0]
        return layout.changed(dict.fromkeys((*axes, *rows), Split(0)))
