"""The search's result: a layout for a whole job, which is saved as a file and applied to jobs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec
import numpy as np

from braidflow._base.errors import PlanningError
from braidflow._base.sizes import surely_divides
from braidflow._compiler.ir.job import Action, Feed, Job, Op, Planned, Value
from braidflow._compiler.ir.options import Options, Zero
from braidflow._compiler.ir.scope import ROOT, Scope
from braidflow._compiler.search.budget import with_recomputation
from braidflow._compiler.search.files import (
    Count,
    Index,
    read_json,
    validated,
    write_json,
)
from braidflow._compiler.search.problem import (
    class_parallel_signatures,
    is_folded,
    layer_names,
    layer_of,
    node_keys,
)
from braidflow._tensor.layout.choice import Choice, choose
from braidflow._tensor.layout.layout import B, Layout, P, Partial, Placement, Sbp, Split, short_name

Sbps = tuple[Sbp, ...]
"""One tensor's SBP along each mesh axis."""
_SPLIT = re.compile(r"S\((\d{1,2})(?::([1-9]\d{0,17})x_x([1-9]\d{0,17}))?\)")
_UNSPLIT = {short_name(sbp): sbp for sbp in (B, P, Partial("max"), Partial("min"))}
_LAYOUT_FORMAT = (
    'A layout has "mesh" (a list of whole numbers) and "variables", and may have "ops", "stages" '
    '(a whole number for each layer), "zero" (0 to 3) and "recompute" (true, false, or a share '
    "from 0 to 1)"
)


class _LayoutFile(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The schema of a layout file. SBPs are checked as they are parsed, to name their key."""

    mesh: list[Count]
    zero: Index = 0
    recompute: bool | Annotated[float, msgspec.Meta(ge=0, le=1)] = False
    stages: dict[str, Index] = {}
    variables: dict[str, object]
    ops: dict[str, object] = {}


@dataclass(frozen=True)
class FoundLayout:
    """The SBPs of a job's variables and ops, by node key, and the settings that go with them."""

    mesh: tuple[int, ...]
    """The shape of one stage's mesh."""
    variables: Mapping[str, Sbps]
    ops: Mapping[str, tuple[Sbps, ...]]
    """The SBPs of each op's operands, and then of its results."""
    zero: int = 0
    recompute: bool | float = False
    """A share of the single ops, as in `budget.py`. A file's `True` means every layer, whole."""
    stages: Mapping[str, int] = field(default_factory=dict)
    """Each layer's stage, if the search has cut a pipeline."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> FoundLayout:
        return cls.from_json(read_json(path), path)

    def write(self, path: str | os.PathLike[str]) -> None:
        write_json(path, self.to_json())

    @classmethod
    def from_json(cls, content: object, source: object) -> FoundLayout:
        """Validate and convert parsed JSON. `source` names it in errors."""
        file = validated(content, _LayoutFile, source, "a layout", _LAYOUT_FORMAT)
        mesh = tuple(map(int, file.mesh))
        stages = {layer: int(stage) for layer, stage in file.stages.items()}
        try:
            if file.zero > 3:
                raise ValueError(f"zero is 0 to 3, not {file.zero}")
            if set(stages.values()) != set(range(len(set(stages.values())))):
                raise ValueError("stages count from 0, without gaps")
            variables = {
                key: _parse_sbps(_without_spaces(key, text), len(mesh))
                for key, text in file.variables.items()
            }
            ops = {
                key: tuple(
                    _parse_sbps(part, len(mesh)) for part in _without_spaces(key, text).split()
                )
                for key, text in file.ops.items()
            }
        except ValueError as error:
            raise PlanningError(f"{source} is not a layout: {error}") from None
        return cls(mesh, variables, ops, int(file.zero), file.recompute, stages)

    def to_json(self) -> dict[str, object]:
        file = _LayoutFile(
            mesh=list(self.mesh),
            zero=self.zero,
            recompute=self.recompute or False,
            stages=dict(self.stages),
            variables={key: _format_sbps(sbps) for key, sbps in self.variables.items()},
            ops={key: " ".join(map(_format_sbps, tensors)) for key, tensors in self.ops.items()},
        )
        return msgspec.structs.asdict(file)

    def apply(
        self, job: Job, whole: Placement, options: Options, example: Job | None = None
    ) -> tuple[Job, Options]:
        """Mark a prepared job with this layout, on the placement `whole` of all its stages.

        An op that the layout does not name, as with another batch size, is left to the rules. A
        job with symbolic sizes takes the names of its `example`, which has numbers for them.
        """
        homes = stage_homes(whole, 1 + max(self.stages.values(), default=0))
        if homes[0]._mesh != self.mesh:
            raise PlanningError(f"the layout is for a mesh of {self.mesh}, not {homes[0]._mesh}")
        # A layout from a file may have been found for a job with more ops, or with fewer.
        named = node_keys(example or job, fold=is_folded([*self.variables, *self.ops]))
        keys: dict[Op | Feed, str] = dict(zip((*job.feeds, *job.ops), named.values(), strict=True))
        known = {keys[feed] for feed in job.feeds if feed.kind == "variable"}
        if unknown := self.variables.keys() - known:
            raise PlanningError(f"the layout is for another model: this has no {min(unknown)}")
        if unknown := self.stages.keys() - set(layer_names(job)):
            raise PlanningError(
                f"the layout is for another model: this has no layer {min(unknown)}"
            )
        variables = self._laid_out_variables(job, keys, homes[0])
        marked = functools.cache(functools.partial(self._marked_scope, homes))
        ops = [
            replace(
                op,
                action=_planned(op, self.ops.get(keys[op]), homes[0]),
                origin=replace(op.origin, scope=marked(op.origin.scope)),
            )
            for op in job.ops
        ]
        if self.zero and (options.zero is None or options.zero.stage < self.zero):
            options = replace(options, zero=Zero(self.zero, 1024, True))
        job = job.rewritten(ops).with_feeds(variables)
        share = 0.0 if self.recompute is True else self.recompute
        return with_recomputation(job, share), options

    def _laid_out_variables(
        self, job: Job, keys: Mapping[Op | Feed, str], home: Placement
    ) -> dict[Value, Value]:
        variables = {}
        for feed in job.feeds:
            if (sbps := self.variables.get(keys[feed])) and (old := feed.value.layout):
                is_partial = any(isinstance(sbp, Partial) for sbp in sbps)
                if is_partial or not _suits(feed.value.spec.shape, sbps):
                    raise PlanningError(f"{keys[feed]} cannot be laid out as {_format_sbps(sbps)}")
                placement = old.placement if len(old.sbp) == len(sbps) else home
                variables[feed.value] = replace(feed.value, layout=Layout(placement, sbps))
        return variables

    def _marked_scope(self, homes: list[Placement], scope: Scope) -> Scope:
        """Return the scope with its layer's stage, placement and checkpointing set."""
        if (layer := layer_of(scope.name)) is None or not (self.recompute is True or self.stages):
            return scope
        stage = self.stages.get(layer, scope.stage)
        recomputes = self.recompute is True or scope.checkpointed_block is not None
        home = homes[stage or 0] if layer in self.stages else scope.placement
        marked = ROOT.child(layer, stage=stage, checkpointing=recomputes, placement=home)
        return marked.child(scope.name)


def stage_homes(placement: Placement, stages: int) -> list[Placement]:
    """Cut a placement along its first axis, into one placement for each stage."""
    if placement._mesh[0] % stages:
        raise PlanningError(
            f"{stages} stages cannot share the {placement._mesh[0]} ranks along the first axis of "
            f"{placement}: change the number of stages"
        )
    return [Placement(placement.type, part) for part in np.split(placement.ranks, stages)]


def _planned(op: Op, sbps: tuple[Sbps, ...] | None, home: Placement) -> Action:
    """Return the op's action with its layouts chosen, or as it is if the SBPs do not suit it."""
    if (call := op.call) is None or sbps is None:
        return op.action
    specs = (*call.inputs, *call.outputs)
    if len(sbps) != len(specs) or not all(map(_suits, (spec.shape for spec in specs), sbps)):
        return op.action
    layouts = tuple(Layout(home, sbp) for sbp in sbps[: len(call.inputs)])
    if class_parallel_signatures(call):
        results = (Layout(home, sbps[-1]),)
        return Planned(call, Choice(layouts, results, results))
    pins = {(index, axis, sbp) for index, each in enumerate(sbps) for axis, sbp in enumerate(each)}
    # The rules have the last word, so no file can ask for a wrong signature.
    return Planned(call, choose(call, layouts, frozenset(pins)))


def _suits(shape: tuple[int, ...], sbps: Sbps) -> bool:
    """A unit that was found for one value of a symbolic size does not suit the others."""
    splits = [sbp for sbp in sbps if isinstance(sbp, Split)]
    return all(
        s.dim < len(shape) and surely_divides(s.outer * s.inner, shape[s.dim]) for s in splits
    )


def _format_sbps(sbps: Sbps) -> str:
    return ",".join(map(short_name, sbps))


def _without_spaces(key: str, text: object) -> str:
    """Remove all spaces but those between one tensor's SBPs and the next one's."""
    if not isinstance(text, str):
        raise ValueError(f'{key:.80} needs a string such as "S(0)", not {text!r:.40}')
    return re.sub(r" (?=[,()])|(?<=[,(]) ", "", " ".join(text.split()))


def _parse_sbps(text: str, mesh_axes: int) -> Sbps:
    sbps: list[Sbp] = []
    for name in text.split(","):
        if split := _SPLIT.fullmatch(name):
            sbps.append(Split(*(int(number) for number in split.groups("1"))))
        elif name in _UNSPLIT:
            sbps.append(_UNSPLIT[name])
        else:
            raise ValueError(f"{name!r:.40} is not B, P or S(axis)")
    if len(sbps) != mesh_axes:
        raise ValueError(f"{text!r:.40} needs one SBP for each axis of the mesh")
    return tuple(sbps)
