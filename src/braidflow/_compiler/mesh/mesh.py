"""A mesh is a placement whose axes have names. Models and their stages are laid out on it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from braidflow._base import rank_variables
from braidflow._base.errors import ArgumentError, GraphSetupError, LayoutError
from braidflow._base.missing_names import FixedAttributes
from braidflow._base.source_lines import advise
from braidflow._checkpoint.adapter_loading import unwrapped
from braidflow._compiler.graph.blocks import ModuleBlock
from braidflow._compiler.graph.config import GraphModule
from braidflow._compiler.graph.context_axes import CONTEXT_AXES
from braidflow._compiler.graph.default_stages import DEFAULT_STAGES, DefaultStage
from braidflow._compiler.mesh.adapters import adapters_in
from braidflow._compiler.mesh.batches import Batches
from braidflow._compiler.mesh.contents import global_batch
from braidflow._compiler.mesh.model_plans import expert_splits, layer_names, planned_splits
from braidflow._tensor.comm import world
from braidflow._tensor.deferred import deferred
from braidflow._tensor.layout.layout import (
    B,
    Layout,
    P,
    Placement,
    Sbp,
    Split,
    checked_layout,
    split,
)
from braidflow._tensor.layout.regions import balanced
from braidflow._tensor.moving import move_in_place

DATA, EXPERT, TENSOR, PIPELINE = "data", "expert", "tensor", "pipeline"
CONTEXT = "context"
Model = TypeVar("Model", bound=torch.nn.Module)
MOST_RANKS = 1 << 16
_Rule = Sbp | Mapping[str, Sbp]
_NamedTensors = Sequence[tuple[str, torch.Tensor]]


class Mesh(FixedAttributes):
    """`Mesh("cpu", pipeline=2, data=-1, tensor=2)`. Neighbouring ranks differ in the last axis.

    One size may be -1, for what the others leave. `ranks` defaults to all of them.
    """

    def __init__(self, type: str, ranks: Sequence[int] | None = None, **sizes: int) -> None:
        members = list(range(world.get_world_size()) if ranks is None else ranks)
        valid = all(isinstance(n, int) and (n > 0 or n == -1) for n in sizes.values())
        if not sizes or not valid or list(sizes.values()).count(-1) > 1:
            raise LayoutError(f"a mesh needs named, positive sizes, and at most one -1: {sizes}")
        known = math.prod(size for size in sizes.values() if size > 0)
        self._sizes = {name: n if n > 0 else len(members) // known for name, n in sizes.items()}
        if math.prod(self._sizes.values()) != len(members):
            needs = f"a multiple of {known}" if -1 in sizes.values() else known
            raise LayoutError(
                f"the mesh {sizes} needs {needs} ranks, and has {len(members)}: change its sizes, "
                f"or start with `braidflow run --ranks {known}`"
            )
        self._placement = Placement(type, np.reshape(members, list(self._sizes.values())))

    @property
    def placement(self) -> Placement:
        """The placement of all the mesh's ranks, with one dimension for each axis."""
        return self._placement

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(self._sizes)

    def sbp(self, **by_axis: Sbp) -> tuple[Sbp, ...]:
        """Return the SBP that is broadcast along every axis but those given."""
        if unknown := by_axis.keys() - self._sizes.keys():
            axis = min(unknown)
            example = f"{repr(self).removesuffix(')')}, {axis}=1)"
            raise LayoutError(f"{self} has no axis {axis!r}; add it, as in {example}")
        return tuple(by_axis.get(name, B) for name in self._sizes)

    def stage(self, stage_id: int) -> Placement:
        """Return a stage's placement. Stages go round-robin along the `pipeline` axis."""
        self.sbp(pipeline=B)  # This refuses a mesh without that axis.
        if self._sizes[PIPELINE] == 1:
            return self._placement
        ranks, axis = self._placement.ranks, list(self._sizes).index(PIPELINE)
        part = ranks.take(stage_id % self._sizes[PIPELINE], axis)
        return Placement(self._placement.type, np.atleast_1d(part))

    def batch(self, data: Any) -> Any:
        """Make a global tensor, with its rows split along `data`, of what every rank passes.

        It takes what `batches` does: any nest of tensors, arrays and other values. It also reads
        a list of numbers, or of equally long such lists, as a tensor. Rows are split along `expert`
        too, and positions, which are axis 1, along `context`. A mesh with neither `data` nor
        `expert` may have only `context`, `tensor` and `pipeline`, and splits no rows.
        """
        return global_batch(data, checked_layout(self._placement, self._batch_sbp()))

    def batches(self, loader: Iterable[object]) -> Batches:
        """Yield a loader's batches as global tensors, with their rows split along `data`.

        Give every rank the loader that one process would use: its `batch_size` is that of all
        ranks together, and it has no `DistributedSampler`. The batches are that process's, in
        its order. Each iteration is an epoch, and `len` is the loader's.
        """
        return Batches(loader, checked_layout(self._placement, self._batch_sbp()))

    def _batch_sbp(self) -> tuple[Sbp, ...]:
        positions = {CONTEXT: Split(1)} if self._sizes.get(CONTEXT, 1) > 1 else {}
        if rows := {axis: Split(0) for axis in (DATA, EXPERT) if axis in self._sizes}:
            return self.sbp(**rows, **positions)
        if others := [name for name in self._sizes if name not in (CONTEXT, TENSOR, PIPELINE)]:
            raise LayoutError(
                f"batches are split along the axis {DATA!r}, which {self} lacks: rename "
                f"{others[0]!r} to {DATA!r}, or add {DATA}=1 to give every rank the whole batch"
            )
        return self.sbp(**positions)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self._sizes.items())
        return f'Mesh("{self._placement.type}", {sizes})'


def split_in_units(dim: int, unit: int, groups: int = 1) -> Sbp:
    """Split `dim` in whole units, such as attention heads, and each of its `groups` alike.

    A fused query, key and value weight has three groups.
    """
    if not all(isinstance(number, int) and number > 0 for number in (unit, groups)):
        raise LayoutError(f"unit and groups must be positive ints, not {unit!r} and {groups!r}")
    return Split(split(dim).dim, groups, unit)


def lay_out(model: Model, mesh: Mesh, patterns: str | Mapping[str, _Rule] | None = None) -> Model:
    """Make a model's parameters and buffers global on the mesh, in place, and return it.

    `patterns` maps names with wildcards to an SBP along the `tensor` axis, or to `{axis: sbp}`.
    The first match counts, LoRA adapters follow their base weights, and the rest is broadcast.
    A string is a preset's name. Without patterns, the splits are those of the model's `tp_plan`.
    Along an `expert` axis, the model's experts are split, unless a pattern names that axis.
    Along a `context` axis, a graph keeps the model's activations split by position.
    Along a `pipeline` axis, a graph that names no stages divides the model's layers evenly.
    """
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    if patterns is None:
        rules = _planned_rules(model, mesh)
    else:
        given = _preset(patterns, model, named) if isinstance(patterns, str) else patterns
        rules = _matched_rules(given, model, named)
    has_only_experts = EXPERT in mesh.sizes and TENSOR not in mesh.sizes
    axis = EXPERT if has_only_experts and not isinstance(patterns, str) else TENSOR
    by_axis = {n: rule if isinstance(rule, Mapping) else {axis: rule} for n, rule in rules.items()}
    layouts = _chosen_layouts(_with_experts(by_axis, model, mesh), model, mesh, named)
    replicated = checked_layout(mesh.placement, mesh.sbp())
    for key, variable in {id(variable): variable for _, variable in named}.items():
        move_in_place(variable, layouts.get(key, replicated), is_by_graph=False)
    if any(hasattr(module, "save_pretrained") for module in model.modules()):
        from braidflow._checkpoint.pretrained_saving import redirect_save_pretrained

        redirect_save_pretrained(model)
    for module in model.modules() if DEFAULT_STAGES or CONTEXT_AXES else ():
        DEFAULT_STAGES.pop(module, None)
        CONTEXT_AXES.pop(module, None)
    if mesh.sizes.get(CONTEXT, 1) > 1:
        positions = Layout(mesh.placement, mesh.sbp(context=Split(1)))
        CONTEXT_AXES.update(dict.fromkeys(model.modules(), positions))
    if (count := mesh.sizes.get(PIPELINE, 1)) > 1 and (names := layer_names(model, count)):
        for name, stage in zip(names, _divided(len(names), mesh, count), strict=True):
            DEFAULT_STAGES[model.get_submodule(name)] = DefaultStage(*stage, mesh.placement)
    return model


def set_stages(
    layers: Iterable[object] | torch.nn.Module, mesh: Mesh, stages: int | None = None
) -> None:
    """Divide a graph's layers evenly among the stages, in order. The compiler places the rest.

    Given a whole model, `graph.model`, it finds the layers. `stages` defaults to the size of the
    mesh's `pipeline` axis; the interleaved schedule needs a multiple of that.
    """
    mesh.stage(0)  # This refuses a mesh without a pipeline axis.
    stages = mesh.sizes[PIPELINE] if stages is None else stages
    if isinstance(layers, ModuleBlock) and not isinstance(layers, Iterable):
        names = _found_layers(layers._block_origin, stages)
        layers = [functools.reduce(ModuleBlock.__getattr__, n.split("."), layers) for n in names]
    given = list(layers) if isinstance(layers, Iterable) else [layers]
    blocks = [layer for layer in given if isinstance(layer, ModuleBlock)]
    if len(blocks) < len(given):
        raise GraphSetupError("set_stages takes layers as a graph holds them: graph.model.layers")
    for block, stage in zip(blocks, _divided(len(blocks), mesh, stages), strict=True):
        block.to(GraphModule).set_stage(*stage)


@contextlib.contextmanager
def simulate(ranks: int) -> Iterator[None]:
    """Pretend to be rank 0 of `ranks`, with deferred models, to plan for a cluster.

    Graphs can be explained but not called, and values that other ranks would send are zero.
    """
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise ArgumentError(f"the number of ranks is from 1 to {MOST_RANKS}, not {ranks!r}")
    with rank_variables.pretending(ranks), deferred():
        yield


def _divided(layers: int, mesh: Mesh, stages: int) -> list[tuple[int, Placement]]:
    """Return each layer's stage id and placement."""
    if not 1 <= stages <= layers:
        raise GraphSetupError(f"{layers} layers cannot fill {stages} stages: use fewer stages")
    return [(s, mesh.stage(s)) for s in range(stages) for _ in range(*balanced(layers, stages, s))]


def _found_layers(model: torch.nn.Module, stages: int) -> list[str]:
    if not (names := layer_names(model, stages)):
        raise GraphSetupError(
            f"{type(model).__name__} has no ModuleList or Sequential of {stages} layers or more "
            "to divide among the stages: give set_stages a list of its modules"
        )
    return names


def _planned_rules(model: torch.nn.Module, mesh: Mesh) -> Mapping[str, _Rule]:
    if (ranks := mesh.sizes.get(TENSOR, 1)) == 1:
        return {}
    splits = planned_splits(model, ranks)
    # A tp_plan may leave the experts to the ep_plan.
    experts = expert_splits(model) if getattr(model, "ep_plan", None) else {}
    fewest = min((len(model.get_parameter(name)) for name in experts), default=0)
    if splits.keys().isdisjoint(experts) and fewest >= ranks * mesh.sizes.get(EXPERT, 1):
        splits |= experts
    if not splits and hasattr(model, "tp_plan"):
        advise(
            f"{type(model).__name__} has no tp_plan that splits a weight among {ranks} ranks, so "
            f"each holds all of it: give lay_out patterns, or one of the presets {list(_PRESETS)}"
        )
    return splits


def _with_experts(
    rules: Mapping[str, Mapping[str, Sbp]], model: torch.nn.Module, mesh: Mesh
) -> Mapping[str, Mapping[str, Sbp]]:
    """Add the splits along the `expert` axis, unless the rules give some."""
    if mesh.sizes.get(EXPERT, 1) == 1 or any(EXPERT in rule for rule in rules.values()):
        return rules
    if not (splits := expert_splits(model)):
        raise LayoutError(
            f"{mesh} has an axis for experts, but {type(model).__name__} has no ep_plan, and no "
            f"weights named as experts: rename the axis to {DATA!r}, or name the experts' weights, "
            'as in lay_out(model, mesh, {"*.w1": {"expert": flow.sbp.split(0)}})'
        )
    return {**rules, **{name: {**rules.get(name, {}), EXPERT: s} for name, s in splits.items()}}


def _matched_rules(
    patterns: Mapping[str, _Rule], model: torch.nn.Module, named: _NamedTensors
) -> Mapping[str, _Rule]:
    """Return the rule of each tensor that a pattern matches, by name."""
    for pattern in patterns:
        if not _matches(pattern, named):
            examples = ", ".join(name for name, _ in named[:4])
            raise LayoutError(
                f"the pattern {pattern!r} matches nothing; names look like {examples}"
            )
    bases = {adapter.name: adapter.base for adapter in adapters_in(model)}
    rules = {}
    for name, _ in named:
        for pattern, rule in patterns.items():
            # A pattern for a whole layer means its base weight, and not its adapters.
            if _is_named(name, pattern) and not (name in bases and _is_named(bases[name], pattern)):
                rules[name] = rule
                break
    return rules


def _chosen_layouts(
    rules: Mapping[str, Mapping[str, Sbp]], model: torch.nn.Module, mesh: Mesh, named: _NamedTensors
) -> dict[int, Layout]:
    """Return the layouts that the rules give, and those of adapters, by the id of the tensor."""
    chosen: dict[int, tuple[str, Layout]] = {}
    for name, variable in named:
        if name in rules:
            layout = _checked_layout_of(name, variable, mesh, rules[name])
            first, earlier = chosen.setdefault(id(variable), (name, layout))
            if earlier is not layout:
                raise LayoutError(f"{first} and {name} are tied, but get {earlier} and {layout}")
    layouts, tensors = {key: layout for key, (_, layout) in chosen.items()}, dict(named)
    for adapter in adapters_in(model):
        if (base := layouts.get(id(tensors.get(adapter.base)))) is not None:
            variable, sbp = tensors[adapter.name], tuple(map(adapter.following, base.sbp))
            layouts.setdefault(id(variable), checked_layout(base.placement, sbp, variable.shape))
    return layouts


def _preset(name: str, model: torch.nn.Module, named: _NamedTensors) -> dict[str, Sbp]:
    if name not in _PRESETS:
        raise LayoutError(f"the presets are {list(_PRESETS)}, not {name!r}")
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "num_attention_heads"):
        raise LayoutError(f"the preset {name!r} is for a Hugging Face model, with its `config`")
    rules = _PRESETS[name](config)
    if not _matches(attention := next(iter(rules)), named):
        raise LayoutError(f"the preset {name!r} does not suit this model, which has no {attention}")
    return {pattern: sbp for pattern, sbp in rules.items() if _matches(pattern, named)}


def _matches(pattern: str, named: _NamedTensors) -> bool:
    return any(_is_named(name, pattern) for name, _ in named)


def _is_named(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(unwrapped(name), pattern)


def _checked_layout_of(
    name: str, tensor: torch.Tensor, mesh: Mesh, rule: Mapping[str, Sbp]
) -> Layout:
    sbp, shape = mesh.sbp(**rule), tensor.shape
    try:
        layout = checked_layout(mesh.placement, sbp, tuple(shape))
    except LayoutError as error:
        raise LayoutError(f"{name}: {error}") from None
    if rule.get(EXPERT) == Split(0) and len(shape) == 3 and shape[0] < mesh.sizes[EXPERT]:
        raise LayoutError(
            f"{name} has {shape[0]} experts, too few for the {mesh.sizes[EXPERT]} ranks along "
            f"{EXPERT!r}: make that axis at most {shape[0]}, and give the other ranks to {DATA!r}"
        )
    for each in layout.sbp:
        if each == P:
            raise LayoutError(f"{name} cannot be a partial sum; make it broadcast or split")
        if isinstance(each, Split) and shape[each.dim] % (each.outer * each.inner):
            raise LayoutError(
                f"axis {each.dim} of {name}, of shape {tuple(shape)}, is not {each.outer} "
                f"group(s) of whole units of {each.inner}"
            )
    return layout


class _ModelConfig(Protocol):
    """What the presets need of a Hugging Face config."""

    hidden_size: int
    num_attention_heads: int


def _head_size(config: _ModelConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _gpt2(config: _ModelConfig) -> dict[str, Sbp]:
    head = _head_size(config)
    return {  # These weights are (in, out).
        "*.attn.c_attn.weight": Split(1, 3, head),
        "*.attn.c_attn.bias": Split(0, 3, head),
        "*.attn.c_proj.weight": Split(0, 1, head),
        "*.mlp.c_fc.weight": Split(1),
        "*.mlp.c_fc.bias": Split(0),
        "*.mlp.c_proj.weight": Split(0),
        "*wte.weight": Split(0),
        "lm_head.weight": Split(0),
    }


def _llama(config: _ModelConfig) -> dict[str, Sbp]:
    head = _head_size(config)
    # The queries that share a key stay with it.
    keys = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    group = head * config.num_attention_heads // keys
    return {
        "*.self_attn.q_proj.*": Split(0, 1, group),
        "*.self_attn.[kv]_proj.*": Split(0, 1, head),
        "*.self_attn.o_proj.weight": Split(1, 1, group),
        "*.mlp.gate_proj.*": Split(0),
        "*.mlp.up_proj.*": Split(0),
        "*.mlp.down_proj.weight": Split(1),
        "*embed_tokens.weight": Split(0),
        "lm_head.weight": Split(0),
    }


def _bert(config: _ModelConfig) -> dict[str, Sbp]:
    head = _head_size(config)
    return {
        **{f"*.attention.self.{name}.*": Split(0, 1, head) for name in ("query", "key", "value")},
        "*.attention.output.dense.weight": Split(1, 1, head),
        "*.intermediate.dense.*": Split(0),
        "*[0-9].output.dense.weight": Split(1),
        "*word_embeddings.weight": Split(0),
        "*predictions.decoder.*": Split(0),
        "*predictions.bias": Split(0),
    }


# Megatron's layouts for Hugging Face models: columns then rows, and a split vocabulary.
_PRESETS: dict[str, Callable[[_ModelConfig], dict[str, Sbp]]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "bert": _bert,
}
