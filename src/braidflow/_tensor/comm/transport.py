"""What a transfer is for, as a number that both its ends must give.

Sizes alone would let ranks that run different programs swap data of the same length.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Protocol

import torch

_current = ContextVar("purpose", default=0)


Wait = Callable[[], None]
"""Blocks until a transfer that has been started is over."""


class Group(Protocol):
    ranks: tuple[int, ...]

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        """Start reducing a contiguous tensor in place."""

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Wait:
        """Start sending and receiving contiguous tensors, by peer. Every member must call.

        With `buffered`, the sender is about to compute, and the tensors should arrive meanwhile.
        """


class TransferTag:
    """Marks the transfers that start inside a `with`. The facts must print alike on all ranks."""

    def __init__(self, *facts: object) -> None:
        self._number = zlib.crc32(" ".join(map(str, facts)).encode())

    def __enter__(self) -> None:
        _current.set(_current.get() + self._number)

    def __exit__(self, *_: object) -> None:
        _current.set(_current.get() - self._number)


@contextlib.contextmanager
def untagged() -> Iterator[None]:
    token = _current.set(0)
    try:
        yield
    finally:
        _current.reset(token)


of_exchange = _current.get


def of_reduction(tensor: torch.Tensor, reduction: str) -> int:
    return _current.get() + _number(reduction, tensor.dtype, tensor.shape)


@functools.lru_cache(maxsize=1 << 12)
def _number(reduction: str, dtype: torch.dtype, shape: torch.Size) -> int:
    return zlib.crc32(f"{reduction} {dtype} {tuple(shape)}".encode())


class PretendedGroup:
    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Callable[[], None]:
        return lambda: None

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Callable[[], None]:
        for tensor in receives.values():
            tensor.zero_()
        return lambda: None
