"""`flow.load`: recognize a checkpoint's format, and read it whole or into live objects."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import pickle
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import (
    ArgumentError,
    CheckpointError,
    NoCheckpointError,
    UnsuitableCheckpointError,
)
from braidflow._checkpoint import files, manifest
from braidflow._checkpoint.files import (
    MANIFEST,
    ONEFLOW_PICKLE,
    SNAPSHOT_MARKER,
    listed,
    os_errors,
    parsing,
    path_inside,
    read_small,
)
from braidflow._checkpoint.pretrained_files import FILE_NAMES, stored_tensors
from braidflow._checkpoint.restoring import LoadPlan, tensors_in, with_tensors
from braidflow._checkpoint.saving import PathOrFile, chosen_rank, finish_pending
from braidflow._checkpoint.snapshots import read_snapshot
from braidflow._checkpoint.tensor_files import TensorFile
from braidflow._checkpoint.together import Gather, gather_all, gather_alone, run_together
from braidflow._checkpoint.tree import Flattened, dtype_named, unflatten
from braidflow._checkpoint.unpickling import Allowed, as_parameter, find_moved, unpickle
from braidflow._tensor.comm import world
from braidflow._tensor.deferred import DeferredTensor, never_deferring
from braidflow._tensor.formulas import Formula, evaluate, everything
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, checked_layout
from braidflow._tensor.local import tag
from braidflow._tensor.moving import laid_out
from braidflow._tensor.wrapper import layout_of

_CPU = torch.device("cpu")
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19")
_LONGEST_PICKLE = 1 << 40
_Place = Layout | torch.device | None


@dataclass(frozen=True)
class ReadOptions:
    allow: Sequence[Allowed] = ()
    reads_pytorch: bool = True
    defers: bool = False
    """Whether tensors in safetensors files are left there until their first use."""
    own_rank: bool = False
    """Whether each rank gets its own value where they differed. It needs the saved world size."""


@dataclass(frozen=True)
class OpenCheckpoint:
    """A checkpoint whose format is known. `read` returns the saved object."""

    format: str
    read: Callable[[], object]
    own: manifest.Manifest | None = None
    """The manifest, if the format is braidflow's own."""


@never_deferring
def load(
    path: PathOrFile | None,
    global_src_rank: int | None = None,
    map_location: str | torch.device | Placement | None = None,
    *,
    support_pytorch_format: bool = True,
    consistent_src_rank: int | None = None,
    into: object = None,
    strict: bool = True,
    allow: Iterable[Allowed] = (),
) -> Any:
    """Load a checkpoint of braidflow, OneFlow, PyTorch or Hugging Face. No code in it runs.

    Tensors are whole and local, or with `global_src_rank`, global on the one rank that reads.
    `into` takes a module, a graph, an optimizer or a dict of them, and fills it in place: each
    rank reads its own shards, and the result holds the entries that the dict does not name.
    `allow` lists further classes that a pickle may use.
    """
    reader = chosen_rank("src", global_src_rank, consistent_src_rank)
    options, place = ReadOptions(tuple(allow), support_pytorch_format), _checked_place(map_location)
    if into is not None and place is not None:
        raise ArgumentError("with `into`, tensors stay where they are: leave out map_location")
    if into is None and not strict:
        raise ArgumentError("strict=False needs `into`")
    finish_pending()
    if into is not None:
        tensors = list(tensors_in(into))  # This also refuses what cannot be loaded into.
        is_collective = any(map(layout_of, tensors)) or reader is not None
        return load_into(
            path, into, gather_all if is_collective else gather_alone, options, strict, reader
        )
    if reader is not None:
        return _from_one_rank(path, reader, place, options)
    held: list[object] = []
    gather: Gather = gather_all if isinstance(place, Layout) else gather_alone

    def read() -> None:
        found = open_checkpoint(path, replace(options, own_rank=gather is gather_alone))
        held.append(found.read())
        if world.get_world_size() > 1:
            _check_world_size(path, found, LoadPlan())

    run_together(gather, read)
    if place is None:
        return held[0]
    flat = Flattened(held[0])
    return _unflatten_at(flat.tree, flat.tensors, place, options)


def load_into(
    path: PathOrFile | None,
    target: object,
    gather: Gather,
    options: ReadOptions,
    strict: bool = True,
    reader: int | None = None,
) -> dict[object, object]:
    """Fill `target` in place, once every rank has checked its part. Return the other entries."""
    plan, in_place = LoadPlan(strict), replace(options, defers=True, own_rank=True)
    rest: dict[object, object] = {}
    sent = None if reader is None else _from_one_rank(path, reader, None, options)

    def prepare() -> str | None:
        found = open_checkpoint(path, in_place) if reader is None else None
        saved: Any = found.read() if found else sent
        plan.by_rank = found.own.by_rank if found and found.own else ()
        with _as_unsuitable(path):
            plan.add(target, saved)
        if found:
            _check_world_size(path, found, plan)
        plan.check_files()
        if isinstance(target, Mapping):
            rest.update(item for item in saved.items() if item[0] not in target)
        return found.own.checksum if found and found.own else None

    if len(set(run_together(gather, prepare))) > 1:
        raise CheckpointError(f"{path}: the ranks find different checkpoints there")
    with _as_unsuitable(path):
        plan.apply()
    return rest


def _check_world_size(path: object, found: OpenCheckpoint, plan: LoadPlan) -> None:
    """Refuse or warn if entries that differed by rank were saved by another number of ranks.

    A module's buffers only warn: they become rank 0's, as under DistributedDataParallel.
    """
    by_rank = found.own.by_rank if found.own else {}
    names = [name for name, ranks in by_rank.items() if ranks != world.get_world_size()]
    names = [name for name in names if not any(_overlap(name, n) for n in plan.of_first_rank)]
    if not names:
        return
    cause = f"was different on each of {by_rank[names[0]]} ranks, and {world.get_world_size()} run"
    for name in (name for name in names if plan.strict and name not in plan.buffers):
        if any(_overlap(name, read) for read in plan.names):
            raise UnsuitableCheckpointError(
                f"{path}: {name or 'the state'} {cause} now: resume on as many ranks, leave it "
                "out to start it afresh, or take rank 0's with flow.load(..., strict=False)"
            )
    if world.get_rank() == 0:
        message = f"{path}: {listed(names, 3)} {cause} now, so only rank 0's is read"
        warnings.warn(message, stacklevel=2)


def _overlap(first: str, second: str) -> bool:
    """Whether two entries are the same, or one contains the other."""
    shorter, longer = sorted((first, second), key=len)
    return not shorter or f"{longer}/".startswith(f"{shorter}/")


@contextlib.contextmanager
def _as_unsuitable(path: object) -> Iterator[None]:
    """Report an error in matching state to objects as a checkpoint that does not suit them."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        if type(error) is CheckpointError:  # Damage, which names its own file.
            raise
        raise UnsuitableCheckpointError(f"{path}: {error}") from error


def _checked_place(map_location: object) -> _Place:
    if isinstance(map_location, Placement):
        return checked_layout(map_location, broadcast_on(map_location).sbp)
    if not isinstance(map_location, (str, torch.device, type(None))):
        raise ArgumentError(f"map_location is a device or a placement, not {map_location!r}")
    return None if map_location is None else torch.device(map_location)


def _from_one_rank(
    path: PathOrFile | None, reader: int, place: _Place, options: ReadOptions
) -> object:
    """Read on one rank. All get the same object, with tensors that are global on that rank."""
    read: list[torch.Tensor] = []

    def describe() -> manifest.Contents | None:
        if world.get_rank() != reader:
            return None
        flat = Flattened(open_checkpoint(path, options).read())
        read.extend(flat.tensors)
        return manifest.outline(flat)

    contents = run_together(gather_all, describe)[reader]
    assert contents is not None
    home, tensors = broadcast_on(Placement("cpu", [reader])), []
    with torch_internals.real_tensors():
        for index, entry in enumerate(contents["tensors"]):
            spec = TensorSpec.dense(entry["shape"], dtype_named(entry["dtype"]), _CPU)
            whole = read[index].detach().contiguous() if read else None
            tensors.append(GlobalTensor._of(whole, spec, home))
    return _unflatten_at(contents["tree"], tensors, place, options)


def _unflatten_at(
    tree: object, tensors: Sequence[torch.Tensor], place: _Place, options: ReadOptions
) -> object:
    def placed(index: int) -> torch.Tensor:
        tensor = tensors[index].detach()
        if not isinstance(place, Layout):
            return tensor if place is None else tensor.to(place)
        return laid_out(tensor, place) if layout_of(tensor) else from_whole(tensor, place)

    def array_at(index: int) -> np.ndarray:
        return tensors[index].numpy()

    return unflatten(tree, placed, Path("the checkpoint"), options.allow, array_at)


def open_checkpoint(source: PathOrFile | None, options: ReadOptions) -> OpenCheckpoint:
    """Tell a checkpoint's format from its files or first bytes."""
    if hasattr(source, "read"):
        return _from_stream(source, options)
    if not isinstance(source, (str, os.PathLike)):
        raise ArgumentError(f"load needs a path or a binary file, not {source!r}")
    with os_errors(path := Path(source)):
        if path.is_dir():
            return _from_folder(path, options)
        if not path.is_file():
            raise NoCheckpointError(f"{path}: no such file or folder")
        return _from_file(path, options)


def _from_stream(stream: Any, options: ReadOptions) -> OpenCheckpoint:
    name = str(getattr(stream, "name", "the file object"))
    with os_errors(name), tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, "stream")).open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        try:
            found = _from_file(path, options)
            value = found.read()
        except CheckpointError as error:
            raise type(error)(str(error).replace(str(path), name)) from None
    return OpenCheckpoint(found.format, lambda: value, found.own)


def _from_folder(path: Path, options: ReadOptions) -> OpenCheckpoint:
    if (path / MANIFEST).exists():
        return _from_manifest(manifest.from_folder(path), options)
    if (path / ONEFLOW_PICKLE).exists():
        return OpenCheckpoint(
            "OneFlow 0.6 to 0.9", lambda: _read_oneflow(path_inside(path, ONEFLOW_PICKLE), options)
        )
    if (path / SNAPSHOT_MARKER).exists():
        return OpenCheckpoint("OneFlow snapshot", lambda: read_snapshot(path))
    if found := [path / name for name in FILE_NAMES if (path / name).is_file()]:
        return _from_safetensors(stored_tensors(found[0]), options)
    if files.is_unfinished(path):
        raise CheckpointError(f"{path}: it has no {MANIFEST}: the save did not finish")
    if inner := [each.parent for each in path.glob(f"*/{MANIFEST}")]:
        latest = max(inner, key=lambda each: (len(each.name), each.name))
        raise CheckpointError(f"{path}: not a checkpoint itself: name one in it, such as {latest}")
    signs = ", ".join([MANIFEST, ONEFLOW_PICKLE, SNAPSHOT_MARKER, *FILE_NAMES])
    raise CheckpointError(f"{path}: not a checkpoint, since it has none of {signs}")


def _from_file(path: Path, options: ReadOptions) -> OpenCheckpoint:
    with path.open("rb") as stream:
        start = stream.read(16)
    if start[4:9] == b"\0\0\0\0{":
        if MANIFEST in (file := TensorFile(path)).metadata:
            return _from_manifest(manifest.from_file(file), options)
        return _from_safetensors(file.tensors(), options)
    if path.suffix == ".json":
        return _from_safetensors(stored_tensors(path), options)
    if start.startswith(_PYTORCH_STARTS):
        if not options.reads_pytorch:
            raise CheckpointError(f"{path}: a PyTorch file, and support_pytorch_format is off")
        return OpenCheckpoint("PyTorch", lambda: _read_pytorch(path, options))
    if start.startswith(b"\x80"):
        return OpenCheckpoint("OneFlow 1.0", lambda: _read_oneflow(path, options))
    raise CheckpointError(f"{path}: not a checkpoint of braidflow, OneFlow, PyTorch or safetensors")


def _read_tensor(formula: Formula, options: ReadOptions) -> torch.Tensor:
    if options.defers:
        return DeferredTensor._from(formula, _CPU)
    return tag(evaluate(formula, everything(formula.shape), _CPU))


def _from_manifest(own: manifest.Manifest, options: ReadOptions) -> OpenCheckpoint:
    def read() -> object:
        with parsing(own.path, "manifest"):
            is_own = options.own_rank and world.get_world_size() in own.by_rank.values()
            return unflatten(
                own.tree,
                lambda at: _read_tensor(own.tensors[at], options),
                own.path,
                options.allow,
                rank=world.get_rank() if is_own else 0,
            )

    return OpenCheckpoint(f"braidflow, version {own.version}", read, own)


def _from_safetensors(stored: Mapping[str, Formula], options: ReadOptions) -> OpenCheckpoint:
    return OpenCheckpoint(
        "safetensors", lambda: {k: _read_tensor(v, options) for k, v in stored.items()}
    )


def _read_oneflow(path: Path, options: ReadOptions) -> object:
    with parsing(path, "OneFlow checkpoint"):
        top = unpickle(read_small(path, _LONGEST_PICKLE), path, options.allow)
        if top["protocol_version"] != 1:
            raise ValueError("its protocol_version is not 1")
        return top["data"]


def _read_pytorch(path: Path, options: ReadOptions) -> object:
    # On exit, `safe_globals` removes all that it was given, even what the program had allowed.
    added = {argparse.Namespace, *options.allow} - {*torch.serialization.get_safe_globals()}
    with parsing(path, "PyTorch file, or one that needs more in allow=[...]"):
        names = _refused_names(path) if options.allow else []
        moved = [(kind, name) for name in names if (kind := find_moved(name, options.allow))]
        with torch.serialization.safe_globals([*added, *moved]), path.open("rb") as file:
            try:
                value = torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                if refused := _refused_names(path):  # PyTorch's message buries them in advice.
                    raise ValueError(f"it needs {listed(refused)}") from None
                raise
        return with_tensors(value, functools.cache(_as_braidflow))


def _refused_names(path: Path) -> list[str]:
    """Return the classes in a PyTorch file that `torch.load` would refuse now."""
    if not zipfile.is_zipfile(path):  # PyTorch cannot list those of its older format.
        return []
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def _as_braidflow(tensor: torch.Tensor) -> torch.Tensor:
    values = tag(tensor.detach())
    return as_parameter(values) if isinstance(tensor, torch.nn.Parameter) else values
