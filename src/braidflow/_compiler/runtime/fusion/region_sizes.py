"""The symbolic sizes and strides of a fused region, as formulas in its kernel's own variables.

A kernel takes its variables as arguments. They are numbered as they appear, so equal regions have
equal formulas. Whatever is no polynomial, such as a shard's length, is a variable of its own: then
all ranks share a kernel, and Inductor has only sums and products to reason about.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from braidflow._base import torch_internals
from braidflow._base.sizes import Size
from braidflow._compiler.ir.plan import Plan, Register
from braidflow._tensor.layout.calls import Operand


class RegionSizes:
    def __init__(self, plan: Plan) -> None:
        self._variables: dict[Any, str] = {}
        made = (register for each in plan.instructions for register in each.outputs)
        self.shapes = {register: self._shape(register) for register in (*plan.feeds, *made)}
        """The formula for each axis of each register."""
        found: dict[str, int] = {}
        self.arguments = {
            each: self._numbered((each.args, each.kwargs), len(each.inputs), found)
            for each in plan.instructions
        }
        """Each instruction's arguments. Its `Operand`s count on from its inputs into `numbers`."""
        self.numbers = list(found)
        """The formulas for the sizes among the arguments."""
        formulas = {formula for shape in self.shapes.values() for formula in shape}
        self._lengths = [formula for formula in formulas if not formula.isdigit()]
        self.sources = list(map(torch_internals.python_source, self._variables))
        """What each variable is, in terms of the free sizes."""

    @property
    def count(self) -> int:
        """How many variables there are."""
        return len(self._variables)

    def values(self, free_sizes: dict[str, int]) -> list[int] | None:
        """Return the variables' values, or None if a size is 0 or 1, which Inductor rules out."""
        values = _function(", ".join(free_sizes), *self.sources)(*free_sizes.values())
        return values if all(n > 1 for n in values + self.evaluate(self._lengths, values)) else None

    def evaluate(self, formulas: Sequence[str], values: Sequence[Any]) -> list[Any]:
        """The values are integers, or PyTorch's symbolic ones."""
        return _function(", ".join(self._variables.values()), *formulas)(*values[: self.count])

    def _shape(self, register: Register) -> tuple[str, ...]:
        shape = register.spec.shape if register.spec else ()
        return tuple([self._formula(n.expression) if type(n) is Size else str(n) for n in shape])

    def _numbered(self, x: Any, first: int, found: dict[str, int]) -> Any:
        if type(x) is Size:
            return Operand(first + found.setdefault(self._formula(x.expression), len(found)))
        if type(x) is dict:
            return {name: self._numbered(item, first, found) for name, item in x.items()}
        if type(x) is tuple or type(x) is list:
            return type(x)(self._numbered(item, first, found) for item in x)
        return x

    def _formula(self, expression: Any) -> str:
        if expression.is_Integer:
            return str(expression)
        parts, sign = expression.args, "*"
        if expression.is_Add:
            factor, rest = expression.primitive()
            parts, sign = ((factor, rest), "*") if factor != 1 else (parts, "+")
            is_split = factor != 1 or expression.is_polynomial()
        elif is_split := expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            parts = [expression.base] * int(expression.exp)
        if (is_split or expression.is_Mul) and all(part.is_integer for part in parts):
            return f"({sign.join(map(self._formula, parts))})"
        return self._variables.setdefault(expression, f"n{self.count}")


@functools.lru_cache(maxsize=1 << 10)
def _function(parameters: str, *formulas: str) -> Any:
    return eval(f"lambda {parameters}: [{', '.join(formulas)}]", torch_internals.guard_names())


class Packing(NamedTuple):
    """How a tensor lies in memory, whatever its sizes."""

    order: tuple[int, ...]
    """The axes from the innermost outwards, without those that are expanded."""
    loose: tuple[int, ...]
    """The axes that do not follow on from the one before. Their strides are variables."""

    def strides(self, shape: Sequence[Any], loose: Iterator[Any]) -> list[Any]:
        strides, reach = [0] * len(shape), 1
        for axis in self.order:
            strides[axis] = next(loose) if axis in self.loose else reach
            reach = strides[axis] * shape[axis]
        return strides


@functools.lru_cache(maxsize=1 << 10)
def packing(shape: tuple[int, ...], strides: tuple[int, ...]) -> Packing:
    long = [axis for axis, size in enumerate(shape) if size > 1]
    order = sorted((axis for axis in long if strides[axis]), key=strides.__getitem__)
    reaches = [1, *(strides[axis] * shape[axis] for axis in order)]
    loose = [axis for axis, reach in zip(order, reaches, strict=False) if strides[axis] != reach]
    # The stride of an axis of length 1 means nothing. Give it the one that a new tensor has.
    for axis in reversed(range(len(shape))):
        if axis not in long:
            order.insert(order.index(axis + 1) + 1 if axis + 1 in order else 0, axis)
    return Packing(tuple(order), tuple(loose))
