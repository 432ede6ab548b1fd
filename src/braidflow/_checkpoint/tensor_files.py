"""Read and write safetensors files a block at a time, with a checksum for each block.

The safetensors library writes only whole tensors. Its reader keeps every page that it has touched
in memory, and ends the process with SIGBUS if the file is cut short while it is open.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

import torch
import xxhash

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.files import os_errors
from braidflow._tensor.deferred import DeferredTensor
from braidflow._tensor.formulas import Data, Formula, Reading, blocks, everything
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Shape, Window

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16,
    "I16": torch.int16, "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "C64": torch.complex64, "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip
LONGEST_HEADER = 100_000_000  # The format's own limit.
CHECKED_BLOCK = 1 << 20  # Bytes that one checksum covers.
_READABLE = DTYPES | {"F4": torch.float4_e2m1fn_x2}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WRITE_BACK_EVERY = 1 << 24

Finiteness = Literal["finite", "inf", "nan"]
_Write = Callable[[bytes | memoryview], object]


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
        self._opened_as = self._size_and_time()
        try:
            self._entries = self._read_header()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{path}: not a valid safetensors file: {error}") from None

    def __repr__(self) -> str:
        return f"TensorFile({str(self.path)!r})"

    def tensors(self) -> dict[str, StoredTensor]:
        """Describe each tensor. `formulas.evaluate` reads a region of one."""
        return {key: StoredTensor(*entry, self, key) for key, entry in self._entries.items()}

    def mapped(self, start: int, length: int) -> torch.Tensor:
        """Return bytes of the file, which are read as they are touched."""
        if self._size_and_time() != self._opened_as:
            raise CheckpointError(f"{self.path}: the file has changed since it was opened")
        skipped = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._descriptor, skipped + length, access=mmap.ACCESS_COPY, offset=start - skipped
        )
        return torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _read_header(self) -> dict[str, tuple[Shape, torch.dtype, int]]:
        """Return each tensor's shape, dtype and first byte, and set `metadata`."""
        size = self._opened_as[0]
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        if length > min(size - 8, LONGEST_HEADER):
            raise ValueError("its header is longer than the file")
        header = json.loads(os.pread(self._descriptor, length, 8))
        self.metadata = dict(header.pop("__metadata__", None) or {})
        entries, total = {}, 0
        for key, entry in header.items():
            if (dtype := _READABLE.get(name := entry["dtype"])) is None:
                raise CheckpointError(f"{self.path}: {key} has the unsupported dtype {name}")
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
                raise ValueError(f"{key} has a malformed shape or offset")
            if name == "F4" and shape:  # PyTorch counts pairs.
                shape = (*shape[:-1], shape[-1] // 2)
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the bytes of {key} do not match its shape")
            if 8 + length + stop > size:
                raise ValueError(f"it ends before {key} does")
            if (total := total + stop - start) > size or math.prod(filter(None, shape)) >= 2**60:
                raise ValueError(f"{key} claims more bytes than the file has")
            entries[key] = shape, dtype, 8 + length + start
        return entries


@dataclass(frozen=True, eq=False)
class StoredTensor(Formula):
    """A tensor in one file, whose bytes begin at `start`."""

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


@dataclass(frozen=True, eq=False)
class Piece:
    """The region of a saved tensor that one rank wrote."""

    region: Region
    stored: StoredTensor
    checksums: list[str] = field(repr=False)
    finiteness: Finiteness | None = None
    """Recorded only by a `CheckpointManager`."""
    _checked_blocks: set[int] = field(default_factory=set, repr=False)

    def check(self, part: Region, name: str) -> None:
        """Check the blocks that hold the rows of `part`, each at most once."""
        shape, dtype, file = self.stored.shape, self.stored.dtype, self.stored.file
        row = math.prod(shape[1:]) * dtype.itemsize
        size = math.prod(shape) * dtype.itemsize
        for first, last in part[0] if part else [(0, 1)]:
            for block in range(first * row // CHECKED_BLOCK, -(-last * row // CHECKED_BLOCK)):
                if block in self._checked_blocks:
                    continue
                start = block * CHECKED_BLOCK
                data = file.mapped(self.stored.start + start, min(CHECKED_BLOCK, size - start))
                if xxhash.xxh3_64_hexdigest(data.numpy().data) != self.checksums[block]:
                    raise CheckpointError(
                        f"{file.path}: the checksum of {name or 'the tensor'} does not match: "
                        "the file has been altered"
                    )
                self._checked_blocks.add(block)


@dataclass(frozen=True, eq=False)
class SavedTensor(Formula):
    """A tensor of a checkpoint, in pieces. Any region of it can be checked and read."""

    name: str
    pieces: tuple[Piece, ...]

    def check(self, region: Region) -> None:
        for piece, _, part in self._parts(region):
            piece.check(part, self.name)

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        self.check(region)
        parts = list(self._parts(region))
        if len(parts) == 1 and parts[0][1] == region:
            return parts[0][0].stored.compute(parts[0][2], reading)
        values = torch.zeros(regions.shape_of(region), dtype=self.dtype, device="cpu")
        for piece, shared, part in parts:
            Window(region, shared).write(values, piece.stored.compute(part, reading))
        return values

    def _parts(self, region: Region) -> Iterator[tuple[Piece, Region, Region]]:
        """Yield what each piece has of a region: as indices of the whole, and of the piece."""
        for piece in self.pieces:
            if regions.size_of(shared := regions.overlap(piece.region, region)):
                yield piece, shared, tuple(map(regions.positions_in, piece.region, shared))


@dataclass(frozen=True)
class Share:
    """A region of a tensor that this rank writes. Its values are the region `at` of `source`."""

    key: str
    region: Region
    source: Formula
    at: Region

    @classmethod
    def of(cls, key: str, region: Region, values: torch.Tensor, copy: bool = False) -> Share:
        with torch_internals.real_tensors():
            shape = tuple(values.shape)
            data = Data.copied(values) if copy else Data(shape, values.dtype, values.detach())
        return cls(key, region, data, everything(shape))


def whole_share(key: str, tensor: torch.Tensor, copy: bool = False) -> Share:
    """Return a whole local tensor as a share. A deferred one stays deferred."""
    region = everything(tensor.shape)
    if isinstance(tensor, DeferredTensor):
        if (formula := tensor._own_formula()) is not None:
            return Share(key, region, formula, region)
        tensor = tensor._values()
    return Share.of(key, region, tensor, copy)


def write_file(
    path: Path, shares: list[Share], metadata: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    """Write a new file durably. Returns the checksums of each share."""
    with os_errors(path), path.open("xb") as file:
        sums = write_stream(_EarlyWriteBack(file).write, shares, metadata)
        file.flush()
        os.fsync(file.fileno())
    return sums


def write_stream(
    write: _Write, shares: list[Share], metadata: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    shares = sorted(shares, key=lambda share: -share.source.dtype.itemsize)  # For alignment.
    write(_header(shares, metadata))
    return {share.key: checksums(share, write) for share in shares}


def checksums(share: Share, write: _Write | None = None) -> list[str]:
    """Hash each block of a share, and write it while it is still in the processor's cache."""
    sums, digest, room = [], xxhash.xxh3_64(), CHECKED_BLOCK
    for data in _bytes_of(share):
        while len(data):
            part, data = data[:room], data[room:]
            digest.update(part)
            if write is not None:
                write(part)
            if not (room := room - len(part)):
                sums.append(digest.hexdigest())
                digest, room = xxhash.xxh3_64(), CHECKED_BLOCK
    return sums if room == CHECKED_BLOCK else [*sums, digest.hexdigest()]


def finiteness(formula: Formula, region: Region) -> Finiteness:
    """Return "nan" if a value is NaN, else "inf" if one is infinite, else "finite"."""
    if not (formula.dtype.is_floating_point or formula.dtype.is_complex):
        return "finite"
    found: Finiteness = "finite"
    for block in blocks(region):
        with torch_internals.real_tensors():
            values = Reading()(formula, block)
            values = values.abs() if values.is_complex() else values
            ends = torch.aminmax(values.float() if values.itemsize == 1 else values)
        if any(map(math.isnan, ends)):
            return "nan"
        if any(map(math.isinf, ends)):
            found = "inf"
    return found


def _bytes_of(share: Share) -> Iterator[memoryview]:
    for block in blocks(share.at):
        values = Reading()(share.source, block).cpu().resolve_conj().resolve_neg().contiguous()
        yield values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data


def _header(shares: list[Share], metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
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
    """A file that starts its disk writes while later blocks are hashed, to shorten `fsync`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._written, self._handed_over = file, 0, 0

    def write(self, data: bytes | memoryview) -> None:
        self._written += self._file.write(data)
        waiting = self._written - self._handed_over
        if waiting >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            advice = os.POSIX_FADV_DONTNEED  # For dirty pages, Linux starts the write and returns.
            os.posix_fadvise(self._file.fileno(), self._handed_over, waiting, advice)
            self._handed_over = self._written
