"""A group on gloo or NCCL.

Gloo aborts on a message that is too long, and accepts one that is too short. So a header with the
size and tag goes before each, and the data travels in a channel named after both.
"""

from __future__ import annotations

import datetime
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from braidflow._base import torch_internals
from braidflow._tensor.comm import health, transport, world
from braidflow._tensor.comm.transport import Wait

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_HEADER = struct.Struct("qq")
_HEADER_CHANNEL = 0
_Transfer = tuple[Sequence[int], dist.Work]
"""The ranks that a piece of work depends on, and the work."""
_abandoned: list[object] = []
"""Transfers that an error has cut short. Gloo may still write to their tensors."""


class BackendGroup:
    def __init__(self, ranks: tuple[int, ...], device_type: str) -> None:
        self.ranks = ranks
        self._device = world.device_for(device_type)
        store = dist.PrefixStore(f"{device_type}{ranks}", world.store())
        position = ranks.index(world.get_rank())
        self._others = [rank for rank in ranks if rank != world.get_rank()]
        neighbours = {ranks[position - 1], ranks[(position + 1) % len(ranks)]}
        self._neighbours = sorted(neighbours - {world.get_rank()})
        # Only NCCL's own limit sees a stall on a GPU, where a wait does not block the host.
        on_gpu = device_type == "cuda"
        limit = datetime.timedelta(seconds=world.timeout()) if on_gpu else world.backend_timeout()
        health.start()
        try:
            with health.Waiting(self._others):
                self._backend = torch_internals.process_group(
                    device_type, store, position, len(ranks), limit, world.loopback_address()
                )
        except RuntimeError as error:
            raise health.lost(self._others, error) from None

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        assert tensor.is_contiguous(), "gloo reduces a strided view wrongly, without an error"
        if self._device.type == "cpu":
            # Gloo reduces round a ring, so a rank's data reaches only its neighbours.
            header = tensor.nbytes, transport.reduction_tag(tensor, reduction)
            headers = dict.fromkeys(self._neighbours, header)
            self._start(list, headers, headers)()  # Headers alone, with no transfers.
        return self._reduce(tensor, reduction)

    def _reduce(self, tensor: torch.Tensor, reduction: str) -> Wait:
        if tensor.dtype == torch.bool:
            tensor, reduction = tensor.view(torch.uint8), "min" if reduction == "min" else "max"
        is_nan = None
        if reduction != "sum" and tensor.is_floating_point():  # Gloo's max and min can drop a NaN.
            self._reduce(is_nan := tensor.isnan(), "max")()
        operation = _REDUCTIONS[reduction]
        wait = self._start(
            lambda: [(self._others, self._backend.allreduce([tensor], operation))], {}, {}
        )
        if is_nan is not None:
            wait()
            tensor.masked_fill_(is_nan, torch.nan)
        return wait

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Wait:
        outgoing = {peer: _bytes(t) for peer, t in sends.items()}
        incoming = {peer: _bytes(t) for peer, t in receives.items()}
        if self._device.type == "cuda":
            nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
            lists = [
                [side.get(peer, nothing) for peer in self.ranks] for side in (incoming, outgoing)
            ]
            return self._start(lambda: [(self._others, self._backend.alltoall(*lists))], {}, {})
        tag = transport.exchange_tag()
        sent_headers = {peer: (t.nbytes, tag) for peer, t in outgoing.items()}
        expected_headers = {peer: (t.nbytes, tag) for peer, t in incoming.items()}
        # Receives come first, since two facing sends would wait for each other.
        return self._start(
            lambda: [
                *(self._receive(p, t, _channel(expected_headers[p])) for p, t in incoming.items()),
                *(self._send(p, t, _channel(sent_headers[p])) for p, t in outgoing.items()),
            ],
            sent_headers,
            expected_headers,
        )

    def _send(self, peer: int, data: torch.Tensor, channel: int) -> _Transfer:
        return [peer], self._backend.send([data], self.ranks.index(peer), channel)

    def _receive(self, peer: int, data: torch.Tensor, channel: int) -> _Transfer:
        return [peer], self._backend.recv([data], self.ranks.index(peer), channel)

    def _start(
        self,
        start: Callable[[], list[_Transfer]],
        sent_headers: Mapping[int, tuple[int, int]],
        expected_headers: Mapping[int, tuple[int, int]],
    ) -> Wait:
        """Start the headers, which are (size, tag) by peer, and then the transfers."""
        received_headers = {peer: bytearray(_HEADER.size) for peer in expected_headers}
        try:
            headers = [
                self._receive(p, _tensor(h), _HEADER_CHANNEL) for p, h in received_headers.items()
            ]
            transfers = [
                self._send(peer, _tensor(bytearray(_HEADER.pack(*header))), _HEADER_CHANNEL)
                for peer, header in sent_headers.items()
            ]
            transfers += start()
        except RuntimeError as error:
            raise health.lost(self._others, error) from None

        def wait() -> None:
            try:
                while headers:
                    (peer,) = _finish_first(headers)
                    if (header := _HEADER.unpack(received_headers[peer])) != expected_headers[peer]:
                        raise health.out_of_step(peer, expected_headers[peer][0], header[0])
                while transfers:
                    _finish_first(transfers)
            finally:
                _abandoned.extend(headers + transfers)

        return wait


def _finish_first(transfers: list[_Transfer]) -> Sequence[int]:
    """Wait for the first transfer and remove it. Return the ranks that it depended on."""
    peers, work = transfers.pop(0)
    try:
        with health.Waiting(peers):
            work.wait()
    except RuntimeError as error:
        raise health.lost(peers, error) from None
    return peers


def _channel(header: tuple[int, int]) -> int:
    return 1 + zlib.crc32(_HEADER.pack(*header)) % (2**31 - 1)


def _tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
