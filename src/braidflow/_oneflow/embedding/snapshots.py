"""Snapshots in the format of OneFlow's persistent tables, with a folder for each rank.

Keys and rows lie in numbered chunks, `keys/key-C` and `values/value-C`, whose slots are numbered
throughout. `snapshots/NAME/LIST` names the files `index-C` that list a snapshot's slots.

Each snapshot gets new chunks, so it never touches an earlier one. To replace one in all folders or
in none, the new `LIST` is first called `LIST.written`, and `LIST.ready` once every folder has it.
So if any folder has `LIST.ready`, all have the new list under one of the three names.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from braidflow._base.errors import ArgumentError, CheckpointError, NoCheckpointError
from braidflow._checkpoint import files
from braidflow._checkpoint.together import Gather, gather_alone, run_together
from braidflow._oneflow.embedding.keys import (
    Distinct,
    Keys,
    Positions,
    Rows,
    key_dtype,
    owners,
    widened,
)
from braidflow._oneflow.embedding.options import PathLike, positive
from braidflow._oneflow.embedding.stores import rows_in_a_part

_WRITTEN, _READY, _LIST = "LIST.written", "LIST.ready", "LIST"
_SIZE_FILES = "KEY_SIZE", "VALUE_SIZE", "PHYSICAL_BLOCK_SIZE", "NUM_LOGICAL_BLOCKS_PER_CHUNK"
_CHUNK_BYTES = 1 << 32
_NUMBER = "[0-9]" * 12


@dataclass(frozen=True)
class Format:
    """The sizes in a table's folders, in the order of `_SIZE_FILES`. Rows never straddle blocks."""

    key_bytes: int
    row_bytes: int
    physical_bytes: int
    blocks_in_chunk: int

    @classmethod
    def of(cls, key_type: torch.dtype, dtype: torch.dtype, width: int, block_size: int) -> Format:
        if dtype != torch.float32:
            raise ArgumentError(f"the rows of an embedding are float32, not {dtype}")
        if positive("physical_block_size", block_size) % 4:
            raise ArgumentError(f"physical_block_size must be a multiple of 4, not {block_size}")
        sizes = cls(key_dtype(key_type).itemsize, 4 * positive("storage_dim", width), block_size, 1)
        return replace(sizes, blocks_in_chunk=max(1, _CHUNK_BYTES // sizes.block_bytes))

    @property
    def width(self) -> int:
        return self.row_bytes // 4

    @property
    def block_bytes(self) -> int:
        return -(-self.row_bytes // self.physical_bytes) * self.physical_bytes

    @property
    def rows_in_block(self) -> int:
        return self.block_bytes // self.row_bytes

    @property
    def rows_in_chunk(self) -> int:
        return self.rows_in_block * self.blocks_in_chunk

    def as_stored(self, folder: Path) -> Format:
        """Return a folder's own format, which may differ from this one only in its blocks."""
        with files.parsing(folder, "persistent table"):
            sizes = (int(files.read_small(folder / name, 64)) for name in _SIZE_FILES)
            stored = Format(*map(positive, _SIZE_FILES, sizes))
        if (stored.key_bytes, stored.row_bytes) != (self.key_bytes, self.row_bytes):
            raise CheckpointError(
                f"{folder} has keys of {stored.key_bytes} bytes and a storage_dim of "
                f"{stored.width}, where {self.key_bytes} and {self.width} are needed"
            )
        return stored

    def rows_of(self, blocks: np.ndarray) -> Rows:
        """View the bytes of whole blocks as `(blocks, rows, width)`."""
        used = blocks.reshape(-1, self.block_bytes)[:, : self.rows_in_block * self.row_bytes]
        return used.view("<f4").reshape(len(used), self.rows_in_block, self.width)


@dataclass(frozen=True)
class Snapshot:
    """One folder's part of a snapshot, which may not exist."""

    folder: Path
    name: str

    def __post_init__(self) -> None:
        name = self.name
        if not isinstance(name, str) or name in ("", ".", "..") or set(name) & {"/", "\0"}:
            raise ArgumentError(f"a snapshot's name must be that of a folder, not {name!r}")

    @property
    def path(self) -> Path:
        return self.folder / "snapshots" / self.name

    def is_ready(self) -> bool:
        return (self.path / _READY).exists()

    def list_file(self, any_is_ready: bool) -> Path | None:
        names = (_READY, _WRITTEN, _LIST) if any_is_ready else (_LIST,)
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    def rename(self, old: str, new: str) -> None:
        if (self.path / old).exists():
            with files.os_errors(self.path):
                (self.path / old).replace(self.path / new)
            files.sync(self.path)


def list_files(parts: Sequence[Snapshot], gather: Gather = gather_alone) -> list[Path] | None:
    """Return the parts' lists, or None unless all have one, those of the other ranks too."""
    any_is_ready = any(gather(any(part.is_ready() for part in parts)))
    found = [path for part in parts if (path := part.list_file(any_is_ready))]
    return found if all(gather(len(found) == len(parts))) else None


def absence(parts: Sequence[Snapshot]) -> NoCheckpointError:
    folder, name = parts[0].folder, parts[0].name
    names = sorted(path.parent.name for path in folder.glob(f"snapshots/*/{_LIST}"))
    others = files.listed([other for other in names if other != name]) or "none"
    return NoCheckpointError(f"{folder}: no snapshot {name!r} on every rank (others: {others})")


def read(list_file: Path, wanted: Format) -> Iterator[tuple[Keys, Rows]]:
    """Yield the rows of one folder's part of a snapshot, a few at a time."""
    folder = list_file.parents[2]
    sizes = wanted.as_stored(folder)
    with files.parsing(list_file, "list of indexes"):
        names = list_file.read_text("ascii").split()
    for name in names:
        if not re.fullmatch(f"index-{_NUMBER}", name):
            raise CheckpointError(f"{list_file}: {name!r} is not the name of an index")
        chunk = int(name.removeprefix("index-"))
        index = _mapped(list_file.with_name(name), 8).view("<i8")
        key_file, value_file = _chunk_files(folder, chunk)
        keys = _mapped(key_file, sizes.key_bytes).view(f"<i{sizes.key_bytes}")
        rows = sizes.rows_of(_mapped(value_file, sizes.block_bytes))
        lengths = {key_file: len(keys), value_file: len(rows) * sizes.rows_in_block}
        for start in range(0, len(index), step := rows_in_a_part(sizes.width)):
            slots = index[start : start + step] - chunk * sizes.rows_in_chunk
            for path, length in lengths.items():
                if slots.min() < 0 or slots.max() >= length:
                    raise CheckpointError(f"{path}: it lacks rows that {name} lists")
            yield widened(keys[slots]), rows[np.divmod(slots, sizes.rows_in_block)]


def _mapped(path: Path, unit: int) -> np.ndarray:
    """Map a file's whole units. OneFlow appends to its chunks, and may have stopped midway."""
    with files.os_errors(path):
        size = path.stat().st_size
        if path.name.startswith("index-") and (size % unit or not size):
            raise CheckpointError(f"{path}: the file is cut short")
        if size < unit:
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, "r", shape=size - size % unit))


def _chunk_files(folder: Path, chunk: int) -> tuple[Path, Path]:
    return folder / "keys" / f"key-{chunk:012}", folder / "values" / f"value-{chunk:012}"


def _chunks(folder: Path, pattern: str) -> set[int]:
    return {int(path.name[-12:]) for path in folder.glob(f"{pattern}-{_NUMBER}")}


class Draft:
    """One folder's part of a snapshot that is being written. It locks the folder until `close`."""

    def __init__(self, snapshot: Snapshot, sizes: Format) -> None:
        self.snapshot, self._folder = snapshot, snapshot.folder
        for name in ("keys", "values", "snapshots"):
            files.make_folder(self._folder / name)
        with files.os_errors(self._folder), contextlib.ExitStack() as opened:
            self._lock = opened.enter_context((self._folder / "LOCK").open("a"))
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"{self._folder}: another writer has this table") from None
            except OSError:  # Some network file systems have no locks.
                pass
            if not _chunks(self._folder, "snapshots/*/index"):
                for name, size in zip(_SIZE_FILES, vars(sizes).values(), strict=True):
                    with files.replacing(self._folder / name) as temporary:
                        temporary.write_text(f"{size}\n")
            self._sizes = sizes.as_stored(self._folder)
            self._remove_unused_chunks()
            first = (
                max(_chunks(self._folder, "*/*") | _chunks(self._folder, "*/*/*"), default=-1) + 1
            )
            self._next_slot = first * self._sizes.rows_in_chunk
            opened.pop_all()
        self.slots: list[Positions] = [np.empty(0, np.int64)]
        """Those that the snapshot will list."""

    def append(self, keys: Keys, rows: Rows) -> None:
        sizes = self._sizes
        while len(keys):
            chunk, used = divmod(self._next_slot, sizes.rows_in_chunk)
            slots = np.arange(count := min(len(keys), sizes.rows_in_chunk - used))
            block_count = -(-count // sizes.rows_in_block)
            padded = np.zeros(block_count * sizes.rows_in_block, f"<i{sizes.key_bytes}")
            blocks = np.zeros(block_count * sizes.block_bytes, np.uint8)
            padded[:count] = keys[:count]
            sizes.rows_of(blocks)[np.divmod(slots, sizes.rows_in_block)] = rows[:count]
            for path, data in zip(_chunk_files(self._folder, chunk), (padded, blocks), strict=True):
                with files.os_errors(path), path.open("ab") as file:
                    file.write(data.data)
            self.slots.append(slots + self._next_slot)
            self._next_slot += len(padded)
            keys, rows = keys[count:], rows[count:]

    def write_list(self) -> None:
        slots, path, names = np.concatenate(self.slots), self.snapshot.path, []
        chunks = slots // self._sizes.rows_in_chunk
        files.make_folder(path)
        for chunk in np.unique(chunks).tolist():
            for file in _chunk_files(self._folder, chunk):
                files.sync(file)
                files.sync(file.parent)
            names.append(f"index-{chunk:012}")
            files.write_durably(path / names[-1], slots[chunks == chunk].astype("<i8").data)
        files.write_durably(path / _WRITTEN, "".join(f"{name}\n" for name in names).encode())
        files.sync(path)

    def close(self) -> None:
        """Remove what the snapshot has replaced, or what was written if it did not get a list."""
        path = self.snapshot.path
        with self._lock, contextlib.suppress(OSError):  # The next snapshot tries again.
            listed = b" ".join(file.read_bytes() for file in path.glob(f"{_LIST}*")).split()
            for index in path.glob(f"index-{_NUMBER}"):
                if index.name.encode() not in listed:
                    index.unlink()
            self._remove_unused_chunks()

    def _remove_unused_chunks(self) -> None:
        for chunk in _chunks(self._folder, "*/*") - _chunks(self._folder, "snapshots/*/index"):
            for file in _chunk_files(self._folder, chunk):
                file.unlink(missing_ok=True)


def commit(drafts: Sequence[Draft], gather: Gather) -> None:
    """Make the drafts a snapshot, together with those of the other ranks."""

    def everywhere(action: Callable[[Draft], None]) -> None:
        run_together(gather, lambda: [action(draft) for draft in drafts])

    def publish() -> None:
        everywhere(lambda draft: draft.snapshot.rename(_WRITTEN, _READY))
        everywhere(lambda draft: draft.snapshot.rename(_READY, _LIST))

    if any(gather(any(draft.snapshot.is_ready() for draft in drafts))):
        publish()  # An earlier snapshot of this name was interrupted when it was already whole.
    everywhere(Draft.write_list)
    publish()


class _TableFiles:
    def __init__(
        self,
        paths: Sequence[PathLike],
        snapshot_name: str,
        key_type: torch.dtype,
        value_type: torch.dtype,
        storage_dim: int,
        physical_block_size: int = 4096,
    ) -> None:
        if isinstance(paths, (str, os.PathLike)) or not paths:
            raise ArgumentError(f"paths is a list with a folder for each rank, not {paths!r}")
        self._parts = [Snapshot(Path(path).absolute(), snapshot_name) for path in paths]
        self._sizes = Format.of(key_type, value_type, storage_dim, physical_block_size)
        self._key_dtype = key_dtype(key_type)
        self._open()

    def _open(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self


class PersistentTableReader(_TableFiles):
    """Iterates over a snapshot, unordered, as pairs of keys `(n,)` and rows `(n, storage_dim)`."""

    def _open(self) -> None:
        if (found := list_files(self._parts)) is None:
            raise absence(self._parts)
        for part in self._parts:
            self._sizes.as_stored(part.folder)
        self._batches = (batch for path in found for batch in read(path, self._sizes))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[np.ndarray, Rows]:
        keys, rows = next(self._batches)
        return keys.astype(self._key_dtype), rows

    def close(self) -> None:
        """Stop reading."""
        self._batches.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


class PersistentTableWriter(_TableFiles):
    """Writes a snapshot for as many ranks as it has paths. An exception in `with` saves nothing."""

    def _open(self) -> None:
        with contextlib.ExitStack() as opened:
            drafts = (contextlib.closing(Draft(part, self._sizes)) for part in self._parts)
            self._keys = {opened.enter_context(each): [np.empty(0, np.int64)] for each in drafts}
            self._opened = opened.pop_all()

    def write(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Add float32 rows `(n, storage_dim)` for the keys `(n,)`. A key's last row counts."""
        if not self._keys:
            raise CheckpointError("this writer is closed")
        keys, values = np.asarray(keys), np.asarray(values)
        found = f"{keys.dtype}{list(keys.shape)} and {values.dtype}{list(values.shape)}"
        wanted = f"{self._key_dtype}[{keys.size}] and float32[{keys.size}, {self._sizes.width}]"
        if found != wanted:
            raise ArgumentError(f"the keys and values must be {wanted}, not {found}")
        ranks = owners(keys := widened(keys), len(self._keys))
        for rank, (draft, written) in enumerate(self._keys.items()):
            draft.append(own := keys[ranks == rank], values[ranks == rank])
            written.append(own)

    def close(self) -> None:
        """Save the snapshot."""
        drafts, self._keys = self._keys, {}
        with self._opened:
            for draft, written in drafts.items():
                latest = Distinct.of(np.concatenate(written)[::-1]).first
                draft.slots = [np.sort(np.concatenate(draft.slots)[::-1][latest])]
            commit(list(drafts), gather_alone)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self._keys = {}
        self.close()
