"""Read a loader's epoch so that it can be read again up to any batch.

An epoch follows from the state of the random generators when the loader drew from them. A resumed
run replays the epoch from those states, and a checksum proves that it met the same batches.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np
import torch
import xxhash
from torch.utils import data

from braidflow._base import torch_internals
from braidflow._checkpoint import random_state

States = dict[str, object]

_MOST_DRAWS = 2048  # About 20 MB. A longer record is cut off, and then fails its checksum.
_DEEPEST = 6  # How far into a loader's parts to look for generators.
_WORKERS = "_braidflow_workers"  # A loader's attribute for its copy that has persistent workers.


@dataclasses.dataclass
class EpochRecord:
    """What it takes to replay an epoch. It is the same on every rank, and is saved by field."""

    number: int
    position: int = 0
    checksum: int = 0
    """The checksum of the batches' indices, or of their values if there are no indices."""
    values: int = 0
    """The checksum of the values, if one reader's persistent workers made them."""
    has_ended: bool = False
    is_dealt: bool = False
    """Whether the ranks took turns to read."""
    starts_workers: bool = True
    """False if the workers persist from an earlier epoch, and so draw no seed."""
    seed: int = 0
    draws: dict[int, States] = dataclasses.field(default_factory=dict)
    """For each call of the loader, the states of its generators if other code had moved them."""
    earlier: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The records of the earlier epochs that persistent workers have read."""

    def count(self, checksum: int, values: int = 0) -> None:
        self.position += 1
        self.checksum = xxhash.xxh3_64_intdigest(b"%d" % checksum, seed=self.checksum)
        self.values = values and xxhash.xxh3_64_intdigest(b"%d" % values, seed=self.values)


class OrderSources:
    """What decides a loader's order: the default generators, and its parts' generators and ints.

    An int, such as a count of epochs, is state only once it has changed. The others are settings.
    """

    def __init__(self, loader: object) -> None:
        self.used = {"torch"}
        """The sources that the loader has changed. Any DataLoader draws a seed."""
        self._parts = dict(_parts(loader, "loader"))
        self._settings = self._ints()

    def states(self) -> States:
        states = {name: random_state.state_of(each) for name, each in self._generators().items()}
        changed = {n: value for n, value in self._ints().items() if value != self._settings.get(n)}
        return states | dict.fromkeys(self._settings) | changed

    def restore(self, states: States) -> None:
        generators, present = self._generators(), self.states()
        for name, state in states.items():
            path, _, attribute = name.rpartition(".")
            value = self._settings.get(name) if state is None else state
            if name in generators:
                random_state.set_state(generators[name], state)
            elif type(value) is int and path in self._parts and state != present.get(name):
                setattr(self._parts[path], attribute, value)

    def any_in_dataset(self) -> bool:
        return any(name.startswith("loader.dataset") for name in self._generators())

    def _generators(self) -> dict[str, object]:
        return random_state.defaults() | {
            f"{path}.{name}": value
            for path, part in self._parts.items()
            for name, value in vars(part).items()
            if random_state.is_generator(value) and type(value) is not random.SystemRandom
        }

    def _ints(self) -> dict[str, int]:
        return {
            f"{path}.{name}": value
            for path, part in self._parts.items()
            for name, value in {**vars(type(part)), **vars(part)}.items()
            if type(value) is int and path != "loader" and not name.startswith("__")
        }


def _parts(owner: object, path: str) -> Iterator[tuple[str, object]]:
    if not isinstance(getattr(owner, "__dict__", None), dict) or path.count(".") > _DEEPEST:
        return
    yield path, owner
    for name, value in vars(owner).items():
        if name in ("dataset", "sampler", "batch_sampler", "collate_fn", "transform"):
            yield from _parts(value, f"{path}.{name}")
        elif name in ("datasets", "transforms") and isinstance(value, (list, tuple)):
            for at, item in enumerate(value):
                yield from _parts(item, f"{path}.{name}[{at}]")


class DrawLog:
    """Records the generator states that a loader's calls start from, or sets them in a replay."""

    def __init__(self, sources: OrderSources, record: EpochRecord) -> None:
        self.is_replaying = False
        self.new_draws: dict[int, States] = {}
        self._sources, self._record = sources, record
        self._calls, self._is_in_call = 0, False
        self._after_last_call: States = {}

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Enclose one call of the loader or its sampler."""
        if self._is_in_call:
            yield
            return
        number, self._calls, self._is_in_call = self._calls, self._calls + 1, True
        if self.is_replaying:
            self._sources.restore(self._record.draws.get(number, {}))
        before = self._sources.states()
        try:
            yield
        finally:
            self._is_in_call, after = False, self._sources.states()
            changed = [name for name in before if before[name] != after.get(name)]
            self._sources.used.update(changed)
            used = changed if number else list(before)
            moved = {
                n: before[n]
                for n in used
                if not number or before[n] != self._after_last_call.get(n)
            }
            if moved and not self.is_replaying and len(self._record.draws) < _MOST_DRAWS:
                self.new_draws[number] = moved
            self._after_last_call |= {name: after.get(name) for name in used}


def reads_by_index(loader: object) -> TypeGuard[data.DataLoader[object]]:
    """Whether the batches follow from a batch sampler's indices. Other loaders may do anything."""
    return (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def checksum_of_indices(indices: Iterable[object]) -> int:
    return xxhash.xxh3_64_intdigest(repr(list(indices)).encode())


class IndexSampler:
    """Takes the place of a batch sampler, in a copy of the user's loader."""

    def __init__(self) -> None:
        self.source: Iterable[Any] = ()
        self.draws: DrawLog | None = None
        self.seed = 0
        self.checksums: deque[int] = deque()
        """For the batches whose indices the loader has taken, and that it has not yet yielded."""

    def __iter__(self) -> Iterator[object]:
        self.checksums.clear()
        self._batches = iter(self.source)
        return self

    def __next__(self) -> object:
        if self.draws is None:
            return next(self._batches)
        with self.draws.call():
            indices = next(self._batches)
            indices = list(indices) if isinstance(indices, Iterator) else indices
        self.checksums.append(checksum_of_indices(indices))
        return indices


def has_living_workers(loader: object) -> bool:
    if not isinstance(loader, data.DataLoader):
        return False
    return torch_internals.has_loader_iterator(loader) or _WORKERS in vars(loader)


def stop_workers(loader: object) -> None:
    if isinstance(loader, data.DataLoader):
        torch_internals.drop_loader_iterator(loader)
        vars(loader).pop(_WORKERS, None)


def with_indices(
    loader: data.DataLoader[object], is_fresh: bool
) -> tuple[data.DataLoader[object], IndexSampler]:
    """Return a copy of the loader that reads the indices it is given. Persistent workers stay."""
    if not is_fresh and _WORKERS in vars(loader):
        return vars(loader)[_WORKERS]
    vars(loader).pop(_WORKERS, None)
    own, indices = copy.copy(loader), IndexSampler()
    vars(own)["batch_sampler"] = indices  # A DataLoader refuses the plain assignment.
    torch_internals.drop_loader_iterator(own)
    if loader.persistent_workers:
        vars(loader)[_WORKERS] = own, indices
    return own, indices


@dataclasses.dataclass
class SeededIndices:
    """A batch's indices, which seed the worker that unpickles them.

    So a batch's random transforms are the same whichever worker reads it, and whatever it has
    read before.
    """

    indices: list[int]
    seed: int

    def __reduce__(self) -> tuple[object, ...]:
        return _seeding, (self.indices, self.seed)


def _seeding(indices: list[int], seed: int) -> list[int]:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    return indices
