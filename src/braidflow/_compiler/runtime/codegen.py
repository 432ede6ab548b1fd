"""Write a plan as one straight-line Python function that frees each tensor at its last use."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from braidflow._compiler.ir.job import ONCE_A_STEP, Origin, Section
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._tensor.layout.calls import Operand


def last_uses(plan: Plan) -> dict[Register, int]:
    """Return the position of the last instruction that needs each register."""
    last = {
        register: position
        for position, instruction in enumerate(plan.instructions)
        for register in (*instruction.inputs, *instruction.outputs)
    }
    return last | {output: len(plan.instructions) for output in plan.outputs if output is not None}


class Source:
    """The function `step(feeds)`, which empties that list.

    Instruction `i` is on line `FIRST_LINE + i`.
    """

    FIRST_LINE = 3

    def __init__(self, plan: Plan) -> None:
        self._names: dict[Register, str] = {}
        self._constants: dict[int, str] = {}
        self._namespace: dict[str, Any] = {}
        lines = ["def step(feeds):", f"    [{self._list(plan.feeds)}] = feeds; feeds.clear()"]
        self._namespace |= {self._name(r): tensor for r, tensor in plan.constants.items()}
        last = last_uses(plan)
        for position, instruction in enumerate(plan.instructions):
            touched = dict.fromkeys((*instruction.inputs, *instruction.outputs))
            done = [r for r in touched if last[r] == position and r not in plan.constants]
            statement = self._statement(instruction)
            lines.append(f"    {statement}" + (f"; del {self._list(done)}" if done else ""))
        lines.append(f"    return [{self._list(plan.outputs)}]")
        self.text = "\n".join(lines)

    def function(self, filename: str) -> Callable[..., list[Any]]:
        namespace = dict(self._namespace)
        exec(compile(self.text, filename, "exec"), namespace)
        return namespace.pop("step")

    def _statement(self, instruction: Instruction) -> str:
        inputs = instruction.inputs
        arguments = [self._text(argument, inputs) for argument in instruction.args]
        arguments += [f"{key}={self._text(v, inputs)}" for key, v in instruction.kwargs.items()]
        call = f"{self._constant(instruction.function)}({', '.join(arguments)})"
        if not instruction.outputs:
            return call
        return f"{self._target(instruction.returns, instruction.outputs)} = {call}"

    def _target(self, returns: Any, outputs: tuple[Register, ...]) -> str:
        if isinstance(returns, (list, tuple)):
            return f"[{', '.join(self._target(item, outputs) for item in returns)}]"
        return self._name(outputs[returns.index]) if isinstance(returns, Operand) else "_"

    def _text(self, argument: Any, inputs: tuple[Register, ...]) -> str:
        if isinstance(argument, Operand):
            return self._name(inputs[argument.index])
        if type(argument) in (list, tuple):
            return f"({''.join(self._text(item, inputs) + ', ' for item in argument)})"
        # Anything else, strings above all, is passed as an object and never written as code.
        literal = argument is None or type(argument) in (bool, int)
        return repr(argument) if literal else self._constant(argument)

    def _constant(self, value: Any) -> str:
        if id(value) not in self._constants:
            function = getattr(value, "func", value)
            name = "__qualname__" if inspect.ismethod(function) else "__name__"
            label = getattr(function, name, "").replace(".", "_")
            label = label if label.isascii() and label.isidentifier() else "c"
            self._constants[id(value)] = label = f"{label}_{len(self._constants)}"
            self._namespace[label] = value
        return self._constants[id(value)]

    def _name(self, register: Register | None) -> str:
        return (
            "None" if register is None else self._names.setdefault(register, f"t{len(self._names)}")
        )

    def _list(self, registers: Any) -> str:
        return ", ".join(map(self._name, registers))


def unroll(plan: Plan, function_of: Callable[[Plan], Callable[..., Any]]) -> Plan:
    """Return a plan whose instructions call the functions made of the sections' plans."""
    sections = _sections(plan)
    functions = {key: function_of(section) for key, section in sections.items()}
    registers = _Registers(plan, sections)
    instructions = []
    for key, micro_batch in plan.order:
        if (section := sections.get(key)) is None:
            continue
        origin, box = section.instructions[0].origin, Register()
        sources = [registers.source(register, key, micro_batch) for register in section.feeds]
        outputs = tuple(registers.made(register, key, micro_batch) for register in section.outputs)
        # The section empties the box, so that it can free each operand at its last use.
        instructions.append(_boxing(sources, box, origin))
        returns = [*map(Operand, range(len(outputs)))]
        instructions.append(
            Instruction(functions[key], (Operand(0),), (box,), outputs, origin, returns=returns)
        )
    results = tuple(r and registers.source(r, ("update", 0, 0), 0) for r in plan.outputs)
    return replace(plan, instructions=tuple(instructions), outputs=results)


def _sections(plan: Plan) -> dict[Section, Plan]:
    grouped: dict[Section, list[Instruction]] = defaultdict(list)
    for instruction in plan.instructions:
        grouped[instruction.origin.section].append(instruction)
    made = {key: [r for i in found for r in i.outputs] for key, found in grouped.items()}
    feeds = {}
    for key, found in grouped.items():
        own = set(made[key])
        feeds[key] = tuple(dict.fromkeys(r for i in found for r in i.inputs if r not in own))
    shared = {*plan.outputs, *plan.carried.values(), *plan.totals.values()}
    shared.update(register for registers in feeds.values() for register in registers)
    return {
        key: Plan(plan.name, feeds[key], tuple(found), tuple(r for r in made[key] if r in shared))
        for key, found in grouped.items()
    }


class _Registers:
    """A register of a repeated section stands for one register in each micro-batch."""

    def __init__(self, plan: Plan, sections: dict[Section, Plan]) -> None:
        self._plan, self._fed = plan, set(plan.feeds)
        self._last = dict(plan.order)
        self._repeated = {
            r: key for key, s in sections.items() if key[0] not in ONCE_A_STEP for r in s.outputs
        }
        self._copies: dict[tuple[Register, int], Register] = defaultdict(Register)

    def made(self, register: Any, section: Section, micro_batch: int) -> Register:
        return register if section[0] in ONCE_A_STEP else self._copies[register, micro_batch]

    def source(self, register: Register, section: Section, micro_batch: int) -> Any:
        """Return the register, or the constant, that a section reads."""
        plan = self._plan
        if register is plan.micro_batch:
            return micro_batch
        is_once = section[0] in ONCE_A_STEP
        if register in plan.totals:
            register, is_once = plan.totals[register], True
        elif register in plan.carried and not is_once:
            if not micro_batch:
                return register if register in self._fed else None
            register, micro_batch = plan.carried[register], micro_batch - 1
        if (maker := self._repeated.get(register)) is None:
            return register
        # Outside its own sweep, a register holds what the last micro-batch left.
        is_later = is_once or maker[2] != section[2]
        return self._copies[register, self._last[maker] if is_later else micro_batch]


def _boxing(sources: list[Any], box: Register, origin: Origin) -> Instruction:
    inputs = tuple(dict.fromkeys(source for source in sources if isinstance(source, Register)))
    operands = {register: Operand(index) for index, register in enumerate(inputs)}
    items = tuple(operands.get(source, source) for source in sources)
    return Instruction(list, (items,), inputs, (box,), origin)
