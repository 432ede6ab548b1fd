"""Choose at each call between a plan as it is, and its form that skips dead rows.

The second is made at the first batch that has enough of them, with symbolic counts of rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from braidflow._base.collector import collector_paused
from braidflow._base.sizes import PerSize, Substitution, Symbols, admits, estimate, symbols_in
from braidflow._compiler.ir.job import HostCall, Job
from braidflow._compiler.ir.plan import Plan, spec_of
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.attention import widen_attention_backward
from braidflow._compiler.runtime.codegen import PlanFunction
from braidflow._compiler.runtime.dead_rows.evening import Evener
from braidflow._compiler.runtime.dead_rows.live import LOSS, Clues, Finder, Flags, find_clues
from braidflow._compiler.runtime.dead_rows.packing import pack_rows
from braidflow._compiler.runtime.dead_rows.shifts import losses_on_all_positions
from braidflow._compiler.runtime.rewrites import drop_reshapes
from braidflow._tensor.layout.layout import Split

Builder = Callable[[Plan], PlanFunction | None]
"""Rewrites a lowered plan, and generates its function. None means that it cannot be used."""
_Find = Callable[[list[Any]], Flags | None]
_Run = Callable[[list[Any], Flags | None], list[Any]]

FEWEST_MULTIPLICATIONS = 1 << 28
"""In all matmuls of a plan. A smaller step would be slowed by the search for its dead rows."""
LEAST_DEAD, LEAST_DEAD_OF_FREE_SIZES = 0.1, 0.02
"""With a smaller share of dead rows, moving the others costs more than is saved. But batches of
free sizes mostly have many, and one with few should not compile the kernels for all rows."""
_MOST_BOUND = 256


def skipping_dead_rows(
    job: Job, plan: Plan, step: PlanFunction, build: Builder, has_free_sizes: bool
) -> Any:
    """Given a lowered plan and its function, return the function to call instead."""
    if not _may_skip(job, has_free_sizes):
        return step
    symbols = symbols_in(plan) if has_free_sizes else None
    chooser = _chooser(plan, step, build, symbols)
    if (evener := Evener.of(job, plan.rank, FEWEST_MULTIPLICATIONS, symbols)) is not None:
        for_sizes = functools.partial(_evened, evener, chooser, step, symbols)
    elif chooser is not None:
        for_sizes = functools.partial(_by_itself, chooser)
    else:
        return step
    return PerSize(for_sizes, symbols, "step") if symbols else for_sizes(Substitution({}))


def _chooser(
    plan: Plan, step: PlanFunction, build: Builder, symbols: Symbols | None
) -> _Chooser | None:
    products = (each.inputs[-2:] for each in plan.instructions if each.op in matmul.MATMULS)
    work = sum(estimate(spec_of(a).numel) * estimate(spec_of(b).shape[1]) for a, b in products)
    if work < FEWEST_MULTIPLICATIONS:
        return None
    plan = losses_on_all_positions(widen_attention_backward(drop_reshapes(plan)))
    clues = find_clues(plan)
    return None if clues is None else _Chooser(plan, clues, step, build, symbols)


def _by_itself(chooser: _Chooser, known: Substitution) -> PlanFunction:
    find, run = chooser.for_sizes(known)
    return lambda feeds: run(feeds, find(feeds))


def _evened(
    evener: Evener,
    chooser: _Chooser | None,
    whole: PlanFunction,
    symbols: Symbols | None,
    known: Substitution,
) -> PlanFunction:
    """Every rank of a team takes part in each step, even one that cannot skip rows itself."""
    if (team := evener.team(known)) is None:
        return known(whole) if chooser is None else _by_itself(chooser, known)
    if chooser is None:
        return functools.partial(evener.decline, team, known(whole))
    whole, sizes = known(whole), known(symbols.sizes) if symbols else []
    find, run = chooser.for_sizes(known, has_team=True)

    def step(feeds: list[Any]) -> list[Any]:
        flags = find(feeds)
        if evener.is_futile:
            return run(feeds, flags)
        if flags is None:
            return evener.decline(team, whole, feeds)
        if (swaps := evener.swaps(flags, team, sizes)) is None:
            return run(feeds, flags)
        swaps.make(feeds)
        return swaps.undo(run(feeds, find(feeds)))

    return step


def _may_skip(job: Job, has_free_sizes: bool) -> bool:
    if any(isinstance(op.action, HostCall) for op in job.ops):  # It may change a feed.
        return False
    for scores in (op.inputs[0] for op in job.ops if op.call and op.call.op is LOSS):
        # Counting the rows makes the host wait for a GPU, and rules out a CUDA graph.
        if scores.spec.device.type != "cpu" and not has_free_sizes:
            return False
        # Each rank chooses by itself, so ranks that repeat one computation could round differently.
        if (layout := scores.layout) is not None:
            for sbp, ranks in zip(layout.sbp, layout.placement.hierarchy, strict=True):
                if ranks > 1 and not (isinstance(sbp, Split) and sbp.dim == 0):
                    return False
    return True


class _Chooser:
    def __init__(
        self, plan: Plan, clues: Clues, step: PlanFunction, build: Builder, symbols: Symbols | None
    ) -> None:
        self._plan, self._clues, self._step, self._build = plan, clues, step, build
        self._symbols, self._finder = symbols, Finder.of(plan, clues)
        self._bound = functools.lru_cache(_MOST_BOUND)(self._bind)
        self._is_useless = False

    def for_sizes(self, known: Substitution, has_team: bool = False) -> tuple[_Find, _Run]:
        """A rank with a team looks at a nearly full batch too, since it may swap some away."""
        sizes = known(self._symbols.sizes) if self._symbols else []
        finder, whole, first = known(self._finder), known(self._step), len(self._plan.feeds)
        least_dead = LEAST_DEAD_OF_FREE_SIZES if sizes else LEAST_DEAD
        least_unlabelled = LEAST_DEAD_OF_FREE_SIZES if has_team else least_dead

        def find(feeds: list[Any]) -> Flags | None:
            return None if self._is_useless else finder.find(feeds[:first], least_unlabelled)

        def run(feeds: list[Any], flags: Flags | None) -> list[Any]:
            live = flags and flags.live_rows(least_dead)
            if live is None or (packed := self._bound((*sizes, *live.counts))) is None:
                return whole(feeds)
            feeds.insert(first, live)
            return packed(feeds)

        return find, run

    def _bind(self, values: Sequence[int]) -> PlanFunction | None:
        if self._packed is None:
            self._is_useless = True
            return None
        function, symbols, guards = self._packed
        return symbols.substitution(values)(function) if admits([guards], values) else None

    @functools.cached_property
    @collector_paused()
    def _packed(self) -> tuple[PlanFunction, Symbols, str] | None:
        """The job's guards are settled by now, so this plan has symbols and guards of its own."""
        plan, clues, old = self._plan, self._clues, self._symbols
        rows = estimate(clues.rows)
        # Odd, since the counts should not seem equal to a width.
        symbols = Symbols([*(old.hints if old else ()), rows // 2 + 2 | 1, rows * 3 // 4 + 4 | 1])
        if old is not None:
            plan, clues = old.substitution(symbols.sizes[:-2])((plan, clues))
        packed = pack_rows(plan, clues, symbols.sizes[-2:])
        function = None if packed is None else self._build(packed)
        return None if function is None else (function, symbols, symbols.guards())
