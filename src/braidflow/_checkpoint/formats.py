"""Recognise and open every kind of checkpoint that braidflow reads."""

from __future__ import annotations

import argparse
import functools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from braidflow._base.errors import ArgumentError, CheckpointError, NoCheckpointError
from braidflow._checkpoint import folder, manifest, pretrained_files
from braidflow._checkpoint.files import blaming, inside, parsing, read_small
from braidflow._checkpoint.region_reader import Stored, TensorFile
from braidflow._checkpoint.snapshots import MARKER, read_snapshot
from braidflow._checkpoint.tree import rebuilt
from braidflow._checkpoint.unpickling import as_parameter, unpickled
from braidflow._tensor.comm import world
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor
from braidflow._tensor.deferred.formulas import Formula, evaluate, everything
from braidflow._tensor.local import tag

_CPU = torch.device("cpu")
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19")
_LONGEST_PICKLE = 1 << 40


@dataclass(frozen=True)
class Options:
    allow: Sequence[Any] = ()
    reads_pytorch: bool = True
    defers: bool = False
    """Whether tensors in safetensors files are left there until their first use."""
    own_rank: bool = False
    """Whether a rank gets its own values where the ranks differed, if as many saved as now run."""


@dataclass(frozen=True)
class Opened:
    format: str
    read: Callable[[], Any]
    own: manifest.Manifest | None = None


def opened(source: Any, options: Options) -> Opened:
    if hasattr(source, "read"):
        return _from_stream(source, options)
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise ArgumentError(f"load needs a path or a binary file, not {source!r}")
    with blaming(path := Path(source)):
        if path.is_dir():
            return _from_folder(path, options)
        if not path.is_file():
            raise NoCheckpointError(f"{path}: no such file or folder")
        return _from_file(path, options)


def _from_stream(stream: Any, options: Options) -> Opened:
    name = str(getattr(stream, "name", "the file object"))
    with blaming(name), tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, "stream")).open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        try:
            found = _from_file(path, options)
            value = found.read()
        except CheckpointError as error:
            raise type(error)(str(error).replace(str(path), name)) from None
    return Opened(found.format, lambda: value, found.own)


def _from_folder(path: Path, options: Options) -> Opened:
    if (path / manifest.NAME).exists():
        return _ours(manifest.from_folder(path), options)
    if (path / folder.PICKLE).exists():
        return Opened("OneFlow 0.6 to 0.9", lambda: _oneflows(inside(path, folder.PICKLE), options))
    if (path / MARKER).exists():
        return Opened("OneFlow snapshot", lambda: read_snapshot(path))
    if any((path / name).exists() for name in pretrained_files.NAMES):
        return _safetensors(pretrained_files.stored_tensors(path), options)
    if folder.is_unfinished(path):
        raise CheckpointError(f"{path}: it has no {manifest.NAME}: the save did not finish")
    if inner := [each.parent for each in path.glob(f"*/{manifest.NAME}")]:
        latest = max(inner, key=lambda each: (len(each.name), each.name))
        raise CheckpointError(f"{path}: not a checkpoint itself: name one in it, such as {latest}")
    signs = ", ".join([manifest.NAME, folder.PICKLE, MARKER, *pretrained_files.NAMES])
    raise CheckpointError(f"{path}: not a checkpoint, since it has none of {signs}")


def _from_file(path: Path, options: Options) -> Opened:
    with path.open("rb") as stream:
        start = stream.read(16)
    if start[4:9] == b"\0\0\0\0{":
        if manifest.NAME in (file := TensorFile(path)).metadata:
            return _ours(manifest.from_file(file), options)
        return _safetensors(file.tensors(), options)
    if path.suffix == ".json":
        return _safetensors(pretrained_files.stored_tensors(path), options)
    if start.startswith(_PYTORCH_STARTS):
        if not options.reads_pytorch:
            raise CheckpointError(f"{path}: a PyTorch file, and support_pytorch_format is off")
        return Opened("PyTorch", lambda: _pytorchs(path, options))
    if start.startswith(b"\x80"):
        return Opened("OneFlow 1.0", lambda: _oneflows(path, options))
    raise CheckpointError(f"{path}: not a checkpoint of braidflow, OneFlow, PyTorch or safetensors")


def _tensor(formula: Formula, options: Options) -> torch.Tensor:
    if options.defers:
        return DeferredTensor._from(formula, _CPU)
    return tag(evaluate(formula, everything(formula.shape), _CPU))


def _ours(own: manifest.Manifest, options: Options) -> Opened:
    def read() -> Any:
        with parsing(own.path, "manifest"):
            is_own = options.own_rank and world.get_world_size() in own.by_rank.values()
            return rebuilt(
                own.tree,
                lambda at: _tensor(own.tensors[at], options),
                own.path,
                options.allow,
                rank=world.get_rank() if is_own else 0,
            )

    return Opened(f"braidflow, version {own.version}", read, own)


def _safetensors(stored: dict[str, Stored], options: Options) -> Opened:
    return Opened("safetensors", lambda: {k: _tensor(v, options) for k, v in stored.items()})


def _oneflows(path: Path, options: Options) -> Any:
    with parsing(path, "OneFlow checkpoint"):
        top = unpickled(read_small(path, _LONGEST_PICKLE), path, options.allow)
        if top["protocol_version"] != 1:
            raise ValueError("its protocol_version is not 1")
        return top["data"]


def _pytorchs(path: Path, options: Options) -> Any:
    # Leaving the context withdraws what it is given, even if the program had allowed it too.
    added = {argparse.Namespace, *options.allow} - {*torch.serialization.get_safe_globals()}
    with parsing(path, "PyTorch file, or one that needs more in allow=[...]"):
        with torch.serialization.safe_globals(list(added)), path.open("rb") as file:
            value = torch.load(file, map_location="cpu", weights_only=True)
        return with_tensors(value, functools.cache(_adopted))


def _adopted(tensor: torch.Tensor) -> torch.Tensor:
    values = tag(tensor.detach())
    return as_parameter(values) if isinstance(tensor, torch.nn.Parameter) else values


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change the tensors in dicts and lists in place, and those in tuples by making new ones."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = with_tensors(value[key], change)
    return tuple(with_tensors(item, change) for item in value) if type(value) is tuple else value
