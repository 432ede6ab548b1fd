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
from braidflow._compiler.runtime.dead_rows.live import LOSS, Clues, Finder, find_clues
from braidflow._compiler.runtime.dead_rows.packing import pack_rows
from braidflow._compiler.runtime.dead_rows.shifts import losses_on_all_positions
from braidflow._compiler.runtime.rewrites import drop_reshapes
from braidflow._tensor.layout.layout import Split

Builder = Callable[[Plan], PlanFunction | None]
"""Rewrites a lowered plan, and generates its function. None means that it cannot be used."""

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
    products = (each.inputs[-2:] for each in plan.instructions if each.op in matmul.MATMULS)
    work = sum(estimate(spec_of(a).numel) * estimate(spec_of(b).shape[1]) for a, b in products)
    if work < FEWEST_MULTIPLICATIONS or not _may_skip(job, has_free_sizes):
        return step
    plan = losses_on_all_positions(widen_attention_backward(drop_reshapes(plan)))
    if (clues := find_clues(plan)) is None:
        return step
    symbols = symbols_in(plan) if has_free_sizes else None
    chooser = _Chooser(plan, clues, step, build, symbols)
    return PerSize(chooser.for_sizes, symbols, "step") if symbols else chooser.for_sizes(None)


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

    def for_sizes(self, known: Substitution | None) -> PlanFunction:
        known = known or Substitution({})
        sizes = known(self._symbols.sizes) if self._symbols else []
        finder, whole, first = known(self._finder), known(self._step), len(self._plan.feeds)
        least_dead = LEAST_DEAD_OF_FREE_SIZES if sizes else LEAST_DEAD

        def step(feeds: list[Any]) -> list[Any]:
            live = None if self._is_useless else finder.find(feeds[:first], least_dead)
            if live is None or (packed := self._bound((*sizes, *live.counts))) is None:
                return whole(feeds)
            feeds.insert(first, live)
            return packed(feeds)

        return step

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
