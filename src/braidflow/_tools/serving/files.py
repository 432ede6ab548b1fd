"""The directory of a saved model: write it aside and rename it, and read it without trusting it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from google.protobuf import text_format

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._checkpoint.snapshots import read_snapshot, write_snapshot
from braidflow._checkpoint.together import on_first_rank
from braidflow._compiler.ir.job import Feed
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import as_message

FORMATS = 1, 2
MAX_MESSAGE_BYTES = 1 << 28
BASENAME = "saved_model"
_VARIABLES, _TENSORS, _SUMS = "variables", "tensors.safetensors", "SHA256SUMS"
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_T = TypeVar("_T")
PathLike = str | os.PathLike[str]


def versions(root: Path) -> list[int]:
    entries = root.iterdir() if root.is_dir() else ()
    return sorted(int(e.name) for e in entries if _VERSION.fullmatch(e.name) and e.is_dir())


def checked_version(version: object) -> int:
    if type(version) is not int or not _VERSION.fullmatch(str(version)):
        raise SavedModelError(f"a model's version is an int from 0, not {version!r}")
    return version


def write_together(
    root: Path, model: Any, tensors: Mapping[str, torch.Tensor], snapshot: Collection[str] | None
) -> Path:
    """Every rank calls this, and rank 0 writes."""
    return root / on_first_rank(
        lambda: write_version(root, model, tensors, snapshot).name, SavedModelError
    )


def write_version(
    root: Path,
    model: Any,
    tensors: Mapping[str, torch.Tensor],
    snapshot: Collection[str] | None = None,
    extra: Mapping[str, bytes] | None = None,
) -> Path:
    """With `snapshot`, OneFlow's text and snapshot files are added. `extra` has no checksums."""
    if not model.HasField("version"):
        model.version = max(versions(root), default=0) + 1
    if (target := root / str(model.version)).exists():
        raise SavedModelError(f"version {model.version} exists already: {target}")
    model.checkpoint_dir = _VARIABLES
    if model.ByteSize() > MAX_MESSAGE_BYTES:
        raise SavedModelError(f"the ops take more than {MAX_MESSAGE_BYTES} bytes")
    (aside := root / f".{model.version}.{uuid.uuid4().hex}.partial").mkdir(parents=True)
    try:
        (aside / f"{BASENAME}.pb").write_bytes(model.SerializeToString(deterministic=True))
        if snapshot is not None:
            text = text_format.MessageToString(model)
            (aside / f"{BASENAME}.prototxt").write_text(text, encoding="utf-8")
            write_snapshot(aside / _VARIABLES, {name: tensors[name] for name in snapshot})
        (aside / _VARIABLES).mkdir(exist_ok=True)
        safetensors.torch.save_file(dict(tensors), aside / _VARIABLES / _TENSORS)
        # safetensors makes its file private, and a server often runs as another user.
        shutil.copymode(aside / f"{BASENAME}.pb", aside / _VARIABLES / _TENSORS)
        files = sorted(path for path in aside.rglob("*") if path.is_file())
        sums = [f"{_digest(path)}  {path.relative_to(aside).as_posix()}\n" for path in files]
        (aside / _SUMS).write_text("".join(sums), encoding="utf-8")
        for name, data in (extra or {}).items():
            (aside / name).write_bytes(data)
        for path in (*files, aside / _SUMS):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        try:
            aside.rename(target)
        except OSError as error:
            raise SavedModelError(f"cannot make {target}: {error.strerror}") from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    return target


def no_model_in(root: Path) -> SavedModelError:
    cause = "it has no directory such as 1/, which flow.saved_model.save writes"
    if (root / f"{BASENAME}.pb").exists():
        cause = f"it is one version of a model, so name {root.absolute().parent}"
    return SavedModelError(f"{root} holds no saved model: {cause}")


def version_directory(root: Path, version: int | None) -> Path:
    if not root.is_dir():
        raise SavedModelError(f"{root} is not a directory")
    if not (found := versions(root)):
        raise no_model_in(root)
    if version is not None and version not in found:
        raise SavedModelError(f"{root} has the versions {found}, not {version}")
    return root / str(found[-1] if version is None else version)


def read_model(directory: Path, basename: str = BASENAME) -> tuple[Any, Path]:
    """Return the `SavedModel` message and its directory of variables."""
    names = [f"{basename}.pb", f"{basename}.prototxt"]
    if (name := next((n for n in names if _inside(directory, n).exists()), None)) is None:
        raise SavedModelError(f"{directory} has neither {names[0]} nor {names[1]}")
    data = _small_file(directory, name)
    if not (directory / _SUMS).exists():
        raise SavedModelError(
            f"{directory} has no {_SUMS}. If OneFlow saved it, only its variables load: "
            "define its function again, and use set_checkpoint_path or flow.checkpoint.get"
        )
    # Looked up by content, since the file may have been given another name.
    if hashlib.sha256(data).hexdigest() not in _sums(directory).values():
        raise SavedModelError(f"{directory / name} is damaged: its checksum is not in {_SUMS}")
    model = as_message(
        messages.SavedModel, data if name == names[0] else data.decode(errors="replace")
    )
    if model.format_version not in FORMATS:
        raise SavedModelError(
            f"{directory} has format {model.format_version}, but braidflow reads {list(FORMATS)}"
        )
    variables = _inside(directory, model.checkpoint_dir)
    if variables.parent != directory.resolve() or not (variables / _TENSORS).exists():
        raise SavedModelError(f"{directory} has no {model.checkpoint_dir}/{_TENSORS}")
    return model, variables


def chosen(options: Mapping[str, _T], name: str | None, default: str, what: str) -> tuple[str, _T]:
    """Look up a graph or a signature by name, or the default one."""
    name = default if name is None else name
    if not isinstance(name, str) or name not in options:
        raise SavedModelError(f"there is no {what} {name!r}, only {sorted(options)}")
    return name, options[name]


def read_tensors(directory: Path, feeds: Mapping[str, Feed]) -> dict[str, torch.Tensor]:
    """Read a saved model's directory of variables, or one of OneFlow's snapshots."""
    if not directory.is_dir():
        raise SavedModelError(f"the checkpoint {directory} is not a directory")
    if not (directory / _TENSORS).exists():
        specs = {name: feed.value.spec for name, feed in feeds.items() if feed.kind == "variable"}
        found = read_snapshot(directory, {name: (s.shape, s.dtype) for name, s in specs.items()})
        return {name: found[name] for name in specs if name in found}
    directory = directory.resolve()
    path = _regular(directory, _TENSORS)
    if _digest(path) != _sums(directory.parent).get(f"{directory.name}/{_TENSORS}"):
        raise SavedModelError(f"{path} is damaged: its checksum differs from that in {_SUMS}")
    try:
        with torch_internals.real_tensors(), safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in feeds.keys() & set(file.keys())}
    except safetensors.SafetensorError as error:
        raise SavedModelError(f"cannot read {path}: {error}") from error


def _inside(directory: Path, name: str) -> Path:
    if "\0" in name or not (path := (directory / name).resolve()).is_relative_to(
        directory.resolve()
    ):
        raise SavedModelError(f"{name!r} leads out of {directory}")
    return path


def _regular(directory: Path, name: str) -> Path:
    if not (path := _inside(directory, name)).is_file():
        raise SavedModelError(f"{directory / name} is missing, or is not a regular file")
    return path


def _small_file(directory: Path, name: str) -> bytes:
    if (path := _regular(directory, name)).stat().st_size > MAX_MESSAGE_BYTES:
        raise SavedModelError(f"{path} is larger than the limit of {MAX_MESSAGE_BYTES} bytes")
    return path.read_bytes()


def _sums(directory: Path) -> dict[str, str]:
    lines = _small_file(directory, _SUMS).decode(errors="replace").splitlines()
    return {line[66:]: line[:64] for line in lines}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
