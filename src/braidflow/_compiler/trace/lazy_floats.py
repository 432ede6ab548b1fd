"""The floats that `item()` and `tolist()` give in `build`, where each step has other values.

Their arithmetic is noted as a list of formulas, which Python works out after each step, for the
floats that `build` returns or keeps. A float that meets a tensor or is compared is computed in the
job too, in float64. Whatever needs the number itself, as `math.exp` does, guards the step on it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._base.sizes import ARITHMETIC, COMPARISONS, Real, Size, interned
from braidflow._compiler.trace.seen_sizes import seen
from braidflow._compiler.trace.supplies import HostValue
from braidflow._tensor.layout.calls import Operand, filled

_IN_JOB = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
    *(operator.neg, operator.pos, abs),
}
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
_ELEMENTWISE = {
    *(f"{form}{name}" for name in ("add", "sub", "mul", "div", "truediv") for form in ("", "i")),
    *("radd", "rsub", "rmul", "rdiv", "rtruediv", "true_divide", "pow", *COMPARISONS, *_CLAMPS),
}
"""The functions of tensors, less their underscores, in which a tensor may replace a number."""
_FILLS = ("fill", "masked_fill", "setitem")


class Formula(NamedTuple):
    """How one float is made. An `Operand` stands for an earlier one."""

    function: Callable[..., Any] | None
    """None for an element of a tensor. The operands are then the tensor's number and its own."""
    operands: tuple[Any, ...]


class Floats:
    """The floats of one recording."""

    def __init__(self, read: Callable[[torch.Tensor], Any]) -> None:
        """`read` gives what `tolist` does, and guards the step on it."""
        self.tensors: list[torch.Tensor] = []
        """Those that were read, flattened. They are the last outputs of the job."""
        self.formulas: list[Formula] = []
        self.values: list[float] = []
        """The result of each formula, while a call hands out its results."""
        self.read = read
        self._in_job: dict[int, torch.Tensor] = {}
        self._guarded: dict[int, list[float]] = {}

    def of(self, tensor: torch.Tensor) -> Any:
        """Return what stands for `tensor.tolist()`."""
        found = np.empty([int(size) for size in tensor.shape], object)
        for at, index in enumerate(np.ndindex(found.shape)):
            found[index] = self.add(None, len(self.tensors), at)
        self.tensors.append(tensor.detach().reshape(-1).clone())
        return found.tolist()

    def add(self, function: Callable[..., Any] | None, *operands: Any) -> LazyFloat:
        own = [Operand(x._number) if type(x) is LazyFloat else interned(x) for x in operands]
        self.formulas.append(Formula(function, tuple(own)))
        return LazyFloat(self, len(self.formulas) - 1)

    def settle(self, formulas: Sequence[Formula], outputs: Sequence[torch.Tensor]) -> None:
        """Work out the `values` from a step's outputs. `formulas` has no symbolic size."""
        elements = [x.tolist() for x in outputs[len(outputs) - len(self.tensors) :]]
        values: list[float] = []
        for function, operands in formulas:
            if function is None:
                values.append(elements[operands[0]][operands[1]])
            else:
                values.append(function(*filled(operands, values)))
        self.values = values

    def tensor(self, number: int) -> torch.Tensor:
        """Compute a float in the job."""
        return self._computed(number, self._in_job, self._tensor)

    def guarded(self, number: int) -> Any:
        """Return a float's value at this call, for which alone the step is then right."""
        return self._computed(number, {}, self._value)

    def _computed(self, number: int, done: dict[int, Any], compute: Callable[..., Any]) -> Any:
        needed = {number}  # A sum over all parameters is too deep for recursion.
        for at in range(number, -1, -1):
            if at in needed and at not in done:
                needed.update(x.index for x in self.formulas[at].operands if type(x) is Operand)
        for at in sorted(needed - done.keys()):
            function, operands = self.formulas[at]
            given = [done[x.index] if type(x) is Operand else _as_seen(x) for x in operands]
            done[at] = compute(at, function, given)
        return done[number]

    def _value(self, number: int, function: Callable[..., Any] | None, operands: list[Any]) -> Any:
        if function is not None:
            return function(*operands)
        if (source := operands[0]) not in self._guarded:
            self._guarded[source] = self.read(self.tensors[source])
        return self._guarded[source][operands[1]]

    def _tensor(self, number: int, function: Callable[..., Any] | None, operands: list[Any]) -> Any:
        if function is None:
            return self.tensors[operands[0]][operands[1]].double()
        like = next(x for x in operands if isinstance(x, torch.Tensor))
        if function not in _IN_JOB:
            return like.new_full((), self.guarded(number))
        tensors = [x if isinstance(x, torch.Tensor) else like.new_full((), x) for x in operands]
        result = function(*tensors)
        if function is operator.truediv:
            torch.ops.aten._assert_async.msg(tensors[1] != 0, "float division by zero")
        if function is operator.pow:
            is_real = result.isfinite() | ~(tensors[0].isfinite() & tensors[1].isfinite())
            torch.ops.aten._assert_async.msg(is_real, "a power of floats is not a finite float")
        return result


def _as_seen(x: Any) -> Any:
    return seen(x.bare()) if isinstance(x, (Size, Real)) else x


class LazyFloat(HostValue):
    """A `float` to `isinstance`. It is no subclass, whose value native code would read unseen."""

    __slots__ = ("_floats", "_number")

    def __init__(self, floats: Floats, number: int) -> None:
        self._floats, self._number = floats, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def _as_output(self) -> Callable[[], float]:
        return self._latest

    def _latest(self) -> float:
        if not self._floats.values:
            raise JobError("`build` keeps a float from item() together with a tensor: part them")
        return self._floats.values[self._number]

    def _as_tensor(self) -> torch.Tensor:
        return self._floats.tensor(self._number)

    def _as_sum(self, start: object) -> Callable[[Any], Any] | None:
        """If this was made by adding to `start`, return what adds the latest terms to another."""
        floats, left, terms = self._floats, Operand(self._number), []
        while type(left) is Operand:
            function, operands = floats.formulas[left.index]
            if function is not operator.add and function is not operator.sub:
                return None
            left, term = operands
            terms.append((function, term))

        def added_to(total: Any) -> Any:
            for function, term in reversed(terms):
                total = function(total, filled(term, floats.values))
            return total

        is_plain = all(type(term) in (Operand, int, float) for _, term in terms)
        return added_to if left is start and is_plain else None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        x = next((each for each in args[:2] if isinstance(each, torch.Tensor)), None)
        if x is None or not (name in _ELEMENTWISE or name in _FILLS) or "alpha" in kwargs:
            args, kwargs = torch_internals.tree_map(_guarded, (args, kwargs))
            return func(*args, **kwargs)
        dtype = x.dtype if name in _FILLS else torch.result_type(x, 1.0)
        # Like a number, a tensor with no axis has no say in the dtype, unless all are such.
        wide = torch.float64 if x.ndim and x.is_floating_point() else torch.float32
        given = dtype if name in _FILLS else torch.promote_types(dtype, wide)

        def operand(each: Any) -> Any:
            if type(each) is LazyFloat:
                return each._as_tensor().to(x.device, given)
            is_bound = name in _CLAMPS and isinstance(each, (int, float))
            return x.new_full((), each, dtype=given) if is_bound else each

        result = func(*map(operand, args), **{key: operand(each) for key, each in kwargs.items()})
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        return result.to(dtype) if is_float and not result.ndim and "out" not in kwargs else result

    def __float__(self) -> float:
        return float(self._floats.guarded(self._number))

    def __bool__(self) -> bool:
        return self != 0

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return int(self._floats.read(self._as_tensor().round()))
        return self._floats.add(round, self, digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return repr(float(self))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(float(self), dtype)

    def __reduce_ex__(self, protocol: object) -> Any:
        return float, (float(self),)

    def __deepcopy__(self, memo: object) -> LazyFloat:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(float(self), name)


def _guarded(x: Any) -> Any:
    return float(x) if type(x) is LazyFloat else x


def _add_operator(name: str, is_reflected: bool) -> None:
    function = getattr(operator, name)

    def method(self: LazyFloat, other: Any) -> Any:
        if not isinstance(other, (int, float, np.number)):
            return NotImplemented
        if name not in COMPARISONS:
            return self._floats.add(function, *((other, self) if is_reflected else (self, other)))
        other = other._as_tensor() if type(other) is LazyFloat else other
        return bool(function(self._as_tensor(), other))

    setattr(LazyFloat, f"__{'r' * is_reflected}{name}__", method)


def _add_function(function: Callable[[Any], Any]) -> None:
    setattr(LazyFloat, f"__{function.__name__}__", lambda self: self._floats.add(function, self))


def _add_rounding(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """The guard is on the integer, which changes less often than the float."""
    setattr(LazyFloat, name, lambda self: int(self._floats.read(function(self._as_tensor()))))


for _name in (*ARITHMETIC, *COMPARISONS):
    _add_operator(_name, False)
for _name in ARITHMETIC:
    _add_operator(_name, True)
for _function in (operator.neg, operator.pos, abs):
    _add_function(_function)
for _name in ("trunc", "floor", "ceil"):
    _add_rounding(f"__{_name}__", getattr(torch, _name))
_add_rounding("__int__", torch.trunc)
