"""Record a graph until each allowed size lies in a region that some recording has proved.

A recording on symbolic sizes is right wherever its guards hold. One for which `build` needs the
number is right for that number alone. The search only decides which sizes a model takes: one that
it misses is refused when it is asked for.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
from collections.abc import Callable, Sequence

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._base.sizes import SYMBOLIC, Symbols
from braidflow._compiler.ir.job import Job, Value
from braidflow._tools.serving import expressions
from braidflow._tools.serving.expressions import Expression, Free
from braidflow._tools.serving.net import Net
from braidflow._tools.serving.size_rules import (
    Arguments,
    Axis,
    Case,
    Region,
    Sizes,
    along,
    corners,
    leaves,
    named,
)

_log = logging.getLogger("braidflow.graph")
_MOST_RECORDINGS = 4096
_MOST_NETS = 32
_Numbers = dict[tuple[int, int], Expression]
"""A recording's numeric arguments, by the number of their op and their position in it."""


class NotFree(SavedModelError):
    """Some of the allowed sizes cannot be saved."""


class Proof:
    """The cases of one graph. `record` runs `build` on numbers and symbolic sizes."""

    def __init__(
        self, axes: Sequence[Axis], record: Callable[[Sizes], Net], lists_batch: bool
    ) -> None:
        self._axes, self._record, self._lists_batch = axes, record, lists_batch
        self._nets: dict[object, tuple[Net, _Numbers]] = {}
        self._cases: dict[object, Case] = {}
        self._regions: list[Region] = []
        """Those of all cases, and those in which `build` fails."""
        self._fixings: collections.Counter[int] = collections.Counter()
        """For each axis, in how many recordings in a row it has not been free."""

    def cases(self, example: Sizes) -> list[Case]:
        """Cover each line of sizes that runs through a corner, or through a recording."""
        axes = self._axes
        self._add(example)  # A fault at the example's own sizes is not about the sizes.
        starts, seen = collections.deque([example, *corners(axes)]), set()
        while starts:
            through = starts.popleft()
            for axis in range(len(axes)):
                if (line := (axis, *through[:axis], *through[axis + 1 :])) in seen:
                    continue
                seen.add(line)
                missing = list(along(axes, axis, through))
                for region in self._regions:
                    if _may_cross(region, axis, through):
                        missing = [sizes for sizes in missing if not region.admits(sizes)]
                while missing:
                    starts.append(missing[0])
                    region = self._extend(missing[0])
                    missing = [sizes for sizes in missing[1:] if not region.admits(sizes)]
        cases = list(self._cases.values())
        return _shortened(cases) if len(axes) == 1 and not self._lists_batch else cases

    def _extend(self, sizes: Sizes) -> Region:
        at = named(self._axes, sizes)
        try:
            region = self._add(sizes)
        except Exception as error:
            ones = [size == 1 and bool(a.places) for a, size in zip(self._axes, sizes, strict=True)]
            ones[0] &= not self._lists_batch
            if not any(ones):
                raise NotFree(f"at {at} `build` fails ({error})") from error
            # The graph itself takes no such size of 1, so neither does the saved model.
            highs = [1 if one else a.values[-1] for a, one in zip(self._axes, ones, strict=True)]
            self._regions.append(region := Region(tuple((1, high) for high in highs)))
        listed = len(self._axes[0].values) if self._lists_batch else 1
        if len(self._nets) > _MOST_NETS * listed:
            raise NotFree(
                f"at {at} it has had {len(self._nets)} different sets of ops or constants"
            )
        if len(self._regions) > max(_MOST_RECORDINGS, listed):
            raise NotFree(f"at {at} it still needs a recording for each size")
        return region

    def _add(self, sizes: Sizes) -> Region:
        """Record with as many symbols as `build` takes."""
        wanted = [
            axis
            for axis, size in enumerate(sizes)
            if size > 1 and len(self._axes[axis].values) > 1 and (axis or not self._lists_batch)
        ]
        # Symbols are slow, so an axis that keeps being fixed is tried less and less often.
        hopeful = [axis for axis in wanted if self._fixings[axis].bit_count() <= 1]
        choices = (
            free for n in range(len(hopeful), 0, -1) for free in itertools.combinations(hopeful, n)
        )
        free, found = next(
            ((free, found) for free in choices if (found := self._on_symbols(sizes, free))),
            ((), None),
        )
        if found is None:
            net = self._record(sizes)
            found = net, _numbers(net.job, {}), Region.point(sizes)
        for axis in wanted:
            self._fixings[axis] = 0 if axis in free else self._fixings[axis] + 1
        self._keep(*found)
        return found[2]

    def _on_symbols(self, sizes: Sizes, free: Sequence[int]) -> tuple[Net, _Numbers, Region] | None:
        symbols = Symbols([sizes[axis] for axis in free])
        stand_ins = dict(zip(free, symbols.sizes, strict=True))
        names: dict[str, Expression] = dict(zip(symbols.names, map(Free, free), strict=True))
        try:
            net = self._record(tuple(stand_ins.get(a, size) for a, size in enumerate(sizes)))
            numbers = _numbers(net.job, names)
            region = region_of(symbols, self._axes, sizes, free)
            for axis in free:
                others = (other for other in along(self._axes, axis, sizes) if other != sizes)
                if not any(map(region.admits, others)):
                    raise NotFree(f"{''.join(symbols.fixed_at) or '`build`'} needs the number")
            if not region.admits(sizes):
                raise NotFree("a float needs the number")
        except Exception as error:  # If the fault is the program's, plain sizes will show it.
            cause = "".join(str(error).splitlines()[:1])
            _log.info("saving records %s on fewer symbols: %s", named(self._axes, sizes), cause)
            return None
        return Net(symbols.substitution(symbols.hints)(net.job), net.names), numbers, region

    def _keep(self, net: Net, numbers: _Numbers, region: Region) -> None:
        """Add a recording. Those with the same sizes of 1 share ops that differ only in numbers."""
        is_listed = self._lists_batch and len(self._axes) == 1
        key = _structure(net.job), *(high if is_listed else high == 1 for _, high in region.limits)
        if key not in self._nets:
            self._nets[key] = net, _numbers(net.job, {})
        net, stored = self._nets[key]
        changed = {at: x for at, x in numbers.items() if repr(x) != repr(stored[at])}
        arguments: Arguments = {}
        for (number, position), expression in changed.items():
            arguments.setdefault(net.job.ops[number], {})[position] = expression
        case = self._cases.setdefault((id(net), repr(changed)), Case(net, arguments))
        case.regions.append(region)
        self._regions.append(region)


def region_of(symbols: Symbols, axes: Sequence[Axis], sizes: Sizes, free: Sequence[int]) -> Region:
    """Return where all holds that has been assumed of the symbols, which stand for `free`."""
    limits = tuple(
        (2, axes[axis].values[-1]) if axis in free else (size, size)
        for axis, size in enumerate(sizes)
    )
    names: dict[str, Expression] = {f"L['t{at}']": Free(axis) for at, axis in enumerate(free)}
    guards = expressions.conditions_in(expressions.from_source(symbols.guards(), names))
    open_guards = {repr(g): g for g in guards if not expressions.settled(g, limits)}
    return Region(limits, tuple(open_guards.values()))


def _may_cross(region: Region, axis: int, through: Sizes) -> bool:
    sides = enumerate(zip(through, region.limits, strict=True))
    return all(at == axis or low <= size <= high for at, (size, (low, high)) in sides)


def _numbers(job: Job, names: dict[str, Expression]) -> _Numbers:
    found: _Numbers = {}
    for number, op in enumerate(job.ops):
        for position, value in enumerate(leaves(op.call)):
            if type(value) in (int, float):
                found[number, position] = value
            elif isinstance(value, SYMBOLIC):
                found[number, position] = expressions.from_source(value.source, names)  # type: ignore[union-attr]
    return found


def _structure(job: Job) -> object:
    """Return all that a job does apart from its numeric arguments, as a key."""
    names: dict[Value, object] = {feed.value: feed.name for feed in job.feeds}
    lines: list[object] = [feed.name for feed in job.feeds]
    for number, op in enumerate(job.ops):
        assert op.call is not None
        values, nesting = torch_internals.tree_flatten((op.call.args, op.call.kwargs))
        masked = [type(value) if type(value) in (int, float) else value for value in values]
        arguments = repr(torch_internals.tree_unflatten(masked, nesting))
        lines.append((op.call.op, arguments, len(op.outputs), *map(names.get, op.inputs)))
        names.update({value: (number, index) for index, value in enumerate(op.outputs)})
    return *lines, *map(names.get, job.outputs)


def _shortened(cases: list[Case]) -> list[Case]:
    """Where `build` was recorded at each batch size, write its integers as multiples of that.

    Every size is checked against its own recording, and no other size is added.
    """
    kept: list[Case] = []
    points: dict[int, dict[int, Case]] = {}
    for case in cases:
        if any(low < high for region in case.regions for low, high in region.limits):
            kept.append(case)
        else:
            sizes = (region.limits[0][0] for region in case.regions)
            points.setdefault(id(case.net), {}).update(dict.fromkeys(sizes, case))
    for own in points.values():
        left = set(own)
        with contextlib.suppress(KeyError):
            last = max(own)
            joint = Case(own[last].net, _steps(own[last - 1], own[last], last))
            ops = {op for case in own.values() for op in case.arguments}
            for size, case in sorted(own.items()):
                found = (repr([c.call_arguments(op, [size]) for op in ops]) for c in (joint, case))
                if len(set(found)) == 1:
                    left.remove(size)
                    extends = joint.regions and joint.regions[-1].limits[0][1] == size - 1
                    low = joint.regions.pop().limits[0][0] if extends else size
                    joint.regions.append(Region(((low, size),)))
            kept.append(joint)
        for case in dict.fromkeys(own[size] for size in sorted(left)):
            case.regions = [region for region in case.regions if region.limits[0][0] in left]
            kept.append(case)
    return kept


def _steps(before: Case, case: Case, size: int) -> Arguments:
    arguments: Arguments = {}
    for op in {**before.arguments, **case.arguments}:
        old, new = before.arguments.get(op, {}), case.arguments.get(op, {})
        for position in sorted({*old, *new}):
            stored = leaves(op.call)[position]
            a, b = old.get(position, stored), new.get(position, stored)
            if type(a) is int and type(b) is int:
                b = expressions.line(0, b - a, b - (b - a) * size)
            arguments.setdefault(op, {})[position] = b
    return arguments
