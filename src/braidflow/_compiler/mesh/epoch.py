"""One pass through a loader: a rank reads each batch, and sends the others their rows.

All ranks get a pickled outline of the batch. Its tensors travel apart, as global tensors.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

import torch
import xxhash
from torch.utils import data

from braidflow._base import rank_variables, torch_internals
from braidflow._base.errors import ArgumentError, RankError
from braidflow._checkpoint.random_state import DEFAULT_NAMES
from braidflow._compiler.mesh import contents, replay
from braidflow._compiler.mesh.replay import DrawLog, EpochRecord, OrderSources, States
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.creation import checksum, number_batch
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on
from braidflow._tensor.relayout import relayout

_BATCHES = TransferTag("batches")
_T = TypeVar("_T")
_Changes = dict[str, tuple[object, object]]  # States before and after, by name.


class Epoch:
    """An epoch on one rank. Rank 0 reads, or the ranks take turns if the loader has workers."""

    def __init__(self, loader: Any, layout: Layout, sources: OrderSources, number: int) -> None:
        self.record = EpochRecord(number, starts_workers=not replay.has_living_workers(loader))
        self._loader, self._layout, self._sources = loader, layout, sources
        self._draws = DrawLog(self._sources, self.record)
        self._readers = layout.members if _can_take_turns(loader, layout.members) else (0,)
        self.record.is_dealt = len(self._readers) > 1
        self.has_persistent_workers = getattr(loader, "persistent_workers", False) and not (
            self.record.is_dealt or is_stateful(loader)
        )
        """Whether the workers' generators carry on from the epoch before."""
        self._batches: Iterator[object] = iter(())
        self._indices: replay.IndexSampler | None = None
        self._checksums: list[int] = []
        self._is_new = True

    def start(self, skipped: int = 0) -> None:
        if self.record.is_dealt:
            return self._take_turns(skipped)
        self.record.starts_workers = self._from_rank(0, self._start_loader)

    def next_batch(self) -> ReadBatch | None:
        record, tensors = self.record, list[torch.Tensor]()
        if record.has_ended:
            return None
        reader = self._readers[record.position % len(self._readers)]
        found = self._from_rank(reader, functools.partial(self._read, tensors))
        if found is None:
            record.has_ended = True
            return None
        record.count(*([self._checksums[record.position]] if record.is_dealt else found[1:]))
        return ReadBatch(found[0], iter(tensors), reader, self._layout)

    def replay(self, saved: EpochRecord) -> bool:
        """Go to a saved position, and tell whether the batches on the way were the same.

        The random generators are left as they were.
        """
        record, present = self.record, self._sources.states()
        record.draws, record.seed, record.earlier = dict(saved.draws), saved.seed, saved.earlier
        record.starts_workers, self._draws.is_replaying = saved.starts_workers, True
        if saved.is_dealt != record.is_dealt:  # Taking turns exhausts the sampler at once.
            present = {n: s for n, s in present.items() if n in DEFAULT_NAMES or "dataset" in n}
        try:
            if is_stateful(self._loader):
                if not saved.has_ended:
                    self.start()
                record.position, record.checksum = saved.position, saved.checksum
            elif record.is_dealt:
                self._replay_turns(saved)
            else:
                self.start()
                found = self._from_rank(0, functools.partial(self._skip, saved))
                record.position, record.checksum, record.values = found
        finally:
            self._draws.is_replaying = False
            self._sources.restore(present)
        record.has_ended = saved.has_ended
        return record.checksum == saved.checksum and record.values in (0, saved.values)

    def _start_loader(self) -> bool:
        """Start iterating on rank 0. Return whether the workers are new."""
        loader, is_fresh = self._loader, self.record.starts_workers
        if replay.reads_by_index(loader):
            loader, self._indices = replay.with_indices(loader, is_fresh)
            self._indices.source, self._indices.draws = (), None
        elif is_fresh and self._draws.is_replaying:
            replay.stop_workers(loader)
        needs_workers = not is_fresh and self.has_persistent_workers
        if needs_workers and not torch_internals.has_loader_iterator(loader):
            states = self._sources.states()
            iter(loader)  # This starts the workers, and must not count as a draw of their seed.
            self._sources.restore(states)
        if self._indices is not None:
            self._indices.source, self._indices.draws = self._loader.batch_sampler, self._draws
        with self._draws.call():
            self._batches = iter(loader)
        return is_fresh

    def _read(self, tensors: list[torch.Tensor]) -> tuple[bytes, int, int] | None:
        """Return the next batch's outline, and its checksums for `EpochRecord.count`."""
        has_indices = self.record.is_dealt or self._indices is not None
        with contextlib.nullcontext() if has_indices else self._draws.call():
            if (outline := _outline_of_next(self._batches, tensors)) is None:
                return None
        values = 0
        if self.has_persistent_workers or not has_indices:
            sums = repr(list(map(checksum, tensors))).encode()
            values = xxhash.xxh3_64_intdigest(sums if tensors else outline)
        order = self._indices.checksums.popleft() if self._indices else values
        return outline, order, values if self.has_persistent_workers else 0

    def _skip(self, saved: EpochRecord) -> tuple[int, int, int]:
        """Skip to a position. Workers must still load the batches, to advance their generators."""
        found, indices = EpochRecord(0), self._indices
        for _ in range(saved.position):
            if indices is not None and not self._loader.num_workers:
                if next(indices, None) is None:
                    break
                found.count(indices.checksums.popleft())
            elif batch := self._read([]):
                found.count(*batch[1:])
        if saved.has_ended and saved.is_dealt:
            self._read([])
        return found.position, found.checksum, found.values

    def _take_turns(self, skipped: int) -> None:
        """Have rank 0 draw the order, and start this rank's workers on its own batches."""
        record, rank = self.record, world.get_rank()
        own, indices = replay.with_indices(self._loader, record.starts_workers)
        plan = functools.partial(self._draw_order, indices.seed)
        record.seed, record.starts_workers, batches = self._from_rank(0, plan)
        self._checksums = list(map(replay.checksum_of_indices, batches))
        indices.seed, indices.draws = record.seed, None
        indices.source = [
            replay.SeededIndices(
                batches[at], xxhash.xxh3_64_intdigest(b"%d" % at, seed=record.seed)
            )
            for at in range(skipped, len(batches))
            if self._readers[at % len(self._readers)] == rank
        ]
        # Workers are seeded with this generator's first draw, plus their number.
        own.generator = torch.Generator().manual_seed(record.seed + rank)
        self._batches = iter(own if indices.source else ())

    def _draw_order(self, last_seed: int) -> tuple[int, bool, list[list[int]]]:
        """Draw as the loader would: the workers' seed unless they persist, and then the order."""
        loader, seed = self._loader, self.record.seed if self._draws.is_replaying else last_seed + 1
        with self._draws.call():
            if self.record.starts_workers:
                drawn = torch.zeros((), dtype=torch.int64, device="cpu")
                seed = int(drawn.random_(generator=loader.generator))
            return seed, self.record.starts_workers, list(loader.batch_sampler)

    def _replay_turns(self, saved: EpochRecord) -> None:
        """Skip to a position, loading the batches only if workers may have their own generators."""
        loads = self._loader.worker_init_fn is not None or self._sources.any_in_dataset()
        self._take_turns(skipped=0 if loads and not saved.has_ended else saved.position)
        for at, each in enumerate(self._checksums[: saved.position]):
            self.record.count(each)
            if loads and self._readers[at % len(self._readers)] == world.get_rank():
                next(self._batches, None)

    def _from_rank(self, reader: int, read: Callable[[], _T]) -> _T:
        """Call `read` on one rank, and give every rank the result and the generators' changes.

        A default generator is changed only on the ranks where it was in step with the reader's.
        """

        def noting_draws() -> tuple[_T, _Changes, dict[int, States], set[str]]:
            states = self._sources.states if world.get_world_size() > 1 else dict
            before, value, after = states(), read(), states()
            changes = {
                name: (before.get(name), state)
                for name, state in after.items()
                if state != before.get(name) or (self._is_new and name not in DEFAULT_NAMES)
            }
            new_draws, self._draws.new_draws = self._draws.new_draws, {}
            return value, changes, new_draws, self._sources.used

        value, changes, new_draws, used = from_rank(reader, noting_draws)
        self._is_new = False
        self.record.draws |= new_draws
        self._sources.used |= used
        if changes and world.get_rank() != reader:
            own = self._sources.states()
            alike = [
                n for n, states in changes.items() if n not in DEFAULT_NAMES or own[n] == states[0]
            ]
            self._sources.restore({name: changes[name][1] for name in alike})
        return value


class Stateful(Protocol):
    """A loader that saves its own position, such as torchdata's `StatefulDataLoader`."""

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(loader: object) -> TypeGuard[Stateful]:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def sampler_of(loader: object) -> object:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    return getattr(batch_sampler, "sampler", batch_sampler)


def _can_take_turns(loader: object, ranks: tuple[int, ...]) -> bool:
    """Whether the epoch's indices can be listed at once. A custom sampler may be endless."""
    return (
        len(ranks) > 1
        and not rank_variables.is_pretending()
        and replay.reads_by_index(loader)
        and loader.num_workers > 0
        and type(loader.batch_sampler) is data.BatchSampler
        and type(sampler_of(loader)).__module__ == data.RandomSampler.__module__
    )


def _outline_of_next(batches: Iterator[object], tensors: list[torch.Tensor]) -> bytes | None:
    """Pickle the next batch without its tensors, which go to the list. Return None at the end."""

    def set_aside(tensor: torch.Tensor) -> object:
        if isinstance(tensor, GlobalTensor):
            raise ArgumentError("a loader's batches must hold local tensors")
        tensors.append(tensor)
        return tuple(tensor.shape), tensor.dtype

    return next((contents.outline_of(batch, set_aside) for batch in batches), None)


class ReadBatch(NamedTuple):
    """A batch's outline, and on the rank that has read it, its tensors."""

    outline: bytes
    tensors: Iterator[torch.Tensor]
    reader: int
    rows: Layout

    def load(self) -> Any:
        """Build the batch on every rank, with a global tensor in each tensor's place."""
        return contents.filled(self.outline, self._next_tensor)

    def _next_tensor(self, description: tuple[tuple[int, ...], torch.dtype]) -> GlobalTensor:
        shape, dtype = description
        if (whole := next(self.tensors, None)) is not None:
            whole = whole.detach().cpu().contiguous().as_subclass(torch.Tensor)
        spec = TensorSpec.dense(shape, dtype, torch.device("cpu"))
        read = GlobalTensor._of(whole, spec, broadcast_on(Placement("cpu", [self.reader])))
        number_batch(batch := relayout(read, contents.layout_for(shape, self.rows)))
        return batch


def from_rank(reader: int, read: Callable[[], _T]) -> _T:
    """Call `read` on one rank, and return its result on all. If it fails, all raise."""
    if world.get_rank() == reader:
        try:
            value = read()
        except Exception as error:
            _broadcast(reader, (None, f"{type(error).__name__}: {error}"))
            raise
        return _broadcast(reader, (value, None))[0]
    value, failure = _broadcast(reader, None)
    if failure is not None:
        raise RankError(f"rank {reader} could not load a batch: {failure}")
    return value


def _broadcast(source: int, value: object) -> Any:
    everyone = range(world.get_world_size())
    if len(everyone) == 1 or rank_variables.is_pretending():
        return value
    group = groups.group(everyone)
    with _BATCHES:
        if world.get_rank() == source:
            message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            for part in (torch.tensor([len(message)], device="cpu"), message):
                group.exchange({rank: part for rank in everyone if rank != source}, {})()
            return value
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        group.exchange({}, {source: size})()
        message = size.new_empty(int(size), dtype=torch.uint8)
        group.exchange({}, {source: message})()
    return pickle.loads(message.numpy().data)
