"""Load every version of the models in a directory, for the server."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch

from braidflow._base.errors import SavedModelError
from braidflow._tools.serving import files
from braidflow._tools.serving.batching import Batcher
from braidflow._tools.serving.model import Model
from braidflow._tools.serving.protocol import tensor_metadata
from braidflow._tools.serving.rows import rows_are_independent


class Served(NamedTuple):
    batcher: Batcher
    tensors: dict[str, Any]
    """The inputs and outputs, as the protocol's metadata lists them."""


Repository = dict[str, dict[str, Served]]
"""By name and then by version, with the latest last."""


def load_repository(
    root: Path,
    device: torch.device,
    largest_batch: int,
    assume_independent_rows: bool,
    fused: bool = False,
) -> Repository:
    """`root` holds one model's versions, or a directory for each model."""
    if not root.is_dir():
        raise SavedModelError(f"{root} is not a directory")
    homes = [root] if files.versions(root) else sorted(filter(files.versions, root.iterdir()))
    if not homes:
        raise files.no_model_in(root)
    repository: Repository = {}
    for home in homes:
        loaded = {str(n): Model.load(home / str(n), device, fused) for n in files.versions(home)}
        name = list(loaded.values())[-1][0]
        if name in repository or not name or "/" in name or not name.isprintable():
            raise SavedModelError(f"the name {name!r} of {home} is repeated, or unfit for a URL")
        repository[name] = {}
        for version, (_, model) in loaded.items():
            batches = assume_independent_rows or rows_are_independent(model)
            batcher = Batcher(model, largest_batch if batches else 1)
            repository[name][version] = Served(batcher, _tensors(model))
    return repository


def _tensors(model: Model) -> dict[str, Any]:
    outputs = model.outputs(model.default_size)
    for other in map(model.outputs, model.some_sizes()):
        for name, port in outputs.items():
            if len(port.shape) == len(shape := other[name].shape):
                sizes = (a if a == b else -1 for a, b in zip(port.shape, shape, strict=True))
                outputs[name] = port._replace(shape=tuple(sizes))
    return {"inputs": tensor_metadata(model.inputs), "outputs": tensor_metadata(outputs)}
