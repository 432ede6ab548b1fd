"""Snapshots in the format of OneFlow's persistent tables, with a folder for each rank.

Keys and rows lie in numbered chunks, `keys/key-C` and `values/value-C`, whose slots are numbered
throughout. `snapshots/NAME/LIST` names the files `index-C` that list a snapshot's slots.
Beside it `PART`, which OneFlow neither writes nor reads, says which rank of how many wrote them.

Each snapshot gets new chunks, so it never touches an earlier one. To replace one in all folders or
in none, the new `LIST` is first called `LIST.written`, and `LIST.ready` once every folder has it.
So if any folder has `LIST.ready`, all have the new list under one of the three names.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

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
_PART = "PART"
_SIZE_FILES = "KEY_SIZE", "VALUE_SIZE", "PHYSICAL_BLOCK_SIZE", "NUM_LOGICAL_BLOCKS_PER_CHUNK"
_CHUNK_BYTES = 1 << 32
_NUMBER = "[0-9]" * 12
_INDEX = re.compile(f"index-{_NUMBER}")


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
    place: str | None = None
    """`<rank>-<ranks>`, or None if any rank's part will do."""

    def __post_init__(self) -> None:
        names = self.name.split("/") if isinstance(self.name, str) else [""]
        leaves = any(name in ("", ".", "..") or "\0" in name for name in names)
        if leaves or any(n in (_WRITTEN, _READY, _LIST, _PART) or _INDEX.match(n) for n in names):
            raise ArgumentError(
                f"a snapshot's name is a relative path such as 'run/best', not {self.name!r}"
            )

    @property
    def path(self) -> Path:
        return self.folder / "snapshots" / self.name

    def is_ready(self) -> bool:
        return (self.path / _READY).exists()

    def stranger(self) -> str | None:
        """Return the place of the rank that wrote this, if it is not the expected one."""
        if self.place is None or not (self.path / _PART).exists():
            return None
        found = files.read_small(self.path / _PART, 64).decode(errors="replace").strip()
        return None if found == self.place else found

    def list_file(self, any_is_ready: bool) -> Path | None:
        names = (_READY, _WRITTEN, _LIST) if any_is_ready else (_LIST,)
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    def rename(self, old: str, new: str) -> None:
        if (self.path / old).exists():
            with files.os_errors(self.path):
                (self.path / old).replace(self.path / new)
            files.sync(self.path)


def folders(paths: Path | list[Path], ranks: int) -> list[Path]:
    if isinstance(paths, list):
        return paths
    return [paths / f"{rank:0{len(str(ranks))}}-{ranks}" for rank in range(ranks)]


def parts(paths: Path | list[Path], name: str, ranks: int) -> list[Snapshot]:
    return [Snapshot(path, name, f"{n}-{ranks}") for n, path in enumerate(folders(paths, ranks))]


def rank_counts(root: Path) -> set[int]:
    """Return the numbers of ranks that have used a root, by the names of their first folders."""
    matches = (re.fullmatch("(0+)-([0-9]+)", path.name) for path in root.glob("0*"))
    return {int(match[2]) for match in matches if match and len(match[1]) == len(match[2])}


class Listing(NamedTuple):
    folder: Path
    path: Path


def listings(parts: Sequence[Snapshot], gather: Gather = gather_alone) -> list[Listing] | None:
    """Return the parts' lists, or None unless all have one, those of the other ranks too."""
    any_is_ready = any(gather(any(part.is_ready() for part in parts)))
    lists = ((part.folder, part.list_file(any_is_ready)) for part in parts if not part.stranger())
    found = [Listing(folder, path) for folder, path in lists if path]
    return found if all(gather(len(found) == len(parts))) else None


def absence(parts: Sequence[Snapshot]) -> NoCheckpointError:
    folder, name = parts[0].folder, parts[0].name
    if stranger := parts[0].stranger():
        return NoCheckpointError(
            f"{folder} has the part {stranger} (rank-ranks) of {name!r}, not {parts[0].place}: "
            "give the folders that saved it, in their order and on as many ranks"
        )
    root = folder / "snapshots"
    names = sorted(str(path.parent.relative_to(root)) for path in root.rglob(_LIST))
    others = files.listed([other for other in names if other != name]) or "none"
    return NoCheckpointError(f"{folder}: no snapshot {name!r} on every rank (others: {others})")


def read(listing: Listing, wanted: Format) -> Iterator[tuple[Keys, Rows]]:
    """Yield the rows of one folder's part of a snapshot, a few at a time."""
    folder, list_file = listing
    sizes = wanted.as_stored(folder)
    with files.parsing(list_file, "list of indexes"):
        names = list_file.read_text("ascii").split()
    for name in names:
        if not _INDEX.fullmatch(name):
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


def _stored_chunks(folder: Path) -> set[int]:
    paths = (*folder.glob(f"keys/key-{_NUMBER}"), *folder.glob(f"values/value-{_NUMBER}"))
    return {int(path.name[-12:]) for path in paths}


def _used_chunks(folder: Path) -> set[int]:
    """Raise if a folder cannot be read, since its chunks would then count as unused."""

    def fail(error: OSError) -> None:
        raise error

    walk = os.walk(folder / "snapshots", onerror=fail, followlinks=True)
    return {int(name[-12:]) for _, _, names in walk for name in names if _INDEX.fullmatch(name)}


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
            if not (used := _used_chunks(self._folder)):
                for name, size in zip(_SIZE_FILES, vars(sizes).values(), strict=True):
                    with files.replacing(self._folder / name) as temporary:
                        temporary.write_text(f"{size}\n")
            self._sizes = sizes.as_stored(self._folder)
            self._remove_unused_chunks()
            first = max(used | _stored_chunks(self._folder), default=-1) + 1
            self._next_slot = first * self._sizes.rows_in_chunk
            opened.pop_all()
        self.slots: list[range | Positions] = []
        """Those that the snapshot will list, in ascending runs that each lie in one chunk."""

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
            self.slots.append(range(self._next_slot, self._next_slot + count))
            self._next_slot += len(padded)
            keys, rows = keys[count:], rows[count:]

    def keep_only(self, is_kept: NDArray[np.bool_]) -> None:
        """Leave some of the appended rows out of the list."""
        masks = np.split(is_kept, np.cumsum([len(run) for run in self.slots], dtype=np.int64))
        self.slots = [_as_array(run)[mask] for run, mask in zip(self.slots, masks, strict=False)]

    def write_list(self) -> None:
        path, names, size = self.snapshot.path, [], self._sizes.rows_in_chunk
        files.make_folder(path)
        for chunk, runs in itertools.groupby(filter(len, self.slots), lambda run: run[0] // size):
            names.append(f"index-{chunk:012}")
            with files.os_errors(path), (path / names[-1]).open("wb") as index:
                index.writelines(_as_array(run).data for run in runs)
            for file in (*_chunk_files(self._folder, chunk), path / names[-1]):
                files.sync(file)
                files.sync(file.parent)
        if not (path / _PART).exists() or self.snapshot.stranger():
            with files.replacing(path / _PART) as temporary:
                temporary.write_text(f"{self.snapshot.place}\n")
        files.write_durably(path / _WRITTEN, "".join(f"{name}\n" for name in names).encode())
        files.sync(path)

    def close(self) -> None:
        """Remove what the snapshot has replaced, or what was written if it did not get a list."""
        path = self.snapshot.path
        with self._lock, contextlib.suppress(OSError):  # The next snapshot tries again.
            lists = (path / name for name in (_WRITTEN, _READY, _LIST))
            listed = b" ".join(file.read_bytes() for file in lists if file.exists()).split()
            for index in path.glob(f"index-{_NUMBER}"):
                if index.name.encode() not in listed:
                    index.unlink()
            self._remove_unused_chunks()

    def _remove_unused_chunks(self) -> None:
        for chunk in _stored_chunks(self._folder) - _used_chunks(self._folder):
            for file in _chunk_files(self._folder, chunk):
                file.unlink(missing_ok=True)


def _as_array(run: range | Positions) -> Positions:
    return np.arange(run.start, run.stop, dtype="<i8") if isinstance(run, range) else run


def commit(drafts: Sequence[Draft], gather: Gather) -> None:
    """Make the drafts a snapshot, together with those of the other ranks."""

    def everywhere(action: Callable[[Draft], None]) -> None:
        run_together(gather, lambda: list(map(action, drafts)))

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
        self._parts = parts([Path(path).absolute() for path in paths], snapshot_name, len(paths))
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
        self._parts = [replace(part, place=None) for part in self._parts]
        if (found := listings(self._parts)) is None:
            raise absence(self._parts)
        for part in self._parts:
            self._sizes.as_stored(part.folder)
        self._batches = (batch for listing in found for batch in read(listing, self._sizes))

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
                is_latest = np.zeros(len(keys := np.concatenate(written)), bool)
                is_latest[::-1][Distinct.of(keys[::-1]).first] = True
                draft.keep_only(is_latest)
            commit(list(drafts), gather_alone)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self._keys = {}
        self.close()
