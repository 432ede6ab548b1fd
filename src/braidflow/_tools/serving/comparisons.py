"""Notice what `build` does with its sizes, to tell which batch sizes may take another branch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SIZE_READS = (
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.size,
    torch.Tensor.numel,
    torch.Tensor.stride,
    torch.numel,
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SUMS = ("add", "radd", "sub", "rsub", "neg")
_PRODUCTS = ("mul", "rmul")
_QUOTIENTS = ("floordiv", "mod")
# After these a size is a number that nothing watches.
_ESCAPES = """
    int float hash str repr format abs pos invert round floor ceil trunc truediv rtruediv rfloordiv
    rmod divmod rdivmod pow rpow and rand or ror xor rxor lshift rlshift rshift rrshift
"""
_Log = list[tuple[str, int, Any]]
"""Each use of a size: the operation, the size, and the other operand."""


class _Size(int):
    """An int that logs each use of it."""

    log: _Log

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __bool__(self) -> bool:
        return self != 0


def _watched(value: Any, log: _Log) -> Any:
    if type(value) in (torch.Size, tuple):
        return type(value)([_watched(size, log) for size in value])
    if type(value) is not int:
        return value
    size = _Size(value)
    size.log = log
    return size


def _logging(name: str) -> Callable[..., Any]:
    def method(self: _Size, *others: Any) -> Any:
        size, others = _plain(self), _plain(others)
        result = getattr(size, f"__{name}__")(*others)
        if result is NotImplemented:  # The other operand does the work.
            if not isinstance(others[0], (torch.Tensor, type(None))):
                self.log.append(("escape", size, None))
            return result
        if name not in _SUMS:
            self.log.append((name, size, others[0] if others else None))
        return _watched(result, self.log) if name in _SUMS + _PRODUCTS + _QUOTIENTS else result

    return method


for _name in (*_COMPARISONS, *_SUMS, *_PRODUCTS, *_QUOTIENTS, *_ESCAPES.split()):
    setattr(_Size, f"__{_name}__", _logging(_name))


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return type(value)([_plain(item) for item in value])
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return operator.index(value) if type(value) is _Size else value


class _Watching(TorchFunctionMode):
    def __init__(self, log: _Log) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*_plain(tuple(args)), **_plain(kwargs or {}))
        if func is torch.Tensor.__len__:  # Python makes the result a plain int.
            self._log.append(("escape", result, None))
        return _watched(result, self._log) if func in _SIZE_READS else result


class Comparisons:
    def __init__(self) -> None:
        self._logs: dict[int, _Log] = {}

    def watching(self, size: int) -> TorchFunctionMode:
        self._logs[size] = []
        return _Watching(self._logs[size])

    def alike_until(self, size: int) -> float:
        """Return the last batch size that must take the branches of `size` and the size before."""
        before, now = self._logs[size - 1], self._logs[size]
        if [use[0] for use in before] != [use[0] for use in now]:
            return size
        return size + min(map(_further_rows, before, now), default=math.inf)


def _further_rows(before: tuple[str, int, Any], now: tuple[str, int, Any]) -> float:
    """For how many more rows a use keeps its outcome, or stays linear in the batch size."""
    (name, old_size, old_other), (_, size, other) = before, now
    slope, is_constant = size - old_size, other == old_other
    if name in _COMPARISONS:
        gap, old_gap = size - other, old_size - old_other
        if gap == old_gap:
            return math.inf
        if gap * old_gap > 0 and abs(gap) < abs(old_gap):
            return (abs(gap) - 1) // abs(old_gap - gap)
        return math.inf if gap * old_gap > 0 else 0
    if name in _PRODUCTS:
        return math.inf if is_constant or not slope else 0
    if name in _QUOTIENTS:
        return math.inf if is_constant and slope % other == 0 else 0
    return math.inf if is_constant and not slope else 0
