"""`flow.load_pretrained`: fill a model from Hugging Face's files, each rank reading its shards."""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch

from braidflow._base import torch_internals
from braidflow._base.collector import live_instances
from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentTypeError, CheckpointError
from braidflow._base.source_lines import advise
from braidflow._checkpoint import adapter_loading
from braidflow._checkpoint.adapter_loading import unwrapped
from braidflow._checkpoint.conversions import converted
from braidflow._checkpoint.files import listed, parsing
from braidflow._checkpoint.pretrained_files import Repository
from braidflow._checkpoint.restoring import load_targets
from braidflow._checkpoint.together import gather_all, gather_alone, run_together
from braidflow._tensor.deferred import DeferredTensor, overwrite
from braidflow._tensor.formulas import Cast, Formula, blocks, evaluate, everything
from braidflow._tensor.global_tensor import GlobalTensor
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


def load_pretrained(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    variant: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    ignore_mismatched_sizes: bool = False,
    adapter_name: str | None = None,
) -> list[str]:
    """Load what `from_pretrained` reads into the model: a folder, a file or a name on the hub.

    Deferred tensors stay deferred, and read the file at their first use. If the model has global
    tensors, every rank must call. With `strict=False`, tensors that the file lacks keep their
    values, and layers that the model lacks are left out with a warning. The other options are
    those of `from_pretrained`. Returns the names of the tensors that were not loaded.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"load_pretrained takes a module, not {type(model).__name__}")
    load = _Load(model, strict, ignore_mismatched_sizes)

    def prepare() -> None:
        load.add(Repository(path, revision, subfolder), variant, adapter_name)

    is_global = any(layout_of(tensor) for tensor, _ in load.targets)
    with this_thread.using(is_deferring=False):
        run_together(gather_all if is_global else gather_alone, prepare)
    for step in load.steps:
        step()
    return load.missing


class _Load:
    """Checks files against a model, and lists the steps that then fill it."""

    def __init__(self, model: torch.nn.Module, strict: bool, skips_other_shapes: bool) -> None:
        self._model, self._base = model, adapter_loading.base_of(model)
        self._strict, self._skips_other_shapes = strict, skips_other_shapes
        self._added = adapter_loading.adapter_tensors(model)
        self._is_transformers = any(
            kind.__module__ == "transformers.modeling_utils" for kind in type(self._base).__mro__
        )
        self.targets = _targets(model, self._base)
        self.steps: list[Callable[[], object]] = []
        self.missing: list[str] = []

    def add(self, repository: Repository, variant: str | None, adapter_name: str | None) -> None:
        adapters = adapter_loading.find_adapters(self._model, repository, adapter_name)
        config = getattr(self._base, "config", None)
        if file := repository.weights_file(variant, getattr(config, "transformers_weights", None)):
            self._add_weights(repository, file)
        elif not adapters:
            raise repository.lacks_weights(variant)
        elif self._is_random():
            saved = adapter_loading.read_config(next(iter(adapters.values())))
            if name := saved.get("base_model_name_or_path"):
                source = Repository(name, saved.get("revision"))
                if not (file := source.weights_file(variant)):
                    raise source.lacks_weights(variant)
                self._add_weights(source, file)
            else:
                advise(f"{repository}: names no base model, whose weights are still random")
        for name, file in adapters.items():
            sources, missing = adapter_loading.match_adapter(
                self._model, name, repository, file, self._strict
            )
            filled = {id(tensor) for tensor, _ in sources}
            loaded = {n for tensor, names in self.targets if id(tensor) in filled for n in names}
            self.missing = [each for each in self.missing if each not in loaded] + missing
            self.steps += [functools.partial(overwrite, *source) for source in sources]

    def _is_random(self) -> bool:
        """Whether the base model is still deferred, and nothing has been loaded into it."""
        return any(
            _is_undrawn(tensor) and id(tensor) not in self._added and not self._is_new_head(names)
            for tensor, names in self.targets
        )

    def _add_weights(self, repository: Repository, file: Path) -> None:
        base, stored = self._base, repository.tensors(file)
        if self._is_transformers:
            for name in getattr(type(base.config), "extra_files", ()):
                if extra := repository.find(name):
                    stored |= repository.tensors(extra)
            named = {name: tensor for tensor, names in self.targets for name in names}
            stored, applied = converted(base, named, stored, file)
            # As after `from_pretrained`, `save_pretrained` then writes the names that were read.
            self.steps.append(functools.partial(setattr, base, "_weight_conversions", applied))
            self._add_generation_config(repository)
        used, absent, resized = set[str](), [], []
        for tensor, names in self.targets:
            keys = _keys_of(names, stored, getattr(base, "base_model_prefix", ""))
            used.update(keys.values())
            if not keys:
                absent.append((tensor, names))
            elif self._skips_other_shapes and any(
                stored[key].shape != tuple(tensor.shape) for key in keys.values()
            ):
                resized.append(names[0])
            else:
                for key in keys.values():
                    _require_fit(tensor, names[0], stored[key], f"{file}: {key}")
                self._add_tensor(tensor, keys, stored, file)
        self._check_absent(absent, file, has_any=bool(used))
        _check_leftovers(base, stored, used, file, self._strict)
        if resized:
            advise(f"{file}: has other shapes for {listed(resized)}, which keep their values")
        self.missing += resized

    def _add_generation_config(self, repository: Repository) -> None:
        """Take the folder's settings for `generate`, unless the program has changed the model's."""
        base = self._base
        if not base.can_generate() or not (file := repository.find("generation_config.json")):
            return
        kind = type(base.generation_config)
        if base.generation_config == kind.from_model_config(base.config):
            with parsing(file, "generation config"):
                saved = kind.from_pretrained(file.parent)
            self.steps.append(functools.partial(setattr, base, "generation_config", saved))

    def _add_tensor(
        self, tensor: torch.Tensor, keys: dict[str, str], stored: Mapping[str, Formula], file: Path
    ) -> None:
        """Fill a tensor. Where the file has other values for a tied name, untie that."""
        first, *others = dict.fromkeys(keys.values())
        self.steps.append(functools.partial(overwrite, tensor, stored[first]))
        for key in others:
            if _are_equal(stored[first], stored[key], tensor.dtype):
                continue
            if not self._is_transformers or self._added or _has_optimizer(tensor):
                raise CheckpointError(
                    f"{file}: {first} and {key} differ, but the model ties them: set "
                    "tie_word_embeddings=False in its config, or load a model of transformers "
                    "before it has adapters or an optimizer"
                )
            advise(f"{file}: {first} and {key} differ, so the model no longer ties them")
            names = [name for name in keys if keys[name] == key]
            self.steps.append(functools.partial(self._untie, tensor, names, stored[key]))

    def _untie(self, tensor: torch.Tensor, names: list[str], formula: Formula) -> None:
        overwrite(twin := copy.deepcopy(tensor), formula)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(self._base.get_submodule(owner), attribute, twin)
            self._base.all_tied_weights_keys.pop(name, None)

    def _check_absent(
        self, absent: list[tuple[torch.Tensor, list[str]]], file: Path, has_any: bool
    ) -> None:
        """Refuse a file that lacks more than adapters, heads and what the model calls optional."""
        if any(id(tensor) in self._added for tensor, _ in absent):
            adapter_loading.require_fresh_start(self._model, file)
        lacking = [names for tensor, names in absent if id(tensor) not in self._added]
        optional = [
            r"\.num_batches_tracked$",
            *(getattr(self._base, "_keys_to_ignore_on_load_missing", None) or ()),
        ]
        needed = [names for names in lacking if not any(_matches(n, optional) for n in names)]
        layers = [names[0] for names in needed if not self._is_new_head(names)]
        if needed and not has_any:
            raise CheckpointError(f"{file}: lacks {listed([names[0] for names in needed])}")
        if layers and self._strict:
            raise CheckpointError(
                f"{file}: lacks {listed(layers)}: build the model from the file's own config, or "
                "pass strict=False to keep their values"
            )
        if needed and self._strict:
            heads = listed([names[0] for names in needed])
            advise(f"{file}: lacks {heads}, which keep their first values: train before use")
        self.missing += [names[0] for names in lacking]

    def _is_new_head(self, names: list[str]) -> bool:
        """Whether a tensor lies outside the base model's layers, in a head or a pooler."""
        if not self._is_transformers:
            return False
        prefix = self._base.base_model_prefix
        if prefix not in dict(self._base.named_children()):
            return names[-1].startswith("pooler.")
        inside = [name for name in names if name.startswith(f"{prefix}.")]
        return all(name.startswith(f"{prefix}.pooler.") for name in inside)


def _targets(model: torch.nn.Module, base: torch.nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """Return each distinct tensor of the state dict, with all of its names.

    Under adapters, a tensor also has the names of the weight that it was, or was copied from.
    """
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in load_targets(model).items():
        if isinstance(tensor, torch.Tensor):
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
    if adapter_loading.adapter_configs(model):
        inner = {name: t for name, t in load_targets(base).items() if id(t) in found}
        originals = {unwrapped(f".{n}")[1:]: t for n, t in inner.items() if "_to_save." not in n}
        aliases: dict[int, list[str]] = {}
        for name, tensor in originals.items():
            aliases.setdefault(id(tensor), []).append(name)
        for name, tensor in inner.items():
            original = originals.get(unwrapped(f".{name}")[1:])
            found[id(tensor)][1].extend(aliases.get(id(original), ()))
    return list(found.values())


def _keys_of(names: list[str], stored: Mapping[str, Formula], prefix: str) -> dict[str, str]:
    """Return the file's key for each name that has one."""
    keys = {n: next((k for k in _spellings(n, prefix) if k in stored), None) for n in names}
    return {name: key for name, key in keys.items() if key is not None}


def _is_undrawn(tensor: torch.Tensor) -> bool:
    """Whether a tensor is deferred, and would get random values."""
    formula = tensor._own_formula() if isinstance(tensor, DeferredTensor) else None
    if isinstance(tensor, GlobalTensor) and not tensor._has_values():
        formula = tensor._formula
    return formula is not None and bool(formula.seeds)


def _has_optimizer(tensor: torch.Tensor) -> bool:
    """Whether an optimizer holds the tensor, and so would miss one that is untied from it."""
    return any(
        parameter is tensor
        for each in live_instances(torch.optim.Optimizer)
        for group in getattr(each, "param_groups", ())
        for parameter in group["params"]
    )


def _check_leftovers(
    model: torch.nn.Module,
    stored: Mapping[str, Formula],
    used: set[str],
    path: Path,
    strict: bool,
) -> None:
    """Refuse a file whose weights mean something else without the tensors that are left over."""
    modules = {
        unwrapped(f".{name}.")[1:-1]: module
        for name, module in model.named_modules(remove_duplicate=False)
    }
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


def _are_equal(first: Formula, second: Formula, dtype: torch.dtype) -> bool:
    """Compare two copies of a tied weight, a block at a time."""
    copies, cpu = [Cast(first.shape, dtype, each) for each in (first, second)], torch.device("cpu")
    with torch_internals.real_tensors():
        return all(
            torch.equal(*(evaluate(each, block, cpu).view(-1).view(torch.uint8) for each in copies))
            for block in blocks(everything(first.shape))
        )


def _require_fit(tensor: torch.Tensor, name: str, stored: Formula, where: str) -> None:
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
