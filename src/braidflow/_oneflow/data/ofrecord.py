"""OFRecord files: their reader, and the decoders of numbers and of bytes.

A part file is records back to back. Each is an int64 length, and that many bytes of an `OFRecord`.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from google.protobuf.message import DecodeError

from braidflow._base.errors import ArgumentError, DataError
from braidflow._eager.nn.module import Module
from braidflow._oneflow.data import buffers
from braidflow._oneflow.data.buffers import Dense, HostTensor, checked, record, then
from braidflow._oneflow.data.readers import (
    BatchSize,
    Device,
    Path,
    Reader,
    Sbps,
    file_size,
    positive,
    share_of,
)
from braidflow._oneflow.data.streams import Reading, Rows
from braidflow._oneflow.proto import messages
from braidflow._tensor.layout.layout import Placement
from braidflow._tensor.layout.regions import Shape, balanced

_LENGTH_BYTES = 8
_LONGEST = 2**31 - 1
"""Protobuf has no longer message."""
_DRAWS_AT_ONCE = 4096
_NUMBER_TYPES = {"float_list": "f4", "double_list": "f8", "int32_list": "i4", "int64_list": "i8"}


class OFRecordReader(Reader):
    """Reads batches of records from the part files of a folder, without end."""

    def __init__(
        self,
        ofrecord_dir: Path,
        batch_size: BatchSize = 1,
        data_part_num: int = 1,
        part_name_prefix: str = "part-",
        part_name_suffix_length: int = -1,
        random_shuffle: bool = False,
        shuffle_buffer_size: int = 1024,
        shuffle_after_epoch: bool = False,
        random_seed: int | None = -1,
        device: Device = None,
        placement: Placement | None = None,
        sbp: Sbps = None,
        name: str | None = None,
    ) -> None:
        share = share_of(batch_size, device, placement, sbp)
        if device is not None and torch.device(device).type != "cpu":
            raise ArgumentError(f"records are read on the CPU, not on {device}")
        if positive("data_part_num", data_part_num) < share.shards:
            raise ArgumentError(
                f"{share.shards} devices need a part file each, but data_part_num={data_part_num}"
            )
        stem = os.path.join(os.path.abspath(ofrecord_dir), part_name_prefix)
        paths = tuple(stem + str(n).zfill(part_name_suffix_length) for n in range(data_part_num))
        slots = positive("shuffle_buffer_size", shuffle_buffer_size) if random_shuffle else 0
        super().__init__(_Parts(share, paths, slots, shuffle_after_epoch), random_seed)

    def forward(self) -> HostTensor:
        return self._next(record)


class _Record(NamedTuple):
    path: str
    offset: int
    content: bytes | str
    """The message, or what is wrong with the file here."""

    def __str__(self) -> str:
        return f"{self.path}, offset {self.offset}"


@dataclass(frozen=True)
class _Parts(Reading):
    paths: tuple[str, ...]
    slots: int
    """The size of the shuffle buffer, or 0."""
    permutes_parts: bool

    @property
    def order(self) -> tuple[int, ...]:
        return len(self.paths), self.slots, self.permutes_parts

    def batches(self, seed: int, start: int) -> Iterator[Rows]:
        pieces = []
        for shard, count, kept in self.share.pieces():
            if not sum(map(file_size, parts := self._parts(shard, 0))):
                raise DataError(f"there is no record in {', '.join(parts)}")
            pieces.append((self._records(seed, shard, start * count), count, kept))

        def batch(number: int) -> Rows:
            found = [
                each
                for records, count, kept in pieces
                for each in [*itertools.islice(records, count)][kept]
            ]
            return Rows([*map(_parsed, found)], [each._replace(content=b"") for each in found])

        return map(batch, itertools.count(start))

    def _parts(self, shard: int, epoch: int) -> list[str]:
        paths = list(self.paths)
        if self.permutes_parts and epoch:
            np.random.default_rng(epoch).shuffle(paths)
        return paths[slice(*balanced(len(paths), self.share.shards, shard))]

    def _records(self, seed: int, shard: int, start: int) -> Iterator[_Record]:
        """Yield a shard's records in their final order, from number `start` on."""
        if not self.slots:
            yield from self._in_order(shard, start)
            return
        rng = np.random.default_rng([seed, shard])
        # Replay the draws before `start`, to find the number of the record in each slot.
        numbers = np.arange(self.slots)
        for first in range(0, start + 1, _DRAWS_AT_ONCE):
            draws = rng.integers(self.slots, size=_DRAWS_AT_ONCE)
            done = draws[: start - first]
            np.maximum.at(numbers, done, self.slots + first + np.arange(len(done)))
        oldest, slot_of = int(numbers.min()), {n: at for at, n in enumerate(numbers.tolist())}
        source = self._in_order(shard, oldest)
        earlier = zip(range(oldest, self.slots + start), source, strict=False)
        held = {slot_of[number]: each for number, each in earlier if number in slot_of}
        draws = draws[len(done) :]
        while True:
            for slot in draws.tolist():
                yield held[slot]
                held[slot] = next(source)
            draws = rng.integers(self.slots, size=_DRAWS_AT_ONCE)

    def _in_order(self, shard: int, skipped: int) -> Iterator[_Record]:
        counts: dict[str, int] = {}
        for epoch in itertools.count():
            for path in (parts := self._parts(shard, epoch)):
                if skipped and path in counts and skipped >= counts[path]:
                    skipped -= counts[path]
                    continue
                counts[path] = 0
                for each in _records_in(path, skipped):
                    counts[path] += 1
                    if skipped:
                        skipped -= 1
                    else:
                        yield each
            reachable = self.paths if self.permutes_parts else parts
            if not any(counts.get(path, 1) for path in reachable):
                yield _Record(parts[0], 0, "this part and the others have become empty")


def _records_in(path: str, skipped: int) -> Iterator[_Record]:
    """Yield a part's records, of which the first `skipped` have no content.

    Nothing can be found after a bad length, so that record is the last.
    """
    offset = 0
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            for number in itertools.count():
                if offset == size:
                    return
                header, left = file.read(_LENGTH_BYTES), size - offset - _LENGTH_BYTES
                length, content = int.from_bytes(header, "little", signed=True), b""
                if len(header) < _LENGTH_BYTES:
                    raise EOFError("the file ends within its length")
                if not 0 <= length <= min(left, _LONGEST):
                    raise EOFError(f"its length is {length}, and {left} bytes follow")
                if number < skipped:
                    file.seek(length, os.SEEK_CUR)
                elif len(content := file.read(length)) < length:
                    raise EOFError("the file has shrunk")
                yield _Record(path, offset, content)
                offset += _LENGTH_BYTES + length
    except EOFError as error:
        yield _Record(path, offset, f"the record is truncated or damaged: {error}")
    except OSError as error:
        yield _Record(path, offset, f"cannot read the file: {error.strerror}")


def _parsed(found: _Record) -> messages.OFRecord:
    if isinstance(found.content, str):
        raise DataError(f"{found}: {found.content}")
    try:
        return messages.OFRecord.FromString(found.content)
    except DecodeError:
        raise DataError(f"{found}: the record is damaged, and is no OFRecord message") from None


class OFRecordRawDecoder(Module):
    """Makes a dense `(N, *shape)` tensor from one feature of each record."""

    def __init__(
        self,
        blob_name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        dim1_varying_length: bool = False,
        truncate: bool = False,
        auto_zero_padding: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.blob_name, self.dtype = blob_name, dtype
        self.shape = tuple(positive("a size", size) for size in shape)
        self.dim1_varying_length, self.truncate = dim1_varying_length, truncate or auto_zero_padding
        buffers.numpy_dtype(dtype)

    def forward(self, input: HostTensor) -> torch.Tensor:
        pads = self.truncate or self.dim1_varying_length
        rows = then(
            checked(input, record, self), _numbers, self.blob_name, self.shape, self.truncate, pads
        )
        return buffers.stacked(Dense(rows, self.shape, self.dtype))[0]


class OFRecordBytesDecoder(Module):
    """Makes uint8 buffers from a feature that holds one string of bytes."""

    def __init__(self, blob_name: str, name: str | None = None) -> None:
        super().__init__()
        self.blob_name = blob_name

    def forward(self, input: HostTensor) -> HostTensor:
        return then(checked(input, record, self), bytes_of, self.blob_name)


def _feature(message: messages.OFRecord, name: str) -> tuple[str, Sequence[object]]:
    """Return the kind of a feature, and its values."""
    if name not in (features := message.feature):
        raise ValueError(f"the record has no feature {name!r}, only {sorted(features, key=str)}")
    if (kind := features[name].WhichOneof("kind")) is None:
        raise ValueError(f"the feature {name!r} holds no list")
    return kind, getattr(features[name], kind).value


def bytes_of(message: messages.OFRecord, name: str) -> np.ndarray:
    kind, values = _feature(message, name)
    if len(values) != 1 or not isinstance(content := values[0], bytes):
        raise ValueError(
            f"the feature {name!r} is a {kind} of {len(values)}, not one string of bytes"
        )
    return np.frombuffer(content, np.uint8)


def _numbers(
    message: messages.OFRecord, name: str, shape: Shape, cuts: bool, pads: bool
) -> np.ndarray:
    (kind, values), size = _feature(message, name), math.prod(shape)
    if kind == "bytes_list":
        found = bytes_of(message, name).view(np.int8)[:size]
    else:
        found = np.array(values, _NUMBER_TYPES[kind])
    if len(found) < size and pads:
        found = np.concatenate([found, np.zeros(size - len(found), found.dtype)])
    elif len(found) < size or (len(found) > size and not cuts):
        raise ValueError(
            f"the feature {name!r} has {len(found)} values, and shape {shape} takes {size}; "
            "truncate=True would cut or pad it"
        )
    return found[:size].reshape(shape)
