"""Replace a checkpoint atomically: new shards lie beside the old, and one rename switches over."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint import manifest
from braidflow._checkpoint.files import blaming, make_folder, sync, write_durably
from braidflow._checkpoint.snapshots import MARKER

PICKLE = "pickled_data"
_OURS = re.compile(r"shard-[0-9a-f]{12}-\d+\.safetensors|manifest-[0-9a-f]{12}\.partial")


def new_token() -> str:
    return secrets.token_hex(6)


def shard_name(token: str, rank: int) -> str:
    return f"shard-{token}-{rank}.safetensors"


def is_whole(folder: Path) -> bool:
    return (folder / manifest.NAME).is_file()


def is_unfinished(folder: Path) -> bool:
    return not is_whole(folder) and any(map(_OURS.fullmatch, os.listdir(folder)))


def has_lost_manifest(folder: Path) -> bool:
    """Whether a save finished here. One that did not leaves its unfinished manifest."""
    return is_unfinished(folder) and not any(folder.glob(_aside("*")))


def _aside(token: str) -> str:
    return f"manifest-{token}.partial"


@contextlib.contextmanager
def claimed(folder: Path, token: str) -> Iterator[None]:
    """Make the folder if need be, keep other saves out of it, and mark this one as under way."""
    make_folder(folder)
    with blaming(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with blaming(folder):
            others = sorted(name for name in os.listdir(folder) if not _OURS.fullmatch(name))
            if others and not {manifest.NAME, PICKLE, MARKER} & {*others}:
                raise CheckpointError(
                    f"{folder}: this folder is not a checkpoint, and holds {others[0]}; "
                    "save to a new or empty one"
                )
            if manifest.NAME not in others:
                (folder / _aside(token)).touch()
                sync(folder)
                _remove_shards(folder, but=token)
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child would keep the lock of a closed file.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def commit(folder: Path, token: str, text: str, shards: Iterable[str]) -> None:
    """Switch to the new shards, then remove the old. Files that are not a checkpoint's stay."""
    aside = folder / _aside(token)
    with blaming(folder):
        if absent := [name for name in shards if not (folder / name).is_file()]:
            raise CheckpointError(
                f"{folder / absent[0]}: no such file; all ranks need the same path on a shared "
                "file system, or else pass global_dst_rank"
            )
        try:
            write_durably(aside, text.encode())
            sync(folder)
            aside.replace(folder / manifest.NAME)
        except (OSError, CheckpointError):
            _remove_shards(folder, only=token)
            raise
        sync(folder)
    with contextlib.suppress(OSError):  # The save has succeeded, and the next one tries again.
        _remove_shards(folder, but=token)
        _remove_oneflows(folder)


def remove(folder: Path) -> None:
    """Remove a checkpoint's own files, and the folder if that empties it."""
    with blaming(folder):
        (folder / manifest.NAME).unlink(missing_ok=True)
        _remove_shards(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a name to write one file under, and move it to `path` once it is whole."""
    path = Path(os.path.realpath(path))
    aside = path.with_name(f".{new_token()}.partial")
    make_folder(path.parent)
    try:
        with blaming(path):
            yield aside
            sync(aside)
            aside.replace(path)
        sync(path.parent)
    finally:
        aside.unlink(missing_ok=True)


def _remove_shards(folder: Path, only: str = "", but: str | None = None) -> None:
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        if only in name and (but is None or but not in name):
            (folder / name).unlink(missing_ok=True)


def _remove_oneflows(folder: Path) -> None:
    markers = [folder / name for name in (PICKLE, MARKER) if (folder / name).is_file()]
    for entry in list(folder.iterdir()) if markers else ():
        names = set(os.listdir(entry)) if entry.is_dir() and not entry.is_symlink() else None
        if names == {"out", "meta"}:
            for name in names:
                (entry / name).unlink()
            entry.rmdir()
    for marker in markers:
        marker.unlink()
