"""The manifest, which says what a checkpoint holds and where. docs/checkpoints.md has its form."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from braidflow._base.errors import CheckpointError, UnsuitableCheckpointError
from braidflow._checkpoint.files import inside, parsing, read_small
from braidflow._checkpoint.pieced import Piece, Pieced
from braidflow._checkpoint.region_reader import Stored, TensorFile
from braidflow._checkpoint.shard_writer import CHECKED_BLOCK
from braidflow._checkpoint.shares import Share
from braidflow._checkpoint.tree import Flattened, dtype_named
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import dtype_name

NAME = "braidflow.json"
VERSION = 2
_FORMAT = "braidflow checkpoint"
_LONGEST = 1 << 30


@dataclass(frozen=True)
class Manifest:
    path: Path
    version: int
    checksum: str
    tree: Any
    tensors: list[Pieced]
    by_rank: dict[str, int]
    """For each entry in which the ranks differed, their number."""


def outline(flat: Flattened) -> dict[str, Any]:
    """Return the contents of a manifest, without the pieces."""
    tensors = [
        {"name": name, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        for name, tensor in zip(flat.names, flat.tensors, strict=True)
    ]
    contents = {"tree": flat.tree, "tensors": tensors}
    return contents | {"by_rank": flat.by_rank} if flat.by_rank else contents


def piece_entries(file: str, shares: list[Share], sums: dict[str, list[str]]) -> list[Any]:
    return [
        {"file": file, "key": share.key, "region": share.region, "checksums": sums[share.key]}
        for share in shares
    ]


def text_of(contents: dict[str, Any], pieces: list[Any]) -> str:
    tensors = [{**tensor, "pieces": []} for tensor in contents["tensors"]]
    for piece in pieces:
        tensors[int(piece["key"])]["pieces"].append(piece)
    contents = {**contents, "tensors": tensors}
    version = VERSION if "by_rank" in contents else 1
    head = {"format": _FORMAT, "version": version, "checksum": checksum_of(contents)}
    if len(text := _compact({**head, "contents": contents})) > _LONGEST:
        raise CheckpointError(f"the values that are not tensors take more than {_LONGEST} bytes")
    return text


def checksum_of(contents: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_compact(contents).encode())


def from_folder(folder: Path) -> Manifest:
    """Open every shard at once. A save that replaces them meanwhile leads to another try."""
    text = read_small(folder / NAME, _LONGEST)
    while True:
        try:
            return _parsed(folder / NAME, text, lambda name: TensorFile(inside(folder, name)))
        except CheckpointError:
            if text == (text := read_small(folder / NAME, _LONGEST)):
                raise


def from_file(file: TensorFile) -> Manifest:
    return _parsed(file.path, file.metadata[NAME], lambda name: file)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _parsed(path: Path, text: str | bytes, open_file: Callable[[str], TensorFile]) -> Manifest:
    files: dict[str, dict[str, Stored]] = {}

    def take(name: str, key: str) -> Stored:
        if name not in files:
            files[name] = open_file(name).tensors()
        if key not in files[name]:
            raise CheckpointError(f"{path.parent / name}: lacks a piece that {path.name} lists")
        return files[name].pop(key)

    with parsing(path, "manifest"):
        top = json.loads(text)
        if top["format"] != _FORMAT or type(version := top["version"]) is not int or version < 1:
            raise ValueError("its format or version is unknown")
        if version > VERSION:
            raise UnsuitableCheckpointError(
                f"{path}: format version {version} is newer than this release's {VERSION}; "
                "upgrade braidflow"
            )
        if checksum_of(contents := top["contents"]) != top["checksum"]:
            raise CheckpointError(f"{path}: its checksum does not match: it has been altered")
        tensors = [_tensor(entry, take) for entry in contents["tensors"]]
        by_rank = {name: int(ranks) for name, ranks in contents.get("by_rank", {}).items()}
        return Manifest(path, version, top["checksum"], contents["tree"], tensors, by_rank)


def _tensor(entry: dict[str, Any], take: Callable[[str, str], Stored]) -> Pieced:
    name, shape, dtype = str(entry["name"]), tuple(entry["shape"]), dtype_named(entry["dtype"])
    if not _are_counts(shape) or len(shape) > 64 or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"{name} has a malformed shape")
    pieces = []
    for piece in entry["pieces"]:
        region = tuple(tuple((a, b) for a, b in runs) for runs in piece["region"])
        for runs, length in zip(region, shape, strict=True):
            bounds = [-1, *itertools.chain(*runs), length + 1]
            if not _are_counts(bounds[1:]) or any(a >= b for a, b in itertools.pairwise(bounds)):
                raise ValueError(f"a piece of {name} has a malformed region")
        found, size = take(piece["file"], piece["key"]), regions.size_of(region) * dtype.itemsize
        if math.prod(found.shape) * found.dtype.itemsize != size:
            raise CheckpointError(f"{found.file.path}: its piece of {name} has the wrong size")
        if len(sums := list(piece["checksums"])) != -(-size // CHECKED_BLOCK):
            raise ValueError(f"a piece of {name} has the wrong number of checksums")
        stored = Stored(regions.shape_of(region), dtype, found.start, found.file, found.key)
        pieces.append(Piece(region, stored, sums, piece.get("values")))
    if sum(map(regions.size_of, {piece.region for piece in pieces})) != math.prod(shape):
        raise ValueError(f"the pieces of {name} do not make up its shape")
    return Pieced(shape, dtype, name, tuple(pieces))


def _are_counts(numbers: Any) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)
