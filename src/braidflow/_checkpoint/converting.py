"""Write any checkpoint as files that `torch.load` or `from_pretrained` open."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._checkpoint import folder
from braidflow._checkpoint.files import blaming, parsing, read_small, write_durably
from braidflow._checkpoint.formats import Options, opened, with_tensors
from braidflow._checkpoint.region_reader import DTYPES
from braidflow._checkpoint.shard_writer import write_file
from braidflow._checkpoint.shares import whole_share
from braidflow._checkpoint.tree import dtype_name
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor

_PYTORCH_SUFFIXES = (".pt", ".pth", ".bin")
_LONGEST_CONFIG = 1 << 28
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers has renamed the second.
_MODEL_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


def convert(source: Path, target: Path, key: str | None = None, config: Path | None = None) -> Path:
    """The target's suffix chooses the format, and any other name is a folder. Returns the file."""
    is_folder = target.suffix not in (*_PYTORCH_SUFFIXES, ".safetensors")
    file = target / "model.safetensors" if is_folder else target
    if config is not None and not is_folder:
        raise CheckpointError(f"{target}: only a folder takes a config")
    for path in [file, *([target / "config.json"] if config else [])]:
        with blaming(path):
            if path.exists():
                raise CheckpointError(f"{path}: the file exists already")
    if config is not None and config.is_dir():
        config = config / "config.json"
    settings = None if config is None else _read_config(config)
    value = opened(source, Options(defers=True)).read()
    value = value if key is None else _entry(source, value, key)
    if target.suffix in _PYTORCH_SUFFIXES:
        _write_pytorch(file, value)
        return file
    weights = _weights(source, value)
    shares = [whole_share(name, tensor) for name, tensor in weights.items()]
    if odd := [share for share in shares if share.source.dtype not in DTYPES.values()]:
        raise CheckpointError(f"{file}: safetensors has no {odd[0].source.dtype}, for {odd[0].key}")
    if config is not None and settings is not None:
        settings = _config_for(weights, settings, config)
    elif file.name == "model.safetensors" and (beside := file.with_name("config.json")).exists():
        _require_suitable_config(weights, beside)
    with folder.replacing(file) as aside, torch_internals.real_tensors():
        write_file(aside, shares)
    if settings is not None:
        write_durably(target / "config.json", f"{json.dumps(settings, indent=2)}\n".encode())
    return file


def _read_config(path: Path) -> dict[str, Any]:
    with parsing(path, "JSON object"):
        return {**json.loads(read_small(path, _LONGEST_CONFIG))}


def _config_for(weights: Mapping[str, Any], settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Give a config the dtype that holds all the weights, since `from_pretrained` casts to it."""
    dtypes = {tensor.dtype for tensor in weights.values()}
    floats = dtypes & set(_MODEL_DTYPES.values())
    if settings.get("quantization_config"):
        if dtypes - floats - {torch.int64, torch.bool}:
            return settings  # Its dtype is the one to compute in, and not that of the scales.
        raise CheckpointError(
            f"{path}: has a quantization_config, but the weights are not quantized: remove it"
        )
    if not floats:
        return settings
    name = dtype_name(functools.reduce(torch.promote_types, floats))
    keys = [key for key in _DTYPE_KEYS if key in settings] or _DTYPE_KEYS[:1]
    return _with_dtype(settings, name) | dict.fromkeys(keys, name)


def _with_dtype(value: Any, name: str, key: str | None = None) -> Any:
    if isinstance(value, dict):
        return {key: _with_dtype(each, name, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_dtype(each, name) for each in value]
    return name if key in _DTYPE_KEYS and value in _MODEL_DTYPES else value


def _require_suitable_config(weights: Mapping[str, Any], path: Path) -> None:
    """A config that is in the folder already may widen the weights, but not round them."""
    settings = _read_config(path)
    wanted = _config_for(weights, settings, path)
    for key in _DTYPE_KEYS:
        stated, real = (_MODEL_DTYPES.get(str(each.get(key))) for each in (settings, wanted))
        if stated and real and torch.promote_types(stated, real) != stated:
            raise CheckpointError(
                f"{path}: from_pretrained would round the {wanted[key]} weights to its {key}, "
                f"{settings[key]}: move it out of the folder, and pass it as --config"
            )


def _entry(source: Path, value: Any, key: str) -> Any:
    for part in key.split("/"):
        entries = {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else {}
        if part not in entries:
            raise CheckpointError(f"{source}: has no {part!r}; the keys are {list(entries)[:10]}")
        value = entries[part]
    return value


def _weights(source: Path, value: Any) -> Mapping[str, Any]:
    found = dict(_state_dicts(value, ""))
    # A module's state dict has version numbers, which tell it from other dicts of tensors.
    modules = {name: each for name, each in found.items() if hasattr(each, "_metadata")} or found
    if len(modules) != 1:
        choices = f": choose one of {list(modules)[:10]} with --key" if modules else ""
        raise CheckpointError(f"{source}: holds {len(modules)} dicts of tensors{choices}")
    return next(iter(modules.values()))


def _state_dicts(value: Any, name: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if not isinstance(value, Mapping) or not value:
        return
    if all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in value.items()):
        yield name, value
    for key, each in value.items():
        yield from _state_dicts(each, f"{name}/{key}" if name else str(key))


def _write_pytorch(file: Path, value: Any) -> None:
    @functools.cache
    def plain(tensor: Any) -> torch.Tensor:
        with torch_internals.real_tensors():
            return tensor._values() if isinstance(tensor, DeferredTensor) else tensor.detach()

    value = torch_internals.tree_map(_without_numpy, with_tensors(value, plain))
    with folder.replacing(file) as aside:
        with aside.open("wb") as stream:
            torch.save(value, stream)
        if refused := torch.serialization.get_unsafe_globals_in_checkpoint(aside):
            raise CheckpointError(
                f"{file}: torch.load would refuse {refused[0]}; choose a part with --key"
            )


def _without_numpy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.from_numpy(leaf)
    return leaf.tolist() if isinstance(leaf, (np.ndarray, np.generic)) else leaf
