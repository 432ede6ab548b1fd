"""How a saved graph follows its free sizes, and how the two formats store that.

A *case* is a net, with an expression for each argument that depends on the sizes. Its *regions*
are the sizes for which a recording has proved it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._oneflow.proto import messages
from braidflow._tensor.layout.calls import Call
from braidflow._tools.serving import expressions
from braidflow._tools.serving.expressions import Bounds, Expression
from braidflow._tools.serving.net import CPU, CallArguments, Net, replay

BATCH = "batch"
Sizes = tuple[int, ...]
"""A size for each free axis. The first is the batch, which is 1 if no input has it."""
Arguments = dict[Op, dict[int, Expression]]
"""What replaces some of an op's arguments, by their position among the flattened ones."""
MOST_TRIED = 1 << 14
_MOST_SHOWN = 12


class Axis(NamedTuple):
    """A size that callers choose."""

    name: str
    places: tuple[tuple[str, int], ...]
    """The blob and the dimension of each input that has it."""
    values: Sequence[int]
    """The allowed sizes, in rising order. They are a `range` if they have no gap."""

    def tried(self) -> list[int]:
        """Return the sizes for which saving looks for a recording."""
        return sorted({*self.values[:MOST_TRIED], self.values[-1]})

    def described(self) -> str:
        values = self.values
        if len(values) > 2 and isinstance(values, range):
            return f"{values[0]} to {values[-1]}"
        if len(values) > _MOST_SHOWN:
            return f"{values[0]}, {values[1]}, {values[2]}, ... or {values[-1]}"
        return " or ".join(map(str, values))


def allowed(values: Sequence[int]) -> Sequence[int]:
    """Return some sizes in the form of `Axis.values`."""
    ordered = sorted(set(values))
    whole = range(ordered[0], ordered[-1] + 1)
    return whole if len(whole) == len(ordered) else ordered


class Region(NamedTuple):
    limits: tuple[Bounds, ...]
    guards: tuple[Expression, ...] = ()

    @classmethod
    def point(cls, sizes: Sizes) -> Region:
        return cls(tuple((size, size) for size in sizes))

    def admits(self, sizes: Sizes) -> bool:
        for size, (low, high) in zip(sizes, self.limits, strict=True):
            if not low <= size <= high:
                return False
        return all(expressions.holds(guard, sizes) for guard in self.guards)


@dataclass(eq=False)
class Case:
    net: Net
    arguments: Arguments = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)

    def admits(self, sizes: Sizes) -> bool:
        return any(region.admits(sizes) for region in self.regions)

    def call_arguments(self, op: Op, sizes: Sequence[Any]) -> CallArguments:
        assert op.call is not None
        if op not in self.arguments:
            return op.call.args, op.call.kwargs
        values, structure = torch_internals.tree_flatten((op.call.args, op.call.kwargs))
        for position, expression in self.arguments[op].items():
            try:
                value = expressions.evaluate(expression, sizes)
            except ArithmeticError as error:
                raise ValueError(f"an argument has no value: {error}") from error
            is_real = type(values[position]) is float and type(value) is int
            values[position] = float(value) if is_real else value
        return torch_internals.tree_unflatten(values, structure)

    def is_linear(self, axis: int) -> bool:
        found = (x for each in self.arguments.values() for x in each.values())
        return all(expressions.degree(expression, axis) <= 1 for expression in found)

    def job_at(self, job: Job, axes: Sequence[Axis], sizes: Sizes, device: Any = CPU) -> Job:
        """Infer the net's job, or a part that was cut from it, for some sizes."""
        shapes = shapes_at(self.net, axes, sizes)
        return replay(job, device, shapes, lambda op, _: self.call_arguments(op, sizes))


def shapes_at(net: Net, axes: Sequence[Axis], sizes: Sizes) -> dict[Value, list[int]]:
    shapes: dict[Value, list[int]] = {}
    for axis, size in zip(axes, sizes, strict=True):
        for blob, dim in axis.places:
            value = net.blob(blob)
            shapes.setdefault(value, list(value.spec.shape))[dim] = size
    return shapes


def recorded_sizes(net: Net, axes: Sequence[Axis]) -> Sizes:
    """Return the sizes at which a net was recorded."""
    found = [{net.blob(blob).spec.shape[dim] for blob, dim in axis.places} or {1} for axis in axes]
    if any(len(sizes) > 1 for sizes in found):
        raise SavedModelError(f"the inputs of {net.job.name} differ in a size that they share")
    return tuple(sizes.pop() for sizes in found)


def along(axes: Sequence[Axis], axis: int, through: Sizes) -> Iterator[Sizes]:
    """Yield the allowed sizes that differ from `through` in one axis."""
    return ((*through[:axis], size, *through[axis + 1 :]) for size in axes[axis].tried())


def corners(axes: Sequence[Axis]) -> list[Sizes]:
    return [*itertools.product(*(sorted({axis.values[0], axis.values[-1]}) for axis in axes))]


def named(axes: Sequence[Axis], sizes: Sizes) -> str:
    return ", ".join(f"{a.name}={size}" for a, size in zip(axes, sizes, strict=True) if a.places)


def leaves(call: Call | None) -> list[Any]:
    """Return a call's flattened arguments."""
    assert call is not None
    return torch_internals.tree_flatten((call.args, call.kwargs))[0]


# Writing.


def written(axes: Sequence[Axis], cases: Sequence[Case]) -> tuple[list[Any], int]:
    """Return a graph's list of ops, which ends with its rule, and the oldest format for it."""
    if (ops := _in_format_1(axes, cases)) is not None:
        return ops, 1
    rule, nets = messages.SizeRuleConf(), [*{id(case.net): case.net for case in cases}.values()]
    numbers = {id(net): number for number, net in enumerate(nets)}
    positions = {op: number for net in nets for number, op in enumerate(net.job.ops)}
    for net in nets[1:]:
        rule.net.add().op.extend(net.written())
    for name, places, values in axes:
        held = rule.axis.add(name=name, place=[{"input": b, "dim": dim} for b, dim in places])
        if isinstance(values, range):
            held.limits.low, held.limits.high = values[0], values[-1]
        else:
            held.listed.extend(values)
    for case in cases:
        held = rule.case.add(net=numbers[id(case.net)])
        for op, replaced in case.arguments.items():
            for position, expression in replaced.items():
                argument = held.argument.add(op=positions[op], position=position)
                expressions.write(expression, argument.value)
        for limits, guards in case.regions:
            region = held.region.add(limits=[{"low": low, "high": high} for low, high in limits])
            for guard in guards:
                expressions.write(guard, region.guard.add())
    return [*nets[0].written(), messages.OperatorConf(name="size_rule", size_rule_conf=rule)], 2


def _in_format_1(axes: Sequence[Axis], cases: Sequence[Case]) -> list[Any] | None:
    """It holds one case that is linear in the batch from 2 rows on, and nets for single sizes."""
    batch = axes[0]
    if len(axes) > 1 or any(dim for _, dim in batch.places) or len(batch.values) > MOST_TRIED:
        return None
    served: dict[Case, list[int]] = {}
    for size in batch.values:
        if case := next((case for case in cases if case.admits((size,))), None):
            served.setdefault(case, []).append(size)
    main = max(served, key=lambda case: len(served[case]))
    rows = [size for size in served[main] if size > 1]
    is_free = len(rows) > 1 and isinstance(batch.values, range) and batch.values[0] <= 2
    exact = {size: case for case in served for size in served[case]}
    if is_free:
        replaced = (leaves(op.call)[at] for op, each in main.arguments.items() for at in each)
        if not main.is_linear(0) or any(type(value) is not int for value in replaced):
            return None
        exact = {size: case for size, case in exact.items() if size == 1 or case is not main}
        if len(exact) > _MOST_SHOWN or len(rows) + len(exact.keys() - {1}) < batch.values[-1] - 1:
            return None
    elif any(len(sizes) > 1 or case.arguments for case, sizes in served.items()):
        return None
    rule = messages.BatchRuleConf(input=[blob for blob, _ in batch.places])
    if is_free:
        rule.largest, (recorded,) = batch.values[-1], recorded_sizes(main.net, axes)
        for number, op in enumerate(main.net.job.ops):
            for position, expression in main.arguments.get(op, {}).items():
                here, further = (expressions.evaluate(expression, [recorded + n]) for n in (0, 1))
                if type(further) is not int or here != leaves(op.call)[position]:
                    return None
                rule.slope.add(op=number, position=position, per_row=further - here)
    else:
        (recorded,) = recorded_sizes(main.net, axes)
    if recorded not in served[main]:
        return None
    for size, case in exact.items():
        if size != recorded:
            net = Net(case.job_at(case.net.job, axes, (size,)), case.net.names)
            rule.exact[size].op.extend(net.written())
    return [*main.net.written(), messages.OperatorConf(name="batch_rule", batch_rule_conf=rule)]


# Reading. The messages are not trusted.


def read(net: Net, conf: Any) -> tuple[list[Axis], list[Case]]:
    """Read the rule that follows a net's ops. The first case that admits some sizes serves them."""
    if conf.HasField("batch_rule_conf"):
        return _read_format_1(net, conf.batch_rule_conf)
    rule = conf.size_rule_conf
    nets = [net, *(Net.read(net.job.name, held.op) for held in rule.net)]
    axes, cases = list(map(_read_axis, rule.axis)), []
    _check_places(nets, axes)
    for held in rule.case:
        if held.net >= len(nets) or any(len(each.limits) != len(axes) for each in held.region):
            raise SavedModelError(f"a case of {net.job.name} does not fit its nets or its axes")
        cases.append(case := Case(nets[held.net]))
        for argument in held.argument:
            op, _ = _argument(case.net, argument, (int, float))
            expression = expressions.read(argument.value, len(axes))
            case.arguments.setdefault(op, {})[argument.position] = expression
        for region in held.region:
            limits = tuple((each.low, each.high) for each in region.limits)
            guards = tuple(expressions.read(guard, len(axes)) for guard in region.guard)
            case.regions.append(Region(limits, guards))
    if not axes or not cases:
        raise SavedModelError(f"the rule for the sizes of {net.job.name} is empty")
    return axes, cases


def _read_axis(held: Any) -> Axis:
    values = allowed(held.listed) if held.listed else range(held.limits.low, held.limits.high + 1)
    if not values or values[0] < 1:
        raise SavedModelError(f"the sizes of {held.name!r} must be ints from 1")
    return Axis(held.name, tuple((place.input, place.dim) for place in held.place), values)


def _read_format_1(net: Net, rule: Any) -> tuple[list[Axis], list[Case]]:
    exact = {size: Net.read(net.job.name, held.op) for size, held in sorted(rule.exact.items())}
    batch = Axis(BATCH, tuple((blob, 0) for blob in rule.input), ())
    _check_places([net, *exact.values()], [batch])
    (recorded,), main = recorded_sizes(net, [batch]), Case(net)
    for slope in rule.slope:
        op, value = _argument(net, slope, (int,))
        line = expressions.line(0, slope.per_row, value - slope.per_row * recorded)
        main.arguments.setdefault(op, {})[slope.position] = line
    values = allowed([recorded, *exact])
    main.regions.append(Region.point((recorded,)))
    if rule.largest > 1:
        main.regions.append(Region(((2, rule.largest),)))
        values = range(min(values[0], 2), rule.largest + 1)
    cases = [Case(own, {}, [Region.point((size,))]) for size, own in exact.items()]
    return [batch._replace(values=values)], [*cases, main]


def _check_places(nets: Sequence[Net], axes: Sequence[Axis]) -> None:
    for net, axis in itertools.product(nets, axes):
        for blob, dim in axis.places:
            if dim >= net.blob(blob).spec.ndim:
                raise SavedModelError(f"{blob} has no dimension {dim} for {axis.name!r}")


def _argument(net: Net, held: Any, kinds: tuple[type, ...]) -> tuple[Op, Any]:
    values = leaves(net.job.ops[held.op].call) if held.op < len(net.job.ops) else []
    if held.position >= len(values) or type(values[held.position]) not in kinds:
        raise SavedModelError(f"op {held.op} has no size as its argument {held.position}")
    return net.job.ops[held.op], values[held.position]
