"""Even out live rows between data-parallel ranks, by swapping sequences of a step's inputs.

The ranks tell each other what their sequences cost, and all work out the same swaps from that. Each
keeps its number of sequences, so its plan stays as it is. Outputs by sequence are swapped back.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._base.collector import collector_paused
from braidflow._base.errors import RankError
from braidflow._base.sizes import Substitution, Symbols, admits, estimate, surely_equal
from braidflow._compiler.ir.job import Job
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.codegen import PlanFunction
from braidflow._compiler.runtime.dead_rows.live import LOSS, Flags
from braidflow._compiler.runtime.dead_rows.swaps import evened, fullest
from braidflow._compiler.runtime.dead_rows.symmetry import is_split, outputs_in_order
from braidflow._tensor.comm import groups
from braidflow._tensor.comm.transport import TransferTag, Wait
from braidflow._tensor.layout.layout import Split

MOST_RANKS = 8
"""Ranks swap within teams of this many neighbours, so that the messages stay few and near."""
LEAST_GAIN = 0.03
"""The share of the fullest rank's work that the swaps must save."""
MULTIPLICATIONS_A_BYTE = 1000
"""With fewer for each byte that may move, a slow link would take longer than is saved."""
_ROW_COST = 64
"""Of a row with a label. Costs are integers, so that no rank rounds differently."""
_COSTS, _SEQUENCES = TransferTag("costs"), TransferTag("sequences")

Shards = dict[int, range]
"""For each rank of a team, the numbers of its sequences."""


class Evener:
    """One rank's part in evening out a job. Whether there is one follows from the job alone."""

    def __init__(self, job: Job, rank: int, inputs: list[int], symbols: Symbols | None) -> None:
        self._job, self._rank, self._inputs, self._symbols = job, rank, inputs, symbols
        self._micro_batches = _micro_batches(job)
        classes = next(
            op.inputs[0].spec.shape[-1] for op in job.ops if op.call and op.call.op is LOSS
        )
        head, self._work = _multiplications(job, classes), _multiplications(job)
        self._label_cost = _ROW_COST * head // max(self._work, 1)
        """The part of a row's cost that only one with a label has."""
        self.is_futile = False
        """Whether the proof has failed, which it does at the same call on all ranks of a team."""

    @classmethod
    def of(cls, job: Job, rank: int, least_work: int, symbols: Symbols | None) -> Evener | None:
        """`least_work` is the number of multiplications that a rank must have on average."""
        scores = next((op.inputs[0] for op in job.ops if op.call and op.call.op is LOSS), None)
        if scores is None or scores.layout is None or not scores.layout.holds(rank):
            return None
        placement, ranks = scores.layout.placement, len(scores.layout.members)
        split = {
            position: feed.value.spec
            for position, feed in enumerate(job.feeds)
            if feed.kind == "input" and (layout := feed.value.layout) is not None
            if layout.placement == placement and layout.split_dims and is_split(layout, Split(0))
        }
        if not split or _multiplications(job) < least_work * ranks:
            return None
        count = max(split.values(), key=lambda spec: estimate(spec.numel)).shape[0]
        inputs = [at for at, spec in split.items() if surely_equal(spec.shape[0], count)]
        return cls(job, rank, inputs, symbols)

    def team(self, known: Substitution) -> Shards | None:
        """Return None if at these sizes the rank has no team, or no swap could help."""
        batch, parts = self._job.feeds[self._inputs[0]].value, self._micro_batches
        layout, count = batch.layout, known(batch.spec.shape[0])
        assert layout is not None
        cells, first = len(layout.members) * parts, layout.members.index(self._rank) // MOST_RANKS
        members = layout.members[first * MOST_RANKS :][:MOST_RANKS]
        if len(members) < 2 or count <= cells or (parts > 1 and count % cells):
            return None
        ends = [0, *itertools.accumulate(layout.local_shape((count,), r)[0] for r in members)]
        return dict(zip(members, itertools.starmap(range, itertools.pairwise(ends)), strict=True))

    def decline(self, team: Shards, step: PlanFunction, feeds: list[Any]) -> list[Any]:
        """Tell the team that nothing moves in this step, and take it without waiting for them."""
        nothing = torch.zeros(len(team[self._rank]), dtype=torch.int64, device="cpu")
        _, wait = self._share(nothing, team)
        try:
            results = step(feeds)
        except Exception as error:
            if not isinstance(error, RankError):
                wait()
            raise
        wait()
        return results

    def swaps(self, flags: Flags, team: Shards, sizes: Sequence[int]) -> Swaps | None:
        """Agree with the team on swaps, if any pay and are proved to change no result."""
        rows = flags.seen * (_ROW_COST - self._label_cost) + flags.labelled * self._label_cost
        count = len(team[self._rank])
        own = rows.new_zeros(count) if rows.numel() % count else rows.view(count, -1).sum(1) + 1
        shared, wait = self._share(own.cpu(), team)
        wait()
        if 0 in (costs := shared.tolist()):
            return None
        cuts = [_cut(shard, self._micro_batches) for shard in team.values()]
        order = {at: n for cut in zip(*cuts, strict=True) for at, n in evened(costs, cut).items()}
        cells = [cell for cut in cuts for cell in cut]
        after = fullest(costs, (map(order.__getitem__, cell) for cell in cells))
        if after > (1 - LEAST_GAIN) * fullest(costs, cells):
            return None
        if self._proof is None:
            self.is_futile = True
            return None
        outputs, guards = self._proof
        if not admits([guards], sizes):
            return None
        return Swaps(self._rank, team, order, self._inputs, outputs)

    def _share(self, own: Tensor, team: Shards) -> tuple[Tensor, Wait]:
        """Start gathering the costs of the team's sequences. A rank that declines has zeros."""
        costs = own.new_empty(sum(map(len, team.values())))
        parts = {rank: costs[shard.start : shard.stop] for rank, shard in team.items()}
        parts.pop(self._rank).copy_(own)
        with _COSTS:
            return costs, groups.group(list(team)).exchange(dict.fromkeys(parts, own), parts)

    @functools.cached_property
    @collector_paused()
    def _proof(self) -> tuple[dict[int, int], str] | None:
        """The job's guards are settled by now, so the proof has symbols and guards of its own."""
        job, symbols = self._job, self._symbols and Symbols(self._symbols.hints)
        if symbols and self._symbols:
            job = self._symbols.substitution(symbols.sizes)(job)
        if (outputs := outputs_in_order(job, self._inputs, self._micro_batches)) is None:
            return None
        moved = [
            *(job.feeds[at].value for at in self._inputs),
            *(job.outputs[at] for at in outputs),
        ]
        size = sum(estimate(value.spec.nbytes) for value in moved)
        if size * MULTIPLICATIONS_A_BYTE > self._work * self._micro_batches:
            return None
        return outputs, symbols.guards() if symbols else "True"


class Swaps(NamedTuple):
    """The swaps of one step."""

    rank: int
    team: Shards
    order: dict[int, int]
    """The sequence that each place gets."""
    inputs: list[int]
    outputs: dict[int, int]
    """With the axis along which each has the sequences."""

    def make(self, feeds: list[Any]) -> None:
        """Between GPUs, the inputs would queue behind the gathers of a shared-out update."""
        for position in self.inputs:
            feeds[position] = self._moved(feeds[position].cpu(), self.order).to(feeds[position])

    def undo(self, results: list[Any]) -> list[Any]:
        back = {number: place for place, number in self.order.items()}
        for position, axis in self.outputs.items():
            rows = results[position].movedim(axis, 0).unflatten(0, (len(self.team[self.rank]), -1))
            results[position] = self._moved(rows, back).flatten(0, 1).movedim(0, axis)
        return results

    def _moved(self, shard: Tensor, order: dict[int, int]) -> Tensor:
        """Return a new shard, with the sequences that `order` gives this rank."""
        own = self.team[self.rank]
        held = dict(zip(own, shard.unbind(), strict=True))
        sends, receives = {}, {}
        for peer, theirs in self.team.items():
            if peer == self.rank:
                continue
            if given := [held[order[place]] for place in theirs if order[place] in own]:
                sends[peer] = torch.stack(given).contiguous()
            if taken := [order[place] for place in own if order[place] in theirs]:
                receives[peer] = shard.new_empty((len(taken), *shard.shape[1:]))
                held.update(zip(taken, receives[peer].unbind(), strict=True))
        with _SEQUENCES:
            groups.group(list(self.team), shard.device.type).exchange(sends, receives)()
        return torch.stack([held[order[place]] for place in own])


def _micro_batches(job: Job) -> int:
    return 1 + max((number for _, number in job.order), default=0)


def _cut(shard: range, parts: int) -> list[range]:
    size = len(shard) // parts
    return [shard[part * size :][:size] for part in range(parts)]


def _multiplications(job: Job, length: int | None = None) -> int:
    """Count those of the job's matmuls, or only of the ones with an axis of this length."""
    total = 0
    for op in job.ops:
        if op.call is not None and op.call.op in matmul.MATMULS:
            rows, inner, columns = (*op.inputs[-2].spec.shape, op.inputs[-1].spec.shape[1])
            if length is None or any(surely_equal(length, n) for n in (rows, inner, columns)):
                total += estimate(rows) * estimate(inner) * estimate(columns)
    return total
