"""Find a batch's live rows, from its labels and its attention masks, before the step begins.

A row is one position of one sequence. Rows are numbered sequence by sequence, as in the loss.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._base.sizes import surely_equal
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.job import Origin
from braidflow._compiler.ir.plan import (
    Builtin,
    Convert,
    Instruction,
    Plan,
    ReadRegion,
    Register,
    spec_of,
)
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.attention_tiles import Tile
from braidflow._compiler.runtime.binding import bind
from braidflow._compiler.runtime.codegen import PlanFunction, Source, for_any_sizes
from braidflow._compiler.runtime.dead_rows.tiles import tiles_for
from braidflow._tensor.layout import boxing_plan
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.rules.attention import ATTENTIONS, mask_of
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten
LOSS, LOSS_BACKWARD = aten.nll_loss_forward.default, aten.nll_loss_backward.default
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", *ATTENTIONS)

_ROW_STEP = 8
"""Counts of rows are multiples of this, so that few different ones occur."""
_HIDING = 1e30
"""A score that a mask lowers by this much has a weight of exactly zero."""
_VIEWS = (Builtin.CONTIGUOUS, Builtin.IN_ORDER, Builtin.SELECT)


class Level(enum.IntEnum):
    """A set of rows. Each holds those before it."""

    LABELLED = 0
    SEEN = 1
    """Also the rows that those attend to, directly or by way of others, in any layer."""
    ALL = 2


class Labels(NamedTuple):
    target: Register
    ignored: int


class Sight(NamedTuple):
    """Which keys the queries of an attention see."""

    mask: Register | None
    """None also stands for a mask that is not known before the step, and so hides nothing."""
    is_causal: bool
    sequences: int


class Clues(NamedTuple):
    """The instructions of a plan that say which rows are live."""

    rows: int
    losses: dict[Instruction, Labels]
    attentions: dict[Instruction, Sight]
    """Both of these have the backward instructions too."""

    @property
    def sights(self) -> list[Sight]:
        return list(dict.fromkeys(self.attentions.values()))


def call_of(instruction: Instruction) -> Call | None:
    """Describe an instruction to the SBP rules, if it is an ATen op on tensors."""
    op, inputs, outputs = instruction.op, instruction.inputs, instruction.outputs
    if not isinstance(op, OpOverload) or not all(r.spec for r in (*inputs, *outputs)):
        return None
    specs = tuple(map(spec_of, inputs)), tuple(map(spec_of, outputs))
    return Call(op, instruction.args, instruction.kwargs, *specs, instruction.returns)


def aten_name(instruction: Instruction) -> str | None:
    return base_name(instruction.op) if isinstance(instruction.op, OpOverload) else None


def have_same_batch(plan: Plan, first: Origin, second: Origin) -> bool:
    """Tell whether two instructions see the same micro-batch, if there are any."""
    are_repeated = first.is_repeated and second.is_repeated
    return not plan.order or (are_repeated and first.sweep == second.sweep)


def find_clues(plan: Plan) -> Clues | None:
    """Return None if the plan has no loss whose labels follow from its feeds."""
    last = next((each for each in reversed(plan.instructions) if each.op is LOSS), None)
    if last is None or spec_of(last.inputs[0]).ndim != 2:
        return None
    clues = Clues(spec_of(last.inputs[0]).shape[0], {}, {})
    early = _known_early(plan, last.origin)
    for each in plan.instructions:
        is_loss = each.op in (LOSS, LOSS_BACKWARD)
        if not (is_loss or aten_name(each) in ATTENTIONS) or not (call := call_of(each)):
            continue
        if not have_same_batch(plan, each.origin, last.origin):
            continue
        if is_loss:
            target = each.inputs[call["target"].index]
            if target in early and surely_equal(call.spec("self").shape[:-1], (clues.rows,)):
                clues.losses[each] = Labels(target, call["ignore_index"])
            continue
        query, key = (call.spec(name).shape[::2] for name in ("query", "key"))
        has_rows = surely_equal(query, key) and surely_equal(math.prod(query), clues.rows)
        if has_rows and not call.get("return_debug_mask"):
            mask = each.inputs[operand.index] if (operand := mask_of(call)) else None
            known = mask if mask in early else None
            clues.attentions[each] = Sight(known, call["is_causal"], query[0])
    return clues if clues.losses else None


def _known_early(plan: Plan, loss: Origin) -> set[Register | None]:
    """Return the registers that this rank can cheaply compute from the feeds, by itself."""
    known = {*plan.feeds, plan.micro_batch} - plan.carried.keys()
    for each in plan.instructions:
        origin = each.origin
        is_before = origin.phase == "prepare" and origin.sweep <= loss.sweep
        is_timely = is_before or have_same_batch(plan, origin, loss)
        if is_timely and known.issuperset(each.inputs) and _may_repeat(each):
            known.update(each.outputs)
    return known


def _may_repeat(instruction: Instruction) -> bool:
    if isinstance(op := instruction.op, Convert):
        steps = boxing_plan.plan(op.spec.shape, op.source, op.target)
        return not any(step.elements_moved for step in steps)
    is_cheap = isinstance(op, (OpOverload, ReadRegion)) and aten_name(instruction) not in PRODUCTS
    return (is_cheap or op in _VIEWS) and not instruction.has_effect


class View(NamedTuple):
    """A `Sight` in one micro-batch."""

    visible: Tensor | None
    """Flags by sequence, query and key, for what the mask leaves."""
    is_causal: bool
    sequences: int


class LiveRows:
    """The live rows of one step, for each of its micro-batches."""

    def __init__(self, order: Tensor, counts: tuple[int, int], views: list[list[View]]) -> None:
        """`order` has the rows by level, and `counts` how many of them each level takes."""
        self._order, self.counts, self._views = order, counts, views
        self._tiles: dict[object, list[Tile]] = {}

    def first(self, micro_batch: int, count: int) -> Tensor:
        """Return the rows of a level, and as many dead ones as fill its count."""
        return self._order[micro_batch, :count]

    def tiles(self, micro_batch: int, sight: int, count: int) -> list[Tile]:
        if (key := (micro_batch, sight, count)) not in self._tiles:
            visible, is_causal, sequences = self._views[micro_batch][sight]
            flags = torch.zeros_like(self._order[0], dtype=torch.bool)
            flags[self.first(micro_batch, count)] = True
            self._tiles[key] = tiles_for(flags.view(sequences, -1), visible, is_causal)
        return self._tiles[key]


class Flags(NamedTuple):
    """Which rows are of each level, by micro-batch."""

    labelled: Tensor
    seen: Tensor
    views: list[list[View]]

    def live_rows(self, least_dead: float) -> LiveRows | None:
        """Return None if the share of dead rows is less than `least_dead`."""
        labelled, seen, views = self
        fewest, count = torch.stack([labelled, seen]).sum(2).amax(1).tolist()
        if count > (1 - least_dead) * seen.shape[1]:
            return None
        levels = Level.ALL - seen.byte() - labelled.byte()
        counts = _rounded(fewest, seen), _rounded(count, seen)
        return LiveRows(levels.argsort(stable=True), counts, views)


class Finder(NamedTuple):
    """Repeats the parts of a plan that make the labels and the masks."""

    micro_batches: int
    targets: PlanFunction
    ignored: list[int]
    masks: PlanFunction
    sights: list[tuple[bool, int]]

    @classmethod
    def of(cls, plan: Plan, clues: Clues) -> Finder:
        labels = list(dict.fromkeys(clues.losses.values()))
        section = next(iter(clues.losses)).origin.section
        return cls(
            sum(each == section for each, _ in plan.order) or 1,
            _function(plan, [each.target for each in labels]),
            [each.ignored for each in labels],
            _function(plan, [each.mask for each in clues.sights]),
            [(each.is_causal, each.sequences) for each in clues.sights],
        )

    def find(self, feeds: Sequence[Any], least_dead: float) -> Flags | None:
        """Return None if the share of rows without a label is less than `least_dead`."""
        batches = [[*feeds, number] for number in range(self.micro_batches)]
        labelled = torch.stack([self._labelled(batch) for batch in batches])
        rows = labelled.shape[1]
        if int(labelled.sum(1).max()) > (1 - least_dead) * rows or rows < _ROW_STEP:
            return None
        views = list(map(self._views, batches))
        return Flags(labelled, torch.stack(list(map(_seen, labelled, views))), views)

    def _labelled(self, feeds: list[Any]) -> Tensor:
        pairs = zip(self.targets(feeds.copy()), self.ignored, strict=True)
        return _any(target != ignored for target, ignored in pairs)

    def _views(self, feeds: list[Any]) -> list[View]:
        return [
            View(_visible(mask, is_causal), is_causal, sequences)
            for mask, (is_causal, sequences) in zip(self.masks(feeds), self.sights, strict=True)
        ]


def _function(plan: Plan, wanted: Sequence[Register | None]) -> PlanFunction:
    feeds = (*plan.feeds, plan.micro_batch or Register())
    behind, kept = set(wanted), []
    for each in reversed(plan.instructions):
        if not behind.isdisjoint(each.outputs):
            behind.update(each.inputs)
            kept.append(each)
    part = Plan(plan.name, plan.rank, feeds, tuple(reversed(kept)), tuple(wanted))
    return for_any_sizes(Source(part, bind(part), {}).function("<braidflow live rows>"))


def _any(masks: Iterable[Tensor]) -> Tensor:
    first, *others = masks
    return torch.stack([first, *others]).any(0) if others else first


def _rounded(count: int, flags: Tensor) -> int:
    """Round a number of rows up to one that suits the matmuls."""
    count = -(-max(count, 1) // _ROW_STEP) * _ROW_STEP
    return min(matmul.library().usual_size(count) if flags.is_cpu else count, flags.shape[1])


def _visible(mask: Tensor | None, is_causal: bool) -> Tensor | None:
    """Turn an additive mask into flags by sequence, query and key."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    hidden = mask == -math.inf
    # A finite mask hides a key only from a query that has a better one.
    if not is_causal and torch.finfo(mask.dtype).max > _HIDING:
        hidden |= mask < mask.amax(3, keepdim=True) - _HIDING
    return ~hidden.all(1)


def _seen(live: Tensor, views: Sequence[View]) -> Tensor:
    while not (wider := _any([live, *(_keys(live, *view) for view in views)])).equal(live):
        live = wider
    return live


def _keys(live: Tensor, visible: Tensor | None, is_causal: bool, sequences: int) -> Tensor:
    """Return the rows that the live ones attend to."""
    queries = live.view(sequences, -1)
    keys = queries.flip(1).cumsum(1).flip(1) > 0 if is_causal else queries.any(1, keepdim=True)
    if visible is not None:
        keys = keys & (visible & queries.unsqueeze(2)).any(1)
    return keys.expand_as(queries).reshape(-1)
