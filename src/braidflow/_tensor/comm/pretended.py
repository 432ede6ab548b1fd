"""The group of a process that only pretends to have peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch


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
