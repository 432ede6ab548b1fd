"""Expressions in a saved model's free sizes, as plain data that a table of functions evaluates."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from braidflow._base.errors import SavedModelError


class Free(NamedTuple):
    """The size of one of the model's free axes."""

    axis: int


class Applied(NamedTuple):
    function: str
    operands: tuple[Any, ...]


Expression = int | float | Free | Applied
Bounds = tuple[int, int]
"""The least and the greatest value."""

_LARGEST_POWER_BITS = 1 << 12
_ORDERS = ("lt", "le", "gt", "ge")
_SYNTAX: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Not: "not",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and",
    ast.Or: "or",
}


def _power(base: Any, exponent: Any) -> Any:
    if type(base) is type(exponent) is int and base.bit_length() * exponent > _LARGEST_POWER_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


# PyTorch's own take symbolic sizes too, which the ONNX exporter passes.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _SYNTAX.values() if hasattr(operator, name)},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "pow": _power,
    "not": operator.not_,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
    "max": lambda *numbers: functools.reduce(torch.sym_max, numbers),
    "min": lambda *numbers: functools.reduce(torch.sym_min, numbers),
    "abs": abs,
    "round": round,
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
}


def evaluate(expression: Any, sizes: Sequence[Any]) -> Any:
    if type(expression) is Applied:
        return _FUNCTIONS[expression.function](*[evaluate(x, sizes) for x in expression.operands])
    return sizes[expression.axis] if type(expression) is Free else expression


def holds(condition: Expression, sizes: Sequence[int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except (ArithmeticError, ValueError, TypeError):  # It is about what these sizes do not have.
        return False


def line(axis: int, slope: int, offset: int) -> Expression:
    return Applied("add", (Applied("mul", (slope, Free(axis))), offset)) if slope else offset


def degree(expression: Expression, axis: int) -> float:
    """Return the degree as a polynomial in one size, or infinity if it is none."""
    if not isinstance(expression, Applied):
        return int(expression == Free(axis))
    degrees = [degree(operand, axis) for operand in expression.operands]
    if expression.function in ("add", "sub", "neg"):
        return max(degrees, default=0)
    return sum(degrees) if expression.function == "mul" or not any(degrees) else math.inf


def settled(condition: Expression, limits: Sequence[Bounds]) -> bool | None:
    """Return a condition's answer if it has just one within the limits of the sizes."""
    if not isinstance(condition, Applied):
        return None if isinstance(condition, Free) else bool(condition)
    name, operands = condition
    if name == "not":
        return None if (answer := settled(operands[0], limits)) is None else not answer
    if name in ("and", "or"):
        answers, deciding = {settled(operand, limits) for operand in operands}, name == "or"
        return deciding if deciding in answers else None if None in answers else not deciding
    if name not in ("eq", "ne", *_ORDERS):
        return None
    if (gap := _bounds(Applied("sub", operands), limits)) is None:
        return None
    answers = {_FUNCTIONS[name](x, 0) for x in (*gap, min(max(0, gap[0]), gap[1]))}
    return answers.pop() if len(answers) == 1 else None


def _bounds(expression: Expression, limits: Sequence[Bounds]) -> Bounds | None:
    if not isinstance(expression, Applied):
        if isinstance(expression, Free):
            return limits[expression.axis]
        return (expression, expression) if isinstance(expression, int) else None
    name, parts = expression.function, [_bounds(x, limits) for x in expression.operands]
    if len(parts) != 2 or (left := parts[0]) is None or (right := parts[1]) is None:
        return None
    if name in ("add", "sub", "mul", "max", "min") or (name == "floordiv" and right[0] > 0):
        corners = [_FUNCTIONS[name](a, b) for a in left for b in right]
        return min(corners), max(corners)
    return None


def conditions_in(condition: Expression) -> list[Expression]:
    """Take a conjunction apart."""
    if isinstance(condition, Applied) and condition.function == "and":
        return [part for operand in condition.operands for part in conditions_in(operand)]
    return [condition]


def from_source(source: str, names: Mapping[str, Expression]) -> Expression:
    """Convert the Python text in which a recording gives a size or its guards."""
    return _converted(ast.parse(source, mode="eval").body, names)


def _converted(node: ast.expr, names: Mapping[str, Expression]) -> Expression:
    def applied(name: str | None, *operands: ast.expr) -> Expression:
        if name is None or name not in _FUNCTIONS:
            raise SavedModelError(f"a saved model cannot compute {ast.unparse(node)}")
        return Applied(name, tuple(_converted(operand, names) for operand in operands))

    match node:
        case ast.Constant(int() | float() as value):
            return int(value) if isinstance(value, bool) else value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.Name() | ast.Subscript() if ast.unparse(node) in names:
            return names[ast.unparse(node)]
        case ast.BinOp(left, op, right):
            return applied(_SYNTAX.get(type(op)), left, right)
        case ast.UnaryOp(unary, operand):
            return applied(_SYNTAX.get(type(unary)), operand)
        case ast.BoolOp(joint, values):
            return applied(_SYNTAX.get(type(joint)), *values)
        case ast.Compare(left, ops, rights):
            pairs = zip(ops, [left, *rights], rights, strict=False)
            parts = tuple(applied(_SYNTAX.get(type(op)), a, b) for op, a, b in pairs)
            return parts[0] if len(parts) == 1 else Applied("and", parts)
        case ast.Call(ast.Lambda(parameters, body), args, []):
            bound = zip(parameters.args, args, strict=True)
            return _converted(body, {p.arg: _converted(value, names) for p, value in bound})
        case ast.Call(ast.Name("float"), [ast.Constant(str() as text)], []):
            return float(text)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), args, []):
            return applied(name.lstrip("_").removeprefix("sym_"), *args)
    return applied(None)


def write(expression: Expression, held: Any) -> None:
    """Fill in a `SizeExpression` message."""
    if isinstance(expression, Applied):
        held.function = expression.function
        for operand in expression.operands:
            write(operand, held.operand.add())
    elif isinstance(expression, Free):
        held.axis = expression.axis
    elif isinstance(expression, float):
        held.real = expression
    elif -(1 << 63) <= expression < 1 << 63:
        held.integer = expression
    else:
        high, low = divmod(expression, 1 << 62)
        write(Applied("add", (Applied("mul", (high, 1 << 62)), low)), held)


def read(held: Any, axes: int) -> Expression:
    """Read an untrusted `SizeExpression` message of a model that has so many free axes."""
    kind = held.WhichOneof("kind")
    if kind in ("integer", "real"):
        return getattr(held, kind)
    if kind == "axis" and held.axis < axes:
        return Free(held.axis)
    if kind == "function" and held.function in _FUNCTIONS:
        return Applied(held.function, tuple(read(operand, axes) for operand in held.operand))
    what = "that is empty" if kind is None else f"with the {kind} {getattr(held, kind)!r}"
    raise SavedModelError(f"a saved model cannot have an expression {what}")
