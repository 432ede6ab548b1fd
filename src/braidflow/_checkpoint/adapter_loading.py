"""Match the files of PEFT's adapters to a model, and tell its adapters from its base weights."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from braidflow._base.errors import ArgumentError, CheckpointError
from braidflow._checkpoint.files import listed, parsing
from braidflow._checkpoint.pretrained_files import Repository
from braidflow._checkpoint.stand_ins import StandIn, call_with
from braidflow._tensor.formulas import Formula

_CONFIG = "adapter_config.json"
_FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
"""Settings that change what an adapter's weights mean, and not their shapes."""
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)"
)


def unwrapped(name: str) -> str:
    """Return the name that a tensor had before its model got adapters."""
    return _WRAPPERS.sub("", name)


def adapter_configs(model: torch.nn.Module) -> Mapping[str, Any]:
    return getattr(model, "peft_config", None) or {}


def base_of(model: Any) -> Any:
    """Return the model that PEFT has wrapped, or else the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def adapter_tensors(model: torch.nn.Module) -> set[int]:
    """Return the ids of the tensors that adapters have added, other than copies of modules."""
    if not adapter_configs(model):
        return set()
    from peft.tuners.tuners_utils import BaseTunerLayer

    base = base_of(model)
    added = _ids(model) - _ids(base)
    for layer in base.modules():
        if isinstance(layer, BaseTunerLayer):
            added |= _ids(layer) - _ids(layer.get_base_layer())
    return added


def _ids(module: Any) -> set[int]:
    return {*map(id, module.parameters()), *map(id, module.buffers())}


def require_fresh_start(model: torch.nn.Module, path: object) -> None:
    """Refuse new base weights under an adapter whose first values came from the old ones."""
    for name, config in adapter_configs(model).items():
        settings = vars(config)
        is_free = {
            "LORA": settings.get("init_lora_weights") in (True, False, "gaussian", "orthogonal")
            and not (settings.get("use_dora") or settings.get("trainable_token_indices")),
            "PROMPT_TUNING": settings.get("prompt_tuning_init") == "RANDOM",
            "PREFIX_TUNING": True,
            "P_TUNING": True,
            "IA3": True,
        }
        if not is_free.get(config.peft_type.value):
            raise CheckpointError(
                f"{path}: the adapter {name!r} may have started from the weights that this would "
                "replace: call load_pretrained before get_peft_model"
            )


def find_adapters(
    model: torch.nn.Module, repository: Repository, chosen: str | None
) -> dict[str, Path]:
    """Return the config file for each of the model's adapters that the repository has."""
    names, top = list(adapter_configs(model)), repository.find(_CONFIG)
    if chosen is not None and chosen not in names:
        raise ArgumentError(f"the model has no adapter {chosen!r}, only {names}")
    if top and not names:
        raise CheckpointError(
            f"{repository}: holds an adapter, and the model has none: first add it, with "
            "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(path))"
        )
    names = [chosen] if chosen else names
    found = {name: file for name in names if (file := repository.find(f"{name}/{_CONFIG}"))}
    rest = [name for name in names if name not in found]
    if top and len(rest) > 1 and "default" not in rest:
        raise CheckpointError(f"{repository}: choose one of {rest} with adapter_name")
    if top and rest:
        found["default" if "default" in rest else rest[0]] = top
    if chosen and not found:
        raise CheckpointError(f"{repository}: has no {_CONFIG}, for the adapter {chosen!r}")
    return found


def read_config(path: Path) -> dict[str, Any]:
    with parsing(path, "JSON object"):
        return {**json.loads(path.read_bytes())}


def match_adapter(
    model: torch.nn.Module, name: str, repository: Repository, config: Path, strict: bool
) -> tuple[list[tuple[torch.Tensor, Formula]], list[str]]:
    """Pair the model's tensors with an adapter's, as PEFT does. Also return the missing names."""
    import peft

    own, saved = adapter_configs(model)[name], read_config(config)
    for key in _SCALING:
        if key in saved and (saved[key] or None) != (getattr(own, key, None) or None):
            raise CheckpointError(
                f"{config}: has {key}={saved[key]}, and the model's adapter {name!r} has "
                f"{getattr(own, key, None)}: build it with peft.PeftConfig.from_pretrained(path)"
            )
    folder = "" if config == repository.find(_CONFIG) else f"{name}/"
    if not (file := next(filter(None, (repository.find(folder + n) for n in _FILE_NAMES)), None)):
        raise CheckpointError(f"{config.parent}: has neither {' nor '.join(_FILE_NAMES)}")
    stored = {key: StandIn.of(formula) for key, formula in repository.tensors(file).items()}
    tensors = [*model.parameters(), *model.buffers()]
    stand_ins = {id(t): StandIn.of(Formula(tuple(t.shape), t.dtype)) for t in tensors}

    def is_filled(stand_in: Any) -> bool:
        return type(stand_in.formula) is not Formula

    def fill() -> tuple[list[str], list[str]]:
        report: Any = peft.set_peft_model_state_dict(model, stored, name)
        if own.is_prompt_learning:  # Its one tensor is required, and has no name in the model.
            return [], []
        wanted = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
        absent = [k for k, v in wanted.items() if isinstance(v, StandIn) and not is_filled(v)]
        return absent, report.unexpected_keys

    try:
        missing, unused = call_with(model, stand_ins, fill)
    except (ValueError, LookupError, RuntimeError) as error:
        raise CheckpointError(f"{file}: does not fit the adapter {name!r}: {error!r}") from error
    if unused:
        raise CheckpointError(
            f"{file}: the model has no place for {listed(unused)}: build its adapter with "
            "peft.PeftConfig.from_pretrained(path)"
        )
    if missing and strict:
        raise CheckpointError(f"{file}: lacks {listed(missing)}")
    return [(t, stand_ins[id(t)].formula) for t in tensors if is_filled(stand_ins[id(t)])], missing
