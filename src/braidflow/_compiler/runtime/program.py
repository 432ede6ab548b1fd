"""A compiled job, lowered for this rank and turned into Python that runs one step."""

from __future__ import annotations

import copy
import functools
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._base.sizes import PerSize, Substitution
from braidflow._compiler.ir.analysis import sharing_ranks
from braidflow._compiler.ir.job import Job, Origin, Update, Value
from braidflow._compiler.ir.plan import (
    CudaGraphPlan,
    FusedPlan,
    Instruction,
    Plan,
    Subplan,
)
from braidflow._compiler.passes.lowering import lower
from braidflow._compiler.runtime.agreement import shared_text
from braidflow._compiler.runtime.binding import UpdateFunction, bind, run_setup
from braidflow._compiler.runtime.codegen import (
    Function,
    PlanFunction,
    Source,
    for_any_sizes,
    unroll,
)
from braidflow._compiler.runtime.dead_rows.step import skipping_dead_rows
from braidflow._compiler.runtime.fusion.cuda_graphs import Replay, with_cuda_graph
from braidflow._compiler.runtime.fusion.fused_regions import FusedRegions, fuser
from braidflow._compiler.runtime.memory import keep_freed_memory, overlap
from braidflow._compiler.runtime.rewrites import add_to_earlier, rewrite
from braidflow._tensor.arrivals import gather_shares
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.comm.health import explain_lines
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.deferred import prepare_feeds
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import tag

Wrapper = Callable[[Function, Instruction], Function]
"""Given the function for an instruction, returns the one to call instead, such as a timed one."""

_FILENAME = "<braidflow plan>"


class Program:
    job: Job
    plan: Plan
    """What this rank runs, after all rewrites."""
    accumulated: list[int]
    """Which of the gradients that it hands out it can add to earlier ones, in place."""
    source: str
    """The generated Python: a function for each section, if there are any, and then `step`."""

    def __init__(
        self,
        job: Job,
        wrap: Wrapper | None = None,
        fused: bool = False,
        frozen: Sequence[Tensor] = (),
        agreed: Job | None = None,
        gradients: int = 0,
    ) -> None:
        """`frozen` has the tensors of the last feeds, if it is known that they never change.

        For a job with symbolic sizes, `agreed` is the form of it that the ranks compare. The last
        `gradients` outputs are gradients that are handed out.
        """
        self.job, self.source, self._wrap = job, "", wrap
        self._updates: list[Any] = []
        """Those of the step that is running."""
        self._origins: dict[int, list[Origin]] = {}
        """For each generated function, by the id of its code, the origins of its lines."""
        self._tag = TransferTag(shared_text(agreed or job))

        plan = lower(job, world.get_rank())
        feeds = plan.feeds[: len(job.feeds)]
        tensors = dict(zip(reversed(feeds), reversed(frozen), strict=False))
        may_replay = fused and any(value.spec.device.type == "cuda" for value in job.outputs)
        fuse = fuser(job) if fused else _unchanged

        def finished(plan: Plan) -> tuple[Plan, list[int]]:
            self._regions = FusedRegions(job.name, self._updates, self._origins)
            plan = rewrite(plan, tensors.keys())
            plan, accumulated = add_to_earlier(plan, 0 if may_replay else gradients)
            plan, self._constants = run_setup(plan, tensors)
            if plan.order:
                plan = unroll(plan, fuse)
            elif fused and wrap is None and agreed is None:
                inputs = {r for r, f in zip(feeds, job.feeds, strict=True) if f.kind == "input"}
                plan = with_cuda_graph(plan, inputs, fuse)
            return fuse(plan), accumulated

        def on_live_rows(plan: Plan) -> PlanFunction | None:
            plan, accumulated = finished(plan)
            return self._generate(plan, "live_rows") if accumulated == self.accumulated else None

        self.plan, self.accumulated = finished(plan)
        step = self._generate(self.plan, "step")
        self._step = skipping_dead_rows(job, plan, step, on_live_rows, agreed is not None)

        positions = {feed.value: position for position, feed in enumerate(job.feeds)}
        self._shared = _shared_feeds(job)
        self._global = [
            (position, value.layout.holds(plan.rank))
            for value, position in positions.items()
            if value.layout is not None and position not in self._shared
        ]
        self._written = [positions[value] for value in job.writes]
        updates = [op.inputs for op in job.ops if isinstance(op.action, Update)]
        updated = [positions[value] for each in updates for value in each[: len(each) // 2]]
        self._changed = self._written + updated
        self._outputs = [_output_maker(value) for value in job.outputs]
        if any(value.spec.device.type == "cpu" for value in positions):
            keep_freed_memory()

    def with_sizes(self, known: Substitution) -> Program:
        """Return the program for one value of each symbolic size. This compiles nothing."""
        program = copy.copy(self)
        program._step = known(self._step)
        program._outputs = [_output_maker(known(value)) for value in self.job.outputs]
        return program

    def run(
        self,
        feeds: list[Any],
        updates: Sequence[UpdateFunction] = (),
        earlier: Sequence[Tensor | None] = (),
    ) -> list[Tensor]:
        """Run one step on a real tensor for each feed. Call with torch functions disabled.

        `earlier` has a contiguous shard, or None, for each of the gradients that are `accumulated`.
        """
        prepare_feeds(feeds)
        self._updates[:] = updates
        shards = list(feeds)
        for position, is_held in self._global:
            feed = feeds[position]
            shards[position] = feed._local if is_held and feed._copied is None else feed._shard()
        for position in self._shared:
            shards[position] = feeds[position]._arriving_shard()
        if self._written:
            self._refuse_shared_writes(shards)
        try:
            with torch_internals.below_autograd(), self._tag:
                if torch_internals.any_autocast():
                    with torch_internals.no_autocast():
                        results = self._step([*shards, updates, *earlier])
                else:
                    results = self._step([*shards, updates, *earlier])
        except Exception as error:
            self._add_location(error)
            raise
        if self._shared:
            del shards  # They would count as other users of the parameters' memory.
            with self._tag:
                gather_shares([(feeds[at], ranks) for at, ranks in self._shared.items()])
        if self._changed:
            # So that an eager backward which saved the old values fails, as it would in eager.
            torch.autograd.graph.increment_version([*map(feeds.__getitem__, self._changed)])
        for position in self._written:
            if isinstance(feeds[position], GlobalTensor):
                feeds[position]._note_write()
        return [*map(operator.call, self._outputs, results)]

    def _generate(self, plan: Plan, name: str) -> PlanFunction:
        """Bind a plan and the plans inside it, and write its function."""
        inner = dict.fromkeys(each.op for each in plan.instructions if isinstance(each.op, Subplan))
        functions = bind(plan, {subplan: self._bind_subplan(subplan) for subplan in inner})
        if self._wrap is not None:
            functions = list(
                map(functools.partial(_wrapped, self._wrap), functions, plan.instructions)
            )
        source = Source(plan, functions, self._constants, name)
        function = source.function(_FILENAME)
        self.source += f"{source.text}\n"
        self._origins[id(function.__code__)] = origins = [i.origin for i in plan.instructions]
        explain_lines(function, functools.partial(_position, self.job.name, origins))
        return for_any_sizes(function)

    def _bind_subplan(self, subplan: Subplan) -> Function:
        if isinstance(subplan, FusedPlan):
            return self._regions.function(subplan.plan)
        if isinstance(subplan, CudaGraphPlan):
            return Replay(self.job.name, self._generate(subplan.plan, "recorded"), subplan)
        return self._generate(subplan.plan, subplan.plan.name)

    def _refuse_shared_writes(self, shards: Sequence[Tensor | None]) -> None:
        """A job takes its feeds to be separate, so it would not see a write to one in another."""
        if (pair := overlap(shards, set(self._written))) is not None:
            first, second = (self.job.feeds[position].name for position in pair)
            raise JobError(
                f"{first} and {second} share memory, and {self.job.name} changes one of them "
                "in place; pass a clone"
            )

    def _add_location(self, error: Exception) -> None:
        """Note on an error which part of the user's model was running."""
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if part := _part_at(self._origins.get(id(frame.f_code), []), line):
                error.add_note(f"in {part}")
                return


def _shared_feeds(job: Job) -> dict[int, tuple[int, ...]]:
    """Map the positions of feeds with a share to the ranks that gather them, in order of use."""
    rank = world.get_rank()
    shared = {
        feed.value: (position, sharing_ranks(feed.value, feed.share, rank))
        for position, feed in enumerate(job.feeds)
        if feed.share and feed.share.holds(rank)
    }
    return dict(shared[value] for op in job.ops for value in op.inputs if value in shared)


def _wrapped(wrap: Wrapper, function: Any, instruction: Instruction) -> Any:
    if not isinstance(function, PerSize):
        return wrap(function, instruction)
    late: Any = function
    return PerSize(lambda known: wrap(known(late), instruction), late.symbols, late.__name__)


def _unchanged(plan: Plan) -> Plan:
    return plan


def _part_at(origins: Sequence[Origin], line: int) -> str | None:
    """Name the part of the model that a line of generated code belongs to."""
    if not 0 <= (position := line - Source.FIRST_LINE) < len(origins):
        return None
    origin = origins[position]
    at = f" at {origin.line}" if origin.line else ""
    return f"the {origin.phase} part of {origin.scope.name}{at}"


def _position(graph: str, origins: Sequence[Origin], line: int) -> str:
    part = _part_at(origins, line)
    return f"the graph {graph} ({part})" if part else f"the graph {graph}"


def _output_maker(value: Value) -> Callable[[Any], Tensor]:
    """Return the function that makes the user's tensor from this rank's shard of an output."""
    if (layout := value.layout) is None:
        return tag
    spec, order = value.spec.resized(value.spec.shape), value.spec.axis_order
    return lambda shard: GlobalTensor._of(
        None if shard is None else dense_in_order(shard, order), spec, layout
    )
