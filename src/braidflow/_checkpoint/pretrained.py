"""`flow.load_pretrained`: fill a model from Hugging Face's safetensors files, shard by shard."""

from __future__ import annotations

import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentTypeError, CheckpointError, NoCheckpointError
from braidflow._base.source_lines import advise
from braidflow._checkpoint.files import listed
from braidflow._checkpoint.restoring import load_targets
from braidflow._checkpoint.tensor_files import StoredTensor, TensorFile
from braidflow._tensor.comm import groups
from braidflow._tensor.deferred import overwrite
from braidflow._tensor.formulas import Cast, evaluate, everything
from braidflow._tensor.wrapper import layout_of

# Names in older files, which transformers also translates.
_OLD_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
# Buffers that older files keep, and that models now compute or do without.
_OLD_BUFFERS = (
    r"(^|\.)(attn|attention|crossattention)\.(bias|masked_bias|causal_mask)$",
    r"(^|\.)(position_ids|inv_freq|num_batches_tracked)$",
)
_SPARE_PARTS = ("pooler", "encoder", "decoder")  # Of a base model, which some heads do without.
_COMPARED_AT_ONCE = 1 << 20
FILE_NAMES = ("model.safetensors", "model.safetensors.index.json")
_OTHER_FORMATS_HINT = (
    "flow.load(path, into=model) reads a checkpoint, or a file such as pytorch_model.bin"
)


def load_pretrained(
    model: torch.nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> list[str]:
    """Load a safetensors file, or a folder that `save_pretrained` wrote, into the model.

    Deferred tensors stay deferred, and read the file at their first use. If the model has global
    tensors, every rank must call. With `strict=False`, tensors that the file lacks keep their
    values, and layers that the model lacks are left out with a warning. Returns the names of
    the tensors that the file lacks.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"load_pretrained takes a module, not {type(model).__name__}")
    targets, problem = _targets(model), None
    try:
        sources, missing = _match(model, targets, Path(path), strict)
    except CheckpointError as error:
        problem = str(error)
    if any(layout_of(tensor) for tensor, _ in targets):
        problems = groups.gather_values(problem)
        if problem is None:
            problem = next(
                (f"on rank {rank}, {text}" for rank, text in problems.items() if text), None
            )
    if problem is not None:
        raise CheckpointError(problem)
    for tensor, stored in sources:
        overwrite(tensor, stored)
    return missing


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """Open the tensors of a safetensors file, an index of such files, or a folder with either."""
    if not path.exists():
        raise NoCheckpointError(
            f"{path}: no such file or folder; for a model on the Hugging Face hub, pass the "
            "folder that huggingface_hub.snapshot_download(name) returns"
        )
    if path.is_dir():
        found = [path / name for name in FILE_NAMES if (path / name).is_file()]
        if not found:
            raise CheckpointError(
                f"{path}: the folder has neither {' nor '.join(FILE_NAMES)}; {_OTHER_FORMATS_HINT}"
            )
        path = found[0]
    if path.suffix != ".json":
        if path.suffix != ".safetensors" and path.is_file() and zipfile.is_zipfile(path):
            raise CheckpointError(f"{path}: not a valid safetensors file; {_OTHER_FORMATS_HINT}")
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


def _targets(model: torch.nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """Return each distinct tensor of the state dict, with all of its names."""
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in load_targets(model).items():
        if isinstance(tensor, torch.Tensor):
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


def _match(
    model: torch.nn.Module, targets: list[tuple[torch.Tensor, list[str]]], path: Path, strict: bool
) -> tuple[list[tuple[torch.Tensor, StoredTensor]], list[str]]:
    """Pair the model's tensors with stored ones. Also return the names that the file lacks."""
    stored, prefix = stored_tensors(path), getattr(model, "base_model_prefix", "")
    sources, missing, used = [], [], set[str]()
    for tensor, names in targets:
        found = (next((k for k in _spellings(name, prefix) if k in stored), None) for name in names)
        copies = [stored[key] for key in dict.fromkeys(found) if key is not None]
        for copy in copies:
            _require_fit(tensor, names[0], copy)
        for copy in copies[1:]:
            _require_equal(copies[0], copy, tensor.dtype)
        used.update(copy.key for copy in copies)
        if copies:
            sources.append((tensor, copies[0]))
        else:
            missing.append(names[0])
    optional = [
        r"\.num_batches_tracked$",
        *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ()),
    ]
    needed = [name for name in missing if not _matches(name, optional)]
    if needed and (strict or not sources):
        raise CheckpointError(f"{path}: lacks {listed(needed)}")
    _check_leftovers(model, stored, used, path, strict)
    return sources, missing


def _check_leftovers(
    model: torch.nn.Module,
    stored: Mapping[str, StoredTensor],
    used: set[str],
    path: Path,
    strict: bool,
) -> None:
    """Refuse a file whose weights mean something else without the tensors that are left over."""
    modules = dict(model.named_modules(remove_duplicate=False))
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    ignored = [*_OLD_BUFFERS, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    base = getattr(model, "base_model_prefix", "")
    file_has_base = any(key.startswith(f"{base}.") for key in stored)
    root = f"{base}." if base and base in modules else ""
    has_float8 = any("float8" in str(stored[key].dtype) for key in used)
    scales, layers, heads = [], [], []
    for key in sorted(stored.keys() - used):
        in_base = key.startswith(f"{base}.") or not file_has_base
        name = root + key.removeprefix(f"{base}.") if in_base else key
        is_bias = key.removesuffix("bias") + "weight" in used  # Old masks have that name too.
        if not is_bias and (name in buffers or _matches(key, ignored) or _matches(name, ignored)):
            continue
        stems = {key[: mark.start()] for mark in re.finditer("[._]", key)}
        if stems & used or (has_float8 and "scale" in key):
            scales.append(key)
        elif _is_head(name, modules, in_base, lacks_prefix=not (root or file_has_base)):
            heads.append(key)
        else:
            layers.append(key)
    if scales:
        raise CheckpointError(
            f"{path}: its weights are wrong without {listed(scales)}, for which the model has no "
            "place. If the file is quantized, dequantize it and save it again"
        )
    if layers and strict:
        raise CheckpointError(
            f"{path}: the model has no place for {listed(layers)}: build it from the file's own "
            "config, or pass strict=False to leave these out"
        )
    if layers or heads:
        advise(f"{path}: left out {listed(layers + heads)}, for which the model has no place")


def _is_head(
    name: str, modules: Mapping[str, torch.nn.Module], in_base: bool, lacks_prefix: bool
) -> bool:
    """Whether an unused tensor belongs to a head that the model lacks, and not to its layers.

    `lacks_prefix` says that no prefix tells the base model from its heads.
    """
    parts = name.split(".")
    depth = max(depth for depth in range(len(parts)) if ".".join(parts[:depth]) in modules)
    owner, part = modules[".".join(parts[:depth])], parts[depth]
    if depth == len(parts) - 1 and list(owner.parameters(recurse=False)):
        return False
    siblings = {re.sub(r"\d+", "0", child) for child, _ in owner.named_children()}
    if part.isdigit() or re.sub(r"\d+", "0", part) in siblings:
        return False
    return depth <= 1 and (not in_base or part in _SPARE_PARTS or (lacks_prefix and not depth))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """Yield the keys that a tensor may have in a file, with or without the base model's prefix."""
    for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}") if prefix else (name,):
        yield key
        yield from (
            key.removesuffix(new) + old for new, old in _OLD_ENDINGS.items() if key.endswith(new)
        )


def _require_equal(first: StoredTensor, second: StoredTensor, dtype: torch.dtype) -> None:
    """Compare two copies of a tied weight, a few rows at a time."""
    shape, cpu = first.shape, torch.device("cpu")
    rows = max(1, _COMPARED_AT_ONCE // max(1, math.prod(shape[1:])))
    for start in range(0, shape[0] if shape else 1, rows):
        region = (((start, min(start + rows, shape[0])),), *everything(shape[1:])) if shape else ()
        with torch_internals.real_tensors():
            a, b = (evaluate(Cast(shape, dtype, each), region, cpu) for each in (first, second))
            if not torch.equal(a.view(-1).view(torch.uint8), b.view(-1).view(torch.uint8)):
                raise CheckpointError(
                    f"{first.file.path}: {first.key} and {second.key} differ, but the model ties "
                    "them: build it untied, as with tie_word_embeddings=False"
                )


def _require_fit(tensor: torch.Tensor, name: str, stored: StoredTensor) -> None:
    where = f"{stored.file.path}: {stored.key}"
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise CheckpointError(
            f"{where} has nowhere to go, since {name} has no memory: build under deferred()"
        )
    if stored.shape != tuple(tensor.shape):
        raise CheckpointError(
            f"{where} has shape {stored.shape}, but the model's {name} has {tuple(tensor.shape)}"
        )
    if (
        isinstance(tensor, torch.nn.Parameter)
        and stored.dtype.is_floating_point != tensor.dtype.is_floating_point
    ):
        raise CheckpointError(
            f"{where} is {stored.dtype}, but the model's {name} is {tensor.dtype}"
        )
    if (layout := layout_of(tensor)) is not None and layout.partial_axes:
        raise CheckpointError(
            f"{where} cannot fill {name}, a partial sum: make it broadcast or split"
        )
