"""Take a step on all ranks, so that a failure on one is raised on every one."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable
from typing import Any

from braidflow._base import errors
from braidflow._tensor.comm import groups, health, world

Gather = Callable[[Any], list[Any]]
"""Gives the JSON value of each rank that takes part."""

_KINDS = (errors.NoCheckpointError, errors.UnsuitableCheckpointError, errors.CheckpointError)


def alone(value: Any) -> list[Any]:
    return [value]


def everyone(value: Any) -> list[Any]:
    return list(groups.gather_values(value).values())


def together(gather: Gather, action: Callable[[], Any]) -> list[Any]:
    """Return each rank's result. `action` must not communicate."""
    try:
        result = action()
    except Exception as error:
        kind = next((at for at, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
        gather([None, [kind, f"on rank {world.get_rank()}, {error}"]])
        raise
    told = gather([result, None])
    for _, failure in told:
        if failure is not None:
            raise _KINDS[failure[0]](failure[1])
    return [result for result, _ in told]


def on_first_rank(action: Callable[[], Any], failure: type[Exception]) -> Any:
    """Run an action once. All ranks get its result, or its error's text as a `failure`."""
    if world.get_world_size() == 1:
        return action()
    outcome = None
    if world.get_rank() == 0:
        try:
            outcome = [True, action()]
        except Exception as error:
            outcome = [False, str(error)]
    passed, result = everyone(outcome)[0]
    if not passed:
        raise failure(result)
    return result


class ThroughStore:
    """Gathers for a background thread, which must keep off the groups that training uses."""

    def __init__(self, token: str) -> None:
        self._store = world.store().clone()  # type: ignore[attr-defined]
        self._prefix = f"checkpoint/{token}"
        self._rounds = itertools.count()
        self._keys: list[str] = []

    def __call__(self, value: Any) -> list[Any]:
        number = next(self._rounds)
        keys = [f"{self._prefix}/{number}/{rank}" for rank in range(world.get_world_size())]
        self._keys += keys
        self._store.set(keys[world.get_rank()], json.dumps(value))
        self._wait_for(lambda: self._store.check(keys))
        return [json.loads(self._store.get(key)) for key in keys]

    def close(self) -> None:
        """Rank 0 may host the store, so it leaves last."""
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
