"""Groups of ranks and the two transports that boxing needs: all-reduce and exchange.

Groups are made by their members alone and apart from `torch.distributed`'s default group, so
ranks outside a placement never wait, and a program may use `torch.distributed` as well.
"""

from __future__ import annotations

import atexit
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from braidflow import _torch
from braidflow.comm import world
from braidflow.errors import RankError

Wait = Callable[[], None]
"""Blocks until a transfer that has been started is over."""

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class Group:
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
        """Start reducing a tensor in place."""
        assert tensor.is_contiguous(), "gloo reduces a strided view wrongly, without an error"
        if tensor.dtype == torch.bool:
            tensor, reduction = tensor.view(torch.uint8), "min" if reduction == "min" else "max"
        return self._started(lambda: [self._backend.allreduce([tensor], _REDUCTIONS[reduction])])

    def exchange(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> Wait:
        """Start sending and receiving contiguous tensors, by peer. Every member must call."""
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


_GROUPS: dict[tuple[tuple[int, ...], str], Group] = {}
# Gloo's threads must stop while the interpreter can still serve them.
atexit.register(_GROUPS.clear)


def group(ranks: Sequence[int], device_type: str = "cpu") -> Group:
    """Return the group of these ranks. The first call waits for all of them."""
    key = tuple(sorted(set(ranks))), device_type
    if key not in _GROUPS:
        _GROUPS[key] = Group(*key)
    return _GROUPS[key]


def gather_values(value: Any, ranks: Sequence[int] | None = None) -> dict[int, Any]:
    """Give each of `ranks` (by default all) every one's JSON value."""
    me = world.get_rank()
    members = sorted(range(world.get_world_size()) if ranks is None else ranks)
    text = json.dumps(value)
    peers = [rank for rank in members if rank != me]
    texts = {me: text}
    if peers:
        with _torch.real_tensors():
            data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            sizes = {peer: torch.empty(1, dtype=torch.int64, device="cpu") for peer in peers}
            size = torch.tensor([len(data)], device="cpu")
            group(members).exchange(dict.fromkeys(peers, size), sizes)()
            buffers = {peer: data.new_empty(int(sizes[peer])) for peer in peers}
            group(members).exchange(dict.fromkeys(peers, data), buffers)()
            texts |= {peer: buffer.numpy().tobytes().decode() for peer, buffer in buffers.items()}
    return {rank: json.loads(texts[rank]) for rank in members}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
