"""What a transfer is for, as a number that both its ends must give.

Sizes alone would let ranks that run different programs swap data of the same length.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

_current = ContextVar("purpose", default=0)


class Purpose:
    """Marks the transfers that start inside a `with`. The facts must print alike on all ranks."""

    def __init__(self, *facts: object) -> None:
        self._number = zlib.crc32(" ".join(map(str, facts)).encode())

    def __enter__(self) -> None:
        _current.set(_current.get() + self._number)

    def __exit__(self, *_: object) -> None:
        _current.set(_current.get() - self._number)


@contextlib.contextmanager
def no_purpose() -> Iterator[None]:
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
