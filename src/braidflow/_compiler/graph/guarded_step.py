"""A compiled step that knows for which Python state it is right, and keeps its ranks together."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import torch

from braidflow._compiler.graph import nest
from braidflow._compiler.graph.block import blocks_in
from braidflow._compiler.graph.building import taking_footprint
from braidflow._compiler.graph.lockstep import Calls, Lockstep
from braidflow._compiler.graph.modes import Modes
from braidflow._compiler.graph.step import Recipe, Step
from braidflow._compiler.runtime.agreement import require_agreement


class GuardedStep(Step):
    def __init__(
        self,
        recipe: Recipe,
        arguments: Any,
        inputs: list[torch.Tensor],
        variables: list[Any],
        variable_names: list[str],
        modes: Modes,
    ) -> None:
        leaves = nest.argument_leaves(arguments)
        roots = {path: leaf.value for path, leaf in leaves if leaf is not nest.TENSOR}
        roots |= {recipe.name: getattr(recipe.build, "__self__", None), "build": recipe.build}
        with modes.applied(), taking_footprint(roots) as self._footprint:
            super().__init__(recipe, arguments, inputs, variables, variable_names)
        self._recipe, self._modes = recipe, modes
        self._read_modes = [*self._footprint.modes.values()]

    def start(self, calls: Calls, twin: GuardedStep | None) -> None:
        """Make the step ready to run, with the program of a twin whose job is equal, if any."""
        if twin is None:
            self.make_ready(self._recipe.debug)
        else:
            require_agreement(self.job, self._bound)  # Its constants may be new.
            self.program = twin.program
        self._lockstep = Lockstep(self.job, self._bound, self._recipe.trainers, calls)

    def note_first_modes(self) -> None:
        recipe = self._recipe
        blocks = (block for root in recipe.blocks for block in blocks_in(root))
        self._modes.note_first_call(self._footprint.modules, blocks, recipe.config._freezes_modes)

    def fits(self) -> bool:
        footprint = self._footprint
        return (
            footprint.unrepeatable is None
            and footprint.guards.hold()
            and (not self._read_modes or self._modes.of(footprint.modes) == self._read_modes)
            and self.fits_free_tensors()
        )

    def changes(self) -> list[str]:
        """Say how the Python state differs from that which was recorded."""
        footprint = self._footprint
        modes = zip(footprint.modes.items(), self._modes.of(footprint.modes), strict=True)
        switched = [
            f"{type(module).__name__} is now in {'train' if now else 'eval'}() mode"
            for (module, then), now in modes
            if then != now
        ]
        return [
            *filter(None, [footprint.unrepeatable]),
            *switched[:1],
            *footprint.guards.failures(),
        ]

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Equal only for steps that one program can run."""
        job = self.job
        values = [*(feed.value for feed in job.feeds), *(v for op in job.ops for v in op.outputs)]
        # The job's text leaves out what differs between ranks, and settings that no reader needs.
        unprinted = [(op.call.args, op.call.kwargs) if op.call else op.action for op in job.ops]
        origins = [(op.origin.stage, op.origin.draw, op.origin.source[:1]) for op in job.ops]
        facts = str(job), job.order, unprinted, origins, [tuple(v.spec) for v in values]
        return hashlib.sha256(repr(facts).encode()).digest()

    def run(self, inputs: list[torch.Tensor], variables: list[Any]) -> Any:
        for effect in self._footprint.effects:
            effect()
        return self._lockstep.run(super().run, inputs, variables)
