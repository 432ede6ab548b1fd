"""Turn the options of `save` into the axes that a saved model leaves free."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from braidflow._base.errors import SavedModelError
from braidflow._tools.serving.size_rules import BATCH, Axis, Sizes, allowed

LARGEST_BATCH = 1024
_LARGEST_SIZE = 1 << 62
FreeAxes = Mapping[str, Mapping[int, str]]
"""For some inputs, a name for each free dimension."""
AxisSizes = Mapping[str, int | Iterable[int]]
"""For each name, the largest size or else all sizes."""


class SizeOptions(NamedTuple):
    max_batch_size: int | None = None
    batch_sizes: Iterable[int] | None = None
    free_axes: FreeAxes | None = None
    sizes: AxisSizes | None = None


def chosen_axes(
    shapes: Mapping[str, Sequence[int]], options: SizeOptions
) -> tuple[list[Axis], Sizes]:
    """Return the axes for inputs of these shapes, and the allowed sizes nearest the example's."""
    largest, listed, free_axes, sizes = options
    if largest is not None and listed is not None:
        raise SavedModelError("give max_batch_size or batch_sizes, not both")
    places = _places(shapes, free_axes or {})
    if not isinstance(sizes := sizes or {}, Mapping) or sizes.keys() != places.keys() - {BATCH}:
        raise SavedModelError(
            f"sizes must give the limits of just the free axes {list(places)[1:]}, as in "
            "sizes={'length': 512}. Those of the batch are max_batch_size or batch_sizes"
        )
    axes, example = [], []
    for name, held in places.items():
        if len(found := {shapes[key][dim] for key, dim in held} or {1}) > 1:
            raise SavedModelError(f"the example has several sizes for {name}: {sorted(found)}")
        if (size := found.pop()) < 1:
            raise SavedModelError(f"the example has an empty {name}")
        default = max(LARGEST_BATCH, size) if largest is None else largest
        values = _values(name, sizes.get(name, default if listed is None else listed))
        values = values if held else range(1, 2)
        axes.append(Axis(name, tuple((f"input:{key}/out", dim) for key, dim in held), values))
        is_capped = isinstance(values, range) and size > values[-1]
        example.append(size if size in values else values[-1 if is_capped else 0])
    return axes, tuple(example)


def _places(
    shapes: Mapping[str, Sequence[int]], free_axes: FreeAxes
) -> dict[str, list[tuple[str, int]]]:
    if not isinstance(free_axes, Mapping) or not all(
        isinstance(names, Mapping) for names in free_axes.values()
    ):
        raise SavedModelError(f"free_axes is like {{'ids': {{1: 'length'}}}}, not {free_axes!r}")
    named: dict[tuple[str, int], str] = {}
    for key, names in free_axes.items():
        if key not in shapes:
            raise SavedModelError(f"free_axes names {key!r}, but the inputs are {list(shapes)}")
        for dim, name in names.items():
            if type(dim) is not int or not -(ndim := len(shapes[key])) <= dim < ndim:
                raise SavedModelError(f"{key}{list(shapes[key])} has no dimension {dim!r}")
            if not isinstance(name, str) or not name.isidentifier():
                raise SavedModelError(f"an axis needs a name such as 'length', not {name!r}")
            if named.setdefault((key, dim % ndim), name) != name:
                raise SavedModelError(f"dimension {dim} of {key} has two names")
    firsts = {(key, 0): shape[0] for key, shape in shapes.items() if shape}
    if firsts and BATCH not in named.values() and (first := next(iter(firsts))) not in named:
        named = {at: BATCH for at, size in firsts.items() if size == firsts[first]} | named
    places: dict[str, list[tuple[str, int]]] = {BATCH: []}
    for at, name in named.items():
        places.setdefault(name, []).append(at)
    return places


def _values(name: str, given: object) -> Sequence[int]:
    asked: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not asked or any(type(size) is not int or not 1 <= size < _LARGEST_SIZE for size in asked):
        raise SavedModelError(f"{name} sizes are ints from 1, not {asked}")
    return allowed(asked) if isinstance(given, Iterable) else range(1, asked[0] + 1)
