"""A quick test that some Python state still holds the very objects that it held.

Every call of a graph looks at its modules, its optimizers and all that `build` has read, and nearly
always finds nothing new. So each such look keeps its answer, with a watch on what it came from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from operator import call, is_
from typing import Any, NamedTuple

Read = tuple[Callable[[], object], object]
"""A function, and the object that it must return."""


class Watch:
    """Holds while each read gives its object, and each container has the same items in order."""

    def __init__(
        self,
        reads: Iterable[Read],
        containers: Iterable[Collection[Any]] = (),
        empty: Iterable[Collection[Any]] = (),
    ) -> None:
        """A dict's items are its keys and its values. The watch keeps all items alive.

        Those in `empty` must have no items, whatever they have now.
        """
        reads, containers = list(reads), list(containers)
        views = [view for each in containers if each for view in _views_of(each)]
        items = [tuple(view) for view in views]
        self._parts = Parts(
            (*empty, *(each for each in containers if not each)),
            tuple(views),
            tuple(map(len, items)),
            tuple(chain(*items)),
            tuple([get for get, _ in reads]),
            tuple([value for _, value in reads]),
            tuple([part for get, _ in reads for part in _taken_apart(get)]),
        )

    def holds(self) -> bool:
        return compare(self._parts)

    def as_read(self) -> Read:
        """Return what lets another watch include this one."""
        return functools.partial(compare, self._parts), True


def _views_of(container: Collection[Any]) -> list[Collection[Any]]:
    return [container, container.values()] if isinstance(container, dict) else [container]


def _taken_apart(get: Callable[[], object]) -> tuple[object, ...]:
    if type(get) is functools.partial and not get.keywords:
        return len(get.args), get.func, *get.args
    return 0, get


class Parts(NamedTuple):
    empty: tuple[Collection[Any], ...]
    views: tuple[Collection[Any], ...]
    """The other containers. A dict is followed by its values."""
    lengths: tuple[int, ...]
    items: tuple[object, ...]
    """Those of all views, in a row."""
    getters: tuple[Callable[[], object], ...]
    values: tuple[object, ...]
    calls: tuple[object, ...]
    """The getters once more, each as a count, a function and that many arguments. Native code
    takes these, since most of its time would go in fetching each `partial` from memory."""


def compare_in_python(parts: Parts) -> bool:
    empty, views, lengths, items, getters, values, _ = parts
    return (
        not any(empty)
        and tuple(map(len, views)) == lengths
        and all(map(is_, chain(*views), items))
        and all(map(is_, map(call, getters), values))
    )


compare: Callable[[Parts], bool] = compare_in_python
"""Loading a library of fused kernels puts the native form, from `watch.h`, in this place."""

NEVER = Watch([(bool, None)])
"""The watch of an answer that is not known yet."""


def current(function: Callable[..., object], *args: object) -> Read:
    """Return the read that `function(*args)` gives what it gives now."""
    return functools.partial(function, *args) if args else function, function(*args)


def attributes(owners: Iterable[object], *names: str) -> list[Read]:
    """Return the reads of these attributes of each owner. A missing one counts as None."""
    return [current(getattr, owner, name, None) for owner in owners for name in names]
