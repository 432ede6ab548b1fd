"""Lay a model out by patterns over its parameters' names."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from braidflow._base.errors import LayoutError
from braidflow._compiler.mesh.mesh import TENSOR, Mesh
from braidflow._compiler.mesh.presets import PRESETS
from braidflow._tensor.conversion.moving import move_in_place
from braidflow._tensor.layout.layout import Layout, P, Sbp, Split, checked_layout, split

Model = TypeVar("Model", bound=torch.nn.Module)


def split_in_units(dim: int, unit: int, groups: int = 1) -> Sbp:
    """Split `dim` in whole units, such as attention heads, and each of its `groups` alike.

    A fused query, key and value weight has three groups.
    """
    if not all(isinstance(number, int) and number > 0 for number in (unit, groups)):
        raise LayoutError(f"unit and groups must be positive ints, not {unit!r} and {groups!r}")
    return Split(split(dim).dim, groups, unit)


def lay_out(
    model: Model, mesh: Mesh, patterns: str | Mapping[str, Sbp | Mapping[str, Sbp]] | None = None
) -> Model:
    """Make a model's parameters and buffers global on the mesh, in place, and return it.

    `patterns` is a preset's name, or maps names with wildcards to an SBP along the `tensor` axis,
    or to `{axis: sbp}`. The first match counts, and everything else is broadcast.
    """
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    rules = _preset(patterns, model, named) if isinstance(patterns, str) else patterns or {}
    for pattern in rules:
        if not _matches(pattern, named):
            examples = ", ".join(name for name, _ in named[:4])
            raise LayoutError(
                f"the pattern {pattern!r} matches nothing; names look like {examples}"
            )
    chosen: dict[int, tuple[str, Layout]] = {}
    for name, tensor in named:
        if (rule := next((r for p, r in rules.items() if fnmatchcase(name, p)), None)) is not None:
            layout = _layout(name, tensor, mesh, rule)
            first, earlier = chosen.setdefault(id(tensor), (name, layout))
            if earlier is not layout:
                raise LayoutError(f"{first} and {name} are tied, but get {earlier} and {layout}")
    replicated = checked_layout(mesh.placement, mesh.sbp())
    for key, tensor in {id(tensor): tensor for _, tensor in named}.items():
        move_in_place(tensor, chosen[key][1] if key in chosen else replicated, is_by_graph=False)
    return model


def _preset(name: str, model: Any, named: list[Any]) -> dict[str, Sbp]:
    if name not in PRESETS:
        raise LayoutError(f"the presets are {list(PRESETS)}, not {name!r}")
    if not hasattr(getattr(model, "config", None), "num_attention_heads"):
        raise LayoutError(f"the preset {name!r} is for a Hugging Face model, with its `config`")
    rules = PRESETS[name](model.config)
    if not _matches(attention := next(iter(rules)), named):
        raise LayoutError(f"the preset {name!r} does not suit this model, which has no {attention}")
    return {pattern: sbp for pattern, sbp in rules.items() if _matches(pattern, named)}


def _matches(pattern: str, named: list[Any]) -> bool:
    return any(fnmatchcase(name, pattern) for name, _ in named)


def _layout(name: str, tensor: torch.Tensor, mesh: Mesh, rule: Any) -> Layout:
    sbp, shape = mesh.sbp(**(rule if isinstance(rule, Mapping) else {TENSOR: rule})), tensor.shape
    try:
        layout = checked_layout(mesh.placement, sbp, tuple(shape))
    except LayoutError as error:
        raise LayoutError(f"{name}: {error}") from None
    for each in layout.sbp:
        if each == P:
            raise LayoutError(f"{name} cannot be a partial sum; make it broadcast or split")
        if isinstance(each, Split) and shape[each.dim] % (each.outer * each.inner):
            raise LayoutError(
                f"axis {each.dim} of {name}, of shape {tuple(shape)}, is not {each.outer} "
                f"group(s) of whole units of {each.inner}"
            )
    return layout
