"""One compiled step of a graph, for one signature of inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from braidflow import _torch
from braidflow.compiler.agreement import require_agreement
from braidflow.compiler.driver import compile_job
from braidflow.errors import GraphSetupError
from braidflow.graph import nest
from braidflow.graph.block import ModuleBlock
from braidflow.graph.building import building
from braidflow.graph.debugging import Debug
from braidflow.graph.draws import DrawRecorder
from braidflow.graph.training import Trainer, Updates, require_own_parameters, steps_refused
from braidflow.graph.variables import first_places, variable_traits
from braidflow.job import scope
from braidflow.job.ir import Job
from braidflow.runtime.program import Program
from braidflow.tensor.capture import ProgramRecorder
from braidflow.tensor.lazy import summary


@dataclass
class Recipe:
    """What a graph is made of."""

    name: str
    build: Callable[..., Any]
    blocks: Sequence[ModuleBlock]
    trainers: list[Trainer]
    debug: Debug


class Step:
    def __init__(
        self,
        recipe: Recipe,
        arguments: Any,
        inputs: list[torch.Tensor],
        variables: list[Any],
        variable_names: list[str],
    ) -> None:
        places = first_places(variables)
        names = {key: variable_names[place] for key, place in places.items()}
        require_own_parameters(recipe.trainers, names, recipe.name)
        recorder = DrawRecorder(recipe.name, recipe.debug.source, names)
        with recipe.debug.phase("record"):
            self.recorded = self._record(recipe, recorder, arguments, inputs)
        recipe.debug.show_blocks(recipe.blocks)
        _require_backward_with_optimizer(recipe, self.recorded)
        values = {id(tensor): value for value, tensor in recorder.bound.items()}
        self._updates = Updates(recipe.trainers, values, self.recorded.gradients)
        job = compile_job(self.recorded, self._updates.groups, recipe.debug.after_pass)
        require_agreement(job, recorder.bound)
        with recipe.debug.phase("plan"):
            self.program = Program(job)
        recipe.debug.show_program(self.program)
        # A call's tensors are its inputs, then the variables, then this step's free tensors.
        self._free = [recorder.bound[f.value] for f in job.feeds if f.kind in ("free", "constant")]
        with _torch.no_torch_functions():
            self._free_traits = variable_traits(self._free)
        order = {id(t): len(inputs) + len(variables) + n for n, t in enumerate(self._free)}
        order |= {key: len(inputs) + place for key, place in places.items()}
        self._feed_order = [
            position if feed.kind == "input" else order[id(recorder.bound[feed.value])]
            for position, feed in enumerate(job.feeds)
        ]

    def _record(
        self, recipe: Recipe, recorder: ProgramRecorder, arguments: Any, inputs: list[torch.Tensor]
    ) -> Job:
        paths = [path for path, leaf in nest.argument_leaves(arguments) if leaf is nest.TENSOR]
        with (
            building(recipe.blocks) as build,
            steps_refused(recipe.trainers),
            scope.entered(scope.Scope().child(recipe.name)),
            recorder,
            torch.enable_grad(),
        ):
            args, kwargs = nest.rebuild(arguments, map(recorder.feed_input, paths, inputs))
            result = recipe.build(*args, **kwargs)
            build.refuse_carried_attributes(recorder)
            rebound = build.rebound_buffers()
            outputs: list[torch.Tensor] = []
            self._results = nest.flatten((result, [value for *_, value in rebound]), outputs)
            self._rebound = [(module, name) for module, name, _ in rebound]
            self.input_summaries = list(map(summary, inputs))
            self.output_summaries = list(map(summary, outputs))
            return recorder.finish(outputs)

    def fits_free_tensors(self) -> bool:
        return not self._free or variable_traits(self._free) == self._free_traits

    def run(self, inputs: list[torch.Tensor], variables: list[Any]) -> Any:
        tensors = inputs + variables + self._free
        functions = self._updates.begin()
        with _torch.no_torch_functions():
            outputs = iter(self.program.run([tensors[i] for i in self._feed_order], functions))
        result, buffers = nest.rebuild(self._results, outputs)
        for (module, name), buffer in zip(self._rebound, buffers, strict=True):
            setattr(module, name, None if buffer is None else buffer.clone())
        self._updates.finish(outputs)
        return result


def _require_backward_with_optimizer(recipe: Recipe, job: Job) -> None:
    if job.gradients and not recipe.trainers:
        raise GraphSetupError(f"{job.name} calls backward() but has no optimizer: add_optimizer()")
    if recipe.trainers and not job.gradients:
        raise GraphSetupError(
            f"{job.name} has an optimizer, but no parameter gets a gradient in `build`: "
            "call loss.backward() there"
        )
