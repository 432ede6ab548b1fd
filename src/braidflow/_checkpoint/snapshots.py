"""OneFlow's snapshots: a folder for each tensor, with bytes in `out` and a shape in `meta`."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.files import (
    SNAPSHOT_MARKER,
    make_folder,
    os_errors,
    path_inside,
    read_small,
    sync,
    write_durably,
)
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import tag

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
_DTYPE_OF_NAME = {name: dtype for name, _, dtype in _DATA_TYPES}
_NAME_OF_DTYPE = {dtype: name for name, _, dtype in _DATA_TYPES}
_META = re.compile(
    r"\s*shape\s*:?\s*\{\s*((?:dim\s*:\s*\d{1,18}\s*){0,64})\}\s*data_type\s*:\s*(\w+)\s*", re.ASCII
)
_LONGEST_META = 1 << 12


_Description = torch.Tensor | tuple[Sequence[int], torch.dtype]


def read_snapshot(
    path: str | os.PathLike[str], descriptions: Mapping[str, _Description] | None = None
) -> dict[str, torch.Tensor]:
    """Read every variable of a snapshot.

    The oldest snapshots have no `meta`. For those, `descriptions` gives shapes and dtypes by name.
    """
    root, found = Path(path), {}
    with os_errors(root):
        if not (root / SNAPSHOT_MARKER).is_file():
            raise CheckpointError(
                f"{root}: not a whole snapshot, since it has no {SNAPSHOT_MARKER}"
            )
    for folder, folders, files in sorted(os.walk(root)):
        name = Path(folder).relative_to(root).as_posix()
        if name != "." and "out" in files:
            found[name] = read_tensor_directory(root, name, (descriptions or {}).get(name))
        elif name != "." and not folders:
            warnings.warn(f"{folder} is skipped: it has no file named out", stacklevel=2)
    return found


def write_snapshot(
    path: str | os.PathLike[str], tensors: Mapping[str, torch.Tensor | np.ndarray]
) -> None:
    """Write tensors or arrays to a path that is absent or empty. The marker comes last.

    The caller writes, whatever its rank. Reading a global tensor is collective.
    """
    root = Path(path)
    with os_errors(root):
        if root.exists() and any(root.iterdir()):
            raise CheckpointError(f"{root}: a snapshot needs a path that is absent or empty")
    values = {
        name: v if isinstance(v, torch.Tensor) else torch.tensor(v) for name, v in tensors.items()
    }
    for name, value in values.items():
        if value.dtype not in _NAME_OF_DTYPE or path_inside(root, name) == root / SNAPSHOT_MARKER:
            raise CheckpointError(f"{root}: a snapshot cannot hold {name!r} of {value.dtype}")
    make_folder(root)
    for name, value in values.items():
        whole = value._whole() if isinstance(value, GlobalTensor) else value.detach().cpu()
        flat = torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole).view(-1)
        dims = "".join(f"  dim: {size}\n" for size in whole.shape)
        meta = f"shape {{\n{dims}}}\ndata_type: {_NAME_OF_DTYPE[whole.dtype]}\n"
        make_folder(root / name)
        write_durably(root / name / "out", flat.view(torch.uint8).numpy().data)
        write_durably(root / name / "meta", meta.encode())
        sync(root / name)
    write_durably(root / SNAPSHOT_MARKER, b"")
    sync(root)


def read_tensor_directory(
    root: Path, name: str, description: _Description | None = None
) -> torch.Tensor:
    """Read the tensor in the folder `root / name`."""
    path_inside(root, name)
    out, meta = path_inside(root, f"{name}/out"), path_inside(root, f"{name}/meta")
    with os_errors(out):
        shape, dtype = _shape_and_dtype(meta, description)
        if not out.is_file():
            raise CheckpointError(f"{out}: no such file")
        size, needed = out.stat().st_size, math.prod(shape) * dtype.itemsize
        if size != needed or math.prod(filter(None, shape)) >= 2**60:
            raise CheckpointError(f"{out}: has {size} bytes, but shape {shape} needs {needed}")
        values = torch.empty(shape, dtype=dtype, device="cpu")
        with out.open("rb") as file:
            if size and file.readinto(values.view(-1).view(torch.uint8).numpy().data) != size:
                raise CheckpointError(f"{out}: the file shrank while it was read")
    return tag(values)


def _shape_and_dtype(
    meta: Path, description: _Description | None
) -> tuple[tuple[int, ...], torch.dtype]:
    if not meta.exists():
        if description is None:
            raise CheckpointError(f"{meta}: no such file, so only the model knows shape and dtype")
        if isinstance(description, tuple):
            return tuple(description[0]), description[1]
        return tuple(description.shape), description.dtype
    match = _META.fullmatch(read_small(meta, _LONGEST_META).decode("latin-1"))
    if match is None or match[2] not in _DTYPE_OF_NAME:
        raise CheckpointError(f"{meta}: not a shape and a known data_type")
    return tuple(map(int, re.findall(r"\d+", match[1]))), _DTYPE_OF_NAME[match[2]]
