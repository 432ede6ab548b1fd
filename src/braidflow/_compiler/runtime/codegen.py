"""Write a plan as straight-line Python that frees each tensor at its last use.

A plan with a schedule is unrolled first: each section becomes a function, whose code exists once
however many micro-batches call it.
"""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from braidflow._base.sizes import PerSize, Substitution, symbols_in
from braidflow._compiler.ir.job import ONCE_A_STEP, Origin, Section
from braidflow._compiler.ir.plan import Builtin, Instruction, Plan, Register, SectionPlan
from braidflow._tensor.layout.calls import Operand

Function = Callable[..., object]
"""What carries out an instruction."""
PlanFunction = Callable[[list[Any]], list[Any]]
"""A generated function. It empties the list of what the plan's feeds hold, and returns what its
outputs hold."""


class Source:
    """The text of a plan's function. Instruction `i` is on line `FIRST_LINE + i`."""

    FIRST_LINE = 3

    def __init__(
        self,
        plan: Plan,
        functions: Sequence[Function],
        constants: Mapping[Register, Tensor],
        name: str = "step",
    ) -> None:
        """`functions` has one for each instruction, and `constants` the results of the setup."""
        self._function_name = name
        self._names: dict[Register, str] = {}
        self._labels: dict[int, str] = {}
        self._globals: dict[str, object] = {}
        lines = [f"def {name}(feeds):", f"    [{self._list(plan.feeds)}] = feeds; feeds.clear()"]
        last = last_uses(plan)
        kept = {r: constants[r] for r in last if r in constants and r not in self._names}
        self._globals |= {self._name(register): tensor for register, tensor in kept.items()}
        for position, instruction in enumerate(plan.instructions):
            touched = dict.fromkeys((*instruction.inputs, *instruction.outputs))
            dead = [r for r in touched if last[r] == position and r not in kept]
            statement = self._statement(instruction, functions[position])
            lines.append(f"    {statement}" + (f"; del {self._list(dead)}" if dead else ""))
        lines.append(f"    return [{self._list(plan.outputs)}]")
        self.text = "\n".join(lines)

    def function(self, filename: str) -> PlanFunction:
        namespace: dict[str, Any] = dict(self._globals)
        exec(compile(self.text, filename, "exec"), namespace)
        return namespace.pop(self._function_name)

    def _statement(self, instruction: Instruction, function: Function) -> str:
        inputs = instruction.inputs
        arguments = [self._text(argument, inputs) for argument in instruction.args]
        arguments += [f"{key}={self._text(v, inputs)}" for key, v in instruction.kwargs.items()]
        call = f"{self._global(function, _label(function, instruction))}({', '.join(arguments)})"
        if not instruction.outputs:
            return call
        return f"{self._target(instruction.returns, instruction.outputs)} = {call}"

    def _target(self, returns: object, outputs: Sequence[Register]) -> str:
        if isinstance(returns, (list, tuple)):
            return f"[{', '.join(self._target(item, outputs) for item in returns)}]"
        return self._name(outputs[returns.index]) if isinstance(returns, Operand) else "_"

    def _text(self, argument: object, inputs: Sequence[Register]) -> str:
        if isinstance(argument, Operand):
            return self._name(inputs[argument.index])
        if type(argument) is list or type(argument) is tuple:
            return f"({''.join(self._text(item, inputs) + ', ' for item in argument)})"
        is_finite = type(argument) is float and math.isfinite(argument)
        if is_finite or argument is None or type(argument) in (bool, int):
            return repr(argument)
        # Anything else, strings above all, is passed as an object and never written as code.
        return self._global(argument, getattr(argument, "__name__", type(argument).__name__))

    def _global(self, value: object, label: str) -> str:
        """Return the name under which the generated code finds a function or a constant."""
        if id(value) not in self._labels:
            label = label if label.isascii() and label.isidentifier() else "c"
            self._labels[id(value)] = label = f"{label}_{len(self._labels)}"
            self._globals[label] = value
        return self._labels[id(value)]

    def _name(self, register: Register | None) -> str:
        if register is None:
            return "None"
        return self._names.setdefault(register, f"t{len(self._names)}")

    def _list(self, registers: Iterable[Register | None]) -> str:
        return ", ".join(map(self._name, registers))


def for_any_sizes(function: Any) -> Any:
    """Return a generated function, or if it reads symbolic sizes, what makes it for their values.

    All of those share one code object, and differ in a few globals.
    """
    code, namespace = function.__code__, function.__globals__
    varying = {name: namespace[name] for name in code.co_names if symbols_in(namespace.get(name))}
    if not varying:
        return function

    def make(known: Substitution) -> PlanFunction:
        return FunctionType(code, namespace | {name: known(x) for name, x in varying.items()})

    return PerSize(make, symbols_in(varying), code.co_name)


def _label(function: Function, instruction: Instruction) -> str:
    """Name a call after its instruction, unless the function's name says more, as `relu_` does."""
    if inspect.ismethod(function):  # Such as a library's matmul.
        return function.__qualname__.replace(".", "_").lstrip("_")
    own = getattr(function, "__name__", "")
    return own if own.startswith(instruction.name) and own.isidentifier() else instruction.name


def last_uses(plan: Plan) -> dict[Register, int]:
    """Map each register to the position of the last instruction that needs it."""
    last = {
        register: position
        for position, instruction in enumerate(plan.instructions)
        for register in (*instruction.inputs, *instruction.outputs)
    }
    return last | {output: len(plan.instructions) for output in plan.outputs if output is not None}


def unroll(plan: Plan, finish_section: Callable[[Plan], Plan]) -> Plan:
    """Replace a plan's schedule by calls of its sections, each passed through `finish_section`."""
    sections = _sections(plan)
    subplans = {key: SectionPlan(finish_section(section)) for key, section in sections.items()}
    registers = _UnrolledRegisters(plan, sections)
    instructions = []
    for key, micro_batch in plan.order:
        if (section := sections.get(key)) is None:
            continue
        origin, feeds = section.instructions[0].origin, Register()
        sources = [registers.source(register, key, micro_batch) for register in section.feeds]
        outputs = [registers.target(r, key, micro_batch) for r in filter(None, section.outputs)]
        # The section empties this list, so that it can free each feed at its last use.
        instructions.append(_list_of(sources, feeds, origin))
        instructions.append(Instruction.calling(subplans[key], [feeds], outputs, origin))
    results = tuple(register and registers.final(register) for register in plan.outputs)
    return Plan(plan.name, plan.rank, plan.feeds, tuple(instructions), results, setup=plan.setup)


def _sections(plan: Plan) -> dict[Section, Plan]:
    grouped: dict[Section, list[Instruction]] = defaultdict(list)
    for instruction in plan.instructions:
        grouped[instruction.origin.section].append(instruction)
    made = {key: [r for each in found for r in each.outputs] for key, found in grouped.items()}
    feeds = {}
    for key, found in grouped.items():
        own = set(made[key])
        feeds[key] = tuple(dict.fromkeys(r for each in found for r in each.inputs if r not in own))
    shared = {*plan.results, *(register for registers in feeds.values() for register in registers)}
    sections = {}
    for key, found in grouped.items():
        outputs = tuple(register for register in made[key] if register in shared)
        sections[key] = Plan(_section_name(key), plan.rank, feeds[key], tuple(found), outputs)
    return sections


def _section_name(section: Section) -> str:
    phase, stage, sweep = section
    return phase + (f"_stage{stage}" if stage else "") + (f"_sweep{sweep}" if sweep else "")


class _UnrolledRegisters:
    """Gives each output of a repeated section a separate register for every micro-batch."""

    def __init__(self, plan: Plan, sections: Mapping[Section, Plan]) -> None:
        self._plan, self._feeds = plan, set(plan.feeds)
        self._last_micro_batch = dict(plan.order)
        self._repeated = {
            register: key
            for key, section in sections.items()
            if key[0] not in ONCE_A_STEP
            for register in section.outputs
        }
        self._copies: dict[tuple[Register, int], Register] = defaultdict(Register)

    def target(self, register: Register, section: Section, micro_batch: int) -> Register:
        """Return where one call of a section leaves an output."""
        return register if section[0] in ONCE_A_STEP else self._copies[register, micro_batch]

    def source(
        self, register: Register, section: Section, micro_batch: int
    ) -> Register | int | None:
        """Return the register, or the constant, that one call of a section gets for a feed."""
        plan = self._plan
        if register is plan.micro_batch:
            return micro_batch
        if section[0] in ONCE_A_STEP or register in plan.totals:
            return self.final(register)
        if register in plan.carried:
            if not micro_batch:
                return register if register in self._feeds else None
            register, micro_batch = plan.carried[register], micro_batch - 1
        maker = self._repeated.get(register)
        is_same_sweep = maker is not None and maker[2] == section[2]
        return self._copies[register, micro_batch] if is_same_sweep else self.final(register)

    def final(self, register: Register) -> Register:
        """Return what a register holds once its sweep is over."""
        register = self._plan.totals.get(register, register)
        if (maker := self._repeated.get(register)) is None:
            return register
        return self._copies[register, self._last_micro_batch[maker]]


def _list_of(
    items: Sequence[Register | int | None], result: Register, origin: Origin
) -> Instruction:
    inputs = tuple(dict.fromkeys(item for item in items if isinstance(item, Register)))
    operands: dict[object, Operand] = {register: Operand(n) for n, register in enumerate(inputs)}
    argument = tuple(operands.get(item, item) for item in items)
    return Instruction(Builtin.LIST, (argument,), inputs, (result,), origin)
