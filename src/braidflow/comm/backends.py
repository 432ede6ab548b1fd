"""A group on gloo or NCCL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from braidflow import _torch
from braidflow.comm import world
from braidflow.errors import RankError

Wait = Callable[[], None]
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class BackendGroup:
    def __init__(self, ranks: tuple[int, ...], device_type: str) -> None:
        self.ranks = ranks
        self._device = world.device_for(device_type)
        store = dist.PrefixStore(f"{device_type}{ranks}", world.store())
        position = ranks.index(world.get_rank())
        try:
            self._backend = _torch.process_group(
                device_type, store, position, len(ranks), world.TIMEOUT, world.loopback_address()
            )
        except RuntimeError as error:
            raise self._lost(error) from error

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        assert tensor.is_contiguous(), "gloo reduces a strided view wrongly, without an error"
        if tensor.dtype == torch.bool:
            tensor, reduction = tensor.view(torch.uint8), "min" if reduction == "min" else "max"
        lost = None
        if reduction != "sum" and tensor.is_floating_point():  # Gloo's extremes can drop a NaN.
            self.all_reduce(lost := tensor.isnan(), "max")()
        wait = self._started(lambda: [self._backend.allreduce([tensor], _REDUCTIONS[reduction])])
        if lost is not None:
            wait()
            tensor.masked_fill_(lost, torch.nan)
        return wait

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Wait:
        outgoing = {self.ranks.index(peer): _bytes(t) for peer, t in sends.items()}
        incoming = {self.ranks.index(peer): _bytes(t) for peer, t in receives.items()}
        if self._device.type == "cuda":
            nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
            lists = [
                [side.get(peer, nothing) for peer in range(len(self.ranks))]
                for side in (incoming, outgoing)
            ]
            return self._started(lambda: [self._backend.alltoall(*lists)])
        # Receives come first, since two facing sends would wait for each other.
        return self._started(
            lambda: [
                *(self._backend.recv([t], peer, 0) for peer, t in incoming.items()),
                *(self._backend.send([t], peer, 0) for peer, t in outgoing.items()),
            ]
        )

    def _started(self, start: Callable[[], list[Any]]) -> Wait:
        try:
            works = start()
        except RuntimeError as error:
            raise self._lost(error) from error

        def wait() -> None:
            try:
                while works:
                    works.pop(0).wait()
            except RuntimeError as error:
                raise self._lost(error) from error

        return wait

    def _lost(self, error: Exception) -> RankError:
        others = [rank for rank in self.ranks if rank != world.get_rank()]
        return RankError(f"rank {world.get_rank()} lost contact with ranks {others}: {error}")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
