"""Run the requests that wait for a model as one batch. None is held back to wait for others."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from braidflow._tools.serving.model import Model

Outcome = list[np.ndarray] | Exception


class _Request(NamedTuple):
    arrays: Mapping[str, np.ndarray]
    rows: int
    answer: asyncio.Future[list[np.ndarray]]


class Batcher:
    def __init__(self, model: Model, largest_batch: int) -> None:
        self.model, self.largest_batch = model, largest_batch
        self.requests = self.batches = 0
        self._waiting: collections.deque[_Request] = collections.deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "braidflow-serve")

    async def run(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(arrays, self.model.batch_size(arrays), answer))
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
        batch = [self._waiting.popleft()]
        rows = batch[0].rows
        while self._waiting and self._joins(batch[0], self._waiting[0], rows):
            batch.append(self._waiting.popleft())
            rows += batch[-1].rows
        return batch

    def _joins(self, first: _Request, request: _Request, rows: int) -> bool:
        if (total := rows + request.rows) > self.largest_batch or not self.model.allows(total):
            return False
        shared = [name for name, port in self.model.inputs.items() if not port.is_batched]
        return all(first.arrays[n].tobytes() == request.arrays[n].tobytes() for n in shared)

    def _outcomes(self, batch: list[_Request]) -> list[Outcome]:
        try:
            if len(batch) == 1:
                return [self.model.run(batch[0].arrays)]
            joined = {
                name: np.concatenate([request.arrays[name] for request in batch])
                if port.is_batched
                else batch[0].arrays[name]
                for name, port in self.model.inputs.items()
            }
            ends = np.cumsum([request.rows for request in batch])
            outputs = self.model.run(joined)
            if any(output.shape[:1] != (ends[-1],) for output in outputs):
                raise ValueError("an output does not have one row for each row of the inputs")
            parts = [np.split(output, ends[:-1]) for output in outputs]
            return [list(each) for each in zip(*parts, strict=True)]
        except Exception as error:
            if len(batch) == 1:
                return [error]
        # Values such as an index out of range fail only here. Halving finds whose they are.
        half = len(batch) // 2
        return self._outcomes(batch[:half]) + self._outcomes(batch[half:])
