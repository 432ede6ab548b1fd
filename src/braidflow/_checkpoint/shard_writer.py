"""Stream shares into a safetensors file, a block at a time, and take their checksums."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.files import blaming
from braidflow._checkpoint.region_reader import DTYPES, LONGEST_HEADER
from braidflow._checkpoint.shares import Share
from braidflow._tensor.deferred.formulas import Reading, blocks
from braidflow._tensor.layout import regions

CHECKED_BLOCK = 1 << 20
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WRITE_BACK_EVERY = 1 << 24


def write_file(
    path: Path, shares: list[Share], metadata: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    """Write a new file durably. Returns the checksums of each share."""
    with blaming(path), path.open("xb") as file:
        sums = write_stream(_EarlyWriteBack(file), shares, metadata)
        file.flush()
        os.fsync(file.fileno())
    return sums


def write_stream(
    file: Any, shares: list[Share], metadata: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    shares = sorted(shares, key=lambda share: -share.source.dtype.itemsize)  # This aligns all.
    file.write(_header(shares, metadata))
    return {share.key: checksums(share, file) for share in shares}


def checksums(share: Share, file: Any = None) -> list[str]:
    """Hash each block of a share, and write it while it is still in the processor's cache."""
    sums, digest, room = [], xxhash.xxh3_64(), CHECKED_BLOCK
    for data in _bytes_of(share):
        while len(data):
            part, data = data[:room], data[room:]
            digest.update(part)
            if file is not None:
                file.write(part)
            if not (room := room - len(part)):
                sums.append(digest.hexdigest())
                digest, room = xxhash.xxh3_64(), CHECKED_BLOCK
    return sums if room == CHECKED_BLOCK else [*sums, digest.hexdigest()]


def _bytes_of(share: Share) -> Iterator[memoryview]:
    for block in blocks(share.at):
        values = Reading()(share.source, block).cpu().resolve_conj().resolve_neg().contiguous()
        yield values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data


def _header(shares: list[Share], metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    start = 0
    for share in shares:
        dtype, shape = share.source.dtype, regions.shape_of(share.region)
        stop = start + regions.size_of(share.region) * dtype.itemsize
        entries[share.key] = {
            "dtype": _NAMES.get(dtype, "U8"),
            "shape": shape if dtype in _NAMES else (*shape, dtype.itemsize),
            "data_offsets": (start, stop),
        }
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LONGEST_HEADER:
        raise CheckpointError(f"one file holds at most {LONGEST_HEADER} bytes beside its tensors")
    return len(text).to_bytes(8, "little") + text


class _EarlyWriteBack:
    """Sets the disk to work while later blocks are hashed, which leaves `fsync` little to do."""

    def __init__(self, file: Any) -> None:
        self._file, self._written, self._handed_over = file, 0, 0

    def write(self, data: Any) -> None:
        self._written += self._file.write(data)
        waiting = self._written - self._handed_over
        if waiting >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            advice = os.POSIX_FADV_DONTNEED  # For dirty pages, Linux starts the write and returns.
            os.posix_fadvise(self._file.fileno(), self._handed_over, waiting, advice)
            self._handed_over = self._written
