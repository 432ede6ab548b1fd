"""One compiled step of a graph, for one signature of inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.block import ModuleBlock
from braidflow._compiler.graph.building import building
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.micro_batches import MicroBatches
from braidflow._compiler.graph.scaling import LossScale
from braidflow._compiler.graph.stages import find_stages
from braidflow._compiler.graph.training import (
    Trainer,
    Updates,
    require_own_parameters,
    steps_refused,
)
from braidflow._compiler.graph.variables import first_places, variable_traits
from braidflow._compiler.ir import scope
from braidflow._compiler.ir.job import Job
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.accumulation import cut_batch
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.runtime.agreement import require_agreement
from braidflow._compiler.runtime.program import Program
from braidflow._compiler.trace.lazy_tensor import summary
from braidflow._compiler.trace.step_recorder import StepRecorder
from braidflow._tensor.conversion.moving import move_in_place
from braidflow._tensor.random import positional_draws
from braidflow._tensor.wrapper import layout_of


@dataclass
class Recipe:
    """What a graph is made of."""

    name: str
    build: Callable[..., Any]
    blocks: Sequence[ModuleBlock]
    trainers: list[Trainer]
    scale: LossScale | None
    config: GraphConfig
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
        options = recipe.config._options
        if not recipe.trainers:
            options = replace(options, micro_batches=1)
        stages = find_stages(recipe.blocks, any(map(layout_of, inputs)))
        if recipe.config._automatic is not None:
            stages = stages or recipe.config._automatic.stages
        recorder = StepRecorder(recipe.name, recipe.debug.source, names, stages, recipe.scale)
        # An exact step is recorded on the whole batch, and the compiler cuts it.
        self._is_exact = recorder.keeps_batch_norm = (
            options.micro_batches > 1 and recipe.config._is_exact
        )
        count = 1 if self._is_exact else options.micro_batches
        with recipe.debug.phase("record"):
            self.recorded = self._record(recipe, recorder, arguments, inputs, count)
        recipe.debug.show_blocks(recipe.blocks)
        _require_backward_with_optimizer(recipe, self.recorded)
        bound = self._bound = [recorder.bound.get(feed.value) for feed in self.recorded.feeds]
        job = self.job = self._compile(recipe, recorder, options)
        # A call's tensors are its inputs, then the variables, then this step's free tensors.
        kinds = [feed.kind for feed in job.feeds]
        self._free = [
            t for t, kind in zip(bound, kinds, strict=True) if kind in ("free", "constant")
        ]
        with torch_internals.no_torch_functions():
            self._free_traits = variable_traits(self._free)
        order = {id(t): len(inputs) + len(variables) + n for n, t in enumerate(self._free)}
        order |= {key: len(inputs) + place for key, place in places.items()}
        self._feed_order = [at if t is None else order[id(t)] for at, t in enumerate(bound)]

    def make_ready(self, debug: Debug) -> None:
        """Until now nothing has been sent, allocated or moved."""
        require_agreement(self.job, self._bound)
        _move_variables(self.job, self._bound)
        with debug.phase("plan"):
            self.program = Program(self.job, fused=self.options.fused)
        debug.show_program(self.program)

    def _record(
        self, recipe: Recipe, recorder: StepRecorder, arguments: Any, inputs: list[Any], count: int
    ) -> Job:
        paths = [path for path, leaf in nest.argument_leaves(arguments) if leaf is nest.TENSOR]
        named = dict(zip(paths, inputs, strict=True))
        by_shard = recipe.config._cuts_by_shard
        batches = MicroBatches(recorder, count, named, by_shard) if count > 1 else None
        with (
            building(recipe.blocks) as build,
            steps_refused(recipe.trainers),
            scope.entered(scope.job_scope(recipe.config.proto)),
            recorder,
            torch.enable_grad(),
        ):
            fed = [recorder.feed_input(path, tensor) for path, tensor in named.items()]
            args, kwargs = nest.rebuild(arguments, map(batches.cut, fed) if batches else iter(fed))
            with recorder.autocasting(recipe.config._amp_dtype):
                result = recipe.build(*args, **kwargs)
            build.find_carried_tensors(recorder)
            rebound = build.write_rebound_buffers(recorder) if batches else build.rebound_buffers()
            outputs: list[torch.Tensor] = []
            self._result = nest.flatten(result, outputs)
            self._returned = len(outputs)
            self._rebound = [(m, name, nest.flatten(value, outputs)) for m, name, value in rebound]
            outputs = list(map(batches.join, outputs)) if batches else outputs
            self.input_summaries = list(map(summary, inputs))
            self.output_summaries = list(map(summary, outputs))
            return recorder.finish(outputs)

    def _compile(self, recipe: Recipe, recorder: StepRecorder, options: Options) -> Job:
        fed = {f: recorder.bound[f.value] for f in self.recorded.feeds if f.kind == "variable"}
        trained = {id(t): f.name for f, t in fed.items() if f.value in self.recorded.gradients}
        self._updates = Updates(recipe.trainers, trained, recipe.scale)
        options = replace(
            options,
            groups=tuple(self._updates.groups),
            parameters=frozenset(
                f.name for f, t in fed.items() if isinstance(t, torch.nn.Parameter)
            ),
            loss_scale=recorder.scale_feed,
            skips_overflow=self._updates.may_skip,
            positional_draws=positional_draws.is_enabled(),
        )
        job, self.slots = self.recorded, self._updates.slots
        if self._is_exact:
            with recipe.debug.phase("cut"):
                job, options = cut_batch(job, options, self._returned, recorder.losses)
        if recipe.config._automatic is not None:
            with recipe.debug.phase("search"):
                job, options = recipe.config._automatic.lay_out(job, options, self.slots)
        self.options = options
        return compile_job(job, options, recipe.debug.after_pass)

    def fits_free_tensors(self) -> bool:
        return not self._free or variable_traits(self._free) == self._free_traits

    def run(self, inputs: list[torch.Tensor], variables: list[Any]) -> Any:
        tensors = inputs + variables + self._free
        functions = self._updates.begin()
        with torch_internals.no_torch_functions():
            outputs = iter(self.program.run([tensors[i] for i in self._feed_order], functions))
        result = nest.rebuild(self._result, outputs)
        for module, name, structure in self._rebound:
            buffer = nest.rebuild(structure, outputs)
            setattr(module, name, None if buffer is None else buffer.clone())
        self._updates.finish(outputs)
        return result


def _move_variables(job: Job, bound: list[Any]) -> None:
    """Take each variable to the stage, and into the shards, that the compiler has given it."""
    for feed, tensor in zip(job.feeds, bound, strict=True):
        if feed.kind == "variable" and feed.value.layout is not None:
            move_in_place(tensor, feed.value.layout, feed.whole)


def _require_backward_with_optimizer(recipe: Recipe, job: Job) -> None:
    if job.gradients and not recipe.trainers:
        raise GraphSetupError(f"{job.name} calls backward() but has no optimizer: add_optimizer()")
    if recipe.trainers and not job.gradients:
        raise GraphSetupError(
            f"{job.name} has an optimizer, but no parameter gets a gradient in `build`: "
            "call loss.backward() there"
        )
