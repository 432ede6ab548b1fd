"""Search for the fastest layout that fits in memory.

The solver picks SBPs from estimates. Under a memory limit each pick is then compiled and its peak
predicted, and if that is too high the search tries ZeRO, recomputation and a tighter budget for the
solver.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from braidflow._base.errors import PlanningError
from braidflow._checkpoint.together import on_first_rank
from braidflow._compiler.ir.job import Feed, Job, Op, ToLayout, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.context import context_axis
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.passes.normalize import decomposed, normalize, simplify
from braidflow._compiler.passes.stages import stage_placements
from braidflow._compiler.passes.unsorting import unsort
from braidflow._compiler.search import costs
from braidflow._compiler.search.budget import (
    bound_sizes,
    least_share,
    with_present_sizes,
    within_limit,
)
from braidflow._compiler.search.costs import Cluster, cluster_for
from braidflow._compiler.search.found import FoundLayout, stage_homes
from braidflow._compiler.search.prediction import Prediction
from braidflow._compiler.search.problem import (
    Chosen,
    ProblemBuilder,
    Savings,
    layer_names,
    layer_of,
)
from braidflow._compiler.search.report import format_bytes
from braidflow._compiler.search.solver import solve
from braidflow._tensor.comm import world
from braidflow._tensor.layout.layout import B, Layout, Placement, Split
from braidflow._tensor.layout.signatures import base_name

_BUDGET_ATTEMPTS = 2
"""How often to solve under a memory budget, which is tightened after each layout that overruns."""
_NEARLY_FREE = 1.02
"""ZeRO or checkpointing that fits and slows the step by at most this factor is taken at once."""


@dataclass(frozen=True)
class SearchSettings:
    """What `enable_auto_parallel` and its related options ask of the search."""

    memory_limit: float | None = None
    stages: int = 1
    cluster: str | os.PathLike[str] | None = None
    ignores_user_sbp: bool = False
    compute_weight: float = 1.0
    latency_weight: float = 1.0
    """Factors on the solver's estimates of computing time and of latency."""
    cut: Mapping[str, int] = field(default_factory=dict)
    """Each layer's stage, if that is settled already."""


class AutomaticLayout:
    """A graph's automatic layout. The first rank searches or reads it, and tells the others."""

    def __init__(self, request: SearchSettings, file: str | os.PathLike[str] | None) -> None:
        self.request, self._file = request, file
        self._found: FoundLayout | None = None
        self._whole: Placement | None = None

    @property
    def stages(self) -> list[Placement]:
        """The stages' placements, if an earlier compilation has cut a pipeline."""
        if self._found is None or self._whole is None or not self._found.stages:
            return []
        return stage_homes(self._whole, len(set(self._found.stages.values())))

    def lay_out(self, job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
        """Mark a recorded job with its layout, and turn on ZeRO if the layout needs it.

        `slots` counts the optimizer's tensors for each variable, by name.
        """
        if (whole := self._whole or _whole_placement(job)) is None:
            if self.request.stages > 1 or self._file:
                raise PlanningError(f"{job.name} has only local tensors: make its model global")
            limit = self.request.memory_limit
            return within_limit(job, options, slots, limit) if limit else (job, options)
        if self._file and self.request.memory_limit:
            raise PlanningError("a saved layout has its own memory: drop set_memory_limit")
        example = with_present_sizes(job := prepare_for_search(job, self.request))
        if self.request.memory_limit or self.request.cluster or whole.type == "cuda":
            bound_sizes(job)
        content = on_first_rank(
            lambda: self._find(example, options, slots, whole).to_json(), PlanningError
        )
        found = FoundLayout.from_json(content, "the search's result")
        result = found.apply(job, whole, options, example)
        self._found, self._whole = found, whole
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        if self._found is None:
            raise PlanningError("there is no layout yet: call the graph, or its explain(), first")
        if world.get_rank() == 0:
            self._found.write(path)

    def _find(
        self, job: Job, options: Options, slots: Mapping[str, int], whole: Placement
    ) -> FoundLayout:
        if self._file is not None:
            return FoundLayout.read(self._file)
        # A later plan shares the variables, and so must share the cut into stages.
        cut = self._found.stages if self._found else {}
        return _Search(job, options, slots, replace(self.request, cut=cut), whole).best()


def prepare_for_search(job: Job, request: SearchSettings) -> Job:
    """Rewrite a recorded job so that the search can give each of its ops any layout.

    The job is normalized, and means are decomposed, since they have no rule for a split batch.
    """
    job = unsort(simplify(normalize(job)))
    ops: list[Op] = []
    renamed: dict[Value, Value] = {}
    for recorded in job.ops:
        op = recorded.reading(renamed)
        if request.ignores_user_sbp and _only_changes_sbp(op):
            renamed[op.outputs[0]] = op.inputs[0]
        elif op.call is not None and _is_mean(op):
            as_split = {value: _split_by_rows(value) for value in op.inputs}
            parts = decomposed(op.call, [as_split[value] for value in op.inputs], op.origin)
            originals = {new: old for old, new in as_split.items()}
            ops += [part.reading(originals) for part in parts.ops] if parts else [op]
            renamed.update(zip(op.outputs, parts.outputs if parts else op.outputs, strict=True))
        else:
            ops.append(op)
    return simplify(job.rewritten(ops, renamed))


def _whole_placement(job: Job) -> Placement | None:
    """Return the placement to lay the job out on: its first stage's, or its variables'."""
    feeds = sorted(job.feeds, key=lambda feed: feed.kind != "variable")
    homes = (feed.value.layout.placement for feed in feeds if feed.value.layout)
    return next(iter(stage_placements(job).values()), None) or next(homes, None)


class _Trial(NamedTuple):
    """A layout that has been compiled, with its predicted time and peak memory."""

    found: FoundLayout
    seconds: float
    memory: int


class _Search:
    """One search, of a prepared job on the placement `whole` of all its stages."""

    def __init__(
        self,
        job: Job,
        options: Options,
        slots: Mapping[str, int],
        request: SearchSettings,
        whole: Placement,
    ) -> None:
        if request.stages > 1 and stage_placements(job):
            raise PlanningError("give the search a number of stages or set them by hand, not both")
        self._whole, self._options, self._slots = whole, options, slots
        self._cluster = cluster_for(whole.type, request.cluster)
        self._limit = request.memory_limit or self._cluster.memory or math.inf
        self._job = job
        self._home = stage_homes(whole, request.stages)[0]
        self._stages = request.cut
        if request.stages > 1 and not request.cut:
            self._stages = cut_stages(job, request.stages, self._cluster)
        self._stage_count = max(request.stages, len(set(stage_placements(job).values())))
        weighted = _weighted(self._cluster, request)
        self._builder = ProblemBuilder(job, self._home, slots, options.micro_batches, weighted)
        # The compiler settles a context axis, which counts as data parallel here. If there is no
        # other axis, it is solved only for an estimate of the memory.
        self._context = context_axis(options.context, self._home)
        axes = list(reversed(range(len(self._home._mesh))))
        self._axes = [axis for axis in axes if axis != self._context] or axes
        self._budget = self._limit
        self._trials: list[_Trial] = []

    def best(self) -> FoundLayout:
        fastest, estimate = self._solve(self._savings(0, False), math.inf)
        if self._limit == math.inf or self._fits(first := self._try(fastest, 0, False)):
            return self._found(fastest, 0)
        # The solver's estimate leaves out temporary tensors; this trial shows by how much.
        self._budget = 0.98 * self._limit * estimate / first.memory
        trains = bool(self._job.gradients)
        # Pairs of ZeRO stage and checkpointing, from the cheapest to the leanest.
        settings = [(2, False), (3, False), (0, True), (3, True)] if trains else [(3, False)]
        trials = [next(self._fitting(fastest, settings), None)]
        if trials[0] is None or trials[0].seconds > _NEARLY_FREE * first.seconds:
            trials.append(self._within_limit(0, False))
        if not any(trials):
            trials = [self._within_limit(*settings[-1]) or self._leanest(*settings[-1])]
        if not any(trials):
            least = min(trial.memory for trial in self._trials)
            raise PlanningError(
                f"no layout of {self._job.name} fits in {format_bytes(self._limit)} a rank; the "
                f"leanest found needs {format_bytes(least)} ({least} bytes). Raise the "
                "limit, or add ranks, stages or accumulation steps"
            )
        return min(filter(None, trials), key=lambda trial: trial.seconds).found

    def _fitting(self, chosen: Chosen, settings: list[tuple[int, bool]]) -> Iterator[_Trial]:
        """Try the same SBPs under each of the settings, and yield the trials that fit."""
        for zero, recompute in settings:
            # What even the estimate rejects need not be compiled.
            if self._estimate(chosen, self._savings(zero, recompute)) <= self._limit:
                yield from filter(self._fits, [self._try(chosen, zero, recompute)])

    def _within_limit(self, zero: int, recompute: bool) -> _Trial | None:
        """Solve under a memory budget, and tighten it until the compiled layout fits."""
        budget = self._budget
        for _ in range(_BUDGET_ATTEMPTS):
            chosen, estimate = self._solve(self._savings(zero, recompute), budget)
            if estimate > budget * (1 + 1e-6):
                return None
            if self._fits(trial := self._try(chosen, zero, recompute)):
                return trial
            budget = 0.98 * estimate * self._limit / trial.memory
        return None

    def _leanest(self, zero: int, recompute: bool) -> _Trial | None:
        """Solve for the least memory, whatever the time."""
        settings = [(0, recompute), (zero, recompute)]
        trials = [self._try(self._solve(self._savings(*s), 0)[0], *s) for s in settings]
        return next(filter(self._fits, trials), None)

    def _solve(self, savings: Savings, budget: float) -> tuple[Chosen, float]:
        """Solve one axis at a time, innermost first. Also return the estimated memory."""
        chosen: Chosen = {}
        estimate = 0.0
        for axis in self._axes:
            keys, problem = self._builder.problem(axis, chosen, savings)
            if self._home._mesh[axis] == 1:
                picks = [0] * len(keys)
            else:
                picks = solve(problem, max(budget, 1.05 * problem.least_memory))
            pairs = zip(keys, problem.nodes, picks, strict=True)
            chosen[axis] = {key: node.signatures[pick] for key, node, pick in pairs}
            estimate = problem.memory(picks)
        return chosen, estimate

    def _estimate(self, chosen: Chosen, savings: Savings) -> float:
        """Estimate the memory of given SBPs under other settings."""
        axis = self._axes[-1]
        return sum(
            dict(zip(node.signatures, node.memory, strict=True)).get(
                chosen[axis][key], min(node.memory)
            )
            for key, node in self._builder.nodes(axis, chosen, savings).items()
        )

    def _savings(self, zero: int, recompute: bool) -> Savings:
        return Savings(bool(zero or self._options.zero), recompute, self._stage_count)

    def _found(self, chosen: Chosen, zero: int, share: float = 0.0) -> FoundLayout:
        variables, ops = {}, {}
        for member, key in self._builder.keys.items():
            if key in chosen[self._axes[-1]]:
                by_axis = [
                    (*chosen[a][key].inputs, *chosen[a][key].outputs)
                    for a in sorted(chosen)
                    if a != self._context
                ]
                if self._context is not None:
                    signature = chosen[self._axes[-1]][key]
                    by_axis.insert(self._context, (B,) * sum(map(len, signature)))
                sbps = tuple(zip(*by_axis, strict=True))
                if isinstance(member, Feed) and member.kind == "variable":
                    variables[key] = sbps[0]
                elif isinstance(member, Op) and member.call is not None:
                    ops[key] = sbps
        return FoundLayout(self._home._mesh, variables, ops, zero, share, self._stages)

    def _try(self, chosen: Chosen, zero: int, recompute: bool) -> _Trial:
        """With `recompute`, take the least recomputation that fits, or else all."""

        def trial(share: float) -> _Trial:
            return self._compiled(self._found(chosen, zero, share))

        share = least_share(lambda share: trial(share).memory, self._limit) if recompute else 0.0
        return trial(1.0 if share is None else share)

    def _compiled(self, found: FoundLayout) -> _Trial:
        # Solves under different budgets often agree, and compiling is the slow part.
        if not (trial := next((each for each in self._trials if each.found == found), None)):
            job = compile_job(*found.apply(self._job, self._whole, self._options))
            prediction = Prediction(job, self._slots, self._cluster)
            self._trials.append(trial := _Trial(found, prediction.seconds, prediction.peak_bytes))
        return trial

    def _fits(self, trial: _Trial) -> bool:
        return trial.memory <= self._limit


def _weighted(cluster: Cluster, request: SearchSettings) -> Cluster:
    """Return the cluster that the solver sees, with the user's weights applied."""
    slower = request.compute_weight
    return msgspec.structs.replace(
        cluster,
        flops=cluster.flops / slower,
        half_flops=cluster.half_flops and cluster.half_flops / slower,
        memory_bandwidth=cluster.memory_bandwidth / slower,
        links=tuple(
            msgspec.structs.replace(link, latency=link.latency * request.latency_weight)
            for link in cluster.links
        ),
    )


def cut_stages(job: Job, stages: int, cluster: Cluster) -> dict[str, int]:
    """Assign the job's layers to pipeline stages of about equal time.

    Ops outside the layers, such as an output head, count with the layer that ran before them.
    """
    names = layer_names(job)
    if len(names) < stages:
        raise PlanningError(
            f"{job.name} has {len(names)} layers (members of a ModuleList or Sequential), which "
            f"cannot fill {stages} stages"
        )
    seconds = dict.fromkeys(names, 0.0)
    by_node: dict[int | None, str] = {}
    latest = names[0]
    for op in job.ops:
        if op.origin.phase == "backward":
            latest = by_node.get(op.origin.node, latest)
        else:
            latest = by_node[op.origin.node] = layer_of(op.origin.scope.name) or latest
        if (call := op.call) is not None:
            whole = [1.0] * (len(call.inputs) + len(call.outputs))
            seconds[latest] += costs.op_seconds(call, whole, 1.0, cluster)
    starts = balanced_cuts([seconds[name] for name in names], stages)
    return {name: sum(start <= index for start in starts) for index, name in enumerate(names)}


def balanced_cuts(lengths: list[float], parts: int) -> tuple[int, ...]:
    """Return where each part after the first starts, so as to minimize the longest part."""
    ends = [0, *itertools.accumulate(lengths)]

    @functools.cache
    def best(count: int, parts: int) -> tuple[float, tuple[int, ...]]:
        if parts == 1:
            return ends[count], ()
        return min(
            (max(longest, ends[count] - ends[start]), (*cuts, start))
            for start in range(parts - 1, count)
            for longest, cuts in [best(start, parts - 1)]
        )

    return best(len(lengths), parts)[1]


def _is_mean(op: Op) -> bool:
    assert op.call is not None
    is_global = all(value.layout or value.uniform for value in op.inputs)
    reduces = base_name(op.call.op) == "mean" or op.call.get("reduction") is not None
    return reduces and is_global and any(value.layout for value in op.inputs)


def _split_by_rows(value: Value) -> Value:
    if value.layout is None or not value.spec.shape:
        return value
    return replace(value, layout=Layout(value.layout.placement, [Split(0)] * len(value.layout.sbp)))


def _only_changes_sbp(op: Op) -> bool:
    if not isinstance(op.action, ToLayout) or op.origin.phase == "prepare":
        return False
    before, after = op.inputs[0].layout, op.outputs[0].layout
    return before is not None and after is not None and before.placement == after.placement
