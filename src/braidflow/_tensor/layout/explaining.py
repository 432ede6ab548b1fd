"""`flow.sbp.explain` and `flow.sbp.plan`, which show a tensor's shards and a conversion's cost.

Neither sends anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from braidflow._base.errors import TensorKindError
from braidflow._tensor.layout import boxing_plan, regions
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, Sbp, checked_layout
from braidflow._tensor.layout.regions import Region, Runs

_MOST_RUNS = 3


class Drawing(str):
    """Text that an interactive prompt shows without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


class PlanStep(NamedTuple):
    kind: str
    source: str
    target: str
    bytes_moved: int


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps of a conversion, each with the bytes that all ranks together send in it."""

    title: str
    steps: tuple[PlanStep, ...]

    @property
    def bytes_moved(self) -> int:
        return sum(step.bytes_moved for step in self.steps)

    def __repr__(self) -> str:
        lines = [
            f"  {number}. {step.kind} {step.source} -> {step.target}: {step.bytes_moved:,} bytes"
            for number, step in enumerate(self.steps, 1)
        ]
        return "\n".join([f"{self.title} moves {self.bytes_moved:,} bytes", *lines])


def plan(
    tensor: torch.Tensor, placement: Placement | None = None, sbp: Sbp | Sequence[Sbp] | None = None
) -> Plan:
    """Return what `tensor.to_global(placement, sbp)` would do."""
    spec, source = _described(tensor, "plan")
    target = checked_layout(
        source.placement if placement is None else placement,
        source.plain().sbp if sbp is None else sbp,
        spec.shape,
    )
    steps = [
        PlanStep(s.kind, repr(s.source), repr(s.target), s.elements_moved * spec.dtype.itemsize)
        for s in boxing_plan.plan(spec.shape, source, target)
    ]
    return Plan(f"{spec} {source} -> {target}", tuple(steps))


def explain(tensor: torch.Tensor) -> Drawing:
    """Draw which rank holds which part. Replicas are joined by commas, and terms by `+`."""
    spec, layout = _described(tensor, "explain")
    labels, idle = {}, []
    for region, terms in boxing_plan.holders(spec.shape, layout).items():
        if spec.numel and not regions.size_of(region):
            idle += [rank for replicas in terms.values() for rank in replicas]
        else:
            labels[region] = " + ".join(",".join(map(str, ranks)) for ranks in terms.values())
    cut = sorted(layout.split_dims)
    is_grid = len(cut) <= 2 and all(len(runs) == 1 for region in labels for runs in region)
    lines = _grid(labels, cut) if is_grid else _listing(labels)
    if idle:
        lines.append(f"nothing on rank {','.join(map(str, idle))}")
    return Drawing("\n".join([f"{spec} {layout}", *lines]))


def _described(tensor: Any, name: str) -> tuple[TensorSpec, Layout]:
    if getattr(tensor, "_layout", None) is None:
        raise TensorKindError(f"{name} takes a global tensor, not a local {type(tensor).__name__}")
    return tensor._spec, tensor._layout


def _grid(labels: dict[Region, str], cut: Sequence[int]) -> list[str]:
    """Draw the shards as a table, for a tensor that is cut along at most two axes."""
    ndim = len(next(iter(labels)))
    if not ndim:
        return [f"rank {label}" for label in labels.values()]
    shown = sorted([*cut, *(axis for axis in range(ndim) if axis not in cut)][:2])
    across, down = shown[-1], shown[0] if len(shown) == 2 else None
    cells = {(() if down is None else r[down], r[across]): label for r, label in labels.items()}
    rows, columns = (sorted(set(side)) for side in zip(*cells, strict=True))
    table = [["", *(f"dim {across} {_span(column)}" for column in columns)]]
    for row in rows:
        head = "" if down is None else f"dim {down} {_span(row)}"
        table.append([head, *(f"rank {cells[row, column]}" for column in columns)])
    margin, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    rule = " " * margin + " +" + "+".join("-" * (width + 2) for width in widths) + "+"
    lines = []
    for index, (head, *texts) in enumerate(table):
        wall = " | " if index else "   "
        body = wall.join(map(str.ljust, texts, widths))
        lines += [f"{head:{margin}}{wall}{body}{wall}".rstrip(), rule]
    return lines


def _listing(labels: dict[Region, str]) -> list[str]:
    return [f"rank {label}: [{', '.join(map(_span, region))}]" for region, label in labels.items()]


def _span(runs: Runs) -> str:
    spans = [f"{start}:{stop}" for start, stop in runs or [(0, 0)]]
    return " ".join(spans if len(spans) <= _MOST_RUNS else [*spans[:2], "...", spans[-1]])
