"""What all readers share, and those whose batches are arrays: raw rows, GPT's tokens and coins."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import os
import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from braidflow._base import rank_variables
from braidflow._base.context import active_recorder
from braidflow._base.errors import ArgumentError, DataError
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._eager.nn.module import Module
from braidflow._oneflow.data import buffers
from braidflow._oneflow.data.streams import Reading, Rows, Share, Stream
from braidflow._tensor.comm import world
from braidflow._tensor.layout.layout import B, Placement, Sbp, Split, checked_layout
from braidflow._tensor.layout.regions import Shape

Path = str | os.PathLike[str]
BatchSize = int | Share
"""A global function gives the share that its scope calls for."""
Device = torch.device | str | None
Sbps = Sbp | Sequence[Sbp] | None

_POSITION = "position"
_seeds_drawn: collections.Counter[str] = collections.Counter()


class Reader(Module):
    """A module that returns a new batch at each call.

    Its position is in the metadata of its `state_dict()`, which has no key for it.
    """

    def __init__(self, reading: Reading, seed: int | None, device: Device = None) -> None:
        super().__init__()
        seed = checked_seed(seed)
        # A job that makes its reader makes another one whenever it is recorded.
        self._key: Hashable = object() if active_recorder() is None else (reading, seed)
        if seed is None:
            # Ranks that make the same readers in the same order get the same seeds.
            kind = f"{type(self).__name__} {reading.share.layout}"
            _seeds_drawn[kind] += 1
            seed = (
                xxhash.xxh3_64_intdigest(f"{kind} {_seeds_drawn[kind]}".encode(), run_seed()) >> 1
            )
        self._stream = Stream(reading, seed)
        self._reading, self._first_seed, self._device = reading, seed, device

    def _new_source(self) -> Stream:
        return Stream(self._reading, self._first_seed)

    def _next(self, dtype: buffers.HostType) -> buffers.HostTensor:
        origin = self._block_origin if isinstance(self, ModuleBlock) else self
        assert isinstance(origin, Reader)
        return buffers.next_batch(origin, self._key, self._stream, dtype)

    def _next_array(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        (batch,) = buffers.stacked(buffers.Dense(self._next(buffers.tensor_buffer), shape, dtype))
        return batch if self._device is None else batch.to(self._device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][_POSITION] = self._stream.tell()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, *lists: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *lists)
        if _POSITION not in local_metadata:
            return
        if (cause := self._stream.mismatch(local_metadata[_POSITION])) is None:
            return self._stream.seek(local_metadata[_POSITION])
        # PyTorch always passes True for `strict`, and decides itself about unexpected keys.
        _, unexpected_keys, _ = lists
        unexpected_keys.append(f"{prefix}{_POSITION} ({cause}; strict=False leaves it out)")


@functools.cache
def run_seed() -> int:
    """Return a number that is new in each run, and equal on its ranks. It waits for no rank."""
    fresh = os.urandom(7).hex()
    if world.get_world_size() > 1 and not rank_variables.is_pretending():
        fresh = world.store().compare_set("seed of the readers", "", fresh).decode()
    return int(fresh, 16)


def checked_seed(seed: int | None) -> int | None:
    """Return None for the values that ask for a fresh seed."""
    if seed is not None and not isinstance(seed, (int, np.integer)):
        raise ArgumentError(f"a seed is an int or None, not {seed!r}")
    return None if seed in (None, -1) else int(seed) % 2**63


def positive(name: str, count: object) -> int:
    if not isinstance(count, (int, np.integer)) or count < 1:
        raise ArgumentError(f"{name} is an int of at least 1, not {count!r}")
    return int(count)


def share_of(
    batch_size: BatchSize, device: Device, placement: Placement | None, sbp: Sbps
) -> Share:
    """Without a placement, every process of the run reads a batch of its own."""
    if isinstance(batch_size, Share):
        return batch_size
    batch_size = positive("batch_size", batch_size)
    if placement is None and sbp is None:
        return Share.local(batch_size, world.get_world_size(), world.get_rank())
    if device is not None:
        raise ArgumentError("a reader takes a device or a placement, not both")
    layout = checked_layout(placement, sbp)
    if not set(layout.sbp) <= {Split(0), B}:
        raise ArgumentError(f"a reader's sbp is split(0) or broadcast, not {sbp}")
    return Share.of_layout(batch_size, layout)


def file_size(path: str) -> int:
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_size
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def _read_into(target: np.ndarray, path: str, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    """Fill an array with pieces of a file, whose offsets and sizes are in bytes."""
    memory, at = target.reshape(-1).view(np.uint8).data, 0
    try:
        with open(path, "rb") as file:
            for offset, size in zip(offsets, sizes, strict=True):
                file.seek(offset)
                if file.readinto(memory[at : (at := at + size)]) != size:
                    raise DataError(f"{path}, offset {offset}: the file ends within {size} bytes")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


class CoinFlip(Reader):
    """Draws `batch_size` int8 values at each call, each 1 with this probability and else 0."""

    def __init__(
        self,
        batch_size: BatchSize = 1,
        random_seed: int | None = None,
        probability: float = 0.5,
        device: Device = None,
        placement: Placement | None = None,
        sbp: Sbps = None,
    ) -> None:
        if not 0 <= probability <= 1:
            raise ArgumentError(f"probability is from 0 to 1, not {probability!r}")
        share = share_of(batch_size, device, placement, sbp)
        super().__init__(_Coins(share, probability), random_seed, device)

    def forward(self) -> torch.Tensor:
        return self._next_array((), torch.int8)


@dataclass(frozen=True)
class _Coins(Reading):
    probability: float

    def batches(self, seed: int, start: int) -> Iterator[Rows]:
        def batch(number: int) -> Rows:
            draws = np.random.default_rng([seed, number]).random(self.share.rows.stop)
            return Rows((draws[self.share.rows.start :] < self.probability).view(np.int8))

        return map(batch, itertools.count(start))


class RawReader(Reader):
    """Reads batches of rows of one shape and dtype, from files that hold nothing else."""

    def __init__(
        self,
        files: Sequence[Path],
        shape: Sequence[int],
        dtype: torch.dtype,
        batch_size: BatchSize,
        random_shuffle: bool = True,
        shuffle_block_size: int = 0,
        random_seed: int | None = None,
        placement: Placement | None = None,
        sbp: Sbps = None,
    ) -> None:
        if isinstance(files, (str, os.PathLike)) or not files:
            raise ArgumentError(f"files is a list of paths, not {files!r}")
        share, sizes = (
            share_of(batch_size, None, placement, sbp),
            [positive("a size", n) for n in shape],
        )
        block = shuffle_block_size and positive("shuffle_block_size", shuffle_block_size)
        paths = tuple(map(os.path.abspath, files))
        rows = tuple(sizes), buffers.numpy_dtype(dtype)
        reading = _RawFiles(share, paths, *rows, random_shuffle, block)
        # Labels and features are in files of their own, so readers without a seed share one.
        seed = checked_seed(random_seed) if random_shuffle else 0
        super().__init__(reading, run_seed() if seed is None else seed)
        self._shape, self._dtype = reading.shape, dtype

    def forward(self) -> torch.Tensor:
        return self._next_array(self._shape, self._dtype)


@dataclass(frozen=True)
class _RawFiles(Reading):
    paths: tuple[str, ...]
    shape: Shape
    dtype: np.dtype
    shuffles: bool
    block: int
    """How many rows stay together in a shuffle. 0 stands for a shard's slice of a batch."""

    @property
    def order(self) -> tuple[int, ...]:
        return self.shuffles, self.block

    def batches(self, seed: int, start: int) -> Iterator[Rows]:
        width, share = math.prod(self.shape) * self.dtype.itemsize, self.share
        ends = np.cumsum([self._row_count(path, width) for path in self.paths])
        if not (total := int(ends[-1])):
            raise DataError(f"there is no row in {', '.join(self.paths)}")
        per_epoch = -(-total // share.batch_size)
        block = self.block or math.gcd(share.batch_size, share.batch_size // share.shards)
        count = -(-per_epoch * share.batch_size // block)
        # A block that the last batch holds only a part of stays last, so that no row is left out.
        movable = per_epoch * share.batch_size // block
        blocks = (
            np.r_[np.random.default_rng(seed).permutation(movable), movable:count]
            if self.shuffles
            else None
        )

        @functools.lru_cache(maxsize=1)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, 1 + epoch]).permutation(per_epoch)

        def batch(number: int) -> Rows:
            epoch, at = divmod(number, per_epoch)
            first = share.batch_size * (at if blocks is None else order(epoch)[at])
            rows = first + np.arange(share.rows.start, share.rows.stop)
            if blocks is not None:
                rows = blocks[rows // block] * block + rows % block
            return Rows(self._read(rows % total, ends, width))

        return map(batch, itertools.count(start))

    def _row_count(self, path: str, width: int) -> int:
        count, rest = divmod(file_size(path), width)
        if rest:
            raise DataError(
                f"{path}, offset {count * width}: the last row has {rest} bytes, where "
                f"{self.dtype} of shape {self.shape} takes {width}"
            )
        return count

    def _read(self, rows: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
        found = np.empty((len(rows), *self.shape), self.dtype)
        files = np.searchsorted(ends, rows, side="right")
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(files) != 0)) + 1
        runs = itertools.pairwise([0, *breaks.tolist(), len(rows)])
        for file, group in itertools.groupby(runs, lambda run: files[run[0]]):
            firsts, lasts = np.array([*group]).T
            offsets = (rows[firsts] - (ends[file - 1] if file else 0)) * width
            sizes = (lasts - firsts) * width
            _read_into(
                found[firsts[0] : lasts[-1]], self.paths[file], offsets.tolist(), sizes.tolist()
            )
        return found


class GPTIndexedBinDataReader(Reader):
    """Reads `(batch_size, seq_length + 1)` tokens from Megatron's `.bin` and `.idx` files."""

    def __init__(
        self,
        data_file_prefix: Path,
        seq_length: int,
        num_samples: int,
        batch_size: BatchSize,
        dtype: torch.dtype = torch.int64,
        shuffle: bool = True,
        random_seed: int | None = None,
        split_sizes: Sequence[int] | None = None,
        split_index: int | None = None,
        device: Device = None,
        placement: Placement | None = None,
        sbp: Sbps = None,
    ) -> None:
        sizes, index = tuple(split_sizes or (1,)), split_index or 0
        if index not in range(len(sizes)) or min(sizes) < 0 or not sizes[index]:
            raise ArgumentError(f"split_sizes={split_sizes} has no share number {split_index}")
        reading = _Documents(
            share_of(batch_size, device, placement, sbp),
            os.path.abspath(data_file_prefix),
            positive("seq_length", seq_length),
            positive("num_samples", num_samples),
            shuffle,
            sizes,
            index,
        )
        buffers.numpy_dtype(dtype)
        super().__init__(reading, random_seed, device)
        self._shape, self._dtype = (reading.length + 1,), dtype

    def forward(self) -> torch.Tensor:
        return self._next_array(self._shape, self._dtype)


_INDEX_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_TYPES = dict(enumerate(("<u1", "<i1", "<i2", "<i4", "<i8", "<f4", "<f8", "<u2"), start=1))


@dataclass(frozen=True)
class _Documents(Reading):
    prefix: str
    length: int
    samples: int
    shuffles: bool
    split_sizes: tuple[int, ...]
    split_index: int

    @property
    def order(self) -> tuple[int, ...]:
        return self.length, self.shuffles, self.split_index

    def batches(self, seed: int, start: int) -> Iterator[Rows]:
        dtype, lengths, offsets = self._index()
        if not (tokens := int(lengths.sum())):
            raise DataError(f"{self.prefix}.idx has no token in share {self.split_index}")
        epochs = -(-(self.samples * self.length + 1) // tokens)
        documents = np.tile(np.arange(len(lengths)), (epochs, 1))
        samples = np.arange((epochs * tokens - 1) // self.length)
        if self.shuffles:
            rng = np.random.default_rng(seed)
            documents = rng.permuted(documents, axis=1)
            # The rest of the last epoch follows the samples that were asked for.
            rng.shuffle(samples[: self.samples])
            rng.shuffle(samples[self.samples :])
        documents = documents.ravel()
        ends = np.cumsum(lengths[documents])

        def batch(number: int) -> Rows:
            first, rows = number * self.share.batch_size, self.share.rows
            if first + self.share.batch_size > len(samples):
                raise DataError(
                    f"all {len(samples)} samples of {self.prefix} are read: raise num_samples"
                )
            places, sizes = [], []
            for at in (samples[first + rows.start : first + rows.stop] * self.length).tolist():
                stop, position = at + self.length + 1, np.searchsorted(ends, at, side="right")
                while at < stop:
                    document, end = documents[position], ends[position]
                    places.append(
                        offsets[document] + (at - end + lengths[document]) * dtype.itemsize
                    )
                    sizes.append((min(end, stop) - at) * dtype.itemsize)
                    at, position = end, position + 1
            found = np.empty((len(rows), self.length + 1), dtype)
            _read_into(found, f"{self.prefix}.bin", places, sizes)
            return Rows(found)

        return map(batch, itertools.count(start))

    def _index(self) -> tuple[np.dtype, np.ndarray, np.ndarray]:
        """Return the tokens' dtype, and the lengths and byte offsets of the share's documents."""
        path, header = f"{self.prefix}.idx", np.empty(_INDEX_HEADER.size, np.uint8)
        _read_into(header, path, [0], [header.size])
        magic, _, code, count, _ = _INDEX_HEADER.unpack(header.data)
        if magic != b"MMIDIDX\0\0" or code not in _TOKEN_TYPES:
            raise DataError(
                f"{path}, offset 0: this is not the header of one of Megatron's indexes"
            )
        if (size := file_size(path)) < header.size + 12 * count:
            raise DataError(f"{path}, offset {size}: the file ends before its {count} documents")
        lengths, offsets = np.empty(count, "<i4"), np.empty(count, "<i8")
        _read_into(lengths, path, [header.size], [lengths.nbytes])
        _read_into(offsets, path, [header.size + lengths.nbytes], [offsets.nbytes])
        if count and (lengths.min() < 0 or offsets.min() < 0):
            raise DataError(f"{path}, offset {header.size}: a length or an offset is negative")
        whole = sum(self.split_sizes)
        bounds = np.cumsum([0, *(int(count * size / whole + 0.5) for size in self.split_sizes)])
        bounds[-1] = count
        own = slice(bounds[self.split_index], bounds[self.split_index + 1])
        return np.dtype(_TOKEN_TYPES[code]), lengths[own].astype(np.int64), offsets[own]
