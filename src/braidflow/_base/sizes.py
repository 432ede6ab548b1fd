"""Symbolic sizes: expressions in the sizes of a job's inputs, which stand where integers would.

A `Size` has the value that it took when the job was recorded, its hint. Arithmetic builds a new
expression. A comparison answers for the hints, and leaves a guard; using a size as a plain `int`
guards its exact value. So code that was written for integers works as it is, and what it makes is
right for all sizes that pass the guards. PyTorch's own code leaves its guards in a `ShapeEnv`.

Where either answer would be right, `estimate`, `surely_equal` and `surely_divides` leave no guard.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.source_lines import user_lines

_T = TypeVar("_T")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow")
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device}
_NEAR = 256


class Symbols:
    """The free sizes of one recording, and all that has been assumed of them."""

    def __init__(self, hints: Sequence[int]) -> None:
        self.hints: tuple[int, ...] = ()
        self.fixed_at: tuple[str, ...] = ()
        """The line of the user's code that first left a size only one value, if one has."""
        self._env = torch_internals.new_shape_env(self._note_fixed)
        self._env.braidflow_symbols = self
        self.fake_mode = torch_internals.new_fake_mode(self._env)
        self._interned: dict[object, Any] = {}
        self._results: dict[object, Any] = {}
        self._compared: dict[str, frozenset[str]] = {}
        """The guards of `compare`, each with the names that it reads."""
        self.sizes: list[Any] = []
        self.names: list[str] = []
        for hint in hints:
            self.add(hint)

    def add(self, hint: int) -> Size:
        """Make another free size. Its hint is at least 2: PyTorch treats 0 and 1 apart."""
        size = self.intern(torch_internals.new_size(self._env, len(self.sizes), hint))
        self.hints += (hint,)
        self.sizes.append(size)
        self.names.append(str(size.expression))
        return size

    def intern(self, number: torch.SymInt | torch.SymFloat) -> Any:
        """Return the one object for an expression, which is a plain number if it is constant."""
        is_int, expression = isinstance(number, torch.SymInt), number.node.expr
        if (found := self._interned.get((is_int, expression))) is None:
            if expression.is_number:
                found = int(expression) if is_int else float(number)
            else:
                found = (Size if is_int else Real)(number.node, self)
            self._interned[is_int, expression] = found
        return found

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Compute with PyTorch's symbolic numbers, once for each combination of operands."""
        key = function, *[id(x) if isinstance(x, _Term) else (type(x), x) for x in operands]
        if key not in self._results:
            bare = [x.bare() if isinstance(x, _Term) else x for x in operands]
            self._results[key] = interned(function(*bare))
        return self._results[key]

    def compare(self, name: str, left: _Term, right: Any) -> bool:
        """Answer for the hints, and note a guard. `ShapeEnv` would take long to try a proof."""
        answer = getattr(operator, name)(left.hint, estimate(right))
        if left is not right:
            other = right.source if isinstance(right, _Term) else f"float('{right}')"
            other = str(int(right)) if isinstance(right, int) else other
            condition = f"{'' if answer else 'not '}({left.source}) {COMPARISONS[name]} ({other})"
            names = left.names | right.names if isinstance(right, _Term) else left.names
            self._compared[condition] = names
        return answer

    def guards(self) -> str:
        """Return all that has been assumed so far, as a condition for `admits`."""
        theirs = self._env.produce_guards_expression([size.bare() for size in self.sizes])
        return _all_of([theirs or "True", _by_position(self._compared, self.names)])

    def guards_on_first(self, count: int) -> str:
        """As `guards`, but only what can be checked once the first sizes have values."""
        names = self.names[:count]
        known = set(names).issuperset
        theirs = (g.expr for g in self._env.guards if known(map(str, g.expr.free_symbols)))
        ours = (text for text, read in self._compared.items() if known(read))
        ranges = (f"{name} > 1" for name in names)
        return _by_position([*ranges, *map(torch_internals.python_source, theirs), *ours], names)

    def fixed(self) -> set[int]:
        """Return the positions of the sizes for which the guards leave no other value nearby."""
        return {at for at, size in enumerate(self.sizes) if not self._may_vary(size)}

    def _may_vary(self, size: Size) -> bool:
        theirs = (g.expr for g in self._env.guards if g.expr.free_symbols == {size.expression})
        ours = (text for text, names in self._compared.items() if names == size.names)
        condition = _compiled(_all_of([*map(torch_internals.python_source, theirs), *ours]))
        others = {2 * size.hint, *range(max(2, size.hint - _NEAR), size.hint + _NEAR)} - {size.hint}
        name = str(size.expression)
        return not size.node.expr.is_number and any(_holds(condition, {name: n}) for n in others)

    def _note_fixed(self) -> None:
        self.fixed_at = self.fixed_at or user_lines()

    def substitution(self, values: Sequence[int]) -> Substitution:
        return Substitution(dict(zip(self.names, values, strict=True)))


def admits(guards: Iterable[str], values: Sequence[int]) -> bool:
    """Tell whether some values of the free sizes pass conditions from `Symbols.guards`."""
    sizes = {"L": {f"t{at}": value for at, value in enumerate(values)}}
    return all(_holds(_compiled(guard), sizes) for guard in guards)


def _by_position(conditions: Iterable[str], names: Sequence[str]) -> str:
    values = ", ".join(f"L['t{at}']" for at in range(len(names)))
    return f"(lambda {', '.join(names)}: {_all_of(conditions)})({values})"


def _all_of(conditions: Iterable[str]) -> str:
    return " and ".join(f"({condition})" for condition in conditions) or "True"


def _holds(condition: Any, names: dict[str, Any]) -> bool:
    try:
        return bool(eval(condition, torch_internals.guard_names(), names))
    except (ZeroDivisionError, ValueError):  # It is about something that these sizes do not have.
        return False


@functools.lru_cache(maxsize=1 << 10)
def _compiled(source: str) -> Any:
    return compile(source, "<braidflow sizes>", "eval")


class _Term:
    """What `Size` and `Real` share. They are PyTorch's symbolic numbers too, so ops take them."""

    def __init__(self, node: Any, symbols: Symbols) -> None:
        self.node, self.symbols = node, symbols
        self.expression, self.hint = node.expr, node.hint

    def bare(self) -> Any:
        return (torch.SymInt if isinstance(self, Size) else torch.SymFloat)(self.node)

    @functools.cached_property
    def source(self) -> str:
        return torch_internals.python_source(self.expression)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(map(str, self.expression.free_symbols))

    def fix(self) -> None:
        """Guard the exact value of each free size in it."""
        for size in self.symbols.sizes:
            if size.names <= self.names:
                int(size)

    def __hash__(self) -> int:
        # So a cache never compares a size with an integer, or with one of another recording.
        return hash((id(self.symbols), self.hint))

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self.symbols.apply(operator.neg, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __repr__(self) -> str:
        return str(self.expression).replace(" ", "")


def _add_operator(name: str, is_reflected: bool) -> None:
    function = getattr(operator, name)

    def method(self: _Term, other: Any) -> Any:
        if type(other) is not int and not isinstance(other := interned(other), (_Term, int, float)):
            return NotImplemented
        if name in COMPARISONS:
            return self.symbols.compare(name, self, other)
        return self.symbols.apply(function, *((other, self) if is_reflected else (self, other)))

    setattr(_Term, f"__{'r' * is_reflected}{name}__", method)


for _name in (*ARITHMETIC, *COMPARISONS):
    _add_operator(_name, False)
for _name in ARITHMETIC:
    _add_operator(_name, True)


class Size(_Term, torch.SymInt):
    """An integer that depends on the free sizes."""


class Real(_Term, torch.SymFloat):
    """A float that depends on the free sizes, such as `1 / length`."""

    @property
    def has_float(self) -> bool:
        return any(atom.is_Float for atom in self.expression.atoms())


def interned(x: Any) -> Any:
    """Turn PyTorch's symbolic number into ours, and a condition into its answer."""
    if not isinstance(x, SYMBOLIC) or isinstance(x, _Term):
        return x
    if isinstance(x, torch.SymBool):
        return bool(x)
    if (env := x.node.shape_env) is None:
        return x.node.hint
    return env.braidflow_symbols.intern(x)


def all_interned(sizes: Iterable[Any]) -> tuple[int, ...]:
    return tuple([size if type(size) is int else interned(size) for size in sizes])


def estimate(x: Any) -> Any:
    """Return a size's hint, for a choice that affects only speed or memory."""
    return x.hint if isinstance(x, _Term) else x


def surely_equal(left: Any, right: Any) -> bool:
    """Tell whether sizes, or tuples that hold some, are equal whatever the free sizes are."""
    if left is right:
        return True
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(surely_equal, left, right))
    return not isinstance(left, _Term) and not isinstance(right, _Term) and left == right


def gcd(left: Any, right: Any) -> Any:
    """Return the greatest common divisor that holds whatever the free sizes are."""
    if type(left) is type(right) is int:
        return math.gcd(left, right)
    return symbols_in((left, right)).apply(torch_internals.symbolic_gcd, left, right)


def surely_divides(divisor: Any, size: Any) -> bool:
    return surely_equal(gcd(divisor, size), divisor)


def smaller(left: Any, right: Any) -> Any:
    """As `min`, with no guard."""
    if type(left) is type(right) is int:
        return min(left, right)
    return symbols_in((left, right)).apply(torch.sym_min, left, right)


class PerSize:
    """Stands for an object that can be made only once the free sizes have values."""

    def __init__(self, make: Callable[[Substitution], object], symbols: Symbols, name: str) -> None:
        self.make, self.symbols, self.__name__ = make, symbols, name


def symbols_in(x: object) -> Any:
    """Return the `Symbols` of any symbolic size in containers and dataclasses, or else None."""
    if type(x) in _PLAIN:
        return None
    if isinstance(x, (_Term, PerSize)):
        return x.symbols
    return next(filter(None, map(symbols_in, _parts(x))), None)


class Substitution:
    """Copies data with numbers, or other symbols, for its symbolic sizes. The rest is shared."""

    def __init__(self, values: dict[str, int]) -> None:
        self._values = values
        self._done: dict[int, tuple[object, Any]] = {}

    def __call__(self, x: _T) -> _T:
        if type(x) in _PLAIN:
            return x
        if (done := self._done.get(id(x))) is None:
            done = self._done[id(x)] = x, self._replaced(x)
        return done[1]

    def _replaced(self, x: Any) -> Any:
        if isinstance(x, SYMBOLIC):
            if not isinstance(x := interned(x), _Term):
                return x
            value = eval(_compiled(x.source), torch_internals.guard_names(), self._values)
            return interned(value) if isinstance(value, SYMBOLIC) else type(x.hint)(value)
        if isinstance(x, PerSize):
            return x.make(self)
        old = _parts(x)
        new = list(map(self, old))
        if all(map(operator.is_, old, new)):
            return x
        if isinstance(x, dict):
            return dict(zip(new[: len(x)], new[len(x) :], strict=True))
        is_sequence = isinstance(x, (tuple, list)) and not hasattr(x, "_make")
        return type(x)(new) if is_sequence else type(x)(*new)


def _parts(x: Any) -> Sequence[object]:
    """Return the items of a container, or the arguments that would make a record again."""
    if isinstance(x, (tuple, list)):
        return x
    if type(x) is dict:
        return [*x, *x.values()]
    kind: Any = type(x)
    return [getattr(x, name) for name in _fields(kind)]


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    if not kind.__module__.startswith("braidflow."):
        return ()
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "__match_args__", ())
