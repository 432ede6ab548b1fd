"""Fill a model from pretrained weights, each rank reading its own shards."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from braidflow.checkpoint.pretrained_files import stored_tensors
from braidflow.checkpoint.region_reader import Stored
from braidflow.comm import groups
from braidflow.errors import ArgumentTypeError, CheckpointError
from braidflow.tensor.deferred.overwriting import overwrite
from braidflow.tensor.wrapper import layout_of

# Names in older files, which transformers also translates.
_OLD_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def load_pretrained(
    model: torch.nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> list[str]:
    """Load a safetensors file, or a folder that `save_pretrained` wrote, into the model.

    Deferred tensors stay deferred, and read the file at their first use. If the model has global
    tensors, every rank must call. With `strict=False`, tensors that the file lacks keep their
    values. Returns the names of those.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"load_pretrained takes a module, not {type(model).__name__}")
    targets, problem = _targets(model), None
    try:
        sources, missing = _matched(model, targets, Path(path), strict)
    except CheckpointError as error:
        problem = str(error)
    if any(layout_of(tensor) for tensor, _ in targets):
        told = groups.gather_values(problem)
        if problem is None:
            problem = next((f"on rank {rank}, {text}" for rank, text in told.items() if text), None)
    if problem is not None:
        raise CheckpointError(problem)
    for tensor, stored in sources:
        overwrite(tensor, stored)
    return missing


def _targets(model: torch.nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """Each distinct tensor of the state dict, with all of its names."""
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


def _matched(
    model: torch.nn.Module, targets: list[tuple[torch.Tensor, list[str]]], path: Path, strict: bool
) -> tuple[list[tuple[torch.Tensor, Stored]], list[str]]:
    stored, prefix = stored_tensors(path), getattr(model, "base_model_prefix", "")
    sources, missing = [], []
    for tensor, names in targets:
        keys = (key for name in names for key in _spellings(name, prefix) if key in stored)
        if (key := next(keys, None)) is None:
            missing.append(names[0])
        else:
            _require_fit(tensor, names[0], stored[key])
            sources.append((tensor, stored[key]))
    optional = [
        r"\.num_batches_tracked$",
        *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ()),
    ]
    needed = [name for name in missing if not any(re.search(each, name) for each in optional)]
    if needed and (strict or not sources):
        more = f" and {len(needed) - 5} more" if len(needed) > 5 else ""
        raise CheckpointError(f"{path}: lacks {', '.join(needed[:5])}{more}")
    return sources, missing


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """A model with a head can load the file of its base model, and the reverse."""
    for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}") if prefix else (name,):
        yield key
        yield from (
            key.removesuffix(new) + old for new, old in _OLD_ENDINGS.items() if key.endswith(new)
        )


def _require_fit(tensor: Any, name: str, stored: Stored) -> None:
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
