"""Save a model of local tensors, which one rank may do alone, or each rank at about the same time.

No rank can know whether another will call, so none communicates. They take turns at the model's
directory, and each version has a note from which a later rank sees that its save has been made.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from braidflow._base.source_lines import user_lines
from braidflow._tensor.comm import world
from braidflow._tools.serving import files

TOGETHER_SECONDS = 10.0
"""Calls from one line are one save if they are this close. So long a rank waits for rank 0's."""
_NOTE = ".saved_by"
_joined: set[str] = set()
"""The tokens of the other ranks' versions that a call on this rank has returned."""


class _Note(msgspec.Struct):
    call: str
    """A digest of the run and of the user's call stack."""
    content: str
    rank: int
    time: float
    token: str


def write(root: Path, model: Any, tensors: Mapping[str, torch.Tensor]) -> Path:
    """Write a version, unless another rank's call has written the one that this call means."""
    if world.get_world_size() == 1:
        return files.write_version(root, model, tensors)
    call = hashlib.sha256(repr((_run(), user_lines(depth=16))).encode()).hexdigest()
    own = _Note(call, _content(model, tensors), world.get_rank(), time.time(), uuid.uuid4().hex)
    deadline = time.monotonic() + (TOGETHER_SECONDS if own.rank else 0)
    while True:
        with _locked(root):
            versions = files.versions(root)
            is_taken = model.HasField("version") and model.version in versions
            meant = [model.version] if model.HasField("version") else versions
            if (found := _saved_by_another(root, meant, own)) is not None:
                return found
            if is_taken or time.monotonic() >= deadline:
                extra = {_NOTE: msgspec.json.encode(own)}
                return files.write_version(root, model, tensors, extra=extra)
        time.sleep(0.05)


def _saved_by_another(root: Path, versions: list[int], own: _Note) -> Path | None:
    candidates = []
    for version in versions:
        try:
            note = msgspec.json.decode((root / str(version) / _NOTE).read_bytes(), type=_Note)
        except (OSError, msgspec.DecodeError):
            continue
        leads = note.rank == 0 and abs(note.time - own.time) <= TOGETHER_SECONDS
        is_same = note.content == own.content and version == versions[-1]
        is_open = note.call == own.call and note.rank != own.rank and note.token not in _joined
        if is_open and (leads or is_same):
            candidates.append((note.content != own.content, version, note.token))
    if not candidates:
        return None
    differs, version, token = min(candidates)
    _joined.add(token)
    if differs:
        warnings.warn(
            f"{root / str(version)} has the model of rank 0, and that of rank {own.rank} differs: "
            "to keep both, give each rank a path of its own",
            stacklevel=2,
        )
    return root / str(version)


def replacer(path: Path) -> Callable[[list[Path]], None]:
    """Return a function that moves files beside `path`. Of ranks that overlap, rank 0 wins."""

    def identity() -> tuple[int, int] | None:
        return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None

    before = identity()

    def move(drafts: list[Path]) -> None:
        with _locked(path.parent):
            if world.get_rank() == 0 or identity() == before:
                for draft in drafts:
                    draft.replace(path.with_name(draft.name))

    return move


def _run() -> str:
    if world.launcher_has_store():  # It answers whatever rank 0 is doing.
        return str(world.store().compare_set("saved models", "", uuid.uuid4().hex))
    return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"


def _content(model: Any, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(model.SerializeToString(deterministic=True))
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child would keep the lock of a closed file.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
