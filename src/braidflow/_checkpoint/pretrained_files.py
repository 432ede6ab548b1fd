"""Find the tensors of a Hugging Face safetensors file, index or folder."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

from braidflow._base.errors import CheckpointError, NoCheckpointError
from braidflow._checkpoint.region_reader import Stored, TensorFile

NAMES = ("model.safetensors", "model.safetensors.index.json")
_OTHERS = "flow.load(path, into=model) reads a checkpoint, or a file such as pytorch_model.bin"


def stored_tensors(path: Path) -> dict[str, Stored]:
    if not path.exists():
        raise NoCheckpointError(
            f"{path}: no such file or folder; for a model on the Hugging Face hub, pass the "
            "folder that huggingface_hub.snapshot_download(name) returns"
        )
    if path.is_dir():
        found = [path / name for name in NAMES if (path / name).is_file()]
        if not found:
            raise CheckpointError(
                f"{path}: the folder has neither {' nor '.join(NAMES)}; {_OTHERS}"
            )
        path = found[0]
    if path.suffix != ".json":
        if path.suffix != ".safetensors" and path.is_file() and zipfile.is_zipfile(path):
            raise CheckpointError(f"{path}: not a valid safetensors file; {_OTHERS}")
        return TensorFile(path).tensors()
    names = _file_names(path)
    files = {name: TensorFile(path.parent / name).tensors() for name in sorted({*names.values()})}
    for key, name in names.items():
        if key not in files[name]:
            raise CheckpointError(f"{path.parent / name}: lacks {key}, which the index puts there")
    return {key: files[name][key] for key, name in names.items()}


def _file_names(index: Path) -> dict[str, str]:
    try:
        names = dict(json.loads(index.read_bytes())["weight_map"])
        parts = {name: Path(name) for name in names.values()}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{index}: not an index with a weight_map: {error!r}") from None
    for name, part in parts.items():
        # Links are followed: the files of a hub cache's snapshot all point out of their folder.
        if part.is_absolute() or ".." in part.parts:
            raise CheckpointError(f"{index}: the path {name!r} leaves the folder")
    return names
