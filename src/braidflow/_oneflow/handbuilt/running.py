"""Compile a recorded job for the tensors that it is bound to, and run it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.graph.scaling import LossScale
from braidflow._compiler.graph.step import _move_variables
from braidflow._compiler.graph.training import Trainer, Updates, require_own_parameters
from braidflow._compiler.graph.variables import variable_traits
from braidflow._compiler.ir.job import Feed, Job
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.runtime.agreement import require_agreement
from braidflow._compiler.runtime.program import Program
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._oneflow.scopes.session import default_session
from braidflow._tensor.random import positional_draws
from braidflow._tensor.wrapper import layout_of, spec_of


class Runner:
    def __init__(
        self,
        job: Job,
        tensors: Mapping[str, Any],
        trainers: list[Trainer],
        micro_batches: int,
        scale: LossScale | None = None,
        is_private_to_rank: bool = False,
    ) -> None:
        """The job has applied `scale` and undone it. Here it only learns of overflows."""
        default_session().TryInit()
        if job.gradients and not trainers:
            raise JobError(f"{job.name} calls backward() but has no optimizer: add_optimizer()")
        if trainers and not job.gradients:
            raise JobError(f"{job.name} has an optimizer, but no variable gets a gradient")
        require_bindable(job, tensors)
        self._job, self._trainers = job, trainers
        self._bound = [None if feed.kind == "input" else tensors[feed.name] for feed in job.feeds]
        self._inputs = {feed.name for feed in job.feeds if feed.kind == "input"}
        variables = {id(tensors[f.name]): f for f in job.feeds if f.kind == "variable"}
        require_own_parameters(trainers, {k: f.name for k, f in variables.items()}, job.name)
        trained = {key: f.name for key, f in variables.items() if f.value in job.gradients}
        self._updates = Updates(trainers, trained, scale)
        options = Options(
            groups=tuple(self._updates.groups),
            micro_batches=micro_batches,
            skips_overflow=self._updates.may_skip,
            positional_draws=positional_draws.is_enabled(),
        )
        compiled = compile_job(job, options)
        if not is_private_to_rank:
            require_agreement(compiled, self._bound)
        _move_variables(compiled, self._bound)
        self.program, self._traits = Program(compiled), self._present_traits()

    def run(self, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
        name, feeds = self._job.name, self._job.feeds
        if inputs.keys() != self._inputs:
            raise JobError(f"{name} takes the inputs {sorted(self._inputs)}, not {sorted(inputs)}")
        if self._present_traits() != self._traits:
            raise JobError(f"a variable or an optimizer has changed form since {name} was compiled")
        tensors = [
            _fitting(feed, inputs[feed.name]) if bound is None else bound
            for feed, bound in zip(feeds, self._bound, strict=True)
        ]
        functions = self._updates.begin()
        with torch_internals.no_torch_functions():
            results = iter(self.program.run(tensors, functions))
        outputs = [next(results) for _ in self._job.outputs]
        self._updates.finish(results)
        return outputs

    def _present_traits(self) -> Any:
        with torch_internals.no_torch_functions():
            return variable_traits(self._bound), [each.traits() for each in self._trainers]


def require_bindable(job: Job, tensors: Mapping[str, Any]) -> None:
    feeds = {feed.name: feed for feed in job.feeds if feed.kind != "input"}
    if tensors.keys() != feeds.keys():
        missing, extra = sorted(feeds.keys() - tensors), sorted(tensors.keys() - feeds)
        raise JobError(f"of the tensors of {job.name}, {missing} are missing and {extra} unknown")
    for name, feed in feeds.items():
        found, spec = spec_of(_fitting(feed, tensors[name])), feed.value.spec
        steps = zip(spec.shape, found.stride, spec.stride, strict=True)
        if any(size > 1 and step != expected for size, step, expected in steps):
            raise JobError(f"{name} must have the strides {spec.stride}, not {found.stride}")


def _fitting(feed: Feed, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, LazyTensor):
        raise JobError(f"{feed.name} must be a real tensor, not a {type(tensor).__name__}")
    found, wanted = (
        (spec.shape, spec.dtype, layout or spec.device)
        for spec, layout in (
            (spec_of(tensor), layout_of(tensor)),
            (feed.value.spec, feed.stored or feed.value.layout),
        )
    )
    if found != wanted:
        raise JobError(
            f"{feed.name} must be {feed.value.spec} on {wanted[2]}, "
            f"not {spec_of(tensor)} on {found[2]}"
        )
    return tensor
