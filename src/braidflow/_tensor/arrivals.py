"""Gather the rows of a parameter that other ranks have updated, after their step has returned.

The rows arrive straight in the parameter's memory. Meanwhile the parameter has no `_local`, so
whatever reads it waits, and needs nothing more of the other ranks. If any other tensor shares that
memory, a read of it could not be noticed, and so the step itself waits.
"""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import RankError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.comm.transport import Wait

_by_shard: weakref.WeakValueDictionary[int, Arrival] = weakref.WeakValueDictionary()
_on_gloo: list[Arrival] = []
"""Gloo's transfers must outlive a parameter that is dropped, and end before the process does."""
_lock = threading.RLock()


class Arrival:
    """The shard of a parameter, with the gather that is filling it."""

    def __init__(self, shard: Tensor, wait: Wait) -> None:
        self.shard = shard
        self._wait: Wait | None = wait
        self._failure: RankError | None = None
        self._stream = torch.cuda.current_stream(shard.device) if shard.is_cuda else None
        _by_shard[id(shard)] = self

    def finish(self) -> Tensor:
        with _lock:
            if self._failure is not None:  # The shard has rows of two steps, and stays so.
                raise self._failure
            if self._wait is not None:
                try:
                    self._wait_on_streams(self._wait)
                except RankError as error:
                    self._failure = error
                    raise
                self._wait = None
        return self.shard

    def _wait_on_streams(self, wait: Wait) -> None:
        """On a GPU only a stream waits: that of the step, and that of the reader."""
        if self._stream is None or self._stream == torch.cuda.current_stream(self.shard.device):
            return wait()
        with torch.cuda.stream(self._stream):
            wait()
        torch.cuda.current_stream(self.shard.device).wait_stream(self._stream)


def arrived(shard: Tensor) -> Tensor:
    """Return a shard from `GlobalTensor._arriving_shard`, once it is complete."""
    arrival = _by_shard.get(id(shard))
    return shard if arrival is None else arrival.finish()


def gather_shares(parameters: Sequence[tuple[Any, Sequence[int]]]) -> None:
    """Start gathering each global tensor among its ranks, which have equal blocks of it."""
    _finish_on_gloo()
    awaited: list[Callable[[], object]] = []
    for parameter, ranks in parameters:
        # A new alias, so that whoever still has the old one counts as sharing the memory.
        shard = parameter._local = parameter._local.detach()
        group = groups.background_group(ranks, shard.device.type)
        # In shared memory, data moves only while both ranks wait for it.
        goes_on = isinstance(group, BackendGroup) and not torch_internals.shares_storage(shard)
        rows = shard.contiguous().view(len(ranks), -1)
        wait = group.all_gather(rows, rows[group.ranks.index(world.get_rank())])
        if not shard.is_contiguous():
            awaited += [wait, functools.partial(shard.copy_, rows.view(shard.shape))]
        elif not goes_on:
            awaited.append(wait)
        else:
            parameter._arrival = Arrival(shard, wait)
            del parameter._local
            if shard.is_cpu:
                _finish_before_leaving(os.getpid())
                _on_gloo.append(parameter._arrival)
    for finish in awaited:
        finish()


def _finish_on_gloo() -> None:
    while _on_gloo:
        _on_gloo[0].finish()
        del _on_gloo[0]


@functools.cache
def _finish_before_leaving(process: int) -> None:
    """Peers may still need this rank's rows when it exits, and a fork has no gloo."""

    def at_exit() -> None:
        if hasattr(sys, "ps1") or not hasattr(sys, "last_value"):
            _finish_on_gloo()

    atexit.register(at_exit)
    multiprocessing.util.Finalize(None, at_exit, exitpriority=0)  # Its forks skip `atexit`.
    os.register_at_fork(before=_finish_on_gloo)
