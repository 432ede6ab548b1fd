"""Streams of batches, which threads read and decode ahead of their use.

A batch depends only on a seed, on its number and on how many shards the data is dealt to, and so
does every random draw for it. A stream's position is therefore those three numbers, on every rank
and whatever has been read ahead. Any number of ranks can go on from it, with the same shards.

A decoder does not run when it is called. It adds an `Op` to a chain, and the chain runs on each row
once something asks for its `Result`. The stream then computes the results that recent batches were
asked for on the coming batches too. Eager code and jobs get their data in this one way.
"""

from __future__ import annotations

import abc
import collections
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from braidflow._base import rank_variables
from braidflow._base.errors import DataError, UnsuitableCheckpointError
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.regions import Shape, balanced

_MOST_THREADS = 16
_REMEMBERED_BATCHES = 8
"""A result that none of so many batches was asked for is no longer computed ahead."""


class Share(NamedTuple):
    """Which rows of each batch this process reads."""

    batch_size: int
    """Of all shards together."""
    rows: range
    shards: int
    """How many take their rows from different data: at first, the ranks that are not replicas."""
    layout: Layout | None = None

    @classmethod
    def local(cls, batch_size: int, shards: int, index: int) -> Share:
        """Each process has a batch of its own."""
        rows = range(index * batch_size, (index + 1) * batch_size)
        return cls(batch_size * shards, rows, shards)

    @classmethod
    def whole(cls, batch_size: int, shards: int = 1) -> Share:
        """One process reads every shard."""
        return cls(batch_size, range(batch_size), shards)

    @classmethod
    def of_layout(cls, batch_size: int, layout: Layout) -> Share:
        rank = rank_variables.get_rank()
        runs = layout.region((batch_size,), rank)[0] if layout.holds(rank) else ()
        return cls(batch_size, range(*runs[0]) if runs else range(0), layout.parts_along(0), layout)

    def pieces(self) -> Iterator[tuple[int, int, slice]]:
        """Yield each shard that this process needs, its count of rows, and which it keeps."""
        for shard in range(self.shards):
            first, end = balanced(self.batch_size, self.shards, shard)
            if (start := max(first, self.rows.start)) < (stop := min(end, self.rows.stop)):
                yield shard, end - first, slice(start - first, stop - first)

    @property
    def length(self) -> int:
        """The first size of the tensors that the program sees."""
        return self.batch_size if self.layout else len(self.rows)


class Rows(NamedTuple):
    """This process's rows of one batch."""

    values: Sequence[Any] | np.ndarray
    origins: Sequence[object] = ()
    """Where each came from, for errors."""


@dataclass(frozen=True)
class Reading(abc.ABC):
    """What a reader reads: a value that holds its arguments, and no state."""

    share: Share

    @property
    def order(self) -> tuple[int, ...]:
        """The arguments that decide the order. A saved position lists them."""
        return ()

    @abc.abstractmethod
    def batches(self, seed: int, start: int) -> Iterator[Rows]:
        """Return the batches from number `start` on. An error must not end the iterator."""


class Op(NamedTuple):
    """`function(value, *arguments)` for one row. Bad data makes it raise a `ValueError`."""

    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()
    draw: tuple[int | None, int] | None = None
    """For a random op, which gets a generator as its last argument: its seed, or None for the
    stream's, and how many ops with that seed came before it in the batch."""


class Result(NamedTuple):
    """What a chain of ops makes of a batch: one array of rows of this shape, or else a list."""

    ops: tuple[Op, ...] = ()
    shape: Shape | None = None
    dtype: np.dtype | None = None

    @property
    def is_read_whole(self) -> bool:
        """Whether the reading itself gives the array."""
        return self.shape is not None and not self.ops


Values = np.ndarray | list[Any]
_Task = Future[dict[Result, tuple[int, str]]]
"""Fills some rows. For each result that failed, it gives the first bad row and the cause."""


class Batch:
    """One batch, which may still be on its way, and the results that are being made of it."""

    def __init__(
        self,
        rows: Future[Rows] | Rows,
        share: Share,
        position: tuple[int, int] = (0, 0),
        workers: _Workers | None = None,
    ) -> None:
        self.share, self._rows, self._position, self._workers = share, rows, position, workers
        self._started: dict[Result, tuple[Values, list[_Task]]] = {}

    def rows(self) -> Rows:
        return _arrived(self._rows)

    def derived(self, rows: Rows, share: Share) -> Batch:
        """Return a batch that was made from this one. Nothing is computed ahead for it."""
        workers = self._workers and self._workers._replace(asked={})
        return Batch(rows, share, self._position, workers)

    def get(self, results: Sequence[Result]) -> list[Values]:
        """Return results, of which each is the caller's own."""
        if self._workers is not None and self._workers.process != os.getpid():
            self._workers, self._started = None, {}
        if self._workers is not None:
            self._workers.asked.update(dict.fromkeys(results, self._position[1]))
        self.start(results)
        found, origins = list[Any](), self.rows().origins
        for result in results:
            if result.is_read_whole:
                found.append(np.asarray(self.rows().values, result.dtype))
                continue
            if result not in self._started:  # It is listed twice.
                self.start([result])
            values, tasks = self._started.pop(result)
            for failures in map(Future.result, tasks):
                if result in failures:
                    row, cause = failures[result]
                    raise DataError(f"{origins[row] if origins else f'element {row}'}: {cause}")
            found.append(values)
        return found

    def start(self, results: Sequence[Result]) -> None:
        count = len(self.share.rows)
        outputs: dict[Result, Values] = {
            each: [None] * count
            if each.shape is None
            else np.empty((count, *each.shape), each.dtype)
            for each in results
            if each not in self._started and not each.is_read_whole
        }
        if not outputs:
            return
        seed, number = self._position
        fill = functools.partial(_fill, self._rows, outputs, seed, number, self.share.rows.start)
        if self._workers is None:
            tasks: list[_Task] = [_done(fill, range(count))]
        else:
            parts = min(count, 2 * _thread_count())
            chunks = (range(*balanced(count, parts, part)) for part in range(parts))
            tasks = [_submit(self._workers.decoders, fill, chunk) for chunk in chunks]
        self._started |= {each: (values, tasks) for each, values in outputs.items()}


def _submit(threads: ThreadPoolExecutor, task: Callable[..., Any], argument: object) -> Future[Any]:
    try:
        return threads.submit(task, argument)
    except RuntimeError:  # The main thread has ended, and with it Python's pools.
        threads.shutdown()
        return _done(task, argument)


def _done(task: Callable[..., Any], argument: object) -> Future[Any]:
    future = Future[Any]()
    try:
        future.set_result(task(argument))
    except DataError as error:
        future.set_exception(error)
    return future


def _arrived(rows: Future[Rows] | Rows) -> Rows:
    return rows.result() if isinstance(rows, Future) else rows


def _fill(
    rows: Future[Rows] | Rows,
    outputs: dict[Result, Values],
    seed: int,
    number: int,
    first_row: int,
    chunk: range,
) -> dict[Result, tuple[int, str]]:
    """Run the chains on some rows. The ops that chains have in common run once for each row."""
    slots: dict[tuple[Op, ...], int] = {}
    chains = [
        [(slots.setdefault(each.ops[: at + 1], len(slots)), op) for at, op in enumerate(each.ops)]
        for each in outputs
    ]
    values, failures = _arrived(rows).values, dict[Result, tuple[int, str]]()
    for row in chunk:
        known: dict[int, object] = {}
        for (result, output), chain in zip(outputs.items(), chains, strict=True):
            value = values[row]
            try:
                for slot, (function, arguments, draw) in chain:
                    if slot not in known:
                        if draw is not None:
                            own = seed if draw[0] is None else draw[0]
                            rng = np.random.default_rng([own, number, first_row + row, 1 + draw[1]])
                            arguments = (*arguments, rng)
                        known[slot] = function(value, *arguments)
                    value = known[slot]
                output[row] = value
            except ValueError as error:
                failures.setdefault(result, (row, str(error)))
    return failures


class _Workers(NamedTuple):
    reader: ThreadPoolExecutor
    decoders: ThreadPoolExecutor
    asked: dict[Result, int]
    """The number of the last batch that was asked for each result."""
    process: int
    """The one in which the threads run. A forked child has none of its parent's."""


class Stream:
    """A reading with a position. Its threads start at the first batch, and end when it is freed."""

    def __init__(self, reading: Reading, seed: int, number: int = 0) -> None:
        self.reading, self._seed, self._number = reading, seed, number
        self._ahead: collections.deque[Batch] = collections.deque()
        self._workers: _Workers | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Stream, (self.reading, self._seed, self._number)

    def tell(self) -> list[int]:
        share = self.reading.share
        numbers = self._seed, self._number, share.shards, share.batch_size, *self.reading.order
        return [*map(int, numbers)]

    def mismatch(self, position: Sequence[int]) -> str | None:
        """Return why the stream cannot go on from a saved position."""
        is_numbers = isinstance(position, Sequence) and all(type(n) is int for n in position)
        if not is_numbers or len(position) < 4 or min(position) < 0 or not position[2]:
            raise UnsuitableCheckpointError(f"{position!r} is not the position of a reader")
        (_, number, _, size, *order), (_, _, _, own_size, *own_order) = position, self.tell()
        if number and size != own_size:
            return f"it has read batches of {size} on all ranks together, not of {own_size}"
        if number and order != own_order:
            return "it has read other parts, or in another order"
        return None

    def accepts(self, position: Sequence[int], strict: bool) -> bool:
        if (cause := self.mismatch(position)) is None:
            return True
        if strict:
            raise UnsuitableCheckpointError(
                f"a saved reader cannot go on: {cause}. Give it the same arguments, or load "
                "without its position, by strict=False or in functions ignore_mismatch=True"
            )
        warnings.warn(f"a saved reader's position is left out: {cause}", stacklevel=2)
        return False

    def seek(self, position: Sequence[int]) -> None:
        if list(position) != self.tell():
            (self._seed, self._number, shards), self._workers = position[:3], None
            if [*position[3:]] == self.tell()[3:]:  # Else it has read nothing yet.
                share = self.reading.share._replace(shards=shards)
                self.reading = replace(self.reading, share=share)
            self._ahead.clear()

    def take(self, ahead: int = 2) -> Batch:
        """Return the next batch, and go on to prepare `ahead` more."""
        share = self.reading.share
        if not share.rows:
            self._number += 1
            return Batch(Rows([]), share)
        if self._workers is None or self._workers.process != os.getpid():
            self._workers = self._start()
        workers, waiting = self._workers, self._ahead
        for number in range(self._number + len(waiting), self._number + ahead + 1):
            rows = _submit(workers.reader, next, self._batches)
            waiting.append(Batch(rows, share, (self._seed, number), workers))
        for result, number in list(workers.asked.items()):
            if number < self._number - _REMEMBERED_BATCHES:
                del workers.asked[result]
        for batch in waiting if workers.asked else ():
            batch.start(list(workers.asked))
        self._number += 1
        return waiting.popleft()

    def _start(self) -> _Workers:
        self._batches = self.reading.batches(self._seed, self._number)
        self._ahead.clear()
        reader = ThreadPoolExecutor(1, "braidflow-read")
        decoders = ThreadPoolExecutor(_thread_count(), "braidflow-decode")
        return _Workers(reader, decoders, {}, os.getpid())


def _thread_count() -> int:
    """Share the cores that this process may use among the ranks of its host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = rank_variables.get_world_size() // rank_variables.get_node_size()
    return max(1, min((cores or 1) // ranks, _MOST_THREADS))
