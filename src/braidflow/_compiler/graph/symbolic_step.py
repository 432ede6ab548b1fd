"""A step for all values of some sizes: recorded and compiled once, and bound for each value."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from braidflow._base.sizes import Symbols, admits
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.building import Modes
from braidflow._compiler.graph.free_sizes import Axis, FreeSizes, Shapes
from braidflow._compiler.graph.step import GraphSpec, Recording, Step
from braidflow._compiler.runtime.executable import Executable

_MOST_BOUND = 256
"""How many values keep their bound programs. Binding another takes about a millisecond."""


class FixedSizes(Exception):
    """The step is right for only one value of these axes."""

    def __init__(self, axes: set[Axis], cause: str) -> None:
        super().__init__(cause)
        self.axes = axes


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
    ) -> None:
        self.free, self._symbols = free, Symbols(free.values(free.shapes))
        shapes = free.shapes_with(self._symbols.sizes)
        super().__init__(spec, arguments, inputs, variables, variable_names, modes, shapes)
        self._bound = functools.lru_cache(_MOST_BOUND)(self._bind)

    def _compile(self, recording: Recording) -> None:
        super()._compile(recording)
        self._require_free("the compiler")
        self.guards = self._symbols.guards()
        if not admits([self.guards], self._values):  # A guard on a float is printed rounded.
            raise FixedSizes(self.free.axes, "a float needs the number")

    def _check(self, recording: Recording) -> None:
        super()._check(recording)
        if (user := recording.footprint.needs_numbers) is not None:
            raise FixedSizes(self.free.axes, f"{user} needs the number")
        self._require_free("".join(self._symbols.fixed_at) or "`build`")

    def _require_free(self, user: str) -> None:
        if fixed := self._symbols.fixed():
            axes = {axis for number in fixed for axis in self.free.groups[number]}
            raise FixedSizes(axes, f"{user} needs the number")

    def takes(self, shapes: Shapes) -> bool:
        """Tell whether this rank's guards hold, which `free` may lack if it is an older step's."""
        return self.guards in self.free.guards or admits([self.guards], self.free.values(shapes))

    def _bind(self, values: tuple[int, ...]) -> tuple[Executable, Any]:
        known = self._symbols.substitution(values)
        return self.executable.with_sizes(known), known(self._recording.result)

    def run(self, inputs: list[torch.Tensor], variables: list[Any]) -> Any:
        return self._run(inputs, variables, *self._bound(self._values))

    def concrete(self) -> Step:
        known = self._symbols.substitution(self._values)
        step = Step.__new__(Step)
        vars(step).update(vars(self))
        step.executable = copy.copy(self._bound(self._values)[0])
        step.executable.recorded = step.recorded = known(self.recorded)
        step.executable.job = step.job = known(self.job)
        result = known(self._recording.result)
        step._recording = self._recording._replace(job=step.recorded, result=result)
        return step
