"""Make and cache groups of ranks, and the collectives that are built on them.

A group is made by its members alone and apart from `torch.distributed`'s default group, so ranks
outside a placement never wait, and a program may use `torch.distributed` as well.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._tensor.comm import health, shared_memory, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.comm.transport import Group, PretendedGroup, TransferTag, Wait, untagged

_CARRIERS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}
"""The dtypes that the transports cannot reduce, each with a wider one that they can."""

_VALUES = TransferTag("values")
_ALONE = TransferTag("an all-reduce alone")
"""A host call may start one of any size among a step's buckets, so it must not pass for those."""
_GROUPS: dict[tuple[tuple[int, ...], str], Group] = {}
_process: int | None = None
"""The process that has made the groups."""


def group(ranks: Sequence[int], device_type: str = "cpu") -> Group:
    """Return the group of these ranks. The first call waits for all of them."""
    global _process
    key = tuple(sorted(set(ranks))), device_type
    if rank_variables.is_pretending():
        return PretendedGroup(key[0])
    if key not in _GROUPS:
        # The members may come from different operations, which their first transfer reports.
        with torch_internals.real_tensors(), untagged():
            shared = shared_memory.join(key[0]) if device_type == "cpu" else None
        _GROUPS[key], _process = shared or BackendGroup(*key), os.getpid()
    return _GROUPS[key]


def background_group(ranks: Sequence[int], device_type: str) -> Group:
    """Return the group for transfers that outlast a step.

    On gloo it has connections of its own, so that the next step's first messages need not queue.
    """
    usual = group(ranks, device_type)
    if device_type != "cpu" or not isinstance(usual, BackendGroup):
        return usual
    if (key := (usual.ranks, "background")) not in _GROUPS:
        _GROUPS[key] = BackendGroup(usual.ranks, device_type, "background")
    return _GROUPS[key]


def send_and_receive(
    sends: Mapping[int, torch.Tensor],
    receives: Mapping[int, torch.Tensor],
    device_type: str = "cpu",
    buffered: bool = False,
) -> Wait:
    """Start sending and receiving contiguous tensors, by peer. Only those peers must call.

    Each pair of ranks is a group. All take their pairs in one order, so even if every call blocked
    until its peer made it, none would wait in a circle.
    """
    waits = []
    for peer in sorted({*sends, *receives}):
        sent, received = ({peer: side[peer]} if peer in side else {} for side in (sends, receives))
        pair = group((world.get_rank(), peer), device_type)
        waits.append(pair.exchange(sent, received, buffered))

    def wait_for_all() -> None:
        for wait in waits:
            wait()

    return wait_for_all


@atexit.register  # Gloo's threads must stop while the interpreter can still serve them.
def close(failed: bool = False) -> None:
    """End all groups. Unless this rank has failed, its transfers on the GPU finish first."""
    failed = failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    # Shutting a group down may wait for its other members, so all ranks go in one order.
    on_gpus = [_GROUPS[key] for key in sorted(_GROUPS) if key[1] == "cuda"]
    _GROUPS.clear()
    if not on_gpus or os.getpid() != _process:  # A child that the rank has forked owns none.
        return
    if not failed:
        torch.cuda.synchronize(world.device_for("cuda"))
        health.start().leave()  # A rank that still needs this one must learn that it has ended.
    for each in on_gpus:
        assert isinstance(each, BackendGroup)
        each.close(failed)


def gather_values(value: object, ranks: Sequence[int] | None = None) -> dict[int, Any]:
    """All-gather a JSON value among `ranks`, by default all. Return the values by rank."""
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


def all_reduced(term: torch.Tensor, ranks: Sequence[int], reduction: str = "sum") -> torch.Tensor:
    """Return the reduction of the ranks' terms, as a new contiguous tensor."""
    carrier = _CARRIERS.get(term.dtype, term.dtype)
    total = term.to(carrier, copy=True, memory_format=torch.contiguous_format)
    if total.numel() and len(ranks) > 1:
        buffer = torch.view_as_real(total) if total.is_complex() else total
        with _ALONE:
            group(ranks, total.device.type).all_reduce(buffer, reduction)()
    return total.to(term.dtype)
