"""A group on gloo or NCCL.

Gloo aborts on a message that is too long, and accepts one that is too short. So a header with the
size and tag goes before each, and the data travels in a channel named after both.
"""

from __future__ import annotations

import datetime
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from braidflow._base import torch_internals
from braidflow._tensor.comm import health, transport, world
from braidflow._tensor.comm.transport import Group, Wait

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_HEADER = struct.Struct("qq")
_HEADER_CHANNEL = 0
_Transfer = tuple[Sequence[int], dist.Work]
"""The ranks that a piece of work depends on, and the work."""
_abandoned: list[object] = []
"""Transfers that an error has cut short. Gloo may still write to their tensors."""


class BackendGroup(Group):
    def __init__(self, ranks: tuple[int, ...], device_type: str, label: str = "") -> None:
        """`label` tells it from other groups of the same ranks."""
        self.ranks = ranks
        self._device = world.device_for(device_type)
        store = dist.PrefixStore(f"{device_type}{ranks}{label}", world.store())
        position = ranks.index(world.get_rank())
        self._others = [rank for rank in ranks if rank != world.get_rank()]
        neighbours = {ranks[position - 1], ranks[(position + 1) % len(ranks)]}
        self._neighbours = sorted(neighbours - {world.get_rank()})
        self._comparisons: list[Wait] = []
        """The group keeps them, since gloo stalls on a receive that an error has dropped."""
        self._tag_under_way = 0
        self._rings: list[Iterator[bool]] = []
        """The reduce-scatters with turns left. Each starts one, and says if it has more."""
        # Only NCCL's own limit sees a stall on a GPU, where a wait does not block the host.
        on_gpu = device_type == "cuda"
        limit = datetime.timedelta(seconds=world.timeout()) if on_gpu else world.backend_timeout()
        health.start()
        if on_gpu:  # NCCL connects in its first call, which has no limit and names no rank.
            health.tell(f"meets/{ranks}/{world.get_rank()}", "")
            for peer in self._others:
                health.hear(f"meets/{ranks}/{peer}", peer)
        try:
            with health.Waiting(self._others):
                self._backend = torch_internals.process_group(
                    device_type, store, position, len(ranks), limit, world.gloo_address()
                )
        except RuntimeError as error:
            raise health.lost(self._others, error) from None

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        assert tensor.is_contiguous(), "gloo reduces a strided view wrongly, without an error"
        return self._compared(tensor, reduction, lambda: self._reduce(tensor, reduction))

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> Wait:
        if self._device.type == "cpu" and len(self.ranks) == 2:
            return super().all_gather(rows, own)  # Gloo's own would copy the result once more.
        arguments = torch_internals.all_gather_flat, self._backend, _bytes(rows), _bytes(own)
        return self._compared(own, "gather", lambda: self._collective(*arguments))

    def reduce_scatter(self, total: torch.Tensor, rows: torch.Tensor) -> Wait:
        if self._device.type == "cuda":
            return self._collective(
                torch_internals.reduce_scatter_flat, self._backend, total, rows.view(-1)
            )
        # Gloo's own is an all-reduce, of twice the bytes. So pass each row's sum round the ring.
        count, at = len(self.ranks), self.ranks.index(world.get_rank())
        before, after = self.ranks[at - 1], self.ranks[(at + 1) % count]
        wait = self.exchange({after: rows[at - 1]}, {before: total})

        def later_turns() -> Iterator[bool]:
            nonlocal wait
            for turn in range(2, count):
                wait()
                wait = self.exchange({after: total + rows[at - turn]}, {before: total})
                yield turn < count - 1

        def finish() -> None:
            while turns in self._rings:
                self._turn_rings()
            wait()
            total.add_(rows[at])

        self._turn_rings()
        turns = later_turns()
        self._rings += [turns] * (count > 2)
        return finish

    def _turn_rings(self) -> None:
        """Start the next turn of each reduce-scatter, so that all of them overlap computation."""
        rings, self._rings = self._rings, []  # An error ends them all.
        self._rings = [turns for turns in rings if next(turns)]

    def close(self, failed: bool) -> None:
        """Release NCCL's communicators. After a failure, do not wait for their transfers."""
        if failed:
            self._backend.abort()
        else:
            self._backend.shutdown()

    def _compared(self, tensor: torch.Tensor, operation: str, start: Callable[[], Wait]) -> Wait:
        """Start without waiting for the neighbours, if one that is under way found them in step.

        A header queues behind the data on the link, so to wait for it would stop backward. The tag
        of a step covers its job and sizes, so the collectives after its first cannot differ. A
        neighbour that has left the step compares first, and raises before it sends any data.
        """
        tag = transport.exchange_tag()
        self._start_comparison(tensor, operation)
        if not tag or tag != self._tag_under_way:
            self._finish_comparisons()
        self._tag_under_way = tag
        finish = start()

        def wait() -> None:
            self._finish_comparisons()
            finish()

        return wait

    def _start_comparison(self, tensor: torch.Tensor, operation: str) -> None:
        """Gloo's collectives go round a ring, so a rank's data reaches only its neighbours."""
        if self._device.type == "cpu":
            header = tensor.nbytes, transport.reduction_tag(tensor, operation)
            headers = dict.fromkeys(self._neighbours, header)
            self._comparisons.append(self._start(list, headers, headers))  # With no transfers.

    def _finish_comparisons(self) -> None:
        self._tag_under_way = 0
        while self._comparisons:
            self._comparisons.pop(0)()

    def _collective(self, start: Callable[..., dist.Work], *arguments: object) -> Wait:
        return self._start(lambda: [(self._others, start(*arguments))], {}, {})

    def _reduce(self, tensor: torch.Tensor, reduction: str) -> Wait:
        if tensor.dtype == torch.bool:
            tensor, reduction = tensor.view(torch.uint8), "min" if reduction == "min" else "max"
        is_nan = None
        if reduction != "sum" and tensor.is_floating_point():  # Gloo's max and min can drop a NaN.
            self._reduce(is_nan := tensor.isnan(), "max")()
        wait = self._collective(self._backend.allreduce, [tensor], _REDUCTIONS[reduction])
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
            return self._exchange_on_gpus(outgoing, incoming)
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

    def _exchange_on_gpus(
        self, outgoing: Mapping[int, torch.Tensor], incoming: Mapping[int, torch.Tensor]
    ) -> Wait:
        if len(self.ranks) == 2 and not (outgoing and incoming):
            return self._start(
                lambda: [
                    *(self._receive(peer, t, 0) for peer, t in incoming.items() if t.numel()),
                    *(self._send(peer, t, 0) for peer, t in outgoing.items() if t.numel()),
                ],
                {},
                {},
            )
        # NCCL's sends block, so those that face each other must start in one call.
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        lists = [[side.get(peer, nothing) for peer in self.ranks] for side in (incoming, outgoing)]
        return self._collective(self._backend.alltoall, *lists)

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
            with health.Waiting(self._others):  # NCCL blocks here whenever it has to connect.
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
