"""A saved tensor: pieces in several files, of which any region can be checked and read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import xxhash

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.region_reader import Stored
from braidflow._checkpoint.shard_writer import CHECKED_BLOCK
from braidflow._tensor.deferred.formulas import Formula, Reading
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Window


@dataclass(frozen=True, eq=False)
class Piece:
    region: Region
    stored: Stored
    checksums: list[str] = field(repr=False)
    values: str | None = None
    """What `finiteness.of_values` said, if the save asked."""
    _sound: set[int] = field(default_factory=set, repr=False)

    def check(self, part: Region, name: str) -> None:
        """Check the blocks that hold the rows of `part`, each at most once."""
        shape, dtype, file = self.stored.shape, self.stored.dtype, self.stored.file
        row = math.prod(shape[1:]) * dtype.itemsize
        size = math.prod(shape) * dtype.itemsize
        for first, last in part[0] if part else [(0, 1)]:
            for block in range(first * row // CHECKED_BLOCK, -(-last * row // CHECKED_BLOCK)):
                if block in self._sound:
                    continue
                start = block * CHECKED_BLOCK
                data = file.mapped(self.stored.start + start, min(CHECKED_BLOCK, size - start))
                if xxhash.xxh3_64_hexdigest(data.numpy().data) != self.checksums[block]:
                    raise CheckpointError(
                        f"{file.path}: the checksum of {name or 'the tensor'} does not match: "
                        "the file has been altered"
                    )
                self._sound.add(block)


@dataclass(frozen=True, eq=False)
class Pieced(Formula):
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
