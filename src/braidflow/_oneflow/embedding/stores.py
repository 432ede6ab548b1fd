"""Where one rank keeps its rows: in memory, or in SQLite behind a cache.

Every method takes distinct keys, and its time follows their number.
"""

from __future__ import annotations

import json
import math
import os
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from braidflow._base.errors import CapacityError
from braidflow._checkpoint.files import make_folder, os_errors
from braidflow._oneflow.embedding.keys import Keys, Positions, Rows, scrambled

_PART_BYTES, _CACHE_LINE = 1 << 20, 64
_ROWS_IN_A_TRANSACTION = 256
"""Its journal is in memory, and has a page for each."""
_BYTES_BESIDE_A_ROW = 8 + 1 + 6 * 16
"""Its key, its dirty flag, and at worst four slots of the index and two of the one it replaces."""


def rows_in_a_part(width: int) -> int:
    """How many rows to handle at a time when going through a whole table."""
    return max(1, _PART_BYTES // (4 * width + 64))


class MemoryStore:
    """Rows in the order of their arrival, and a hash index that is probed for all keys at once."""

    def __init__(self, width: int, most: int) -> None:
        """A row has `width` floats. Memory is taken as rows arrive, for at most `most`."""
        self._most, self._count = most, 0
        self.keys: Keys = np.empty(1, np.int64)
        self.rows: Rows = np.zeros((1, width), np.float32)
        self._index = np.zeros((16, 2), np.int64)
        """Slots of a key and its row's position plus one, or 0 if free. At most half are taken."""
        self._latest: tuple[Keys, Positions] | None = None
        """The last search. A step asks for the same keys three times."""

    def __len__(self) -> int:
        return self._count

    def read(self, keys: Keys) -> tuple[Rows, NDArray[np.bool_]]:
        """Return the keys' rows, and which of them exist. The others hold anything."""
        positions = self._positions(keys)
        return self.rows.take(positions, axis=0), positions >= 0

    def write(self, keys: Keys, rows: Rows) -> Positions:
        """Replace or add rows, and return their positions."""
        positions = self._positions(keys)
        if len(new := np.flatnonzero(positions < 0)):
            positions[new] = self._append(keys[new])
        _whole_rows(self.rows)[positions] = _whole_rows(rows)
        return positions

    add = write

    def parts(self) -> Iterator[tuple[Keys, Rows]]:
        keys, rows, step = self.keys[: len(self)], self.rows[: len(self)], self._part
        return ((keys[at : at + step], rows[at : at + step]) for at in range(0, len(self), step))

    def clear(self) -> None:
        self._count, self._latest = 0, None
        self._index.fill(0)

    @property
    def _part(self) -> int:
        return rows_in_a_part(self.rows.shape[1])

    def _home(self, keys: Keys) -> Positions:
        return scrambled(keys.view(np.uint64)).view(np.int64) & (len(self._index) - 1)

    def _positions(self, keys: Keys) -> Positions:
        """Return each key's position, or -1. In each round, the undecided try their next slot."""
        if self._latest is not None and np.array_equal(keys, self._latest[0]):
            return self._latest[1]
        slots = self._home(keys)
        entries = self._index.take(slots, axis=0)
        positions = entries[:, 1] - 1
        pending = np.flatnonzero((entries[:, 0] != keys) & (positions >= 0))
        slots = slots[pending]
        while len(pending):
            slots = (slots + 1) & (len(self._index) - 1)
            entries = self._index.take(slots, axis=0)
            positions[pending] = entries[:, 1] - 1
            goes_on = np.flatnonzero((entries[:, 0] != keys[pending]) & (entries[:, 1] > 0))
            pending, slots = pending[goes_on], slots[goes_on]
        self._latest = keys.copy(), positions
        return positions

    def _append(self, keys: Keys) -> Positions:
        start, end = self._count, self._count + len(keys)
        self._latest = None
        if end > len(self.keys):
            # Halves of the limit, so that the old rows and their copy together stay within it.
            room = self._most >> (self._most // end).bit_length() - 1
            self.keys, self.rows = _grown(self.keys[:start], room), _grown(self.rows[:start], room)
        self.keys[start:end], first = keys, start
        if 2 * end > len(self._index):
            self._index, first = np.zeros((1 << (2 * end - 1).bit_length(), 2), np.int64), 0
        for at in range(first, end, 1 << 14):
            self._enter(np.arange(at, min(at + (1 << 14), end)))
        self._count = end
        return np.arange(start, end)

    def _enter(self, positions: Positions) -> None:
        """Give each row a free slot. Of those that want the same one, all but one try the next."""
        index, slots = self._index, self._home(self.keys[positions])
        while len(positions):
            is_free = index[slots, 1] == 0
            index[slots[is_free], 1] = positions[is_free] + 1
            has_won = index[slots, 1] == positions + 1
            index[slots[has_won], 0] = self.keys[positions[has_won]]
            positions, slots = positions[~has_won], (slots[~has_won] + 1) & (len(index) - 1)


class DiskStore:
    """Rows in a temporary SQLite file. A full cache is written back and emptied."""

    def __init__(self, width: int, folder: Path, cache_bytes: int) -> None:
        self._width, self._count, self._folder = width, 0, folder
        self._most = max(1, cache_bytes // (4 * width + _BYTES_BESIDE_A_ROW))
        self._cache = MemoryStore(width, self._most)
        self._is_dirty = np.zeros(self._most, bool)
        make_folder(folder)
        # The file loses its name at once, so that it goes with the process however that ends.
        with os_errors(folder), tempfile.NamedTemporaryFile(dir=folder) as file:
            self._database = sqlite3.connect(os.fspath(file.name), check_same_thread=False)
            self._database.executescript(
                "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
                "PRAGMA locking_mode = EXCLUSIVE;"
                "CREATE TABLE rows (id INTEGER PRIMARY KEY, data BLOB)"
            )
        weakref.finalize(self, self._database.close)

    def __len__(self) -> int:
        return self._count

    def read(self, keys: Keys) -> tuple[Rows, NDArray[np.bool_]]:
        """Return the keys' rows, and which of them exist. The others hold anything."""
        rows, exists = self._cache.read(keys)
        missing = np.flatnonzero(~exists)
        query = "SELECT key, data FROM json_each(?) CROSS JOIN rows ON rows.id = value"
        if found := self._database.execute(query, [json.dumps(keys[missing].tolist())]).fetchall():
            numbers, loaded = self._arrays(found)
            at = missing[numbers]
            rows[at], exists[at] = loaded, True
            self._remember(keys[at], loaded, is_dirty=False)
        return rows, exists

    def write(self, keys: Keys, rows: Rows) -> None:
        """Replace rows that exist."""
        self._remember(keys, rows, is_dirty=True)

    def add(self, keys: Keys, rows: Rows) -> None:
        """Add rows that do not exist."""
        for start in range(0, len(keys), self._most):  # So that a failure leaves the count right.
            self.write(some := keys[start : start + self._most], rows[start : start + self._most])
            self._count += len(some)

    def parts(self) -> Iterator[tuple[Keys, Rows]]:
        self._write_back()
        cursor = self._database.execute("SELECT id, data FROM rows")
        while found := cursor.fetchmany(rows_in_a_part(self._width)):
            yield self._arrays(found)

    def _arrays(self, found: list[tuple[int, bytes]]) -> tuple[Keys, Rows]:
        numbers, data = zip(*found, strict=True)
        rows = np.frombuffer(b"".join(data), np.float32).reshape(-1, self._width)
        return np.array(numbers, np.int64), rows

    def _remember(self, keys: Keys, rows: Rows, is_dirty: bool) -> None:
        for start in range(0, len(keys), self._most):
            part = slice(start, start + self._most)
            if len(self._cache) + len(keys[part]) > self._most:
                self._write_back()
                self._cache.clear()
            self._is_dirty[self._cache.write(keys[part], rows[part])] = is_dirty

    def _write_back(self) -> None:
        """If this is interrupted or the disk is full, no row is lost."""
        cache, step = self._cache, min(rows_in_a_part(self._width), _ROWS_IN_A_TRANSACTION)
        dirty = np.flatnonzero(self._is_dirty[: len(cache)])
        dirty = dirty[np.argsort(cache.keys[dirty])]  # So that each page is visited once.
        for start in range(0, len(dirty), step):
            at = dirty[start : start + step]
            pairs = zip(cache.keys[at].tolist(), _whole_rows(cache.rows)[at].tolist(), strict=True)
            try:
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", pairs)
            except sqlite3.OperationalError as error:
                raise CapacityError(f"{self._folder}: rows cannot be written: {error}") from None
            self._is_dirty[at] = False


def _whole_rows(rows: Rows) -> NDArray[np.void]:
    """View each row as one item, which NumPy copies at once and hands to Python as bytes."""
    return np.ascontiguousarray(rows).view(f"V{4 * rows.shape[1]}")[:, 0]


def _grown(array: np.ndarray, room: int) -> np.ndarray:
    """The copy starts at a cache line, or else a row of 64 bytes would take two misses."""
    size = room * array.itemsize * math.prod(array.shape[1:])
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    grown = memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(array.dtype)
    grown = grown.reshape(room, *array.shape[1:])
    grown[: len(array)] = array
    return grown
