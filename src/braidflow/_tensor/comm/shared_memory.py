"""Groups of CPU ranks on one Linux host, which talk through shared memory instead of TCP.

Each pair of ranks has a `Link`. A message crosses it in chunks, through a few slots of memory. A
pipe announces each chunk and returns each free slot; it also wakes a sleeping rank, and closes when
a rank dies. Memory and pipes have no names, so nothing outlives the ranks, however they end.

Messages arrive in order, and move only while their ranks are in `wait`.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import select
import struct
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

from braidflow._tensor.comm import health, hosts, transport, world
from braidflow._tensor.comm.transport import Group, Wait
from braidflow._tensor.layout.regions import COMBINE, balanced

CHUNK_BYTES = 1 << 19
_SLOTS = 128
_WINDOW = 4
"""How many slots may be in use for unbuffered messages. Untouched slots take no memory."""
_TOKEN = struct.Struct("qqq")
"""What goes through a pipe: a slot, and then its message's size and tag, or `_FREED`."""
_FREED = -1
_SPIN_SECONDS = 2e-3
_links: dict[int, Link | None] = {}
"""The link to each peer met so far, or None if the two cannot share memory."""
_busy: set[Link] = set()
"""The links with messages under way."""
swap_and_add: Callable[..., tuple[bool, bytes]] | None = None
"""The function of that name in `swap.h`, once any library of fused kernels is loaded."""


class SharedMemoryGroup(Group):
    def __init__(self, ranks: tuple[int, ...], peers: dict[int, Link]) -> None:
        self.ranks, self._peers = ranks, peers
        self._tag = zlib.crc32(repr(ranks).encode())

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> Wait:
        """Reduce before returning: this core does the work, so nothing could overlap with it."""
        assert tensor.is_contiguous()
        combine = COMBINE[reduction]
        tag = self._tag + transport.reduction_tag(tensor, reduction)
        if len(self._peers) == 1 and tensor.nbytes <= CHUNK_BYTES:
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
            wait([link.receive(Message(own, tag, combine))])
        wait(sends)
        self.exchange(dict.fromkeys(parts, own), parts)()
        return _done

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        buffered: bool = False,
    ) -> Wait:
        assert all(tensor.is_contiguous() for tensor in (*sends.values(), *receives.values()))
        tag = self._tag + transport.exchange_tag()
        messages = [
            *(
                self._peers[peer].send(Message(_resolved(t), tag, buffered=buffered))
                for peer, t in sends.items()
            ),
            *(self._peers[peer].receive(Message(t, tag)) for peer, t in receives.items()),
        ]
        return functools.partial(wait, messages)


def join(ranks: tuple[int, ...]) -> SharedMemoryGroup | None:
    """Return the group, or None on all its ranks if some two of them cannot share memory."""
    me = world.get_rank()
    others = [rank for rank in ranks if rank != me]
    _connect([peer for peer in others if peer not in _links])
    peers = {peer: link for peer in others if (link := _links[peer]) is not None}
    health.tell(f"shares/{ranks}/{me}", str(len(peers) == len(others)))
    if any(health.hear(f"shares/{ranks}/{peer}", peer) != "True" for peer in others):
        return None
    group = SharedMemoryGroup(ranks, peers)
    # The rank that serves the store must not end while another has yet to read it.
    nothing = dict.fromkeys(others, torch.empty(0, device="cpu"))
    group.exchange(nothing, nothing)()
    return group


def _connect(peers: list[int]) -> None:
    """Set up links with new peers. A link is kept only if both of its ends have connected."""
    me = world.get_rank()
    ends = {peer: _new_link(peer) for peer in peers}
    for peer, link in ends.items():
        health.tell(f"link/{me}/{peer}", link.address if link else "none")
    connected = {
        peer: _connected(link, health.hear(f"link/{peer}/{me}", peer))
        for peer, link in ends.items()
    }
    for peer in peers:
        health.tell(f"linked/{me}/{peer}", str(connected[peer]))
    for peer, link in ends.items():
        both = health.hear(f"linked/{peer}/{me}", peer) == "True" and connected[peer]
        _links[peer] = link if both else None
        if link is not None:
            link.close_setup_files()


def _new_link(peer: int) -> Link | None:
    if not hosts.identity() or os.environ.get("BRAIDFLOW_SHARED_MEMORY") == "0":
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
    """Apply a lazy conjugation or negation, since the tensor's bytes are copied as they are."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _done() -> None:
    pass


@dataclass(slots=True)
class Message:
    """A tensor that is being sent or received."""

    tensor: torch.Tensor
    """Contiguous."""
    tag: int
    """Equal at both ends, unless the ranks are out of step."""
    combine: Callable[..., torch.Tensor] | None = None
    """For a receiver: reduces what arrives into the tensor."""
    buffered: bool = False
    moved: int = 0
    """The bytes sent or received so far."""
    done: bool = False


class Link:
    """This rank's end of its connection with one peer."""

    def __init__(self, peer: int) -> None:
        """Make this end's memory and pipe. The peer opens them by `address`."""
        self.peer = peer
        self._memory_file = _anonymous_file()
        os.ftruncate(self._memory_file, _SLOTS * CHUNK_BYTES)
        self.incoming, self._own_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.address = f"{hosts.identity()} {os.getpid()} {self._memory_file} {self._own_end}"
        self._sends: deque[Message] = deque()
        self._receives: deque[Message] = deque()
        self._announced: deque[tuple[int, int, int]] = deque()
        self._free_slots = list(reversed(range(_SLOTS)))
        self._peer_is_gone = False
        self._slot_view = functools.lru_cache(maxsize=256)(self._new_slot_view)

    def connect(self, address: str) -> None:
        """Open the peer's memory and pipe. Raise OSError if they cannot be reached from here."""
        place, process, memory, pipe = address.split()
        if place != hosts.identity():
            raise OSError(f"rank {self.peer} is on another host")
        with open(f"/proc/{int(process)}/fd/{int(memory)}", "r+b") as file:
            self._inbox = mmap.mmap(file.fileno(), 0)
        self._outbox = mmap.mmap(self._memory_file, 0)
        self._inbox_start, self._outbox_start = map(_start_of, (self._inbox, self._outbox))
        self._outgoing = os.open(f"/proc/{int(process)}/fd/{int(pipe)}", os.O_WRONLY)
        slots = CHUNK_BYTES, self._outbox_start, self._inbox_start
        self._places = *slots, self._outgoing, self.incoming

    def close_setup_files(self) -> None:
        """Call once the peer has connected, so that only it keeps the pipe open."""
        os.close(self._own_end)
        os.close(self._memory_file)

    def send(self, message: Message) -> Message:
        if message.buffered:
            self._read_tokens()  # So that it reuses the slots that have been freed.
        self._sends.append(message)
        self._push()
        if self._sends:
            _busy.add(self)
        return message

    def receive(self, message: Message) -> Message:
        self._receives.append(message)
        _busy.add(self)
        return message

    def swap(self, tensor: torch.Tensor, tag: int, combine: Callable[..., torch.Tensor]) -> None:
        """Reduce a tensor of one chunk with the peer's, as `send` and then `receive` would.

        Small steps spend most of their time here, so while the link is idle it skips the queues.
        """
        size, seconds = tensor.nbytes, _SPIN_SECONDS * _has_own_core()
        is_float_sum = size and combine is torch.add and tensor.dtype is torch.float32
        if _busy or len(self._free_slots) <= _SLOTS - _WINDOW:
            wait([self.send(Message(tensor, tag))])
        elif swap_and_add and is_float_sum and not self._announced:
            message = tensor.data_ptr(), size, tag, self._free_slots.pop()
            has_added, tokens = swap_and_add(*message, *self._places, seconds)
            self._note(tokens)
            if has_added:
                return
        else:
            self._put(tensor.data_ptr(), size, size, tag)
            spin_until = time.monotonic() + seconds
            while not self._announced and time.monotonic() < spin_until:
                self._read_tokens()
        if _busy or not (size and self._announced) or self._announced[0][1:] != (size, tag):
            wait([self.receive(Message(tensor.view(-1), tag, combine))])
        else:
            slot = self._announced.popleft()[0]
            combine(tensor, self._slot_view(slot, tensor.dtype, tensor.shape), out=tensor)
            self._write(_TOKEN.pack(slot, _FREED, 0))

    def advance(self) -> None:
        """Move every chunk that can move now."""
        self._read_tokens()
        self._push()
        self._pull()
        if not (self._sends or self._receives):
            _busy.discard(self)
        elif self._peer_is_gone:
            raise health.lost([self.peer])

    def _read_tokens(self) -> None:
        try:
            tokens = os.read(self.incoming, 2 * _SLOTS * _TOKEN.size)
        except BlockingIOError:
            return
        self._peer_is_gone = not tokens
        self._note(tokens)

    def _note(self, tokens: bytes) -> None:
        for token in _TOKEN.iter_unpack(tokens):
            if token[1] == _FREED:
                self._free_slots.append(token[0])
            else:
                self._announced.append(token)

    def _push(self) -> None:
        while self._sends:
            message, size = self._sends[0], self._sends[0].tensor.nbytes
            if len(self._free_slots) <= (0 if message.buffered else _SLOTS - _WINDOW):
                return
            count = min(CHUNK_BYTES, size - message.moved)
            self._put(message.tensor.data_ptr() + message.moved, count, size, message.tag)
            _record_progress(self._sends, count)

    def _put(self, source: int, count: int, size: int, tag: int) -> None:
        slot = self._free_slots.pop()
        ctypes.memmove(self._outbox_start + slot * CHUNK_BYTES, source, count)
        self._write(_TOKEN.pack(slot, size, tag))

    def _pull(self) -> None:
        while self._receives and self._announced:
            message, (slot, size, tag) = self._receives[0], self._announced.popleft()
            tensor = message.tensor
            if (size, tag) != (tensor.nbytes, message.tag):
                raise health.out_of_step(self.peer, tensor.nbytes, size)
            offset = slot * CHUNK_BYTES
            count = min(CHUNK_BYTES, size - message.moved)
            if message.combine is None:
                ctypes.memmove(tensor.data_ptr() + message.moved, self._inbox_start + offset, count)
            elif count:
                first, length = message.moved // tensor.itemsize, count // tensor.itemsize
                part = tensor if count == size else tensor[first : first + length]
                message.combine(part, self._slot_view(slot, tensor.dtype, part.shape), out=part)
            self._write(_TOKEN.pack(slot, _FREED, 0))
            _record_progress(self._receives, count)

    def _new_slot_view(self, slot: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        count, offset = shape.numel(), slot * CHUNK_BYTES
        return torch.frombuffer(self._inbox, dtype=dtype, count=count, offset=offset).view(shape)

    def _write(self, token: bytes) -> None:
        try:
            os.write(self._outgoing, token)
        except BrokenPipeError:
            return  # A peer may exit after its last send. If it is still needed, a read notices.


def wait(messages: Iterable[Message]) -> None:
    """Block until the messages are done. All others move meanwhile, so none blocks a peer."""
    for message in messages:
        spin_until = time.monotonic() + _SPIN_SECONDS * _has_own_core()
        while not message.done:
            for link in tuple(_busy):
                link.advance()
            if not message.done and time.monotonic() > spin_until:
                _sleep()


def _anonymous_file() -> int:
    """Call `memfd_create` through ctypes, since conda's Python lacks `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None or (file := create(b"braidflow", 1)) < 0:  # 1 is MFD_CLOEXEC.
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return file


def _sleep() -> None:
    poll = select.poll()
    for link in _busy:
        poll.register(link.incoming, select.POLLIN)
    with health.Waiting([link.peer for link in _busy]):
        poll.poll()


def _record_progress(queue: deque[Message], count: int) -> None:
    message = queue[0]
    message.moved += count
    if message.moved == message.tensor.nbytes:
        queue.popleft().done = True


def _start_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def _has_own_core() -> bool:
    return world.get_world_size() // world.get_node_size() <= len(os.sched_getaffinity(0))
