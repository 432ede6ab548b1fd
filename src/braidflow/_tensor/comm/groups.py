"""Groups of ranks and the two transports that boxing needs: all-reduce and exchange.

Groups are made by their members alone and apart from `torch.distributed`'s default group, so
ranks outside a placement never wait, and a program may use `torch.distributed` as well.
"""

from __future__ import annotations

import atexit
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._tensor.comm import shared_memory, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.comm.pretended import PretendedGroup
from braidflow._tensor.comm.purpose import Purpose, no_purpose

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


_VALUES = Purpose("values")
_GROUPS: dict[tuple[tuple[int, ...], str], Group] = {}
# Gloo's threads must stop while the interpreter can still serve them.
atexit.register(_GROUPS.clear)


def group(ranks: Sequence[int], device_type: str = "cpu") -> Group:
    """Return the group of these ranks. The first call waits for all of them."""
    key = tuple(sorted(set(ranks))), device_type
    if rank_variables.is_pretending():
        return PretendedGroup(key[0])
    if key not in _GROUPS:
        # The members may come from different operations, which their first transfer reports.
        with torch_internals.real_tensors(), no_purpose():
            shared = shared_memory.join(key[0]) if device_type == "cpu" else None
        _GROUPS[key] = shared or BackendGroup(*key)
    return _GROUPS[key]


def gather_values(value: Any, ranks: Sequence[int] | None = None) -> dict[int, Any]:
    """Give each of `ranks` (by default all) every one's JSON value."""
    me = world.get_rank()
    members = sorted(range(world.get_world_size()) if ranks is None else ranks)
    text = json.dumps(value)
    if rank_variables.is_pretending():
        return dict.fromkeys(members, json.loads(text))
    peers = [rank for rank in members if rank != me]
    texts = {me: text}
    if peers:
        with torch_internals.real_tensors(), _VALUES:
            data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            sizes = {peer: torch.empty(1, dtype=torch.int64, device="cpu") for peer in peers}
            size = torch.tensor([len(data)], device="cpu")
            group(members).exchange(dict.fromkeys(peers, size), sizes)()
            buffers = {peer: data.new_empty(int(sizes[peer])) for peer in peers}
            group(members).exchange(dict.fromkeys(peers, data), buffers)()
            texts |= {peer: buffer.numpy().tobytes().decode() for peer, buffer in buffers.items()}
    return {rank: json.loads(texts[rank]) for rank in members}
