"""A job made ready to run on this rank."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.ir.job import Job, Origin, Update, Value
from braidflow._compiler.ir.plan import Instruction, Plan
from braidflow._compiler.passes.lowering import lower
from braidflow._compiler.runtime.agreement import shared_text
from braidflow._compiler.runtime.binding import tune
from braidflow._compiler.runtime.codegen import Source, unroll
from braidflow._compiler.runtime.fusion.cuda_graphs import replayed
from braidflow._compiler.runtime.fusion.fused_regions import fuser
from braidflow._compiler.runtime.memory import keep_freed_memory, overlap
from braidflow._compiler.runtime.rewrites import rewrite
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.comm.health import explain_lines
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.deferred import prepare_feeds
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import tag

_FILENAME = "<braidflow plan>"


class Program:
    def __init__(
        self,
        job: Job,
        wrap: Callable[[Instruction, str], Instruction] | None = None,
        fused: bool = False,
        frozen: Sequence[torch.Tensor] = (),
    ) -> None:
        """`wrap` may change each instruction, whose op's name it is told.

        `frozen` has the tensors of the last feeds, if the caller knows that they never change.
        """
        self.job, self.source, self._wrap = job, "", wrap
        self._origins: dict[int, list[Origin]] = {}
        self._purpose = TransferTag(shared_text(job))
        self._fuse = fuser(job) if fused else None
        plan = lower(job)
        plan = rewrite(plan, dict(zip(plan.feeds[-2::-1], reversed(frozen), strict=False)))
        if plan.order:
            plan = unroll(plan, self._function)
        elif fused and wrap is None:
            inputs = {r for r, f in zip(plan.feeds, job.feeds, strict=False) if f.kind == "input"}
            plan = replayed(plan, inputs, self._function)
        self._step = self._function(plan)
        positions = {feed.value: position for position, feed in enumerate(job.feeds)}
        self._global = [positions[f.value] for f in job.feeds if f.value.layout is not None]
        self._written = [positions[value] for value in job.writes]
        updates = [op.inputs for op in job.ops if isinstance(op.action, Update)]
        self._changed = self._written + [positions[v] for i in updates for v in i[: len(i) // 2]]
        self._outputs = [_output_maker(value) for value in job.outputs]
        if any(value.spec.device.type == "cpu" for value in positions):
            keep_freed_memory()

    def _function(self, plan: Plan) -> Callable[[list[Any]], list[Any]]:
        plan = self._fuse(plan) if self._fuse else plan
        tuned = tune(plan)
        if self._wrap is not None:
            names = (_name(each.function) for each in plan.instructions)
            tuned = replace(tuned, instructions=tuple(map(self._wrap, tuned.instructions, names)))
        source = Source(tuned)
        function = source.function(_FILENAME)
        self.source += f"{source.text}\n"
        self._origins[id(function.__code__)] = origins = [i.origin for i in plan.instructions]
        explain_lines(function, functools.partial(_position, self.job.name, origins))
        return function

    def run(self, feeds: list[Any], updates: Sequence[Callable[..., None]] = ()) -> list[Any]:
        """Run one step on a real tensor for each feed. Call with torch functions disabled."""
        prepare_feeds(feeds)
        shards = list(feeds)
        for position in self._global:
            shards[position] = feeds[position]._shard()
        if self._written:
            self._refuse_shared_writes(shards)
        try:
            with torch_internals.below_autograd(), torch_internals.no_autocast(), self._purpose:
                results = self._step([*shards, updates])
        except Exception as error:
            self._locate(error)
            raise
        if self._changed:
            # So that an eager backward which saved the old values fails, as it would in eager.
            torch.autograd.graph.increment_version([feeds[position] for position in self._changed])
        for position in self._written:
            if isinstance(feeds[position], GlobalTensor):
                feeds[position]._note_write()
        return [make(result) for make, result in zip(self._outputs, results, strict=True)]

    def _refuse_shared_writes(self, shards: list[torch.Tensor | None]) -> None:
        """A job treats its feeds as separate, so it would miss a write to one in the other."""
        if (pair := overlap(shards, set(self._written))) is not None:
            first, second = (self.job.feeds[position].name for position in pair)
            raise JobError(
                f"{first} and {second} share memory, and {self.job.name} changes one of them "
                "in place; pass a clone"
            )

    def _locate(self, error: Exception) -> None:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            origins, position = self._origins.get(id(frame.f_code), []), line - Source.FIRST_LINE
            if 0 <= position < len(origins):
                error.add_note(f"in {_part(origins[position])}")
                return


def _name(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", "call")
    return name.partition(".")[0].strip("_")


def _part(origin: Origin) -> str:
    return f"the {origin.phase} part of {' at '.join([origin.scope.name, *origin.source[:1]])}"


def _position(graph: str, origins: list[Origin], line: int) -> str:
    position = line - Source.FIRST_LINE
    part = f" ({_part(origins[position])})" if 0 <= position < len(origins) else ""
    return f"the graph {graph}{part}"


def _output_maker(value: Value) -> Callable[[Any], torch.Tensor]:
    if (layout := value.layout) is None:
        return tag
    spec, order = value.spec.resized(value.spec.shape), value.spec.axis_order
    return lambda shard: GlobalTensor._of(
        None if shard is None else dense_in_order(shard, order), spec, layout
    )
