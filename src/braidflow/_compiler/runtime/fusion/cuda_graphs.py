"""Replay a step on one GPU as a CUDA graph: all of it but the optimizer's own kernel."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime import binding, kernels
from braidflow._compiler.runtime.fusion.inductor import warn_once
from braidflow._tensor.layout.calls import Operand

Function = Callable[[list[Any]], list[Any]]
Recording = tuple[Callable[[], None], list[Any]]
"""A function that repeats a call on the same memory, and the tensors in which its results land."""

_ON_THE_DEVICE = (
    *(Tensor.copy_, Tensor.contiguous, torch.clone, binding.restride),
    *(kernels.projected_loss, kernels.logits_gradient, kernels.per_label),
)
_latest: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def replayed(plan: Plan, inputs: set[Register], function_of: Callable[[Plan], Function]) -> Plan:
    """Put one call in the place of the instructions before the update, if a graph can hold them."""
    updates = [each for each in plan.instructions if each.function is binding.update]
    body = plan.instructions[: len(plan.instructions) - len(updates)]
    writes_input = any(each.function is Tensor.copy_ and each.inputs[0] in inputs for each in body)
    if plan.order or not body or writes_input or not all(map(_can_be_recorded, body)):
        return plan
    read = {register for each in body for register in each.inputs}
    feeds = tuple(feed for feed in plan.feeds if feed in read)
    made = {register for each in body for register in each.outputs}
    grads = [register for each in updates for register in each.inputs if register in made]
    kept = [*dict.fromkeys(filter(None, plan.outputs))]
    results = tuple(dict.fromkeys([*kept, *grads]))
    function = function_of(replace(plan, feeds=feeds, instructions=body, outputs=results))
    replay = Replay(plan.name, function, [feed in inputs for feed in feeds], len(kept))
    call = Instruction.calling(replay, feeds, results, body[0].origin, True)
    call = replace(call, returns=[*map(Operand, range(len(results)))])
    return replace(plan, instructions=(call, *updates))


def _can_be_recorded(instruction: Instruction) -> bool:
    if not all(map(_is_on_gpu, instruction.inputs + instruction.outputs)):
        return False
    if isinstance(op := instruction.function, torch_internals.OpOverload):
        # Only the default generator gives new numbers in each replay.
        return op.namespace == "aten" and instruction.kwargs.get("generator") is None
    return op in _ON_THE_DEVICE


def _is_on_gpu(register: Register) -> bool:
    return register.spec is not None and register.spec.device.type == "cuda"


class Replay:
    """A graph holds addresses, so it is recorded once the variables have stayed where they are."""

    __name__ = "cuda_graph"

    def __init__(self, job: str, function: Function, is_input: list[bool], kept: int) -> None:
        """The first `kept` results go to the user. The others may change at the next call."""
        self._job, self._function, self._is_input, self._kept = job, function, is_input, kept
        self._places: list[Any] | None = None
        self._recording: Recording | None = None
        self._inputs: dict[int, Tensor] = {}
        self._has_failed = False

    def __call__(self, *feeds: Tensor) -> list[Any]:
        pairs = zip(feeds, self._is_input, strict=True)
        places = [feed.stride() if is_input else feed.data_ptr() for feed, is_input in pairs]
        if places != self._places or self._has_failed:
            self._places, self._recording = places, None
            return self._function(list(feeds))
        if self._recording is None and not self._record(feeds):
            return self._function(list(feeds))
        assert self._recording is not None
        for position, room in self._inputs.items():
            room.copy_(feeds[position])
        repeat, results = self._recording
        repeat()
        return [*(result.clone() for result in results[: self._kept]), *results[self._kept :]]

    def _record(self, feeds: tuple[Tensor, ...]) -> bool:
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = {n: x.clone() for n, x in enumerate(feeds) if self._is_input[n]}
        operands = [self._inputs.get(position, feed) for position, feed in enumerate(feeds)]
        try:
            self._recording = _recorded(self._job, lambda: self._function(list(operands)))
        except RuntimeError as error:
            warn_once(f"{self._job} runs without a CUDA graph, which could not be recorded", error)
            self._has_failed = True
        return not self._has_failed


def _recorded(job: str, call: Callable[[], list[Any]]) -> Recording:
    """Recording runs nothing. A job's plans never run at once, so they share one memory pool."""
    graph, other = torch.cuda.CUDAGraph(), _latest.get(job)
    with torch.cuda.graph(graph, other and other.pool(), capture_error_mode="thread_local"):
        results = call()
    _latest[job] = graph
    return graph.replay, results
