"""A job: a straight-line program over whole tensors, as immutable data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from braidflow._base.errors import JobError
from braidflow._compiler.ir.scope import Scope
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Call, Operand, TensorSpec
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, shifted
from braidflow._tensor.layout.signatures import base_name


@dataclass(frozen=True, eq=False)
class Value:
    spec: TensorSpec
    layout: Layout | None = None
    """None for a local tensor. Provisional until boxing has been inserted."""
    uniform: bool = False
    """A local tensor made from no fed one, such as a mask. It may serve as a broadcast tensor."""


def stack_of(part: Value, count: int) -> Value:
    """Describe `count` values like this one, stacked along a new first axis."""
    spec = TensorSpec.dense((count, *part.spec.shape), part.spec.dtype, part.spec.device)
    return Value(spec, part.layout and shifted(part.layout, 1), part.uniform)


@dataclass(frozen=True)
class Feed:
    """A value that is bound to a real tensor at each step."""

    name: str
    kind: Literal["input", "variable", "free", "constant"]
    value: Value
    stored: Layout | None = None
    """The layout that the tensor really has, if ZeRO has split it and ops are not to know."""
    whole: Layout | None = None
    """After compiling, the reverse: the layout that ops see of a value that ZeRO has split."""
    scope: Scope | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ToLayout:
    """The same tensor in the layout of the op's output."""

    keeps_sbp: bool = False
    """Only the placement is asked for."""


@dataclass(frozen=True)
class Cut:
    """This micro-batch's entry along axis 0."""


@dataclass(frozen=True)
class Join:
    """Every micro-batch's value, stacked along a new axis 0."""


@dataclass(frozen=True)
class Accumulate:
    """The sum of every micro-batch's value, each times `weight`.

    A second input is an earlier sweep's sum, whose memory this one takes over.
    """

    weight: float = 1


@dataclass(frozen=True)
class Gradient:
    """A variable's gradient for the whole step: summed over micro-batches and ranks, and unscaled.

    The inputs are its terms, one from each sweep.
    """

    variable: str
    is_total: bool = False
    """The input is no micro-batch's term, but has been summed over them already."""


@dataclass(frozen=True)
class FromLocal:
    """A global tensor whose pieces are the ranks' local tensors."""


@dataclass(frozen=True)
class ToLocal:
    """Each rank's piece, under `layout`, as a local tensor."""

    layout: Layout


@dataclass(frozen=True)
class Sharded:
    """An ATen call whose layouts are final. Its inputs are already in them."""

    call: Call
    choice: Choice


@dataclass(frozen=True)
class Planned:
    """An ATen call whose layouts a search has chosen. Its inputs have yet to reach them."""

    call: Call
    choice: Choice


@dataclass(frozen=True)
class Bucket:
    """Several all-reduces along the same mesh axes, sent as one."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Update:
    """An optimizer's update of one group. The inputs are its variables, then their gradients."""

    algorithm: str
    number: int
    """Which of the step's update functions to call. They hold the state and hyperparameters."""
    guarded: bool = False
    """A last input says whether to update at all."""


Action = (
    Call
    | Planned
    | Sharded
    | ToLayout
    | FromLocal
    | ToLocal
    | Cut
    | Join
    | Accumulate
    | Gradient
    | Bucket
    | Update
)

Phase = Literal["prepare", "forward", "backward", "weights", "update"]
""""prepare" runs once before its sweep, "update" once at the end, the rest for each micro-batch."""
ONCE_A_STEP = ("prepare", "update")
Section = tuple[Phase, int, int]
"""A phase of one stage, in one sweep. A sweep is a loop over micro-batches of one size."""
Order = tuple[tuple[Section, int], ...]
"""Sections as they run, each with the number of its micro-batch."""
BatchRows = tuple[int, int, int, int]
"""Where a sweep's first micro-batch lies in the whole batch: the axis, the number of blocks along
it, the length of a whole block, and the start within each block."""


@dataclass(frozen=True)
class Origin:
    """Where an op came from. Ops that a pass adds take the origin of the op that they serve."""

    scope: Scope
    source: tuple[str, ...] = ()
    phase: Phase = "forward"
    node: int | None = None
    """The number of the autograd node that links a forward op with its backward ops."""
    stage: int = 0
    placement: Placement | None = None
    """Where the op's stage lies. Without one, an op runs where its operands are."""
    sweep: int = 0
    draw: int | None = None
    """The number of a random op whose draws depend only on the step's seed and on positions."""
    rows: BatchRows | None = None
    """Where in the whole batch's draw the sweep's first micro-batch lies: the axis, the number of
    blocks along it, the length of a whole block, and the start within each."""
    is_custom: bool = False
    """Whether an `autograd.Function` wrote this backward op, so that it may be no derivative."""

    def during(self, phase: Phase) -> Origin:
        return replace(self, phase=phase)

    @property
    def line(self) -> str:
        """The line of the user's code, such as "model.py:41", or "" if none is known."""
        return self.source[0] if self.source else ""

    def with_line(self, message: str) -> str:
        """Put the line of the user's code in front of an error message."""
        return f"{self.line}: {message}" if self.source else message

    @property
    def is_repeated(self) -> bool:
        return self.phase not in ONCE_A_STEP

    @property
    def section(self) -> Section:
        sweep = 0 if self.phase == "update" else self.sweep
        return self.phase, self.stage if self.is_repeated else 0, sweep


@dataclass(frozen=True, eq=False)
class Op:
    action: Action
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def call(self) -> Call | None:
        if isinstance(self.action, (Planned, Sharded)):
            return self.action.call
        return self.action if isinstance(self.action, Call) else None

    @property
    def has_effect(self) -> bool:
        """Whether the op must run even if nothing reads it: checks, draws and updates."""
        return not self.outputs or (self.call is not None and self.call.is_random)

    @property
    def is_per_micro_batch(self) -> bool:
        """Whether each micro-batch has its own results, where a sum or a stack has one for all."""
        return self.origin.is_repeated and not isinstance(self.action, (Accumulate, Join))

    def reading(self, renamed: Mapping[Value, Value]) -> Op:
        inputs = tuple([renamed.get(value, value) for value in self.inputs])
        return self if inputs == self.inputs else Op(self.action, inputs, self.outputs, self.origin)


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    feeds: tuple[Feed, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...] = ()
    gradients: Mapping[Value, Value] = field(default_factory=dict)
    """From a variable to its gradient, until the optimizer pass has used them."""
    writes: Mapping[Value, Value] = field(default_factory=dict)
    """From a fed value to what the step leaves in its tensor."""
    order: Order = ()
    """Empty if the ops just run once, as they stand."""

    @property
    def values(self) -> tuple[Value, ...]:
        """Every value, in the order of definition: the feeds, then the ops' outputs."""
        computed = (value for op in self.ops for value in op.outputs)
        return (*(feed.value for feed in self.feeds), *computed)

    @property
    def results(self) -> tuple[Value, ...]:
        return (*self.outputs, *self.gradients.values(), *self.writes.values())

    def rewritten(self, ops: Iterable[Op], renamed: Mapping[Value, Value] | None = None) -> Job:
        """Return the job with other ops, among which some results go by other values."""
        new = renamed or {}
        return replace(
            self,
            ops=tuple(ops),
            outputs=tuple(new.get(value, value) for value in self.outputs),
            gradients={key: new.get(value, value) for key, value in self.gradients.items()},
            writes={key: new.get(value, value) for key, value in self.writes.items()},
        )

    def with_feeds(self, renamed: Mapping[Value, Value]) -> Job:
        """Return the job with other values, such as ones of another layout, for some feeds."""
        job = self.rewritten((op.reading(renamed) for op in self.ops), renamed)
        return replace(
            job,
            feeds=tuple(replace(f, value=renamed.get(f.value, f.value)) for f in job.feeds),
            gradients={renamed.get(key, key): value for key, value in job.gradients.items()},
            writes={renamed.get(key, key): value for key, value in job.writes.items()},
        )

    def __str__(self) -> str:
        return job_text(self)


def op_type(op: Op) -> str:
    """Name what an op does. A change of layout is named by its collectives."""
    match op.action:
        case ToLayout():
            (before,), (after,) = op.inputs, op.outputs
            assert after.layout is not None
            source = before.layout or broadcast_on(after.layout.placement)
            steps = boxing_plan.plan(after.spec.shape, source, after.layout)
            return "+".join(step.kind for step in steps) or "to_global"
        case FromLocal():
            return "local_to_global"
        case ToLocal():
            return "to_local"
        case Bucket():
            return "all_reduce"
        case Update(algorithm=algorithm):
            return f"{algorithm}_update"
        case Gradient():
            return "whole_gradient"
        case Cut() | Join() | Accumulate():
            return f"{type(op.action).__name__.lower()}_micro_batches"
    assert op.call is not None
    return base_name(op.call.op) + "_" * bool(op.call.written)


def value_names(job: Job) -> dict[Value, str]:
    return {value: f"%{number}" for number, value in enumerate(job.values)}


def arguments_text(op: Op, names: Mapping[Value, str]) -> str:
    operands = [names.get(value, "%?") for value in op.inputs]
    if (call := op.call) is None:
        return ", ".join(operands)
    keywords = [f"{key}={_argument(value, operands)}" for key, value in call.kwargs.items()]
    return ", ".join([*(_argument(arg, operands) for arg in call.args), *keywords])


def op_text(op: Op, names: Mapping[Value, str]) -> str:
    results = ", ".join(_declared(value, names) for value in op.outputs)
    return f"{results}{' = ' * bool(results)}{op_type(op)}({arguments_text(op, names)})"


def job_text(job: Job) -> str:
    names = value_names(job)
    lines = [f"{_declared(feed.value, names)} = {feed.kind} {feed.name!r}" for feed in job.feeds]
    lines += [f"{op_text(op, names)}  # {op.origin.scope.name} {op.origin.phase}" for op in job.ops]
    for word, pairs in (("gradient", job.gradients), ("write", job.writes)):
        lines += [f"{word} {names[key]} <- {names.get(value)}" for key, value in pairs.items()]
    lines.append(f"return {', '.join(names.get(value, '%?') for value in job.outputs)}")
    return "\n  ".join([f"job {job.name}:", *lines])


def _declared(value: Value, names: Mapping[Value, str]) -> str:
    return f"{names[value]}: {value.spec}" + (f" {value.layout}" if value.layout else "")


def _argument(argument: Any, operands: list[str]) -> str:
    if isinstance(argument, Operand):
        return operands[argument.index]
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(_argument(item, operands) for item in argument)}]"
    # These would otherwise read differently on each rank.
    if isinstance(argument, torch.device):
        return argument.type
    return "generator" if isinstance(argument, torch.Generator) else repr(argument)


def verify(job: Job) -> None:
    defined = {feed.value for feed in job.feeds}
    for op in job.ops:
        if not defined.issuperset(op.inputs):
            raise _fault(job, op, "reads a value before it is made")
        if not defined.isdisjoint(op.outputs):
            raise _fault(job, op, "makes a value a second time")
        defined.update(op.outputs)
        if (call := op.call) is not None:
            expected = [(spec.shape, spec.dtype) for spec in call.inputs]
            if [(value.spec.shape, value.spec.dtype) for value in op.inputs] != expected:
                raise _fault(job, op, "reads values of another shape or dtype than it was made for")
        if isinstance(op.action, Sharded):
            for value, layout in zip(op.inputs, op.action.choice.inputs, strict=True):
                if value.layout is not layout and not value.uniform:
                    raise _fault(job, op, f"needs {layout} but reads {value.layout}")
    if not defined.issuperset(job.results):
        raise JobError(f"job {job.name} returns a value that no op makes")


def _fault(job: Job, op: Op, what: str) -> JobError:
    return JobError(f"in job {job.name}, `{op_text(op, value_names(job))}` {what}")
