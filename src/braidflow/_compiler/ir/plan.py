"""A plan: one rank's part of a job, as calls on plain local tensors.

A plan is immutable data. Any process can make one for any rank, print it and compare it with
another. It holds no tensor or process group, and no closure but a host call's: `runtime/binding.py`
finds the function that carries out each instruction.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.job import BatchRows, Order, Origin, Routed
from braidflow._tensor.layout.calls import Call, Operand, TensorSpec, filled
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.regions import Region
from braidflow._tensor.layout.signatures import base_name

_ONE_TENSOR = Operand(0)


@dataclass(frozen=True, eq=False)
class Plan:
    """Two plans are equal if they print alike, whichever objects their registers are."""

    name: str
    rank: int
    feeds: tuple[Register, ...]
    """For a whole step: one for each of the job's feeds, then one for the list of updates."""
    instructions: tuple[Instruction, ...]
    outputs: tuple[Register | None, ...]
    """None stands for an output of which this rank holds no part. No output aliases a feed."""
    order: Order = ()
    """When each section of the instructions runs, and how often. If empty, all run once."""
    carried: Mapping[Register, Register] = field(default_factory=dict)
    """Maps each register that a micro-batch reads to the one that the previous one wrote."""
    totals: Mapping[Register, Register] = field(default_factory=dict)
    """Maps each total to its accumulator, read after the last micro-batch."""
    micro_batch: Register | None = None
    """Holds the index of the running micro-batch."""
    setup: tuple[Instruction, ...] = ()
    """Runs once, before the first step. Its results serve every step."""

    @property
    def results(self) -> list[Register]:
        """The registers that are needed even if no instruction reads them."""
        return [*filter(None, self.outputs), *self.carried.values(), *self.totals.values()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and str(self) == str(other)

    def __str__(self) -> str:
        return _Printer({}).plan(self)


@dataclass(frozen=True, eq=False)
class Register:
    """A variable of the generated code. It is assigned once."""

    spec: TensorSpec | None = None
    """Describes the shard that it holds. None for other things, such as a transfer in flight."""
    owner: Register | None = None
    """The register whose memory this one may share."""

    @property
    def root(self) -> Register:
        register = self
        while register.owner is not None:
            register = register.owner
        return register


@dataclass(frozen=True, eq=False)
class Instruction:
    op: Operation
    args: tuple[Any, ...]
    """Here and in `kwargs`, `Operand(i)` stands for `inputs[i]`."""
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    origin: Origin
    kwargs: dict[str, Any] = field(default_factory=dict)
    returns: object = _ONE_TENSOR
    """How the result is nested, with `Operand(i)` for `outputs[i]`."""
    has_effect: bool = False
    """Whether it must run even if nothing reads its outputs."""

    @classmethod
    def calling(
        cls,
        op: Operation,
        arguments: Sequence[object],
        outputs: Sequence[Register],
        origin: Origin,
        has_effect: bool = False,
    ) -> Instruction:
        """Apply `op` to registers and constants. Several outputs, or a subplan's, are a list."""
        inputs = tuple(argument for argument in arguments if isinstance(argument, Register))
        numbers = iter(range(len(inputs)))
        args = tuple(Operand(next(numbers)) if isinstance(a, Register) else a for a in arguments)
        results = [Operand(number) for number in range(len(outputs))]
        is_list = len(results) > 1 or isinstance(op, Subplan)
        returns = results if is_list else next(iter(results), None)
        return cls(op, args, inputs, tuple(outputs), origin, {}, returns, has_effect)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional arguments, with registers in place of operands."""
        return filled(self.args, self.inputs)

    @property
    def name(self) -> str:
        """A short name for what it does, such as "addmm"."""
        match self.op:
            case OpOverload() as op:
                return base_name(op).strip("_")
            case ShardKernel(call=call) | PositionalDraw(call=call):
                return base_name(call.op).strip("_")
            case Routed(step=step, call=routed):
                return (
                    step if routed is None else base_name(routed.op).rpartition(":")[2].strip("_")
                )
            case Builtin(name=name):
                return name.lower()
            case Subplan(plan=plan):
                return plan.name
        snake_case = re.sub(r"\B(?=[A-Z])", "_", type(self.op).__name__).lower()
        return getattr(self.op, "__name__", snake_case)


@enum.unique
class Builtin(enum.Enum):
    """The operations that need no preparation. Each value lists the arguments."""

    ACCUMULATE = "total or None, term, spec, weight, an earlier sweep's total or None"
    ADOPT_PIECE = "spec, layout, this rank's local piece of a global tensor"
    APPEND = "list or None, tensor"
    ARRIVED = "variable whose other shares may still be on their way from the previous step"
    BUCKET_PART = "bucket, shape, stride, offset"
    CLONE = "tensor to copy"
    CONTIGUOUS = "tensor"
    COPY = "destination, source"
    DERIVED_SEED = "the step's seed, number of the random op"
    EMPTY = "spec"
    FINISH_TRANSFER = "transfer in flight, the shard that it sends or None"
    IN_ORDER = "tensor, order of its axes in memory"
    LIST = "items"
    NEW_BUCKET = "spec of the flat buffer"
    OWN_SHARE = "variable, axis 0, first row, number of rows"
    RESTRIDE = "tensor, spec with the strides that it must have"
    SELECT = "tensor, index along axis 0"
    SHARED_SEED = "ranks"
    STACK = "list of tensors"
    UPDATE = "list of updates, index in it, flag or None, *variables, *gradients"
    WAIT = "all-reduce or bucket in flight"


@dataclass(frozen=True)
class Convert:
    """Take a shard from one layout to another, and wait for the result."""

    spec: TensorSpec
    source: Layout
    target: Layout


@dataclass(frozen=True)
class StartTransfer:
    """Start a conversion that sends data. `Builtin.FINISH_TRANSFER` gives its result."""

    spec: TensorSpec
    source: Layout
    target: Layout


@dataclass(frozen=True)
class StartBucket:
    """Start several conversions as one collective. `Builtin.WAIT` gives the list of results."""

    conversions: tuple[Convert, ...]


@dataclass(frozen=True)
class StartAllReduce:
    """Start reducing a bucket in place. `Builtin.WAIT` waits for it."""

    spec: TensorSpec
    ranks: tuple[int, ...]
    reduction: str


class StartLossSum(StartAllReduce):
    """For a few numbers that are only returned. No rank waits for another before `Builtin.WAIT`."""


@dataclass(frozen=True)
class ReadRegion:
    """Take a part of the whole tensor from a shard that holds it, as a view if possible."""

    held: Region
    part: Region
    axis_order: tuple[int, ...] | None


@dataclass(frozen=True)
class ShardKernel:
    """This rank's share of a call on global tensors, where that is more than one ATen op."""

    call: Call
    choice: Choice


@dataclass(frozen=True)
class PositionalDraw:
    """A random op whose numbers depend only on a seed and on each element's position."""

    call: Call
    layout: Layout | None
    rows: BatchRows | None


@dataclass(frozen=True, eq=False)
class Subplan:
    """Run another plan. The result is the list of its outputs."""

    plan: Plan


class SectionPlan(Subplan):
    """One section of a schedule. It takes its feeds in a list, which it empties."""


class FusedPlan(Subplan):
    """A region of small ops, compiled into one kernel."""


@dataclass(frozen=True, eq=False)
class CudaGraphPlan(Subplan):
    """A plan that is recorded as a CUDA graph, and then replayed."""

    is_input: tuple[bool, ...]
    """For each feed, whether it is a new tensor in every step."""
    returned: int
    """How many of the outputs go to the user. The next replay may overwrite the others."""


Operation = (
    OpOverload
    | Builtin
    | Convert
    | StartTransfer
    | StartBucket
    | StartAllReduce
    | ReadRegion
    | ShardKernel
    | Routed
    | PositionalDraw
    | Subplan
    | Callable[..., object]
)
"""A callable is a host call's function, or a rewrite's kernel from `runtime/kernels.py`."""


def spec_of(register: Register) -> TensorSpec:
    """Return the spec of a register that is known to hold a tensor."""
    assert register.spec is not None
    return register.spec


def needed(
    instructions: Sequence[Instruction], results: Iterable[Register | None]
) -> tuple[Instruction, ...]:
    """Drop the instructions that have no effect and do not lead to a result."""
    wanted = set(results)
    kept = []
    for instruction in reversed(instructions):
        if instruction.has_effect or not wanted.isdisjoint(instruction.outputs):
            kept.append(instruction)
            wanted.update(instruction.inputs)
    return tuple(reversed(kept))


class _Printer:
    """Writes `r3: float32[8,4] = aten.mm.default(r1, r2)`, numbering registers as they appear."""

    def __init__(self, registers: dict[Register, str]) -> None:
        self._registers = registers
        self._subplans: dict[Subplan, str] = {}

    def plan(self, plan: Plan) -> str:
        lines = [f"plan {plan.name} for rank {plan.rank}:"]
        lines += [f"{self._declared(feed)} = feed" for feed in plan.feeds]
        if plan.order:
            lines.append(f"{self._text(plan.micro_batch)} = micro-batch")
        lines += [f"once {self._instruction(each)}" for each in plan.setup]
        lines += map(self._instruction, plan.instructions)
        for word, pairs in (("carry", plan.carried), ("total", plan.totals)):
            lines += [f"{word} {self._text(a)} <- {self._text(b)}" for a, b in pairs.items()]
        if plan.order:
            lines.append(f"order {self._text(plan.order)}")
        lines.append(f"return {', '.join(map(self._text, plan.outputs))}")
        for subplan, name in self._subplans.items():
            lines += f"{name} = {_Printer(self._registers).plan(subplan.plan)}".splitlines()
        return "\n  ".join(lines)

    def _instruction(self, instruction: Instruction) -> str:
        results = ", ".join(map(self._declared, instruction.outputs))
        call = self._call(instruction.op, instruction.args, instruction.kwargs, instruction.inputs)
        origin = instruction.origin
        notes = [origin.scope.name, origin.phase]
        notes += [f"stage {origin.stage}"] if origin.stage else []
        notes += [f"sweep {origin.sweep}"] if origin.sweep else []
        return f"{results}{' = ' if results else ''}{call}  # {' '.join(notes)}"

    def _call(self, op: Operation, args: object, kwargs: object, inputs: Sequence[object]) -> str:
        items = [self._text(argument) for argument in filled(args, inputs)]
        items += [f"{key}={self._text(value)}" for key, value in filled(kwargs, inputs).items()]
        return f"{self._text(op)}({', '.join(items)})"

    def _declared(self, register: Register) -> str:
        text = self._text(register) + (f": {self._text(register.spec)}" if register.spec else "")
        return text + (f" in {self._text(register.owner)}" if register.owner else "")

    def _text(self, item: object) -> str:
        match item:
            case Register():
                return self._registers.setdefault(item, f"r{len(self._registers)}")
            case Subplan(plan=plan):
                return self._subplans.setdefault(item, f"{plan.name}#{len(self._subplans)}")
            case TensorSpec():
                return _spec_text(item)
            case Call():
                return self._call(item.op, item.args, item.kwargs, item.inputs)
            case Builtin():
                return item.name.lower()
            case list() | tuple():
                return f"[{', '.join(map(self._text, item))}]"
            case torch.device():  # Its index belongs to the process, not to the plan.
                return item.type
            case torch.Generator():
                return "generator"
            case OpOverload():
                return str(item)
        if dataclasses.is_dataclass(item):
            parts = (self._text(getattr(item, each.name)) for each in dataclasses.fields(item))
            return f"{type(item).__name__}<{', '.join(parts)}>"
        return getattr(item, "__qualname__", None) or repr(item)


def _spec_text(spec: TensorSpec) -> str:
    is_dense = spec == TensorSpec.dense(spec.shape, spec.dtype, spec.device)
    strides = "" if is_dense else f"{{{','.join(map(str, spec.stride))}+{spec.offset}}}"
    return f"{spec}{strides}" + ("" if spec.device.type == "cpu" else f"@{spec.device.type}")
