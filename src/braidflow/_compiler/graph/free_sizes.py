"""Which sizes of a graph's inputs, and which counts that it reads, one step takes all values of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from braidflow._base.sizes import admits
from braidflow._compiler.trace.value_reads import Place

Shapes = tuple[tuple[int, ...], ...]
"""The shape of each input."""
Axis = tuple[int, int]
"""The position of an input, and one of its axes."""

_TRIES = 2
"""How often an axis may fail to be free. Once can be chance, as when a length equals a width."""


@dataclass(eq=False)
class FreeSizes:
    """The inputs that a step takes. All ranks have the same, and so compile at the same calls."""

    shapes: Shapes
    """Those of the call that was recorded."""
    groups: tuple[tuple[Axis, ...], ...]
    """For each free size, the axes that have it."""
    guards: tuple[str, ...] = ()

    @property
    def axes(self) -> set[Axis]:
        return {axis for group in self.groups for axis in group}

    def values(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """Read the free sizes from some inputs' shapes."""
        return tuple([shapes[position][axis] for (position, axis), *_ in self.groups])

    def shapes_with(self, values: Sequence[int]) -> Shapes:
        shapes = list(map(list, self.shapes))
        for group, value in zip(self.groups, values, strict=True):
            for position, axis in group:
                shapes[position][axis] = value
        return tuple(map(tuple, shapes))

    def admits(self, shapes: Shapes) -> bool:
        values = self.values(shapes)
        return self.shapes_with(values) == shapes and admits(self.guards, values)


class FreeCounts:
    """Chooses, for one recording, which of the integers that `build` reads are free sizes."""

    def __init__(self, earlier: Sequence[Mapping[Place, int | None]], fixed: set[Place]) -> None:
        """`earlier` has the integers of other steps, with None for a free one."""
        self._earlier, self._fixed = earlier, fixed
        self._varying = {line for each in earlier for (line, _), n in each.items() if n is None}
        self.places: list[Place] = []

    def frees(self, place: Place, count: int) -> bool:
        """Once one count has varied, so may all that its line reads, as in a loop over layers."""
        if any(each.get(place, count) != count for each in self._earlier):
            self._varying.add(place[0])
        if is_free := place[0] in self._varying and count > 1 and place not in self._fixed:
            self.places.append(place)
        return is_free


class Variation:
    """Finds the sizes that have been seen to vary, and gives up on those that a step fixes."""

    def __init__(self) -> None:
        self._failures: Counter[Axis] = Counter()
        self._count_failures: Counter[Place] = Counter()

    def free_sizes(
        self, shapes: Shapes, earlier: Sequence[FreeSizes], fixed: set[Axis]
    ) -> FreeSizes | None:
        """Choose what to leave free, given the steps that differ from a call only in shapes."""
        groups: dict[object, list[Axis]] = {}
        for position, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                at, history = (position, axis), [each.shapes[position][axis] for each in earlier]
                varies = {*history} - {size} or any(at in each.axes for each in earlier)
                if varies and size > 1 and at not in fixed and self._failures[at] < _TRIES:
                    # Axes that have always been equal, as tokens and labels are, share a size.
                    groups.setdefault((size, *history), []).append(at)
        return FreeSizes(shapes, tuple(map(tuple, groups.values()))) if groups else None

    def note_fixed(self, fixed: Iterable[Axis], earlier: Sequence[FreeSizes]) -> None:
        """Count a failure of each axis, unless another step has it free."""
        self._failures.update(at for at in fixed if not any(at in each.axes for each in earlier))

    def fixed_counts(self) -> set[Place]:
        return {at for at, failures in self._count_failures.items() if failures >= _TRIES}

    def note_fixed_counts(
        self, fixed: Iterable[Place], earlier: Sequence[Mapping[Place, int | None]]
    ) -> None:
        """As `note_fixed`, for integers that `build` reads."""
        free = {at for each in earlier for at, count in each.items() if count is None}
        self._count_failures.update(set(fixed) - free)
