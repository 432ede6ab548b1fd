"""Safe file access, and the folder of a checkpoint.

Writes reach the disk before they count, and names cannot leave their folder. A checkpoint is
replaced atomically: new shards are written beside the old, and one rename switches the manifest.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from braidflow._base.errors import CheckpointError

MANIFEST = "braidflow.json"
SNAPSHOT_MARKER = "snapshot_done"
ONEFLOW_PICKLE = "pickled_data"
_SHARD_OR_PARTIAL = re.compile(
    r"shard-[0-9a-f]{12}-\d+\.safetensors|manifest-[0-9a-f]{12}\.partial"
)


@contextlib.contextmanager
def os_errors(path: object) -> Iterator[None]:
    """Turn a failure of the file system into an error that names the file and the cause."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{error.filename or path}: {error.strerror or error}") from None


@contextlib.contextmanager
def parsing(path: object, what: str) -> Iterator[None]:
    """Report any exception while a file is being parsed as damage to that file."""
    try:
        with os_errors(path):
            yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:600]
        raise CheckpointError(f"{path}: not a valid {what} ({cause})") from error


def entry_name(parent: str, key: object) -> str:
    """Return the name of an entry within a checkpoint, such as `model/0.weight`."""
    return f"{parent}/{key}" if parent else str(key)


def listed(names: Sequence[str], most: int = 5) -> str:
    """Join the first few names, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def path_inside(folder: Path, name: object) -> Path:
    """Return `folder / name`, unless the name or a link in it leads out of the folder."""
    if isinstance(name, str) and name.isprintable() and ".." not in Path(name).parts:
        path = folder / name
        if Path(os.path.realpath(folder)) in Path(os.path.realpath(path)).parents:
            return path
    raise CheckpointError(f"{folder}: the path {name!r} leaves the folder")


def read_small(path: Path, limit: int) -> bytes:
    with os_errors(path):
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise CheckpointError(f"{path}: no such file")
        if path.stat().st_size > limit:
            raise CheckpointError(f"{path}: the file is longer than the limit of {limit} bytes")
        return path.read_bytes()


def write_durably(path: Path, data: bytes | memoryview) -> None:
    with os_errors(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a loss of power."""
    with os_errors(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(path: Path) -> None:
    """Make a folder and its missing parents, durably."""
    with os_errors(path):
        missing = [each for each in (path, *path.parents) if not each.exists()]
        path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def new_token() -> str:
    """Return a name for one save, which its files carry."""
    return secrets.token_hex(6)


def shard_name(token: str, rank: int) -> str:
    return f"shard-{token}-{rank}.safetensors"


def is_whole(folder: Path) -> bool:
    """Whether the folder has a committed checkpoint."""
    return (folder / MANIFEST).is_file()


def is_unfinished(folder: Path) -> bool:
    """Whether the folder has files of a save, but no manifest."""
    return not is_whole(folder) and any(map(_SHARD_OR_PARTIAL.fullmatch, os.listdir(folder)))


def has_lost_manifest(folder: Path) -> bool:
    """Whether a finished save lost its manifest. An interrupted save leaves a partial one."""
    return is_unfinished(folder) and not any(folder.glob(_partial_manifest("*")))


def _partial_manifest(token: str) -> str:
    return f"manifest-{token}.partial"


@contextlib.contextmanager
def claimed(folder: Path, token: str) -> Iterator[None]:
    """Make the folder if need be, keep other saves out of it, and mark this one as under way."""
    make_folder(folder)
    with os_errors(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with os_errors(folder):
            others = sorted(
                name for name in os.listdir(folder) if not _SHARD_OR_PARTIAL.fullmatch(name)
            )
            if others and not {MANIFEST, ONEFLOW_PICKLE, SNAPSHOT_MARKER} & {*others}:
                raise CheckpointError(
                    f"{folder}: this folder is not a checkpoint, and holds {others[0]}; "
                    "save to a new or empty one"
                )
            if MANIFEST not in others:
                (folder / _partial_manifest(token)).touch()
                sync(folder)
                _remove_shards(folder, but=token)
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child would keep the lock of a closed file.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def commit(folder: Path, token: str, text: str, shards: Iterable[str]) -> None:
    """Switch to the new shards, then remove the old. Files that are not a checkpoint's stay."""
    temporary = folder / _partial_manifest(token)
    with os_errors(folder):
        if absent := [name for name in shards if not (folder / name).is_file()]:
            raise CheckpointError(
                f"{folder / absent[0]}: no such file; all ranks need the same path on a shared "
                "file system, or else pass global_dst_rank"
            )
        try:
            write_durably(temporary, text.encode())
            sync(folder)
            temporary.replace(folder / MANIFEST)
        except (OSError, CheckpointError):
            _remove_shards(folder, only=token)
            raise
        sync(folder)
    with contextlib.suppress(OSError):  # The save has succeeded, and the next one tries again.
        _remove_shards(folder, but=token)
        _remove_oneflow_files(folder)


def remove(folder: Path) -> None:
    """Remove a checkpoint's own files, and the folder if that empties it."""
    with os_errors(folder):
        (folder / MANIFEST).unlink(missing_ok=True)
        _remove_shards(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write one file to, and then rename that file to `path`."""
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{new_token()}.partial")
    make_folder(path.parent)
    try:
        with os_errors(path):
            yield temporary
            sync(temporary)
            temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _remove_shards(folder: Path, only: str = "", but: str | None = None) -> None:
    for name in filter(_SHARD_OR_PARTIAL.fullmatch, os.listdir(folder)):
        if only in name and (but is None or but not in name):
            (folder / name).unlink(missing_ok=True)


def _remove_oneflow_files(folder: Path) -> None:
    """Remove a checkpoint of OneFlow's that ours has replaced."""
    markers = [
        folder / name for name in (ONEFLOW_PICKLE, SNAPSHOT_MARKER) if (folder / name).is_file()
    ]
    for entry in list(folder.iterdir()) if markers else ():
        names = set(os.listdir(entry)) if entry.is_dir() and not entry.is_symlink() else None
        if names == {"out", "meta"}:
            for name in names:
                (entry / name).unlink()
            entry.rmdir()
    for marker in markers:
        marker.unlink()
