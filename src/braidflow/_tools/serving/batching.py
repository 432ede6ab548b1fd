"""Run the requests that are waiting for a model as one batch, if its rows are independent."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import traceback
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.job import Job, Op, Value, op_type
from braidflow._tensor.layout.choice import choose, kernel
from braidflow._tensor.layout.layout import B, Layout, Placement, Split
from braidflow._tensor.layout.signatures import base_name
from braidflow._tools.serving.failures import device_fault
from braidflow._tools.serving.model import Model
from braidflow._tools.serving.size_rules import Sizes

Outcome = list[np.ndarray] | Exception
_FILLS = ("full", "ones", "zeros", "empty", "new_full", "new_ones", "new_zeros", "new_empty")
_REPEATS = (*_FILLS, "expand")
_TAKES_SIZES = (*_REPEATS, "view", "unsafe_view")


class _Request(NamedTuple):
    arrays: Mapping[str, np.ndarray]
    sizes: Sizes
    answer: asyncio.Future[list[np.ndarray]]

    @property
    def rows(self) -> int:
        return self.sizes[0]


class Batcher:
    """Joins the requests that wait while the model is busy. None is held back for others."""

    def __init__(self, model: Model, largest_batch: int) -> None:
        self.model, self.largest_batch = model, largest_batch
        self._batched = model.batched
        self.requests = self.batches = 0
        self.fault: str | None = None
        """The error that has left the device unusable, if any has."""
        self._waiting: collections.deque[_Request] = collections.deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "braidflow-serve")

    async def run(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(arrays, self.model.sizes_of(arrays), answer))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await answer

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch = self._take()
            outcomes = await loop.run_in_executor(self._thread, self._outcomes, batch)
            self.requests, self.batches = self.requests + len(batch), self.batches + 1
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.answer.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.answer.set_exception(outcome)
                else:
                    request.answer.set_result(outcome)

    def _take(self) -> list[_Request]:
        """Take the oldest request, and those that can join it. They need the same other sizes."""
        batch, passed = [self._waiting.popleft()], []
        rows = batch[0].rows
        while self._waiting and rows + self._waiting[0].rows <= self.largest_batch:
            if self._joins(batch[0], request := self._waiting.popleft(), rows):
                batch.append(request)
                rows += request.rows
            else:
                passed.append(request)
        self._waiting.extendleft(reversed(passed))
        return batch

    def _joins(self, first: _Request, request: _Request, rows: int) -> bool:
        others = first.sizes[1:]
        if request.sizes[1:] != others or not self.model.allows((rows + request.rows, *others)):
            return False
        shared = [name for name in self.model.inputs if name not in self._batched]
        return all(first.arrays[n].tobytes() == request.arrays[n].tobytes() for n in shared)

    def _outcomes(self, batch: list[_Request]) -> list[Outcome]:
        if self.fault is not None:
            return [RuntimeError(self.fault) for _ in batch]
        try:
            return self._run(batch)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
            self.fault = device_fault(error, self.model.device)
            if len(batch) == 1:
                return [error]
        # Halving finds whose index is out of range, or a batch for which there is memory.
        half = len(batch) // 2
        return self._outcomes(batch[:half]) + self._outcomes(batch[half:])

    def _run(self, batch: list[_Request]) -> list[Outcome]:
        if len(batch) == 1:
            return [self.model.run(batch[0].arrays)]
        joined = {
            name: np.concatenate([request.arrays[name] for request in batch])
            if name in self._batched
            else batch[0].arrays[name]
            for name in self.model.inputs
        }
        ends = np.cumsum([request.rows for request in batch])
        outputs = self.model.run(joined)
        if any(output.shape[:1] != (ends[-1],) for output in outputs):
            raise ValueError("an output does not have one row for each row of the inputs")
        parts = [np.split(output, ends[:-1]) for output in outputs]
        return [list(each) for each in zip(*parts, strict=True)]


def rows_are_independent(model: Model) -> bool:
    """Tell whether a model treats each row alone, so that requests may share a batch.

    The SBP rules answer this. Inputs split by rows over two ranks must give outputs split by rows,
    with no communication, and with no op that needs to know which rows its rank has.
    """
    if not model.batched or (general := model.general()) is None or not general[0].is_linear(0):
        return False
    case, job = general
    if not model.has_rule:
        return _splits_by_rows(model.job((2,)), model.job((3,)), 2)

    def at(rows: int, rest: list[int]) -> Job:
        return case.job_at(job, model.axes, (rows, *rest))

    # A slice such as `x[:8]` tells the rows apart only in a large batch.
    largest = [axis.values[-1] for axis in model.axes]
    pairs = (2, *model.default_sizes[1:]), (max(2, largest[0] - 1) // 2 * 2, *largest[1:])
    try:
        return all(
            _splits_by_rows(at(rows, rest), at(rows + 1, rest), rows) for rows, *rest in pairs
        )
    except SavedModelError:
        return False


def _splits_by_rows(job: Job, larger: Job, rows: int) -> bool:
    """`job` is for so many rows, and `larger` for one more."""
    if [op_type(op) for op in job.ops] != [op_type(op) for op in larger.ops]:
        return False
    ranks = Placement("cpu", [0, 1])
    whole, by_rows = Layout(ranks, [B]), Layout(ranks, [Split(0)])
    layouts: dict[Value, Layout] = {
        feed.value: whole if feed.value.spec.shape == other.value.spec.shape else by_rows
        for feed, other in zip(job.feeds, larger.feeds, strict=True)
    }
    for op, other in zip(job.ops, larger.ops, strict=True):
        assert op.call is not None and other.call is not None
        name, present = base_name(op.call.op), tuple(layouts[value] for value in op.inputs)
        follows = (op.call.args, op.call.kwargs) != (other.call.args, other.call.kwargs)
        if follows and name.lstrip("_") not in _TAKES_SIZES:
            return False
        if name in _FILLS or all(layout == whole for layout in present):
            if (grown := _grown_axes(op, other)) and (name not in _REPEATS or len(grown) > 1):
                return False
            layouts.update(dict.fromkeys(op.outputs, whole))
            if grown:  # Every row is the same, so each rank can make its own.
                if op.outputs[0].spec.shape[grown[0]] != rows:
                    return False
                layouts[op.outputs[0]] = Layout(ranks, [Split(grown[0])])
        elif op.outputs:
            choice = choose(op.call, present)
            if choice.inputs != present or any(each.partial_axes for each in choice.produced):
                return False
            own = kernel(op.call, choice, 1)
            reshapes = name.lstrip("_") in (*_TAKES_SIZES, "squeeze", "unsqueeze")
            if not reshapes and own != (op.call.op, op.call.args, op.call.kwargs):
                return False
            layouts.update(zip(op.outputs, choice.outputs, strict=True))
    return all(
        layouts[value].plain() == by_rows
        and (value.spec.shape[0], other.spec.shape) == (rows, (rows + 1, *value.spec.shape[1:]))
        for value, other in zip(job.outputs, larger.outputs, strict=True)
    )


def _grown_axes(op: Op, larger: Op) -> list[int]:
    return [
        axis
        for value, other in zip(op.outputs, larger.outputs, strict=True)
        for axis, (a, b) in enumerate(zip(value.spec.shape, other.spec.shape, strict=True))
        if a != b
    ]
