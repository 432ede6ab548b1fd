"""Careful access to files: names that stay in their folder, and writes that reach the disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from braidflow._base.errors import CheckpointError


@contextlib.contextmanager
def blaming(path: Any) -> Iterator[None]:
    """Turn a failure of the file system into an error that names the file and the cause."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{error.filename or path}: {error.strerror or error}") from None


@contextlib.contextmanager
def parsing(path: Any, what: str) -> Iterator[None]:
    """Whatever goes wrong while a file is interpreted means that the file is damaged."""
    try:
        with blaming(path):
            yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:600]
        raise CheckpointError(f"{path}: not a valid {what} ({cause})") from error


def inside(folder: Path, name: Any) -> Path:
    """Return `folder / name`, unless the name or a link in it leads out of the folder."""
    if isinstance(name, str) and name.isprintable() and ".." not in Path(name).parts:
        path = folder / name
        if Path(os.path.realpath(folder)) in Path(os.path.realpath(path)).parents:
            return path
    raise CheckpointError(f"{folder}: the path {name!r} leaves the folder")


def read_small(path: Path, limit: int) -> bytes:
    with blaming(path):
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise CheckpointError(f"{path}: no such file")
        if path.stat().st_size > limit:
            raise CheckpointError(f"{path}: the file is longer than the limit of {limit} bytes")
        return path.read_bytes()


def write_durably(path: Path, data: Any) -> None:
    with blaming(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a loss of power."""
    with blaming(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(path: Path) -> None:
    """Make a folder and its missing parents, durably."""
    with blaming(path):
        missing = [each for each in (path, *path.parents) if not each.exists()]
        path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)
