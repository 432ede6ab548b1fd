"""Notice what `build` compares its sizes with, since a branch may hide between two batch sizes."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SIZE_READS = (torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.numel)  # type: ignore[attr-defined]
_Log = list[tuple[int, int]]


class _Size(int):
    """An int that logs the two sides of each comparison, and of each min and max with them."""

    log: _Log

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    __hash__ = int.__hash__


def _watched(value: Any, log: _Log) -> Any:
    if type(value) is torch.Size:
        return torch.Size([_watched(size, log) for size in value])
    if type(value) is not int:
        return value
    size = _Size(value)
    size.log = log
    return size


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[_Size, Any], Any]:
    def method(self: _Size, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        self.log.append((int(self), int(other)))
        return compare(int(self), int(other))

    return method


def _arithmetic(name: str) -> Callable[[_Size, Any], Any]:
    def method(self: _Size, other: Any) -> Any:
        if name in ("__mod__", "__floordiv__") and isinstance(other, int):
            self.log.append((int(self), int(other)))
        return _watched(getattr(int, name)(self, other), self.log)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod"):
    setattr(_Size, f"__{_name}__", _arithmetic(f"__{_name}__"))


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return type(value)([_plain(item) for item in value])
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return int(value) if type(value) is _Size else value


class _Watching(TorchFunctionMode):
    def __init__(self, log: _Log) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*_plain(tuple(args)), **_plain(kwargs or {}))
        return _watched(result, self._log) if func in _SIZE_READS else result


class Comparisons:
    def __init__(self) -> None:
        self._logs: dict[int, _Log] = defaultdict(list)

    def watching(self, size: int) -> TorchFunctionMode:
        return _Watching(self._logs[size])

    def turning_points(self, size: int, next_size: int) -> set[int]:
        """Return the batch sizes round those at which the two sides of a comparison meet."""
        points: set[int] = set()
        for (a, b), (c, d) in zip(self._logs[size], self._logs[next_size], strict=False):
            if slope := (c - d) - (a - b):
                meeting = size + (b - a) * (next_size - size) // slope
                points.update((meeting - 1, meeting, meeting + 1))
        return points
