"""An embedding's rows on all ranks. Every rank makes the same calls, on its own local tensors.

A rank sends each distinct key of its batch to the key's owner, and gets that row back.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from braidflow._base.errors import (
    ArgumentError,
    CapacityError,
    CheckpointError,
    UnsuitableCheckpointError,
)
from braidflow._checkpoint.together import gather_all, run_together
from braidflow._oneflow.embedding import snapshots
from braidflow._oneflow.embedding.keys import (
    Distinct,
    Keys,
    Positions,
    Rows,
    key_dtype,
    owners,
    widened,
)
from braidflow._oneflow.embedding.options import Initializer, StoreSettings
from braidflow._oneflow.embedding.snapshots import Draft, Format, Listing, Snapshot
from braidflow._oneflow.embedding.stores import DiskStore, MemoryStore
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag

_tables: weakref.WeakSet[Table] = weakref.WeakSet()


class Table:
    def __init__(
        self,
        name: str,
        dtype: torch.dtype,
        key_type: torch.dtype,
        initializer: Initializer,
        settings: StoreSettings,
        padding_idx: int | None,
    ) -> None:
        self.name, self.initializer, self.settings = name, initializer, settings
        self.width, self.rank, self.ranks = (
            initializer.width,
            world.get_rank(),
            world.get_world_size(),
        )
        self.format = Format.of(key_type, dtype, settings.storage_dim, settings.block_size)
        limits = np.iinfo(kind := key_dtype(key_type))
        if padding_idx is not None and not limits.min <= padding_idx <= limits.max:
            raise ArgumentError(f"padding_idx is {padding_idx}, which no {kind} key can be")
        self.padding = None if padding_idx is None else widened(np.array([padding_idx], kind))[0]
        if isinstance(paths := settings.paths, list) and len(paths) != self.ranks:
            raise ArgumentError(f"{name} has {len(paths)} persistent paths for {self.ranks} ranks")
        self.folder = snapshots.folders(paths, self.ranks)[self.rank]
        self.store = self._new_store()
        self._tag = TransferTag("the embedding", name)
        self._snapshots: set[Snapshot] = set()
        """Those that it has saved or loaded, and that no other table has replaced since."""
        _tables.add(self)

    def _new_store(self) -> MemoryStore | DiskStore:
        settings = self.settings
        if settings.cache_bytes is not None:
            return DiskStore(settings.storage_dim, self.folder, settings.cache_bytes)
        assert settings.capacity is not None
        return MemoryStore(settings.storage_dim, settings.capacity)

    def look_up(self, start: int, ids: Tensor, table_ids: Tensor | None = None) -> list[Tensor]:
        """Return the ids' rows, and for each id its number among the distinct ones.

        `start` is the flat position of the first id among those of all ranks.
        """
        batch = Distinct.of(widened(ids.numpy(force=True)))
        tables = (batch.first + start) % self.initializer.tables
        if table_ids is not None:
            given = table_ids.numpy(force=True).reshape(-1).astype(np.int64)
            if len(bad := given[(given < 0) | (given >= self.initializer.tables)]):
                count = self.initializer.tables
                raise ArgumentError(f"{self.name} has {count} tables, and no table {bad[0]}")
            tables = given[batch.first % max(len(given), 1)]
        with self._tag:
            if self.ranks == 1:
                rows = self._own_rows(batch.keys, tables)
            else:
                route = _Route(batch.keys)
                keys, tables = route.send(np.stack([batch.keys, tables], axis=1)).T
                asked = Distinct.of(keys)
                own = self._own_rows(asked.keys, tables[asked.first])
                rows = route.reply(own.take(asked.inverse, axis=0))
        inverse = torch.from_numpy(batch.inverse).to(ids.device)
        result = torch.from_numpy(rows).to(ids.device).index_select(0, inverse)
        # Autograd forbids in-place ops on a view that a custom function has returned.
        return [result.resize_(*ids.shape, self.width), inverse]

    def _own_rows(self, keys: Keys, tables: Positions) -> Rows:
        """Return the weights of this rank's keys, and make the rows that do not exist."""
        rows, exists = self.store.read(keys)
        if self.padding is not None:
            rows[keys == self.padding], exists[keys == self.padding] = 0, True
        new = np.flatnonzero(~exists)
        if self.settings.capacity is not None:
            count = torch.from_numpy(np.array([len(self.store) + len(new)]))
            self._require_room(int(groups.all_reduced(count, range(self.ranks))))
        if len(new):
            made = np.zeros((len(new), rows.shape[1]), np.float32)
            made[:, : self.width] = self.initializer.rows(keys[new], tables[new])
            self.store.add(keys[new], made)
            rows[new] = made
        return rows[:, : self.width]

    def _require_room(self, count: int) -> None:
        if (capacity := self.settings.capacity) is not None and count > capacity:
            raise CapacityError(
                f"the embedding {self.name} needs at least {count} rows, and its capacity is "
                f"{capacity}: raise that, or use make_cached_ssd_store_options without one"
            )

    def to_owners(self, keys: Keys, rows: Rows) -> tuple[Keys, Rows]:
        """Send each key with its row to its owner, and return what arrives here."""
        if self.ranks == 1:
            return keys, rows
        with self._tag:
            route = _Route(keys)
            return route.send(keys), route.send(rows)

    def _part_of(self, name: str) -> Snapshot:
        return snapshots.parts(self.settings.paths, name, self.ranks)[self.rank]

    def save(self, name: str) -> None:
        snapshot, drafts = self._part_of(name), list[Draft]()
        users = [table for table in _tables if snapshot in table._snapshots]

        def write() -> None:
            if users and all(user.name != self.name for user in users):
                raise CheckpointError(
                    f"{self.name} would overwrite the snapshot {name!r} of {users[0].name}: give "
                    "each embedding a persistent_path of its own"
                )
            drafts.append(opened.enter_context(contextlib.closing(Draft(snapshot, self.format))))
            for part in self.store.parts():
                drafts[0].append(*part)

        with contextlib.ExitStack() as opened:
            run_together(gather_all, write)
            snapshots.commit(drafts, gather_all)
        for user in users:
            user._snapshots.remove(snapshot)
        self._snapshots.add(snapshot)

    def load(self, name: str, elsewhere: Path | list[Path] | None = None) -> None:
        """Load a snapshot from this table's folders, or if they lack it, from `elsewhere`."""
        own = self._part_of(name)
        found = self._find(name, self.settings.paths) or (elsewhere and self._find(name, elsewhere))
        if not found:
            raise snapshots.absence([own])
        self.fill(part for listing in found for part in snapshots.read(listing, self.format))
        self._snapshots.add(own)

    def _find(self, name: str, paths: Path | list[Path]) -> list[Listing] | None:
        """Return the lists that have this rank's rows: all, if the ranks were not as many."""

        def lists(ranks: int) -> list[Listing] | None:
            return snapshots.listings(snapshots.parts(paths, name, ranks))

        counts = {len(paths)} if isinstance(paths, list) else snapshots.rank_counts(paths)
        others = {count: found for count in counts - {self.ranks} if (found := lists(count))}
        own = None
        if not isinstance(paths, list) or len(paths) == self.ranks:
            part = snapshots.parts(paths, name, self.ranks)[self.rank]
            own = snapshots.listings([part], gather_all)
        if own:
            for count, found in others.items():
                if found[0].path.stat().st_mtime > own[0].path.stat().st_mtime and self.rank == 0:
                    newer = f"{count} ranks have saved a newer snapshot {name!r} in {paths}"
                    warnings.warn(f"{newer}; this loads that of {self.ranks}", stacklevel=5)
            return own
        if not all(gather_all(bool(others))):
            return None
        if len(others) > 1:
            raise CheckpointError(f"{paths}: {sorted(others)} ranks have each saved {name!r}")
        return others.popitem()[1]

    def fill(self, parts: Iterable[tuple[Keys, Rows]]) -> None:
        """Replace all rows by those of `parts` that this rank owns. A failure changes nothing."""
        store = self._new_store()

        def read() -> int:
            for keys, rows in parts:
                if self.format.key_bytes == 4 and (keys >> 32).any():
                    raise UnsuitableCheckpointError(
                        f"the saved keys of {self.name} have 64 bits, and its key_type has 32"
                    )
                mine = np.flatnonzero(owners(keys, self.ranks) == self.rank)
                self._require_room(len(store) + len(mine))
                store.add(keys[mine], rows[mine])
            return len(store)

        self._require_room(sum(run_together(gather_all, read)))
        self.store = store


class _Route:
    """Takes what belongs to some keys to their owners, and the owners' answers back."""

    def __init__(self, keys: Keys) -> None:
        ranks = world.get_world_size()
        homes = owners(keys, ranks)
        self._order = np.argsort(homes.astype(np.uint16), kind="stable")  # This is a radix sort.
        self._sent, ones = np.bincount(homes, minlength=ranks), np.ones(ranks, np.int64)
        self._received = _exchange(self._sent, ones, ones)

    def send(self, items: np.ndarray) -> np.ndarray:
        """Return what all ranks send to this one, in the order of the ranks."""
        return _exchange(items.take(self._order, axis=0), self._sent, self._received)

    def reply(self, answers: np.ndarray) -> np.ndarray:
        """Return the answers to this rank's keys, in the order of the keys."""
        places = np.empty_like(self._order)
        places[self._order] = np.arange(len(places))
        return _exchange(answers, self._received, self._sent).take(places, axis=0)


def _exchange(items: np.ndarray, sent: Positions, received: Positions) -> np.ndarray:
    """Send consecutive runs of items to the ranks, and return the runs that they send here."""
    result, me = np.empty((received.sum(), *items.shape[1:]), items.dtype), world.get_rank()
    sends, receives = (
        dict(enumerate(torch.from_numpy(array).split(counts.tolist())))
        for array, counts in ((items, sent), (result, received))
    )
    receives.pop(me).copy_(sends.pop(me))
    sends, receives = (
        {r: run for r, run in side.items() if len(run)} for side in (sends, receives)
    )
    groups.group(range(len(sent))).exchange(sends, receives)()
    return result
