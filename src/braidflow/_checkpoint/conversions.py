"""Rename, fuse and split a file's tensors by transformers' own table, without reading them."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from typing import Any

import torch

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint.stand_ins import StandIn, formula_in
from braidflow._tensor.formulas import Formula


def converted(
    model: Any, targets: dict[str, torch.Tensor], stored: Mapping[str, Formula], path: object
) -> tuple[dict[str, Formula], list[Any]]:
    """Return the tensors as the model has them, and the table's entries that applied.

    Each name keeps the base model's prefix, or the lack of it, as in the file.
    """
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    table, base = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [entry for entry in table if isinstance(entry, library.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, library.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    result: dict[str, Formula] = {}
    pending: dict[tuple[str, str], Any] = {}
    for key in sorted(stored, key=library.dot_natural_key):
        renamed, pattern = library.rename_source_key(key, renamings, converters)
        target, _ = library.rename_source_key(renamed, [], [], base or None, targets)
        if target not in targets or pattern is None:
            is_current = target not in targets and key in targets
            result.setdefault(key if is_current else renamed, stored[key])
            continue
        if (renamed, target) not in pending:
            pending[renamed, target] = copy.deepcopy(by_pattern[pattern])
        pending[renamed, target].add_tensor(target, key, pattern, StandIn.of(stored[key]))
    # Converters look up parameters by the names that they had before any adapter wrapped them.
    bare: Any = types.SimpleNamespace(get_parameter=targets.__getitem__, config=model.config)
    for (renamed, target), converter in pending.items():
        try:
            with torch.no_grad():
                made = converter.convert(target, model=bare, config=model.config)
        except (ValueError, LookupError, RuntimeError) as error:
            raise CheckpointError(f"{path}: its tensors do not make {target}: {error}") from error
        for name, tensor in made.items():
            if renamed != target:
                name = f"{base}.{name}" if len(renamed) > len(target) else name[len(base) + 1 :]
            result[name] = formula_in(tensor[0] if isinstance(tensor, list) else tensor)
    return result, [entry for entry in table if entry.was_used()]
