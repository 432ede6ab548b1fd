"""Replay a step on one GPU as a CUDA graph: all of it but the optimizer's own kernel."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.plan import Builtin, CudaGraphPlan, Instruction, Plan, Register
from braidflow._compiler.runtime import kernels
from braidflow._compiler.runtime.codegen import PlanFunction
from braidflow._compiler.runtime.fusion.inductor import warn_once

Recording = tuple[Callable[[], None], list[Tensor]]
"""A function that repeats a call on the same memory, and the tensors in which its results land."""

_DEVICE_ONLY = (
    *(Builtin.COPY, Builtin.CONTIGUOUS, Builtin.CLONE, Builtin.RESTRIDE),
    *(kernels.projected_loss, kernels.logits_gradient, kernels.per_label),
)
"""Beside ATen's ops, the operations that do nothing on the host that a replay would miss."""
_latest_graphs: weakref.WeakValueDictionary[str, torch.cuda.CUDAGraph]
_latest_graphs = weakref.WeakValueDictionary()


def with_cuda_graph(plan: Plan, inputs: Collection[Register], fuse: Callable[[Plan], Plan]) -> Plan:
    """Replace the instructions before the update by one replay, if a CUDA graph can hold them."""
    updates = [each for each in plan.instructions if each.op is Builtin.UPDATE]
    body = plan.instructions[: len(plan.instructions) - len(updates)]
    writes_input = any(each.op is Builtin.COPY and each.inputs[0] in inputs for each in body)
    if plan.order or not body or writes_input or not all(map(_can_be_recorded, body)):
        return plan
    read = {register for each in body for register in each.inputs}
    feeds = tuple(feed for feed in plan.feeds if feed in read)
    made = {register for each in body for register in each.outputs}
    grads = [register for each in updates for register in each.inputs if register in made]
    returned = [*dict.fromkeys(filter(None, plan.outputs))]
    results = tuple(dict.fromkeys([*returned, *grads]))
    recorded = fuse(Plan("cuda_graph", plan.rank, feeds, body, results))
    op = CudaGraphPlan(recorded, tuple(feed in inputs for feed in feeds), len(returned))
    call = Instruction.calling(op, feeds, results, body[0].origin, has_effect=True)
    return replace(plan, instructions=(call, *updates))


def _can_be_recorded(instruction: Instruction) -> bool:
    if not all(map(_is_on_gpu, instruction.inputs + instruction.outputs)):
        return False
    if isinstance(op := instruction.op, OpOverload):
        # Only the default generator gives new numbers in each replay.
        return op.namespace == "aten" and instruction.kwargs.get("generator") is None
    return op in _DEVICE_ONLY


def _is_on_gpu(register: Register) -> bool:
    return register.spec is not None and register.spec.device.type == "cuda"


class Replay:
    """Runs a `CudaGraphPlan`.

    A CUDA graph holds addresses, so it is recorded when a call finds the variables where the call
    before it did. Until then, `function` runs.
    """

    __name__ = "cuda_graph"

    def __init__(self, job: str, function: PlanFunction, op: CudaGraphPlan) -> None:
        self._job, self._function = job, function
        self._is_input, self._returned = op.is_input, op.returned
        self._places: list[tuple[int, ...] | int] | None = None
        """The strides of each input and the address of each other feed, at the last call."""
        self._recording: Recording | None = None
        self._inputs: dict[int, Tensor] = {}
        """The tensors from which the recording reads its inputs."""
        self._has_failed = False

    def __call__(self, *feeds: Tensor) -> list[Tensor]:
        pairs = zip(feeds, self._is_input, strict=True)
        places = [feed.stride() if is_input else feed.data_ptr() for feed, is_input in pairs]
        if places != self._places or self._has_failed:
            self._places, self._recording = places, None
            return self._function(list(feeds))
        if self._recording is None and not self._record(feeds):
            return self._function(list(feeds))
        assert self._recording is not None
        for position, tensor in self._inputs.items():
            tensor.copy_(feeds[position])
        repeat, results = self._recording
        repeat()
        returned = [result.clone() for result in results[: self._returned]]
        return returned + results[self._returned :]

    def _record(self, feeds: Sequence[Tensor]) -> bool:
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = {n: x.clone() for n, x in enumerate(feeds) if self._is_input[n]}
        operands = [self._inputs.get(position, feed) for position, feed in enumerate(feeds)]
        try:
            self._recording = _recorded(self._job, lambda: self._function(list(operands)))
        except RuntimeError as error:
            warn_once(f"{self._job} runs without a CUDA graph, which could not be recorded", error)
            self._has_failed = True
        return not self._has_failed


def _recorded(job: str, call: Callable[[], list[Tensor]]) -> Recording:
    """Record a call without running it. A job's plans never run at once, so they share a pool."""
    graph, other = torch.cuda.CUDAGraph(), _latest_graphs.get(job)
    pool = torch.cuda.graph_pool_handle() if other is None else other.pool()
    stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            results = call()
    except BaseException:
        # If ending the capture raises, PyTorch skips its own cleanup.
        torch.cuda.set_stream(stream)
        torch_internals.stop_allocating_to_pool(pool)
        # The generator of PyTorch 2.11 refuses to draw until some capture has ended well.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device=stream.device)
        raise
    _latest_graphs[job] = graph
    return graph.replay, results
