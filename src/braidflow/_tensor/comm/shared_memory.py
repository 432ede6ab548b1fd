"""A group of CPU ranks on one host. Gloo would send their tensors through TCP."""

from __future__ import annotations

import functools
import os
import sys
import zlib
from collections.abc import Callable, Mapping

import torch

from braidflow._tensor.comm import links, purpose, watch, world
from braidflow._tensor.comm.links import Link, Message
from braidflow._tensor.comm.shards import COMBINE
from braidflow._tensor.layout.regions import balanced

_links: dict[int, Link | None] = {}


class SharedMemoryGroup:
    def __init__(self, ranks: tuple[int, ...], peers: dict[int, Link]) -> None:
        self.ranks, self._peers = ranks, peers
        self._tag = zlib.crc32(repr(ranks).encode())

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Callable[[], None]:
        """Reduce at once: the work is this core's own, so nothing could overlap with it."""
        assert tensor.is_contiguous()
        combine = COMBINE[reduction]
        tag = self._tag + purpose.of_reduction(tensor, reduction)
        if len(self._peers) == 1 and tensor.nbytes <= links.CHUNK_BYTES:
            (link,) = self._peers.values()
            link.swap(tensor, tag, combine)
            return _done
        # Each rank reduces one part, taking the terms in a fixed order so that bits repeat.
        flat = tensor.view(-1)
        parts = {
            rank: flat[slice(*balanced(len(flat), len(self.ranks), index))]
            for index, rank in enumerate(self.ranks)
        }
        own = parts.pop(world.get_rank())
        sends = [link.send(Message(parts[peer], tag)) for peer, link in self._peers.items()]
        for link in self._peers.values():
            links.wait([link.receive(Message(own, tag, combine))])
        links.wait(sends)
        self.exchange(dict.fromkeys(parts, own), parts)()
        return _done

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Callable[[], None]:
        assert all(tensor.is_contiguous() for tensor in (*sends.values(), *receives.values()))
        tag = self._tag + purpose.of_exchange()
        messages = [
            *(
                self._peers[peer].send(Message(_resolved(t), tag, buffered=buffered))
                for peer, t in sends.items()
            ),
            *(self._peers[peer].receive(Message(t, tag)) for peer, t in receives.items()),
        ]
        return functools.partial(links.wait, messages)


def join(ranks: tuple[int, ...]) -> SharedMemoryGroup | None:
    """Return the group, or None on all its ranks if some two of them cannot share memory."""
    me = world.get_rank()
    others = [rank for rank in ranks if rank != me]
    _connect([peer for peer in others if peer not in _links])
    peers = {peer: link for peer in others if (link := _links[peer]) is not None}
    watch.tell(f"shares/{ranks}/{me}", str(len(peers) == len(others)))
    if any(watch.hear(f"shares/{ranks}/{peer}", peer) != "True" for peer in others):
        return None
    group = SharedMemoryGroup(ranks, peers)
    # The rank that serves the store must not end while another has yet to read it.
    nothing = dict.fromkeys(others, torch.empty(0, device="cpu"))
    group.exchange(nothing, nothing)()
    return group


def _connect(peers: list[int]) -> None:
    me = world.get_rank()
    ends = {peer: _new_link(peer) for peer in peers}
    for peer, link in ends.items():
        watch.tell(f"link/{me}/{peer}", link.address if link else "none")
    connected = {
        peer: _connected(link, watch.hear(f"link/{peer}/{me}", peer)) for peer, link in ends.items()
    }
    for peer in peers:
        watch.tell(f"linked/{me}/{peer}", str(connected[peer]))
    for peer, link in ends.items():
        both = watch.hear(f"linked/{peer}/{me}", peer) == "True" and connected[peer]
        _links[peer] = link if both else None
        if link is not None:
            link.settle()


def _new_link(peer: int) -> Link | None:
    if sys.platform != "linux" or os.environ.get("BRAIDFLOW_SHARED_MEMORY") == "0":
        return None
    try:
        return Link(peer)
    except OSError:
        return None


def _connected(link: Link | None, address: str) -> bool:
    if link is None or address == "none":
        return False
    try:
        link.connect(address)
    except OSError:
        return False
    return True


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Bytes are copied, so a conjugate or negation that PyTorch has only noted must be done."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _done() -> None:
    pass
