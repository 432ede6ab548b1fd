"""A step for all values of some sizes: recorded and compiled once, and bound for each value."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from braidflow._base.sizes import Size, Symbols, admits
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.building import Modes
from braidflow._compiler.graph.free_sizes import Axis, FreeCounts, FreeSizes, Shapes
from braidflow._compiler.graph.step import GraphSpec, Recording, Step
from braidflow._compiler.graph.traced.parts import Parts
from braidflow._compiler.runtime.executable import Executable
from braidflow._compiler.trace.value_reads import Place
from braidflow._tensor.wrapper import spec_of

_MOST_BOUND = 256
"""How many values keep their bound programs. Binding another takes about a millisecond."""


class FixedSizes(Exception):
    """The step is right for only one value of these axes, and of the counts at these places."""

    def __init__(self, axes: set[Axis], places: Collection[Place], cause: str) -> None:
        super().__init__(cause)
        self.axes, self.places = axes, places


class SymbolicStep(Step):
    def __init__(
        self,
        spec: GraphSpec,
        arguments: nest.Container,
        inputs: list[torch.Tensor],
        variables: list[torch.Tensor | None],
        variable_names: list[str],
        modes: Modes,
        free: FreeSizes,
        counts: FreeCounts | None,
    ) -> None:
        """With `counts`, all ranks must be recording, and the hints are those of this call."""
        hints = free.values([spec_of(x).shape for x in inputs] if counts else free.shapes)
        self.free, self._symbols, self._counts = free, Symbols(hints), counts
        self._places = counts.places if counts else []
        shapes, freer = free.shapes_with(self._symbols.sizes), self._freed if counts else None
        super().__init__(spec, arguments, inputs, variables, variable_names, modes, shapes, freer)
        self._require_free("the compiler")
        if not admits([self._all_guards], self._symbols.hints):  # A float is printed rounded.
            raise self._all_fixed("a float")
        self._bound = functools.lru_cache(_MOST_BOUND)(self._bind)

    def _freed(self, place: Place, count: int) -> Size | None:
        assert self._counts is not None
        return self._symbols.add(count) if self._counts.frees(place, count) else None

    def _compile(self, recording: Recording, symbols: Symbols | None = None) -> None:
        symbols = self._symbols
        super()._compile(recording, symbols if symbols.sizes else None)
        self._all_guards = symbols.guards()
        self._guards_on_first = functools.cache(symbols.guards_on_first)
        self.guards = self._guards_on(len(self.free.groups))
        """This rank's guards on the sizes of the inputs."""

    def _guards_on(self, count: int) -> str:
        is_all = count == len(self._symbols.sizes)
        return self._all_guards if is_all else self._guards_on_first(count)

    def _check(self, recording: Recording) -> None:
        super()._check(recording)
        if self._symbols.sizes and (user := recording.footprint.needs_numbers) is not None:
            raise self._all_fixed(user)
        self._require_free("".join(self._symbols.fixed_at) or "`build`")

    def _all_fixed(self, user: str) -> FixedSizes:
        """Blame the counts first. Without them, another try shows if the axes are at fault."""
        axes = set() if self._places else self.free.axes
        return FixedSizes(axes, self._places, f"{user} needs the number")

    def _require_free(self, user: str) -> None:
        if fixed := self._symbols.fixed():
            groups = self.free.groups
            axes = {axis for at, group in enumerate(groups) if at in fixed for axis in group}
            places = [place for at, place in enumerate(self._places, len(groups)) if at in fixed]
            raise FixedSizes(axes, places, f"{user} needs the number")

    def _takes_counts(self, shapes: Shapes, counts: Sequence[int]) -> bool:
        values = (*self.free.values(shapes), *counts)
        return admits([self._guards_on(len(values))], values)

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Other hints may lead to another program for the same job, and so to other guards."""
        return super().fingerprint + (self._all_guards.encode() if self._counts else b"")

    def takes(self, shapes: Shapes) -> bool:
        """Tell whether this rank's guards hold, which `free` may lack if it is an older step's."""
        return self.guards in self.free.guards or admits([self.guards], self.free.values(shapes))

    def _bind(self, values: tuple[int, ...]) -> tuple[Executable | Parts, Any, Any, Any]:
        known = self._symbols.substitution(values)
        result, formulas = known((self._recording.result, self._recording.formulas))
        return self.executable.with_sizes(known), result, formulas, known(self._effects)

    def run(self, inputs: list[torch.Tensor], variables: list[Any]) -> Any:
        return self._run(inputs, variables, *self._bound(self._values))

    def concrete(self) -> Step:
        known = self._symbols.substitution(self._values)
        step = Step.__new__(Step)
        vars(step).update(vars(self))
        executable, result, formulas, step._effects = self._bound(self._values)
        step.executable = executable.concrete(known)
        step.recorded, step.job = known(self.recorded), known(self.job)
        step._recording = self._recording._replace(
            job=step.recorded, result=result, formulas=formulas
        )
        return step
