"""What every transport shares: the `Group` interface, and the tags that transfers carry."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from braidflow._base.context import this_thread
from braidflow._tensor.comm import world

Wait = Callable[[], None]
"""Blocks until a transfer that has been started is over."""


class Group(Protocol):
    """A set of ranks, with the collectives that boxing needs.

    Every member must start the same ones, and wait for them, in the same order.
    """

    ranks: tuple[int, ...]

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        """Start reducing a contiguous tensor in place."""

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Wait:
        """Start sending and receiving contiguous tensors, by peer: an all-to-all of any sizes.

        With `buffered`, the sender is about to compute, and the tensors should arrive meanwhile.
        """

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> Wait:
        """Start filling a matrix that has a row for each member. Both tensors are contiguous."""
        places = dict(zip(self.ranks, rows.unbind(), strict=True))
        place = places.pop(world.get_rank())
        wait = self.exchange(dict.fromkeys(places, own), places)
        place.copy_(own)
        return wait

    def reduce_scatter(self, total: torch.Tensor, rows: torch.Tensor) -> Wait:
        """Start adding up, into `total`, the row that each member has for this one."""
        sends = dict(zip(self.ranks, rows.unbind(), strict=True))
        own = sends.pop(world.get_rank())
        terms = {peer: torch.empty_like(total) for peer in sends}
        wait = self.exchange(sends, terms)

        def finish() -> None:
            wait()
            so_far = own
            for term in terms.values():
                so_far = torch.add(so_far, term, out=total)

        return finish


class PretendedGroup(Group):
    """The group of a process that simulates its peers. Whatever it receives is zero."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        return lambda: None

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Wait:
        for tensor in receives.values():
            tensor.zero_()
        return lambda: None


class TransferTag:
    """Tags the transfers that start inside a `with` block. Nested tags add up.

    Both ends of a transfer must have the same tag. Sizes alone would let ranks that run different
    programs swap data of the same length. The facts must print alike on all ranks.
    """

    def __init__(self, *facts: object) -> None:
        self._number = zlib.crc32(" ".join(map(str, facts)).encode())

    def __enter__(self) -> None:
        this_thread.transfer_tag += self._number

    def __exit__(self, *_: object) -> None:
        this_thread.transfer_tag -= self._number


def untagged() -> contextlib.AbstractContextManager[None]:
    """Suspend the open tags for a `with` block."""
    return this_thread.using(transfer_tag=0)


def exchange_tag() -> int:
    return this_thread.transfer_tag


def reduction_tag(tensor: torch.Tensor, reduction: str) -> int:
    """Return the tag of an all-reduce, which also covers its reduction, dtype and shape."""
    return this_thread.transfer_tag + _reduction_number(reduction, tensor.dtype, tensor.shape)


@functools.lru_cache(maxsize=1 << 12)
def _reduction_number(reduction: str, dtype: torch.dtype, shape: torch.Size) -> int:
    return zlib.crc32(f"{reduction} {dtype} {tuple(shape)}".encode())
