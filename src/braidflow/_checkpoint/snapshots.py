"""OneFlow's tensor directories (`out` and `meta`), and the snapshots that are made of them."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.files import (
    blaming,
    inside,
    make_folder,
    read_small,
    sync,
    write_durably,
)
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import Tensor, tag

MARKER = "snapshot_done"
# OneFlow's `DataType` enum. Of two values for one dtype, the later is written.
_DATA_TYPES = (
    ("kChar", 1, torch.int8),
    ("kFloat", 2, torch.float32),
    ("kDouble", 3, torch.float64),
    ("kInt8", 4, torch.int8),
    ("kInt32", 5, torch.int32),
    ("kInt64", 6, torch.int64),
    ("kUInt8", 7, torch.uint8),
    ("kFloat16", 9, torch.float16),
    ("kBFloat16", 11, torch.bfloat16),
    ("kBool", 12, torch.bool),
    ("kInt16", 17, torch.int16),
)
DTYPE_OF_NUMBER = {number: dtype for _, number, dtype in _DATA_TYPES}
NUMBER_OF_DTYPE = {dtype: number for _, number, dtype in _DATA_TYPES}
_DTYPES = {name: dtype for name, _, dtype in _DATA_TYPES}
_NAMES = {dtype: name for name, _, dtype in _DATA_TYPES}
_META = re.compile(
    r"\s*shape\s*:?\s*\{\s*((?:dim\s*:\s*\d{1,18}\s*){0,64})\}\s*data_type\s*:\s*(\w+)\s*", re.ASCII
)
_LONGEST_META = 1 << 12


def read_snapshot(
    path: str | os.PathLike[str], descriptions: Mapping[str, Any] | None = None
) -> dict[str, Tensor]:
    """Read every variable of a snapshot.

    The oldest have no `meta`. For those, `descriptions` maps a name to a pair (shape, dtype), or
    to anything that has both as attributes.
    """
    root, found = Path(path), {}
    with blaming(root):
        if not (root / MARKER).is_file():
            raise CheckpointError(f"{root}: not a whole snapshot, since it has no {MARKER}")
    for folder, folders, files in sorted(os.walk(root)):
        name = Path(folder).relative_to(root).as_posix()
        if name != "." and "out" in files:
            found[name] = read_tensor_directory(root, name, (descriptions or {}).get(name))
        elif name != "." and not folders:
            warnings.warn(f"{folder} is skipped: it has no file named out", stacklevel=2)
    return found


def write_snapshot(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Write tensors or arrays to a path that is absent or empty. The marker comes last.

    The caller writes, whatever its rank. Reading a global tensor is collective.
    """
    root = Path(path)
    with blaming(root):
        if root.exists() and any(root.iterdir()):
            raise CheckpointError(f"{root}: a snapshot needs a path that is absent or empty")
    values = {name: v if torch.is_tensor(v) else torch.tensor(v) for name, v in tensors.items()}
    for name, value in values.items():
        if value.dtype not in _NAMES or inside(root, name) == root / MARKER:
            raise CheckpointError(f"{root}: a snapshot cannot hold {name!r} of {value.dtype}")
    make_folder(root)
    for name, value in values.items():
        whole = value._whole() if isinstance(value, GlobalTensor) else value.detach().cpu()
        flat = torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole).view(-1)
        dims = "".join(f"  dim: {size}\n" for size in whole.shape)
        meta = f"shape {{\n{dims}}}\ndata_type: {_NAMES[whole.dtype]}\n"
        make_folder(root / name)
        write_durably(root / name / "out", flat.view(torch.uint8).numpy())
        write_durably(root / name / "meta", meta.encode())
        sync(root / name)
    write_durably(root / MARKER, b"")
    sync(root)


def read_tensor_directory(root: Path, name: str, description: Any = None) -> Tensor:
    inside(root, name)
    out, meta = inside(root, f"{name}/out"), inside(root, f"{name}/meta")
    with blaming(out):
        shape, dtype = _described(meta, description)
        if not out.is_file():
            raise CheckpointError(f"{out}: no such file")
        size, needed = out.stat().st_size, math.prod(shape) * dtype.itemsize
        if size != needed or math.prod(filter(None, shape)) >= 2**60:
            raise CheckpointError(f"{out}: has {size} bytes, but shape {shape} needs {needed}")
        values: Any = torch.empty(shape, dtype=dtype, device="cpu")
        with out.open("rb") as file:
            if size and file.readinto(values.view(-1).view(torch.uint8).numpy().data) != size:
                raise CheckpointError(f"{out}: the file shrank while it was read")
    return tag(values)


def _described(meta: Path, description: Any) -> tuple[tuple[int, ...], torch.dtype]:
    if not meta.exists():
        if description is None:
            raise CheckpointError(f"{meta}: no such file, so only the model knows shape and dtype")
        if isinstance(description, tuple) and not hasattr(description, "shape"):
            return tuple(description[0]), description[1]
        return tuple(description.shape), description.dtype
    match = _META.fullmatch(read_small(meta, _LONGEST_META).decode("latin-1"))
    if match is None or match[2] not in _DTYPES:
        raise CheckpointError(f"{meta}: not a shape and a known data_type")
    return tuple(map(int, re.findall(r"\d+", match[1]))), _DTYPES[match[2]]
