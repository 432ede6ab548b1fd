"""The manifest: the JSON that lists a checkpoint's values, and where each tensor's pieces are.

docs/checkpoints.md describes the format. The typed dicts here are its schema.
"""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
import xxhash

from braidflow._base.errors import CheckpointError, UnsuitableCheckpointError
from braidflow._checkpoint.files import MANIFEST, parsing, path_inside, read_small
from braidflow._checkpoint.tensor_files import (
    CHECKED_BLOCK,
    Finiteness,
    Piece,
    SavedTensor,
    Share,
    StoredTensor,
    TensorFile,
)
from braidflow._checkpoint.tree import Flattened, dtype_named
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import dtype_name

VERSION = 2
_LONGEST = 1 << 30

_Count = Annotated[int, msgspec.Meta(ge=0)]


class PieceEntry(TypedDict):
    file: str
    key: str
    region: tuple[tuple[tuple[_Count, _Count], ...], ...]
    checksums: list[str]
    values: NotRequired[Finiteness]


class TensorEntry(TypedDict):
    name: str
    dtype: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=64)]
    pieces: list[PieceEntry]


class Contents(TypedDict):
    tree: object
    tensors: list[TensorEntry]
    by_rank: NotRequired[dict[str, _Count]]


class _Header(TypedDict):
    """What every version of the format has, so that a newer one can be told from damage."""

    format: Literal["braidflow checkpoint"]
    version: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Manifest:
    """A manifest that has been read and checked, with its tensors' files open."""

    path: Path
    version: int
    checksum: str
    tree: object
    tensors: list[SavedTensor]
    by_rank: dict[str, int]
    """For each entry in which the ranks differed, the number of ranks."""


def outline(flat: Flattened) -> Contents:
    """Return the contents of a manifest, with no pieces yet."""
    tensors = [
        TensorEntry(name=name, dtype=dtype_name(tensor.dtype), shape=list(tensor.shape), pieces=[])
        for name, tensor in zip(flat.names, flat.tensors, strict=True)
    ]
    contents = Contents(tree=flat.tree, tensors=tensors)
    if flat.by_rank:
        contents["by_rank"] = flat.by_rank
    return contents


def piece_entries(
    file: str, shares: list[Share], checksums: Mapping[str, list[str]]
) -> list[PieceEntry]:
    return [
        PieceEntry(file=file, key=share.key, region=share.region, checksums=checksums[share.key])
        for share in shares
    ]


def text_of(contents: Contents, pieces: list[PieceEntry]) -> str:
    """Return the manifest for an outline and every rank's pieces, keyed by tensor index."""
    tensors: list[TensorEntry] = [{**tensor, "pieces": []} for tensor in contents["tensors"]]
    for piece in pieces:
        tensors[int(piece["key"])]["pieces"].append(piece)
    contents = {**contents, "tensors": tensors}
    header = _Header(format="braidflow checkpoint", version=VERSION if "by_rank" in contents else 1)
    text = _compact({**header, "checksum": checksum_of(contents), "contents": contents})
    if len(text) > _LONGEST:
        raise CheckpointError(f"the values that are not tensors take more than {_LONGEST} bytes")
    return text


def checksum_of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(_compact(value).encode())


def from_folder(folder: Path) -> Manifest:
    """Read a folder's manifest and open its shards. Try again if a save replaced them meanwhile."""
    path = folder / MANIFEST
    text = read_small(path, _LONGEST)
    while True:
        try:
            return _parse(path, text, lambda name: TensorFile(path_inside(folder, name)))
        except CheckpointError:
            earlier, text = text, read_small(path, _LONGEST)
            if text == earlier:
                raise


def from_file(file: TensorFile) -> Manifest:
    """Read the manifest in the metadata of a one-file checkpoint."""
    return _parse(file.path, file.metadata[MANIFEST], lambda name: file)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _parse(path: Path, text: str | bytes, open_file: Callable[[str], TensorFile]) -> Manifest:
    unused: dict[str, dict[str, StoredTensor]] = {}

    def take(name: str, key: str) -> StoredTensor:
        if name not in unused:
            unused[name] = open_file(name).tensors()
        if key not in unused[name]:
            raise CheckpointError(f"{path.parent / name}: lacks a piece that {path.name} lists")
        return unused[name].pop(key)

    with parsing(path, "manifest"):
        top = json.loads(text)  # msgspec's decoder refuses lone surrogates, as in file names.
        version = msgspec.convert(top, _Header)["version"]
        if version > VERSION:
            raise UnsuitableCheckpointError(
                f"{path}: format version {version} is newer than this release's {VERSION}; "
                "upgrade braidflow"
            )
        if checksum_of(top["contents"]) != top["checksum"]:
            raise CheckpointError(f"{path}: its checksum does not match: it has been altered")
        contents = msgspec.convert(top["contents"], Contents)
        tensors = [_saved_tensor(entry, take) for entry in contents["tensors"]]
    by_rank = contents.get("by_rank", {})
    return Manifest(path, version, top["checksum"], contents["tree"], tensors, by_rank)


def _saved_tensor(entry: TensorEntry, take: Callable[[str, str], StoredTensor]) -> SavedTensor:
    """Check what a schema cannot: that shape, regions, files and checksums fit each other."""
    name, shape, dtype = entry["name"], tuple(entry["shape"]), dtype_named(entry["dtype"])
    if math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"{name} has a malformed shape")
    pieces = []
    for piece in entry["pieces"]:
        region = piece["region"]
        for runs, length in zip(region, shape, strict=True):
            bounds = [*itertools.chain(*runs), length + 1]
            if any(a >= b for a, b in itertools.pairwise(bounds)):
                raise ValueError(f"a piece of {name} has a malformed region")
        found, size = take(piece["file"], piece["key"]), regions.size_of(region) * dtype.itemsize
        if math.prod(found.shape) * found.dtype.itemsize != size:
            raise CheckpointError(f"{found.file.path}: its piece of {name} has the wrong size")
        if len(piece["checksums"]) != -(-size // CHECKED_BLOCK):
            raise ValueError(f"a piece of {name} has the wrong number of checksums")
        stored = StoredTensor(regions.shape_of(region), dtype, found.start, found.file, found.key)
        pieces.append(Piece(region, stored, piece["checksums"], piece.get("values")))
    if sum(map(regions.size_of, {piece.region for piece in pieces})) != math.prod(shape):
        raise ValueError(f"the pieces of {name} do not make up its shape")
    return SavedTensor(shape, dtype, name, tuple(pieces))
