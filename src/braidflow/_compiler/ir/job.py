"""A job: a straight-line program over whole tensors, as immutable data.

A job binds real tensors to its feeds, applies its ops in order, and returns its outputs. An op has
an action (what it does), input and output values, and an origin (where it came from). Each value
is computed once. `str(job)` gives lines such as `%3: float32[8,4] S(0)@cpu[0,1] = mm(%1, %2)`.

Saved models store these dataclasses by class name and field name, so neither may change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from braidflow._base.errors import JobError
from braidflow._compiler.ir.scope import Scope
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Call, Operand, TensorSpec
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, shifted
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.routing import Routing


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a job. Values are compared by identity."""

    spec: TensorSpec
    layout: Layout | None = None
    """None for a local tensor. Provisional until boxing has been inserted."""
    uniform: bool = False
    """Whether it is local but equal on all ranks, as a mask is, and so can serve as broadcast."""


def stack_of(part: Value, count: int) -> Value:
    """Describe `count` values like this one, stacked along a new first axis."""
    spec = TensorSpec.dense((count, *part.spec.shape), part.spec.dtype, part.spec.device)
    return Value(spec, part.layout and shifted(part.layout, 1), part.uniform)


@dataclass(frozen=True)
class Feed:
    """A value that is bound to a real tensor at each step."""

    name: str
    kind: Literal["input", "variable", "free", "constant"]
    """A variable is a parameter or a buffer, a free tensor any other that the program reached,
    and a constant one that it made from Python data."""
    value: Value
    stored: Layout | None = None
    """Before compiling: the tensor's real layout, if ZeRO has sharded it. Ops see `value`'s."""
    whole: Layout | None = None
    """After compiling: the layout that the tensor would have if ZeRO had not sharded it."""
    scope: Scope | None = field(default=None, compare=False)
    share: Layout | None = None
    """If each replica updates only some rows: their layout, and that of the gradient and slots."""

    @property
    def updated(self) -> Value:
        """Describe what the optimizer works on."""
        return replace(self.value, layout=self.share) if self.share else self.value


@dataclass(frozen=True)
class ToLayout:
    """Convert a tensor to the layout of the op's output."""

    keeps_sbp: bool = False
    """Whether only the placement is asked for."""


@dataclass(frozen=True, kw_only=True)
class InBucket(ToLayout):
    """A gather or a reduce-scatter that is sent as one with the others whose action is equal.

    They all start at the first, where the inputs of all exist.
    """

    collective: str
    number: int


@dataclass(frozen=True)
class Cut:
    """Take this micro-batch's entry along axis 0."""


@dataclass(frozen=True)
class Join:
    """Stack every micro-batch's value along a new axis 0."""


@dataclass(frozen=True)
class Accumulate:
    """Add up every micro-batch's value, each times `weight`.

    A second input is an earlier sweep's total, which this one adds to in place.
    """

    weight: float = 1


@dataclass(frozen=True)
class Gradient:
    """A variable's gradient for the whole step: summed over micro-batches and ranks, and unscaled.

    The inputs are its terms, one from each sweep.
    """

    variable: str
    is_total: bool = False
    """Whether the input has already been summed over the micro-batches."""


@dataclass(frozen=True)
class FromLocal:
    """Make a global tensor whose pieces are the ranks' local tensors."""


@dataclass(frozen=True)
class ToLocal:
    """Take each rank's piece, under `layout`, as a local tensor."""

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
class Routed:
    """A step in taking rows to their experts, with final layouts.

    "route" makes a value that stands for the way, from each row's expert. The other steps read it
    last: they "dispatch" rows, "compute" on them where they then lie, and "collect" them again.
    """

    step: Literal["route", "dispatch", "compute", "collect"]
    routing: Routing
    call: Call | None = None
    choice: Choice | None = None
    """For a call that treats each row alike, and so reads no route."""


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
    """Whether a last input, a flag, says if the update is to run."""


@dataclass(frozen=True)
class HostCall:
    """A call of a Python function on local tensors, on every rank. It may have any effect.

    So it runs just once where it was recorded: in each micro-batch if the job was recorded on one,
    and otherwise on the whole batch. The calls of one stage and phase keep their order.
    """

    name: str
    function: Callable[..., Sequence[torch.Tensor]]
    """Returns new, contiguous tensors. It must neither change nor keep those that it is given."""
    may_look_ahead: bool = False
    """Whether it may also be called before the step, for a value that `build` reads."""


Action = (
    Call
    | Planned
    | Sharded
    | Routed
    | ToLayout
    | FromLocal
    | ToLocal
    | Cut
    | Join
    | Accumulate
    | Gradient
    | Bucket
    | Update
    | HostCall
)
"""What an op does. A plain `Call` is an ATen call, on local tensors or with provisional layouts."""

Phase = Literal["prepare", "forward", "backward", "weights", "update"]
"""When an op runs: "prepare" once before its sweep, "update" once at the end, and the others for
each micro-batch. "weights" is the part of backward that the zero-bubble schedule puts off."""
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
    """The lines of the user's code, innermost first."""
    phase: Phase = "forward"
    node: int | None = None
    """The number of the autograd node that links a forward op with its backward ops."""
    stage: int = 0
    placement: Placement | None = None
    """The placement of the op's stage. Without one, an op runs where its operands are."""
    sweep: int = 0
    draw: int | None = None
    """The number of a random op whose results depend only on the step's seed and on positions."""
    rows: BatchRows | None = None
    """For such an op, which part of the whole batch's random tensor it computes."""
    is_custom: bool = False
    """Whether an `autograd.Function` wrote this backward op, which then may compute anything."""

    def during(self, phase: Phase) -> Origin:
        """Return the origin in another phase."""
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
        """Whether the op runs for each micro-batch."""
        return self.phase not in ONCE_A_STEP

    @property
    def section(self) -> Section:
        sweep = 0 if self.phase == "update" else self.sweep
        return self.phase, self.stage if self.is_repeated else 0, sweep


@dataclass(frozen=True, eq=False)
class Op:
    """One action applied to values. Ops are compared by identity."""

    action: Action
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def call(self) -> Call | None:
        """The ATen call that the op makes, if any."""
        if isinstance(self.action, (Planned, Sharded, Routed)):
            return self.action.call
        return self.action if isinstance(self.action, Call) else None

    @property
    def has_effect(self) -> bool:
        """Whether the op must run even if nothing reads it: checks, draws, updates, host calls."""
        draws = self.call is not None and self.call.is_random
        return draws or not self.outputs or isinstance(self.action, HostCall)

    @property
    def is_per_micro_batch(self) -> bool:
        """Whether each micro-batch has its own results. A total or a stack has one for all."""
        return self.origin.is_repeated and not isinstance(self.action, (Accumulate, Join))

    def reading(self, renamed: Mapping[Value, Value]) -> Op:
        """Return the op with some of its inputs replaced."""
        inputs = tuple([renamed.get(value, value) for value in self.inputs])
        return self if inputs == self.inputs else Op(self.action, inputs, self.outputs, self.origin)


@dataclass(frozen=True, eq=False)
class Job:
    """What the recorder makes, and what each pass takes and returns."""

    name: str
    feeds: tuple[Feed, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...] = ()
    gradients: Mapping[Value, Value] = field(default_factory=dict)
    """Maps each variable to its gradient, until the optimizer pass has used them."""
    writes: Mapping[Value, Value] = field(default_factory=dict)
    """Maps each feed that the step changes to the value that is left in its tensor."""
    order: Order = ()
    """The schedule of the sections. If it is empty, the ops run once, in order."""

    @property
    def values(self) -> tuple[Value, ...]:
        """Every value, in the order of definition: the feeds, then the ops' outputs."""
        computed = (value for op in self.ops for value in op.outputs)
        return (*(feed.value for feed in self.feeds), *computed)

    @property
    def results(self) -> tuple[Value, ...]:
        """The values that are needed even if no op reads them."""
        return (*self.outputs, *self.gradients.values(), *self.writes.values())

    def rewritten(self, ops: Iterable[Op], renamed: Mapping[Value, Value] | None = None) -> Job:
        """Return the job with new ops. `renamed` maps old results to their replacements."""
        new = renamed or {}
        return replace(
            self,
            ops=tuple(ops),
            outputs=tuple(new.get(value, value) for value in self.outputs),
            gradients={key: new.get(value, value) for key, value in self.gradients.items()},
            writes={key: new.get(value, value) for key, value in self.writes.items()},
        )

    def with_feeds(self, renamed: Mapping[Value, Value]) -> Job:
        """Return the job with some feeds replaced, such as by values of another layout."""
        job = self.rewritten((op.reading(renamed) for op in self.ops), renamed)
        return replace(
            job,
            feeds=tuple(replace(f, value=renamed.get(f.value, f.value)) for f in job.feeds),
            gradients={renamed.get(key, key): value for key, value in job.gradients.items()},
            writes={renamed.get(key, key): value for key, value in job.writes.items()},
        )

    def __str__(self) -> str:
        return _job_text(self)


def verify(job: Job) -> None:
    """Check that a job is well formed, so that a fault is blamed on the pass that made it."""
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
    return JobError(f"in job {job.name}, `{_op_text(op, _value_names(job))}` {what}")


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
        case HostCall(name=name):
            return name
        case Routed(step=step, routing=routing, call=None):
            return f"{step}+all_to_all" if routing.travel_axes else step
        case Gradient():
            return "whole_gradient"
        case Cut() | Join() | Accumulate():
            return f"{type(op.action).__name__.lower()}_micro_batches"
    assert op.call is not None
    return base_name(op.call.op) + ("_" if op.call.written else "")


def _value_names(job: Job) -> dict[Value, str]:
    """Number the values as the text form does."""
    return {value: f"%{number}" for number, value in enumerate(job.values)}


def arguments_text(op: Op, names: Mapping[Value, str]) -> str:
    """Write an op's arguments, with the given names for its inputs."""
    operands = [names.get(value, "%?") for value in op.inputs]
    if (call := op.call) is None:
        return ", ".join(operands)
    keywords = [f"{key}={_argument_text(value, operands)}" for key, value in call.kwargs.items()]
    return ", ".join([*(_argument_text(arg, operands) for arg in call.args), *keywords])


def _op_text(op: Op, names: Mapping[Value, str]) -> str:
    results = ", ".join(_declared(value, names) for value in op.outputs)
    text = f"{results}{' = ' if results else ''}{op_type(op)}({arguments_text(op, names)})"
    return f"{text} in bucket {op.action.number}" if isinstance(op.action, InBucket) else text


def _job_text(job: Job) -> str:
    names = _value_names(job)
    lines = [f"{_declared(feed.value, names)} = {feed.kind} {feed.name!r}" for feed in job.feeds]
    lines += [
        f"{_op_text(op, names)}  # {op.origin.scope.name} {op.origin.phase}" for op in job.ops
    ]
    for word, pairs in (("gradient", job.gradients), ("write", job.writes)):
        lines += [f"{word} {names[key]} <- {names.get(value)}" for key, value in pairs.items()]
    lines += [f"gather {names[f.value]} from {f.share}" for f in job.feeds if f.share]
    lines.append(f"return {', '.join(names.get(value, '%?') for value in job.outputs)}")
    return "\n  ".join([f"job {job.name}:", *lines])


def _declared(value: Value, names: Mapping[Value, str]) -> str:
    return f"{names[value]}: {value.spec}" + (f" {value.layout}" if value.layout else "")


def _argument_text(argument: object, operands: list[str]) -> str:
    if isinstance(argument, Operand):
        return operands[argument.index]
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(_argument_text(item, operands) for item in argument)}]"
    # These would otherwise read differently on each rank.
    if isinstance(argument, torch.device):
        return argument.type
    return "generator" if isinstance(argument, torch.Generator) else repr(argument)
