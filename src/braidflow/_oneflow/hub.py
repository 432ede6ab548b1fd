"""`oneflow.hub`: PyTorch's hub, with OneFlow's cache folder and checkpoint formats."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import tempfile
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, CheckpointError
from braidflow._checkpoint import loading
from braidflow._checkpoint.files import parsing
from braidflow._tensor.layout.layout import Placement

__all__ = [
    "download_url_to_file", "get_dir", "help", "list", "load", "load_state_dict_from_url",
    "set_dir",
]  # fmt: skip

_P = ParamSpec("_P")
_R = TypeVar("_R")
_chosen_dir: str | None = None


def get_dir() -> str:
    """The folder in which repositories and checkpoints are kept."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("ONEFLOW_HOME") or os.path.join(cache, "oneflow")
    return os.path.expanduser(_chosen_dir or os.path.join(home, "hub"))


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose that folder."""
    global _chosen_dir
    _chosen_dir = os.fspath(d)


def _in_own_dir(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with torch_internals.hub_dir(get_dir()):
            return function(*args, **kwargs)

    return wrapper


help = _in_own_dir(torch.hub.help)
list = _in_own_dir(torch.hub.list)
load = _in_own_dir(torch.hub.load)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Replace `dst` once all of the file has come. PyTorch's keeps a download that breaks off."""
    path = Path(dst).expanduser()
    with (
        tempfile.TemporaryDirectory(prefix=".download-", dir=path.parent) as scratch,
        torch.hub.tqdm(disable=not progress, unit="B", unit_scale=True) as bar,
    ):

        def show(blocks: int, size: int, total: int) -> None:
            bar.total = total if total > 0 else None
            bar.update(min(blocks * size, bar.total or blocks * size) - bar.n)

        urllib.request.urlretrieve(url, arrived := Path(scratch, path.name), show)
        if hash_prefix:
            _require_hash(arrived, hash_prefix)
        arrived.replace(path)


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: str | torch.device | Placement | None = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
) -> Any:
    """Download a checkpoint unless `model_dir` has it, and load it. No code in it runs.

    It is a file that `flow.load` reads, or a zip of a checkpoint's folder. With `check_hash`, its
    name is `<name>-<start of its SHA-256>.<suffix>`.
    """
    name = file_name or os.path.basename(urllib.parse.urlparse(url).path)
    if name in ("", ".", ".."):
        raise ArgumentError(f"{url} names no file: pass file_name")
    hashed = torch.hub.HASH_REGEX.search(name)
    prefix = hashed[1] if check_hash and hashed else None
    if check_hash and not prefix:
        raise ArgumentError(f"check_hash needs a name such as model-bfd8deac.zip, not {name!r}")
    path = Path(model_dir or Path(get_dir(), "checkpoints"), name).expanduser()
    if is_new := not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        download_url_to_file(url, path, progress=progress)
    try:
        if prefix:
            _require_hash(path, prefix)
        return _load_file(path, map_location)
    except CheckpointError:
        if is_new:  # Or an error page in its place would fail every later call too.
            path.unlink(missing_ok=True)
        raise


def _require_hash(path: Path, prefix: str) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if not found.startswith(prefix):
        raise CheckpointError(f"{path}: its SHA-256 is {found}, which does not start with {prefix}")


def _load_file(path: Path, map_location: str | torch.device | Placement | None) -> object:
    with tempfile.TemporaryDirectory() as scratch:
        with parsing(path, "zip file"), path.open("rb") as file:
            source = _unzipped(path, Path(scratch)) if file.read(4) == b"PK\x03\x04" else path
        return loading.load(source, map_location=map_location)


def _unzipped(path: Path, folder: Path) -> Path:
    """Return the checkpoint in a zip, or the zip itself if it is one of PyTorch's."""
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return path
        size = sum(member.file_size for member in archive.infolist())
        if size > shutil.disk_usage(folder).free:
            raise CheckpointError(f"{path}: its {size} bytes do not fit in {folder.parent}")
        archive.extractall(folder)
    while folder.is_dir():
        # macOS adds entries of its own to the zip.
        inside = [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]
        if len(inside) != 1:
            break
        (folder,) = inside
    return folder
