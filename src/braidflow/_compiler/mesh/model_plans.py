"""Read the `tp_plan`, `ep_plan` and `pp_plan` that say how to divide a Hugging Face model."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from braidflow._checkpoint.adapter_loading import unwrapped
from braidflow._tensor.layout.layout import Split

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
"""The names under which an attention module keeps the size of a head."""
_MIXTURE = re.compile(r"(?i:expert|mixture)|MoE|MOE|Moe|(?<![a-z])moe")
"""Is found in the name, or the class's name, of a module that has experts."""


class _Planned(NamedTuple):
    """A parameter, and the axis along which its plan splits it."""

    name: str
    length: int
    dim: int
    groups: int


def planned_splits(model: nn.Module, ranks: int) -> dict[str, Split]:
    """Return the split of each parameter that a `tp_plan` splits, by name.

    Only the weights' layouts are read. The compiler derives the communication, so what a style
    says about inputs and outputs does not matter, and any other style leaves a weight whole.
    """
    siblings: dict[str, list[_Planned]] = defaultdict(list)
    for parent, planned in _planned_parameters(model, ""):
        siblings[parent].append(planned)
    splits: dict[str, Split] = {}
    for parent, group in siblings.items():
        splits |= _in_whole_heads(model.get_submodule(parent), group, ranks)
    first: dict[int, Split] = {}  # Tied weights take the first of their splits.
    return {
        name: first.setdefault(id(parameter), splits[name])
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name in splits
    }


def expert_splits(model: nn.Module) -> dict[str, Split]:
    """Return the split of each of the experts' parameters, by name.

    They are those of an `ep_plan`, or else those that their names and shapes suggest. A wrong
    guess would cost time, but no layout changes the numbers.
    """
    planned = {
        _joined(path, name): Split(0)
        for path, module in model.named_modules(remove_duplicate=False)
        for key, style in _plan_of(module, "ep_plan").items()
        if style == "grouped_gemm"
        for name, _ in module.named_parameters(remove_duplicate=False)
        if _pattern(key).fullmatch(unwrapped(f".{name}")[1:])
    }
    return planned or dict(_named_as_experts(model))


def _named_as_experts(model: nn.Module) -> Iterator[tuple[str, Split]]:
    for path, module in model.named_modules(remove_duplicate=False):
        own = dict(module.named_parameters(recurse=False))
        has_only_experts = "experts" in f"{path.rpartition('.')[2]} {type(module).__name__}".lower()
        if has_only_experts and isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            # Each expert has weights of its own, and every rank takes a part of each.
            for name, weight in module.named_parameters(path, remove_duplicate=False):
                if weight.ndim == 2:
                    yield name, Split(int(weight.shape[1] > weight.shape[0]))
        elif not hasattr(module, "kernel_size"):
            about = f"{path} {type(module).__name__}"
            counts = {
                name: len(weight)
                for name, weight in own.items()
                if weight.ndim == 3 and len(weight) > 1 and _MIXTURE.search(f"{about} {name}")
            }
            for name, weight in own.items():
                is_bias = has_only_experts and weight.ndim == 2 and len(weight) in counts.values()
                if name in counts or is_bias:
                    yield _joined(path, name), Split(0)


def layer_names(model: nn.Module, stages: int) -> list[str]:
    """Name the layers to divide among stages: a `pp_plan`'s, or else those of the largest list."""
    lists = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, (nn.ModuleList, nn.Sequential))
    }
    for path, module in model.named_modules():
        planned = [_joined(path, name) for name in _plan_of(module, "pp_plan")]
        names = [n for each in planned if each in lists for n in _members(each, lists[each])]
        if len(names) >= stages:
            return names
    weights = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in lists.items()
        if len(_members(path, module)) >= stages
    }
    largest = max(weights, key=weights.__getitem__, default=None)
    return [] if largest is None else _members(largest, lists[largest])


def _members(path: str, layers: nn.Module) -> list[str]:
    return [_joined(path, name) for name, _ in layers.named_children()]


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _plan_of(module: nn.Module, kind: str) -> Mapping[str, object]:
    plan = getattr(module, kind, None)
    return plan if isinstance(plan, Mapping) else {}


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(re.escape(key).replace(r"\*", "[^.]+") + r"(\.weight|\.bias)?")


def _planned_parameters(module: nn.Module, path: str) -> Iterator[tuple[str, _Planned]]:
    """Yield what the outermost plans split, each with the path of the module around its layer."""
    styles = [(_pattern(key), str(style)) for key, style in _plan_of(module, "tp_plan").items()]
    has_match = False
    for name, parameter in module.named_parameters(remove_duplicate=False) if styles else ():
        plain = unwrapped(f".{name}")[1:]
        for pattern, style in styles:
            if match := pattern.fullmatch(plain):
                has_match = True
                layer = module.get_submodule(name.rpartition(".")[0])
                if (dim := _split_dim(style, layer, parameter)) is not None:
                    parent = plain.removesuffix(match[1] or "").rpartition(".")[0]
                    groups = 2 if "packed" in style and parameter.shape[dim] % 2 == 0 else 1
                    planned = _Planned(_joined(path, name), parameter.shape[dim], dim, groups)
                    yield _joined(path, parent), planned
                break
    if not has_match:  # A wrapper may pass its model's plan on, with names that are not its own.
        for name, child in module.named_children():
            yield from _planned_parameters(child, _joined(path, name))


def _split_dim(style: str, layer: nn.Module, parameter: torch.Tensor) -> int | None:
    """Columns are a layer's outputs, and rows its inputs. A bias has only columns."""
    is_table = isinstance(layer, nn.Embedding)
    if "colwise" in style and parameter.ndim:
        return 1 if is_table else max(parameter.ndim - 2, 0)
    if "rowwise" in style and parameter.ndim > 1:
        return 0 if is_table else parameter.ndim - 1
    return None


def _in_whole_heads(parent: nn.Module, group: list[_Planned], ranks: int) -> dict[str, Split]:
    """Split the layers of one module so that a rank's queries, keys and values belong together."""
    sizes = (getattr(parent, name, None) for name in _HEAD_SIZES)
    head = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    if head is None or any(each.length % (each.groups * head) for each in group):
        return {each.name: Split(each.dim, each.groups) for each in group}
    heads = {each: each.length // (each.groups * head) for each in group}
    if (units := math.gcd(*heads.values())) >= ranks:
        return {e.name: Split(e.dim, e.groups, n // units * head) for e, n in heads.items()}
    # With fewer keys than ranks, every rank has all the keys.
    return {e.name: Split(e.dim, e.groups, head) for e, n in heads.items() if n >= ranks}
