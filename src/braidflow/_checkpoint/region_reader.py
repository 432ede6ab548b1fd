"""Read one region of a tensor in a safetensors file, touching no more of the file than that."""

from __future__ import annotations

import json
import math
import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from braidflow._base.errors import CheckpointError
from braidflow._tensor.deferred.formulas import Formula, Reading, everything
from braidflow._tensor.layout.regions import Region, Window

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16,
    "I16": torch.int16, "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "C64": torch.complex64,
}  # fmt: skip
LONGEST_HEADER = 100_000_000  # The format's own limit.


class TensorFile:
    """An open safetensors file. It stays readable if it is renamed, replaced or removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise CheckpointError(f"{path}: no such file")
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CheckpointError(f"{path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_as = self._state()
        try:
            self._entries = self._read_header()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{path}: not a valid safetensors file: {error}") from None

    def __repr__(self) -> str:
        return f"TensorFile({str(self.path)!r})"

    def tensors(self) -> dict[str, Stored]:
        """Describe each tensor. `formulas.evaluate` reads a region of one."""
        return {key: Stored(*entry, self, key) for key, entry in self._entries.items()}

    def mapped(self, start: int, length: int) -> torch.Tensor:
        """Return bytes of the file, which are read as they are touched."""
        if self._state() != self._opened_as:
            raise CheckpointError(f"{self.path}: the file has changed since it was opened")
        skipped = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._descriptor, skipped + length, access=mmap.ACCESS_COPY, offset=start - skipped
        )
        return torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _read_header(self) -> dict[str, tuple[Any, torch.dtype, int]]:
        size, length = (
            self._opened_as[0],
            int.from_bytes(os.pread(self._descriptor, 8, 0), "little"),
        )
        if length > min(size - 8, LONGEST_HEADER):
            raise ValueError("its header is longer than the file")
        header = json.loads(os.pread(self._descriptor, length, 8))
        self.metadata = dict(header.pop("__metadata__", None) or {})
        entries, total = {}, 0
        for key, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise ValueError(f"{key} has the unsupported dtype {entry['dtype']}")
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
                raise ValueError(f"{key} has a malformed shape or offset")
            if stop - start != math.prod(shape) * DTYPES[entry["dtype"]].itemsize:
                raise ValueError(f"the bytes of {key} do not match its shape")
            if 8 + length + stop > size:
                raise ValueError(f"it ends before {key} does")
            if (total := total + stop - start) > size or math.prod(filter(None, shape)) >= 2**60:
                raise ValueError(f"{key} claims more bytes than the file has")
            entries[key] = shape, DTYPES[entry["dtype"]], 8 + length + start
        return entries


@dataclass(frozen=True, eq=False)
class Stored(Formula):
    start: int
    file: TensorFile
    key: str

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        # Only the rows in question are mapped, so their pages leave memory with the result.
        first, last = (region[0][0][0], region[0][-1][1]) if region else (0, 1)
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = self.file.mapped(self.start + first * row, (last - first) * row)
        # As bytes, since the format does not promise alignment.
        rows = rows.view(last - first, *self.shape[1:], self.dtype.itemsize)
        held = (((first, last),), *everything(self.shape[1:]))[: len(region)]
        part = Window(held, region).read(rows if region else rows[0])
        return part.clone(memory_format=torch.contiguous_format).view(self.dtype)[..., 0]
