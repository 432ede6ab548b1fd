"""`braidflow checkpoint`: show and verify any checkpoint, or convert it for other libraries."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._checkpoint import files
from braidflow._checkpoint.files import entry_name, os_errors, parsing, read_small, write_durably
from braidflow._checkpoint.loading import OpenCheckpoint, ReadOptions, open_checkpoint
from braidflow._checkpoint.restoring import with_tensors
from braidflow._checkpoint.tensor_files import DTYPES, SavedTensor, whole_share, write_file
from braidflow._checkpoint.tree import Flattened
from braidflow._tensor.deferred import DeferredTensor
from braidflow._tensor.formulas import everything
from braidflow._tensor.layout.calls import dtype_name

app = typer.Typer(rich_markup_mode=None, help="Show, verify and convert checkpoints.")
_SourcePath = Annotated[
    Path, typer.Argument(metavar="PATH", help="From braidflow, OneFlow, PyTorch or Hugging Face.")
]
_NamedTensors = Sequence[tuple[str, torch.Tensor | SavedTensor]]
_Weights = Mapping[str, torch.Tensor]

_PYTORCH_SUFFIXES = (".pt", ".pth", ".bin")
_ADAPTED = re.compile(r"^base_model\.|(^|\.)(base_layer|modules_to_save|lora_(embedding_)?[AB])\.")
_LONGEST_CONFIG = 1 << 28
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers has renamed the second.
_MODEL_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


@app.command()
def show(path: _SourcePath) -> None:
    """List the tensors, with their dtypes and shapes."""
    with _reporting():
        found = open_checkpoint(path, ReadOptions(defers=True))
        tensors = _tensors(found)
    print(f"{path}: {_summary(found, tensors)}")
    width = max((len(name) for name, _ in tensors), default=0)
    for name, tensor in tensors:
        name = name if name.isprintable() else ascii(name)
        print(f"{name:<{width}}  {dtype_name(tensor.dtype):<9} {list(tensor.shape)}")


@app.command()
def verify(path: _SourcePath) -> None:
    """Check that nothing is missing, cut short or altered."""
    with _reporting():
        found = open_checkpoint(path, ReadOptions(defers=True))
        tensors = _tensors(found)
        for tensor in found.own.tensors if found.own else ():
            tensor.check(everything(tensor.shape))
    verdict = "all checksums match" if found.own else "readable, though the values are not checked"
    print(f"{path}: {_summary(found, tensors)}: {verdict}")


@app.command()
def convert(
    path: _SourcePath,
    target: Annotated[
        Path,
        typer.Argument(
            metavar="TARGET",
            help="A .pt, .pth, .bin or .safetensors file, or a folder for from_pretrained.",
        ),
    ],
    key: Annotated[
        str | None, typer.Option(metavar="A/B", help="Convert only this entry of nested dicts.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A config.json to copy, with the weights' own dtype."),
    ] = None,
) -> None:
    """Write whole tensors that torch.load or from_pretrained opens."""
    with _reporting():
        print(f"wrote {convert_checkpoint(path, target, key, config)}")


def _tensors(found: OpenCheckpoint) -> _NamedTensors:
    if found.own is not None:
        return [(tensor.name, tensor) for tensor in found.own.tensors]
    flat = Flattened(found.read())
    return list(zip(flat.names, flat.tensors, strict=True))


def _summary(found: OpenCheckpoint, tensors: _NamedTensors) -> str:
    size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for _, tensor in tensors)
    return f"{found.format}, {len(tensors)} tensors, {size:,} bytes"


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        print(f"braidflow: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def convert_checkpoint(
    source: Path, target: Path, key: str | None = None, config: Path | None = None
) -> Path:
    """Convert to the format that the target's suffix names, and return the file written.

    A target with any other suffix is a folder for `from_pretrained`.
    """
    is_folder = target.suffix not in (*_PYTORCH_SUFFIXES, ".safetensors")
    file = target / "model.safetensors" if is_folder else target
    if config is not None and not is_folder:
        raise CheckpointError(f"{target}: only a folder takes a config")
    for path in [file, *([target / "config.json"] if config else [])]:
        with os_errors(path):
            if path.exists():
                raise CheckpointError(f"{path}: the file exists already")
    if config is not None and config.is_dir():
        config = config / "config.json"
    settings = None if config is None else _read_config(config)
    value = open_checkpoint(source, ReadOptions(defers=True)).read()
    value = value if key is None else _entry(source, value, key)
    if target.suffix in _PYTORCH_SUFFIXES:
        _write_pytorch(file, value)
        return file
    weights = _weights(source, value)
    if file.name == "model.safetensors":
        _require_no_adapters(source, weights)
    shares = [whole_share(name, tensor) for name, tensor in weights.items()]
    if odd := [share for share in shares if share.source.dtype not in DTYPES.values()]:
        raise CheckpointError(f"{file}: safetensors has no {odd[0].source.dtype}, for {odd[0].key}")
    if config is not None and settings is not None:
        settings = _config_for(weights, settings, config)
    elif file.name == "model.safetensors" and (beside := file.with_name("config.json")).exists():
        _require_suitable_config(weights, beside)
    with files.replacing(file) as temporary, torch_internals.real_tensors():
        write_file(temporary, shares)
    if settings is not None:
        write_durably(target / "config.json", f"{json.dumps(settings, indent=2)}\n".encode())
    return file


def _require_no_adapters(source: Path, weights: _Weights) -> None:
    """Refuse PEFT's names, of which `from_pretrained` would find none, and so draw new weights."""
    if names := [name for name in weights if _ADAPTED.search(name)]:
        raise CheckpointError(
            f"{source}: {names[0]} belongs to a model with adapters, which from_pretrained cannot "
            "read from model.safetensors. Load it with flow.load(path, into=...), and call "
            "model.save_pretrained(folder) on every rank"
        )


def _read_config(path: Path) -> dict[str, object]:
    with parsing(path, "JSON object"):
        return {**json.loads(read_small(path, _LONGEST_CONFIG))}


def _config_for(weights: _Weights, settings: dict[str, object], path: Path) -> dict[str, object]:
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


def _with_dtype(value: object, name: str, key: str | None = None) -> Any:
    if isinstance(value, dict):
        return {key: _with_dtype(each, name, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_dtype(each, name) for each in value]
    return name if key in _DTYPE_KEYS and value in _MODEL_DTYPES else value


def _require_suitable_config(weights: _Weights, path: Path) -> None:
    """Refuse a config in the target folder whose dtype would round the weights."""
    settings = _read_config(path)
    wanted = _config_for(weights, settings, path)
    for key in _DTYPE_KEYS:
        stated, real = (_MODEL_DTYPES.get(str(each.get(key))) for each in (settings, wanted))
        if stated and real and torch.promote_types(stated, real) != stated:
            raise CheckpointError(
                f"{path}: from_pretrained would round the {wanted[key]} weights to its {key}, "
                f"{settings[key]}: move it out of the folder, and pass it as --config"
            )


def _entry(source: Path, value: object, key: str) -> object:
    for part in key.split("/"):
        entries = {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else {}
        if part not in entries:
            raise CheckpointError(f"{source}: has no {part!r}; the keys are {list(entries)[:10]}")
        value = entries[part]
    return value


def _weights(source: Path, value: object) -> _Weights:
    """Return the one state dict in a saved object. A module's wins over other dicts of tensors."""
    found = dict(_state_dicts(value, ""))
    modules = {k: v for k, v in found.items() if torch_internals.is_module_state_dict(v)} or found
    if len(modules) != 1:
        choices = f": choose one of {list(modules)[:10]} with --key" if modules else ""
        raise CheckpointError(f"{source}: holds {len(modules)} dicts of tensors{choices}")
    return next(iter(modules.values()))


def _state_dicts(value: object, name: str) -> Iterator[tuple[str, _Weights]]:
    if not isinstance(value, Mapping) or not value:
        return
    if all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in value.items()):
        yield name, value
    for key, each in value.items():
        yield from _state_dicts(each, entry_name(name, key))


def _write_pytorch(file: Path, value: object) -> None:
    @functools.cache
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        with torch_internals.real_tensors():
            return tensor._values() if isinstance(tensor, DeferredTensor) else tensor.detach()

    value = torch_internals.tree_map(_without_numpy, with_tensors(value, plain))
    with files.replacing(file) as temporary:
        with temporary.open("wb") as stream:
            torch.save(value, stream)
        if refused := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
            raise CheckpointError(
                f"{file}: torch.load would refuse {refused[0]}; choose a part with --key"
            )


def _without_numpy(leaf: object) -> object:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.from_numpy(leaf)
    return leaf.tolist() if isinstance(leaf, (np.ndarray, np.generic)) else leaf
