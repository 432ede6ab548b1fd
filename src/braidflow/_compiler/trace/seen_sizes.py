"""Symbolic sizes as the user's code sees them: it must not be able to tell them from numbers.

PyTorch's own are no `int` to `isinstance`, print as symbols, and compare to objects that are no
`bool`. Code that noticed would take another branch than it does eagerly, and leave no guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from braidflow._base.sizes import ARITHMETIC, COMPARISONS, SYMBOLIC, Real, interned


def seen(result: Any) -> Any:
    """Return what a function of PyTorch's gave, with any symbolic sizes fit for the user."""
    kind = type(result)
    if kind is torch.SymInt:
        return _SeenInt(result.node)
    if kind is torch.SymFloat:
        return _SeenFloat(result.node)
    if kind is torch.SymBool:
        return bool(result)
    if (kind is torch.Size or kind is tuple) and any(type(x) in SYMBOLIC for x in result):
        return kind([seen(x) for x in result])
    return result


class _Seen:
    """Whatever needs the number itself fixes the sizes that it is made of."""

    node: Any
    _number: type
    _symbolic: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._number

    def _value(self) -> Any:
        if type(term := interned(self)) is not self._number:
            term.fix()
        return self.node.hint

    def __int__(self) -> int:
        return int(self._value())

    def __float__(self) -> float:
        return float(self._value())

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        return repr(self._value())

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._number, (self._value(),)

    def __deepcopy__(self, memo: object) -> _Seen:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


class _SeenInt(_Seen, torch.SymInt):
    _number, _symbolic = int, torch.SymInt


class _SeenFloat(_Seen, torch.SymFloat):
    _number, _symbolic = float, torch.SymFloat


def _bare(x: Any) -> Any:
    return x._symbolic(x.node) if issubclass(type(x), _Seen) else x


def _exact(x: Any) -> Any:
    """As `_bare`, where the last bit counts. SymPy reorders and rounds a product with a float."""
    if type(x) is _SeenFloat and isinstance(term := interned(x), Real) and term.has_float:
        return x._value()
    return _bare(x)


def _add_operator(name: str, is_reflected: bool) -> None:
    function = getattr(operator, name)
    rounds = name in ("floordiv", "mod")

    def method(self: _Seen, other: Any) -> Any:
        if hasattr(type(other), "__torch_function__"):  # A tensor, or a float from one.
            return NotImplemented
        is_number = type(_bare(other)) in (int, float, *SYMBOLIC)  # And not a list, or NumPy's.
        if not is_number or (rounds and isinstance(other, float)):
            left, right = self._value(), other._value() if type(other) is _SeenFloat else other
        elif name in COMPARISONS:
            left, right = interned(_exact(self)), interned(_exact(other))
        else:
            left, right = (_exact if rounds else _bare)(self), _bare(other)
        return seen(function(right, left) if is_reflected else function(left, right))

    setattr(_Seen, f"__{'r' * is_reflected}{name}__", method)


def _add_function(function: Callable[..., Any], operand: Callable[[Any], Any]) -> None:
    def method(self: _Seen, *more: object) -> Any:
        return seen(function(operand(self), *more))

    setattr(_Seen, f"__{function.__name__}__", method)


for _name in (*ARITHMETIC, *COMPARISONS):
    _add_operator(_name, False)
for _name in ARITHMETIC:
    _add_operator(_name, True)
for _function in (operator.neg, operator.pos, abs):
    _add_function(_function, _bare)
for _rounding in (round, math.floor, math.ceil, math.trunc):
    _add_function(_rounding, _exact)
