"""A layout that the search has found: as data, as a file, and applied to a job."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir.job import Feed, Job, Op, Planned
from braidflow._compiler.ir.options import Options, Zero
from braidflow._compiler.ir.scope import CHECKPOINTING, STAGE, Scope
from braidflow._compiler.search import problem as folding
from braidflow._compiler.search.files import VERSION, require_known_keys, whole_number
from braidflow._compiler.search.problem import across_classes
from braidflow._tensor.layout.choice import Choice, choose
from braidflow._tensor.layout.layout import B, Layout, P, Partial, Placement, Sbp, Split, short_name

Sbps = tuple[Sbp, ...]
_SPLIT = re.compile(r"S\((\d{1,2})(?::([1-9]\d{0,17})x_x([1-9]\d{0,17}))?\)")
_CONTAINERS: dict[str, type] = {"mesh": list, "variables": dict, "ops": dict, "stages": dict}
_NAMED = {short_name(sbp): sbp for sbp in (B, P, Partial("max"), Partial("min"))}


@dataclass(frozen=True)
class Found:
    mesh: tuple[int, ...]
    """Of one stage."""
    variables: Mapping[str, Sbps]
    ops: Mapping[str, tuple[Sbps, ...]]
    """Each op's operands, then its results."""
    zero: int = 0
    recompute: bool = False
    stages: Mapping[str, int] = field(default_factory=dict)
    """Each layer's stage, if the search has cut a pipeline."""

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "mesh": list(self.mesh),
            "zero": self.zero,
            "recompute": self.recompute,
            "stages": dict(self.stages),
            "variables": {key: _text(sbp) for key, sbp in self.variables.items()},
            "ops": {key: " ".join(map(_text, sbps)) for key, sbps in self.ops.items()},
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any], source: Any) -> Found:
        try:
            require_known_keys(content, ["version", *(f.name for f in fields(cls))], "a layout")
            for key, kind in _CONTAINERS.items():
                if not isinstance(content.get(key, kind()), kind):
                    raise ValueError(f"{key} must be a JSON {'list' if kind is list else 'object'}")
            mesh = tuple(whole_number(size, "a size in mesh", 1) for size in content["mesh"])
            found = cls(
                mesh,
                {k: _parsed(_tidied(k, text), mesh) for k, text in content["variables"].items()},
                {
                    key: tuple(_parsed(part, mesh) for part in _tidied(key, text).split())
                    for key, text in content.get("ops", {}).items()
                },
                whole_number(content.get("zero", 0), "zero", 0),
                content.get("recompute", False),
                {k: whole_number(n, "a stage", 0) for k, n in content.get("stages", {}).items()},
            )
            if found.zero not in range(4) or not isinstance(found.recompute, bool):
                raise ValueError("zero is 0 to 3, and recompute true or false")
            if set(found.stages.values()) != set(range(len(set(found.stages.values())))):
                raise ValueError("stages count from 0, without gaps")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise PlanningError(f"{source} is not a layout: {problem}") from None
        return found


def stage_homes(placement: Placement, stages: int) -> list[Placement]:
    """Cut a placement along its first axis."""
    if placement._mesh[0] % stages:
        raise PlanningError(
            f"{stages} stages cannot share the {placement._mesh[0]} ranks along the first axis of "
            f"{placement}: change the number of stages"
        )
    return [Placement(placement.type, part) for part in np.split(placement.ranks, stages)]


def apply(
    found: Found, job: Job, keys: Mapping[Op | Feed, str], whole: Placement, options: Options
) -> tuple[Job, Options]:
    """An op that the layout does not name, as for another batch size, is left to the rules."""
    homes = stage_homes(whole, 1 + max(found.stages.values(), default=0))
    if homes[0]._mesh != found.mesh:
        raise PlanningError(f"the layout is for a mesh of {found.mesh}, not {homes[0]._mesh}")
    named = {keys[feed]: feed for feed in job.feeds if feed.kind == "variable"}
    if unknown := found.variables.keys() - named.keys():
        raise PlanningError(f"the layout is for another model: this has no {min(unknown)}")
    if unknown := found.stages.keys() - set(folding.layer_names(job)):
        raise PlanningError(f"the layout is for another model: this has no layer {min(unknown)}")
    variables = {}
    for feed in job.feeds:
        if (sbp := found.variables.get(keys[feed])) and (old := feed.value.layout):
            if not _suits(feed.value.spec.shape, sbp) or any(isinstance(s, Partial) for s in sbp):
                raise PlanningError(f"{keys[feed]} cannot be laid out as {_text(sbp)}")
            place = old.placement if len(old.sbp) == len(sbp) else homes[0]
            variables[feed.value] = replace(feed.value, layout=Layout(place, sbp))

    @functools.cache
    def marked(scope: Scope) -> Scope:
        if (layer := folding.layer_of(scope.name)) is None or not (found.recompute or found.stages):
            return scope
        stage = found.stages.get(layer, scope.attributes.get(STAGE))
        recomputes = found.recompute or scope.checkpointed_block is not None
        home = homes[stage or 0] if layer in found.stages else scope.placement
        return (
            Scope("")
            .child(layer, {STAGE: stage, CHECKPOINTING: recomputes}, home)
            .child(scope.name)
        )

    ops = [
        replace(
            op,
            action=_planned(op, found.ops.get(keys[op]), homes[0]),
            origin=replace(op.origin, scope=marked(op.origin.scope)),
        )
        for op in job.ops
    ]
    if found.zero and (options.zero is None or options.zero.stage < found.zero):
        options = replace(options, zero=Zero(found.zero, 1024, True))
    return job.rewritten(ops).with_feeds(variables), options


def _planned(op: Op, sbps: tuple[Sbps, ...] | None, home: Placement) -> Any:
    if (call := op.call) is None or sbps is None:
        return op.action
    specs = (*call.inputs, *call.outputs)
    if len(sbps) != len(specs) or not all(map(_suits, (spec.shape for spec in specs), sbps)):
        return op.action
    layouts = tuple(Layout(home, sbp) for sbp in sbps[: len(call.inputs)])
    if across_classes(call):
        results = (Layout(home, sbps[-1]),)
        return Planned(call, Choice(layouts, results, results))
    pins = {(index, axis, sbp) for index, each in enumerate(sbps) for axis, sbp in enumerate(each)}
    # The rules have the last word, so no file can ask for a wrong signature.
    return Planned(call, choose(call, layouts, frozenset(pins)))


def _suits(shape: tuple[int, ...], sbps: Sbps) -> bool:
    splits = [sbp for sbp in sbps if isinstance(sbp, Split)]
    return all(s.dim < len(shape) and shape[s.dim] % (s.outer * s.inner) == 0 for s in splits)


def _text(sbps: Sbps) -> str:
    return ",".join(map(short_name, sbps))


def _tidied(key: str, text: Any) -> str:
    """Leave spaces only between one tensor's SBPs and the next one's."""
    if not isinstance(text, str):
        raise ValueError(f'{key:.80} needs a string such as "S(0)", not {text!r:.40}')
    return re.sub(r" (?=[,()])|(?<=[,(]) ", "", " ".join(text.split()))


def _parsed(text: str, mesh: tuple[int, ...]) -> Sbps:
    found: list[Sbp] = []
    for name in text.split(","):
        if split := _SPLIT.fullmatch(name):
            found.append(Split(*(int(number) for number in split.groups("1"))))
        elif name in _NAMED:
            found.append(_NAMED[name])
        else:
            raise ValueError(f"{name!r:.40} is not B, P or S(axis)")
    if len(found) != len(mesh):
        raise ValueError(f"{text!r:.40} needs one SBP for each axis of the mesh")
    return tuple(found)
