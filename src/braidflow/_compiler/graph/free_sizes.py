"""Which sizes of a graph's inputs are free, so that one step serves all their values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from braidflow._base.sizes import admits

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


class Variation:
    """Finds the sizes that have been seen to vary, and gives up on those that a step fixes."""

    def __init__(self) -> None:
        self._failures: Counter[Axis] = Counter()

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
