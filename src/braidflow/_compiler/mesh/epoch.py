"""One pass through a loader: which rank reads each batch, and how to get to a saved position."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch.utils import data

from braidflow._base import rank_variables
from braidflow._checkpoint.random_state import DEFAULT_NAMES
from braidflow._compiler.mesh import replay as _replay
from braidflow._compiler.mesh.replay import Record, Sources, Tape
from braidflow._compiler.mesh.sending import Assembler, from_rank, outline_of_next
from braidflow._tensor.comm import world
from braidflow._tensor.creation.sharded import checksum
from braidflow._tensor.layout.layout import Layout


class Epoch:
    """Rank 0 reads, or if the loader has workers, the ranks take turns so that all are used."""

    def __init__(self, loader: Any, layout: Layout, sources: Sources, number: int) -> None:
        self.record = Record(number, starts_workers=not _replay.has_living_workers(loader))
        self._loader, self._layout, self._sources = loader, layout, sources
        self._tape = Tape(self._sources, self.record)
        self._readers = layout.members if _can_share(loader, layout.members) else (0,)
        self.record.is_dealt = len(self._readers) > 1
        self.has_persistent_workers = getattr(loader, "persistent_workers", False) and not (
            self.record.is_dealt or is_stateful(loader)
        )
        """Whether their generators carry on from the epoch before."""
        self._batches: Iterator[Any] = iter(())
        self._indices: _replay.Indices | None = None
        self._checksums: list[int] = []
        self._is_new = True

    def start(self, skipped: int = 0) -> None:
        if self.record.is_dealt:
            return self._deal(skipped)
        self.record.starts_workers = self._from_rank(0, self._start_loader)

    def next_batch(self) -> Assembler | None:
        record, tensors = self.record, list[torch.Tensor]()
        if record.has_ended:
            return None
        reader = self._readers[record.position % len(self._readers)]
        found = self._from_rank(reader, functools.partial(self._read, tensors))
        if found is None:
            record.has_ended = True
            return None
        record.count(*([self._checksums[record.position]] if record.is_dealt else found[1:]))
        return Assembler(found[0], tensors, reader, self._layout)

    def replay(self, saved: Record) -> bool:
        """Go to a saved position, and tell whether the batches on the way were the same.

        The generators then stand where they stood before.
        """
        record, present = self.record, self._sources.states()
        record.draws, record.seed, record.earlier = dict(saved.draws), saved.seed, saved.earlier
        record.starts_workers, self._tape.is_replaying = saved.starts_workers, True
        if saved.is_dealt != record.is_dealt:  # Dealing runs the sampler to its end at once.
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
            self._tape.is_replaying = False
            self._sources.restore(present)
        record.has_ended = saved.has_ended
        return record.checksum == saved.checksum and record.values in (0, saved.values)

    def _start_loader(self) -> bool:
        loader, is_fresh = self._loader, self.record.starts_workers
        if _replay.reads_by_index(loader):
            loader, self._indices = _replay.with_indices(loader, is_fresh)
            self._indices.source, self._indices.tape = (), None
        elif is_fresh and self._tape.is_replaying:
            _replay.stop_workers(loader)
        if not is_fresh and self.has_persistent_workers and loader._iterator is None:
            states = self._sources.states()
            iter(loader)  # This starts the workers, and must not count as a draw of their seed.
            self._sources.restore(states)
        if self._indices is not None:
            self._indices.source, self._indices.tape = self._loader.batch_sampler, self._tape
        with self._tape.call():
            self._batches = iter(loader)
        return is_fresh

    def _read(self, tensors: list[torch.Tensor]) -> tuple[bytes, int, int] | None:
        """Return the next batch's outline, and its checksums for `Record.count`."""
        has_indices = self.record.is_dealt or self._indices is not None
        with contextlib.nullcontext() if has_indices else self._tape.call():
            if (outline := outline_of_next(self._batches, tensors)) is None:
                return None
        values = 0
        if self.has_persistent_workers or not has_indices:
            sums = repr(list(map(checksum, tensors))).encode()
            values = xxhash.xxh3_64_intdigest(sums if tensors else outline)
        order = self._indices.checksums.popleft() if self._indices else values
        return outline, order, values if self.has_persistent_workers else 0

    def _skip(self, saved: Record) -> tuple[int, int, int]:
        """Workers have to load what is skipped, since each one's draws go on from there."""
        found, indices = Record(0), self._indices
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

    def _deal(self, skipped: int) -> None:
        record, rank = self.record, world.get_rank()
        own, indices = _replay.with_indices(self._loader, record.starts_workers)
        plan = functools.partial(self._plan, indices.seed)
        record.seed, record.starts_workers, batches = self._from_rank(0, plan)
        self._checksums = list(map(_replay.checksum_of_indices, batches))
        indices.seed, indices.tape = record.seed, None
        indices.source = [
            _replay.Seeded(batches[at], xxhash.xxh3_64_intdigest(b"%d" % at, seed=record.seed))
            for at in range(skipped, len(batches))
            if self._readers[at % len(self._readers)] == rank
        ]
        # Workers are seeded with this generator's first draw, plus their number.
        own.generator = torch.Generator().manual_seed(record.seed + rank)
        self._batches = iter(own if indices.source else ())

    def _plan(self, last_seed: int) -> tuple[int, bool, list[list[int]]]:
        """Draw as the loader itself would: first its workers' seed, unless they live on."""
        loader, seed = self._loader, self.record.seed if self._tape.is_replaying else last_seed + 1
        with self._tape.call():
            if self.record.starts_workers:
                drawn = torch.zeros((), dtype=torch.int64, device="cpu")
                seed = int(drawn.random_(generator=loader.generator))
            return seed, self.record.starts_workers, list(loader.batch_sampler)

    def _replay_turns(self, saved: Record) -> None:
        """Generators that the program has given its workers advance only if these load."""
        loads = self._loader.worker_init_fn is not None or self._sources.any_in_dataset()
        self._deal(skipped=0 if loads and not saved.has_ended else saved.position)
        for at, each in enumerate(self._checksums[: saved.position]):
            self.record.count(each)
            if loads and self._readers[at % len(self._readers)] == world.get_rank():
                next(self._batches, None)

    def _from_rank(self, reader: int, read: Callable[[], Any]) -> Any:
        """The loader's own generators follow the reader's, and default ones that were alike."""

        def noting_draws() -> tuple[Any, ...]:
            states = self._sources.states if world.get_world_size() > 1 else dict
            before, value, after = states(), read(), states()
            changes = {
                name: (before.get(name), state)
                for name, state in after.items()
                if state != before.get(name) or (self._is_new and name not in DEFAULT_NAMES)
            }
            news, self._tape.news = self._tape.news, {}
            return value, changes, news, self._sources.used

        value, changes, news, used = from_rank(reader, noting_draws)
        self._is_new = False
        self.record.draws |= news
        self._sources.used |= used
        if changes and world.get_rank() != reader:
            own = self._sources.states()
            alike = [
                n for n, states in changes.items() if n not in DEFAULT_NAMES or own[n] == states[0]
            ]
            self._sources.restore({name: changes[name][1] for name in alike})
        return value


def is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def sampler_of(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    return getattr(batch_sampler, "sampler", batch_sampler)


def _can_share(loader: Any, ranks: tuple[int, ...]) -> bool:
    """Other samplers may be endless."""
    return (
        len(ranks) > 1
        and not rank_variables.is_pretending()
        and _replay.reads_by_index(loader)
        and loader.num_workers > 0
        and type(loader.batch_sampler) is data.BatchSampler
        and type(sampler_of(loader)).__module__ == data.RandomSampler.__module__
    )
