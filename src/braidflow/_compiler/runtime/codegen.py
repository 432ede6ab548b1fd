"""Write a plan as one straight-line Python function that frees each tensor at its last use."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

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
