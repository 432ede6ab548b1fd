"""How the ranks share a save or a load: who handles which elements, and all failing together."""

from __future__ import annotations

import collections
import itertools
import json
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from braidflow._base import errors
from braidflow._tensor.comm import groups, health, world
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.regions import Region, Runs, Shape

_T = TypeVar("_T")

# A failure keeps its class on the other ranks. The last stands for every other exception.
_ERRORS = (errors.NoCheckpointError, errors.UnsuitableCheckpointError, errors.CheckpointError)
_WORTH_CUTTING = 1 << 18  # Elements. A smaller replica goes whole to the least loaded rank.


class Gather(Protocol):
    """Returns the value of each rank that takes part, in rank order. Values travel as JSON."""

    def __call__(self, value: _T, /) -> list[_T]: ...


def gather_alone(value: _T) -> list[_T]:
    return [value]


def gather_all(value: _T) -> list[_T]:
    return list(groups.gather_values(value).values())


def run_together(gather: Gather, action: Callable[[], _T]) -> list[_T]:
    """Run `action` on each rank and return all results. If one rank fails, all raise.

    `action` must not communicate.
    """
    try:
        result = action()
    except Exception as error:
        kind = next((at for at, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        gather((None, (kind, f"on rank {world.get_rank()}, {error}")))
        raise
    outcomes: list[tuple[_T, tuple[int, str] | None]] = gather((result, None))
    for _, failure in outcomes:
        if failure is not None:
            raise _ERRORS[failure[0]](failure[1])
    return [result for result, _ in outcomes]


def on_first_rank(action: Callable[[], _T], failure: type[Exception]) -> _T:
    """Run `action` on rank 0. All ranks get its result, or its error's text as a `failure`."""
    if world.get_world_size() == 1:
        return action()
    results, message = [], ""
    if world.get_rank() == 0:
        try:
            results.append(action())
        except Exception as error:
            message = str(error)
    results, message = gather_all((results, message))[0]
    if not results:
        raise failure(message)
    return results[0]


class StoreGather:
    """Gathers through the store, for a background thread: the process groups are training's."""

    def __init__(self, token: str) -> None:
        self._store = world.store().clone()  # type: ignore[attr-defined]
        self._prefix = f"checkpoint/{token}"
        self._rounds = itertools.count()
        self._keys: list[str] = []

    def __call__(self, value: _T) -> list[_T]:
        number = next(self._rounds)
        keys = [f"{self._prefix}/{number}/{rank}" for rank in range(world.get_world_size())]
        self._keys += keys
        self._store.set(keys[world.get_rank()], json.dumps(value))
        self._wait_for(lambda: self._store.check(keys))
        return [json.loads(self._store.get(key)) for key in keys]

    def close(self) -> None:
        """Delete the keys. Rank 0 may host the store, so it leaves last."""
        left = f"{self._prefix}/left"
        self._store.add(left, 1)
        if world.get_rank() == 0:
            self._wait_for(lambda: self._store.add(left, 0) == world.get_world_size())
            for key in (*self._keys, left):
                self._store.delete_key(key)

    def _wait_for(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + (limit := self._store.timeout.total_seconds())
        with health.Waiting([r for r in range(world.get_world_size()) if r != world.get_rank()]):
            while not is_done():
                if time.monotonic() > deadline:
                    raise errors.CheckpointError(f"a rank has not saved in {limit:.0f} s")
                time.sleep(0.01)


class Divider:
    """Divides tensors among the ranks, so that just one writes or checks each element.

    Every rank must ask about the same tensors in the same order.
    """

    def __init__(self) -> None:
        self._loads: dict[int, int] = collections.defaultdict(int)

    def own_region(self, shape: Shape, layout: Layout) -> Region | None:
        """Return the part of its shard that this rank is responsible for, if any."""
        replicas: dict[Region, list[int]] = {}
        for rank in layout.members:
            replicas.setdefault(layout.region(shape, rank), []).append(rank)
        parts = {}
        for region, ranks in replicas.items():
            if regions.size_of(region) < _WORTH_CUTTING:
                parts[min(ranks, key=self._loads.__getitem__)] = region
            else:
                parts |= {rank: _part(region, len(ranks), at) for at, rank in enumerate(ranks)}
        for rank, region in parts.items():
            self._loads[rank] += regions.size_of(region)
        mine = parts.get(world.get_rank())
        return mine if mine is not None and regions.size_of(mine) else None


def _part(region: Region, parts: int, index: int) -> Region:
    """Cut a region evenly along its first axis that is longer than 1, and return one part."""
    shape = regions.shape_of(region)
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    runs = _between(region[axis], *regions.balanced(shape[axis], parts, index))
    return (*region[:axis], runs, *region[axis + 1 :])


def _between(runs: Runs, first: int, last: int) -> Runs:
    """Return the indices at the positions from `first` up to `last`."""
    found, passed = [], 0
    for start, stop in runs:
        low, high = max(start, start + first - passed), min(stop, start + last - passed)
        found += [(low, high)] if low < high else []
        passed += stop - start
    return tuple(found)
