"""Find and open the files of a pretrained model, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError, NoCheckpointError
from braidflow._base.extras import require_extra
from braidflow._checkpoint.files import MANIFEST, os_errors, parsing
from braidflow._checkpoint.tensor_files import TensorFile
from braidflow._tensor.formulas import Data, Formula

FILE_NAMES = ("model.safetensors", "model.safetensors.index.json")
_PICKLE_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CHECKPOINT_HINT = "flow.load(path, into=model) reads a checkpoint"


class Repository:
    """A folder, one file of weights, or the name of a model on the hub."""

    def __init__(
        self, path: str | os.PathLike[str], revision: str | None = None, subfolder: str = ""
    ) -> None:
        self._path, self._revision, self._subfolder = path, revision, subfolder
        self._hub_failure = ""
        with os_errors(path):
            self._is_local = Path(path).exists()
            self.is_file = Path(path, subfolder).is_file()
        if not self._is_local:
            is_name = isinstance(path, str) and _HUB_NAME.fullmatch(path)
            if not is_name or Path(path).suffix in (".safetensors", ".json", *_PICKLE_SUFFIXES):
                raise NoCheckpointError(f"{path}: no such file or folder")
            require_extra("hf", f"{path} is no file or folder, and reading it from the hub")

    def __str__(self) -> str:
        return str(Path(self._path, self._subfolder))

    def find(self, name: str) -> Path | None:
        """Return the file of this name, if there is one. The hub's files are downloaded."""
        if self._is_local:
            with os_errors(path := Path(str(self), name)):
                return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            name = Path(self._subfolder, name).as_posix()
            return Path(hf_hub_download(str(self._path), name, revision=self._revision))
        except errors.LocalEntryNotFoundError:
            self._hub_failure = "the hub cannot be reached, and its cache has no such weights"
        except errors.EntryNotFoundError:
            pass
        except (OSError, ValueError) as error:
            raise NoCheckpointError(
                f"{self}: no such file or folder, and the hub refuses the name: {error}"
            ) from None
        return None

    def weights_file(self, variant: str | None = None, name: str | None = None) -> Path | None:
        """Return the file or index that `from_pretrained` prefers. A config may give its name."""
        if self.is_file:
            return Path(str(self))
        if name is not None:
            return self.find(_inside(self, name))
        return next(filter(None, map(self.find, _file_names(variant))), None)

    def lacks_weights(self, variant: str | None = None) -> CheckpointError:
        """Return the error for a repository with no `weights_file`."""
        if self._hub_failure:
            return NoCheckpointError(f"{self}: no such file or folder; {self._hub_failure}")
        names = " nor ".join(_file_names(variant))
        return CheckpointError(f"{self}: the folder has neither {names}; {_CHECKPOINT_HINT}")

    def tensors(self, file: Path) -> dict[str, Formula]:
        """Open one of the repository's files, and the shards that it names if it is an index."""
        return stored_tensors(file, None if self.is_file else self.find)


def _file_names(variant: str | None) -> list[str]:
    names = (name.rpartition(".") for name in (*FILE_NAMES, *_PICKLE_NAMES))
    return [".".join(filter(None, (stem, variant, suffix))) for stem, _, suffix in names]


def stored_tensors(
    path: Path, find: Callable[[str], Path | None] | None = None
) -> dict[str, Formula]:
    """Open the tensors of one file, or of the files that an index names."""
    if path.suffix != ".json":
        return _tensors_in(path)
    try:
        names = dict(json.loads(path.read_bytes())["weight_map"])
        shards = sorted({_inside(path, name) for name in names.values()})
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path}: not an index with a weight_map: {error!r}") from None
    files = {name: _tensors_in((find and find(name)) or path.parent / name) for name in shards}
    for key, name in names.items():
        if key not in files[name]:
            raise CheckpointError(f"{path.parent / name}: lacks {key}, which the index puts there")
    return {key: files[name][key] for key, name in names.items()}


def _inside(owner: object, name: str) -> str:
    # Links are followed: the files of a hub cache's snapshot all point out of their folder.
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{owner}: the path {name!r} leaves the folder")
    return name


def _tensors_in(path: Path) -> dict[str, Formula]:
    if path.suffix not in _PICKLE_SUFFIXES or not path.is_file():
        if MANIFEST in (file := TensorFile(path)).metadata:
            raise CheckpointError(f"{path}: not a pretrained model; {_CHECKPOINT_HINT}")
        return dict(file.tensors())
    with parsing(path, "PyTorch file of tensors"), torch_internals.real_tensors():
        # PyTorch's format of before 2020 cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        if not all(isinstance(value, torch.Tensor) for value in state.values()):
            raise CheckpointError(f"{path}: holds more than a dict of tensors; {_CHECKPOINT_HINT}")
        return {key: Data(tuple(t.shape), t.dtype, t.detach()) for key, t in state.items()}
