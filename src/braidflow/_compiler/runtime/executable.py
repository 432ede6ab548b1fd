"""The executable: a recorded job, compiled for the tensors and optimizers that it is bound to.

Every front end runs its jobs through this class: graphs, hand-built jobs, global functions and
saved models. So each of them can ask for any pass, through `Options`.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import torch

from braidflow._base import torch_internals
from braidflow._base.sizes import Substitution, Symbols, symbols_in
from braidflow._base.source_lines import advise
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._compiler.ir.job import HostCall, Job
from braidflow._compiler.ir.options import Group, Options
from braidflow._compiler.passes.driver import Observer, compile_job
from braidflow._compiler.runtime.agreement import require_agreement
from braidflow._compiler.runtime.optimizers import LossScale, Trainer, Updates
from braidflow._compiler.runtime.program import Program
from braidflow._tensor import random_ops
from braidflow._tensor.comm import world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.moving import move_in_place

Preparation = Callable[[Job, Options, Mapping[str, int]], tuple[Job, Options]]
"""Runs before the passes and may change their options, as the layout search does. Its last
argument says how many tensors of its own size the optimizer keeps for each variable."""


class Executable:
    """Making one only compiles. `load` readies it to `run`, and is collective."""

    program: Program

    def __init__(
        self,
        recorded: Job,
        bound: Sequence[torch.Tensor | None],
        options: Options,
        *,
        trainers: Sequence[Trainer] = (),
        loss_scale: LossScale | None = None,
        preparations: Iterable[Preparation] = (),
        observe: Observer | None = None,
        symbols: Symbols | None = None,
        hands_out: Sequence[str] = (),
    ) -> None:
        """`bound` has the real tensor of each feed, or None for an input.

        `symbols` has the job's symbolic sizes, and is needed if no input shows one. `hands_out`
        names the variables whose gradients `run` returns after the outputs.
        """
        self.recorded, self.bound, self._handed_out = recorded, bound, len(hands_out)
        variables = [
            (f, t) for f, t in zip(recorded.feeds, bound, strict=True) if f.kind == "variable"
        ]
        trained = {id(t): f.name for f, t in variables if f.value in recorded.gradients}
        self.updates = Updates(trainers, trained, loss_scale, options.finite_output is not None)
        handed_out = [Group(tuple(hands_out), None, None)] if hands_out else []
        options = replace(
            options,
            groups=(*self.updates.groups, *handed_out),
            parameters=options.parameters
            | {f.name for f, t in variables if isinstance(t, torch.nn.Parameter)},
            aliased=_aliased({feed.name: tensor for feed, tensor in variables}),
            skips_overflow=self.updates.may_skip,
            positional_draws=random_ops.is_layout_independent(),
        )
        job = recorded
        for prepare in preparations:
            job, options = prepare(job, options, self.updates.slots)
        self.options = options
        self.job = compile_job(job, options, observe)
        """The job after the passes."""
        self.updates.share_out({feed.name: feed.share for feed in self.job.feeds})
        self._draws_only_seeds = _draws_only_seeds(self.job)
        self.example, self._symbolic = self.job, None
        """The job as the ranks compare it: with the hints for any symbolic sizes."""
        inputs = [feed.value for feed in recorded.feeds if feed.kind == "input"]
        if symbols := symbols or symbols_in(inputs):
            # Lowering adds guards too, and the front end needs them all before it loads.
            self.example = symbols.substitution(symbols.hints)(self.job)
            self._symbolic = self._new_program(agreed=self.example)

    @property
    def parts(self) -> list[Executable]:
        """Itself alone. A traced function's step may have several."""
        return [self]

    def load(
        self,
        *,
        shared: Executable | None = None,
        is_frozen: bool = False,
        is_private: bool = False,
    ) -> None:
        """Check that the ranks agree, move the variables and build the program.

        `shared` has an equal job, and lends its program. `is_frozen` promises that the
        bound tensors never change, and `is_private` that no other rank runs this job.
        """
        if not is_private:
            require_agreement(self.example, self.bound)
        if shared is not None:
            self.program = shared.program
            return
        for feed, tensor in zip(self.job.feeds, self.bound, strict=True):
            if feed.kind == "variable" and tensor is not None and feed.value.layout is not None:
                move_in_place(tensor, feed.value.layout, feed.whole)  # To its stage and shards.
        frozen = [tensor for tensor in self.bound if is_frozen and tensor is not None]
        self.program = self._symbolic or self._new_program(frozen)

    def _new_program(
        self, frozen: Sequence[torch.Tensor] = (), agreed: Job | None = None
    ) -> Program:
        return Program(self.job, None, self.options.fused, frozen, agreed, self._handed_out)

    def with_sizes(self, known: Substitution) -> Executable:
        """Return a loaded executable that runs with one value for each symbolic size."""
        bound = copy.copy(self)
        bound.program = self.program.with_sizes(known)
        return bound

    def concrete(self, known: Substitution) -> Executable:
        """Return one whose jobs have those values too, to look at."""
        other = copy.copy(self)
        other.recorded, other.job = known(self.recorded), known(self.job)
        return other

    def run(
        self,
        feeds: list[torch.Tensor],
        before_update: Callable[[list[torch.Tensor]], None] | None = None,
        earlier: Sequence[torch.Tensor | None] = (),
    ) -> list[torch.Tensor]:
        """Take one step on a real tensor for each feed, and return the job's outputs.

        `before_update` gets them earlier: before eager optimizers, hooks and schedulers step.
        `earlier` is that of `Program.run`.
        """
        functions = self.updates.begin()
        with torch_internals.no_torch_functions():
            if self._draws_only_seeds:
                with random_ops.seeds_shared_once():
                    results = self.program.run(feeds, functions, earlier)
            else:
                results = self.program.run(feeds, functions, earlier)
        count = len(self.recorded.outputs)  # What the optimizers need comes after those.
        if before_update is not None:
            before_update(results[:count])
        self.updates.finish(functions, iter(results[count:]))
        return results[:count] + results[len(results) - self._handed_out :]

    def warn_of_unused_zero(self) -> None:
        if self.options.zero and world.get_world_size() > 1 and not ranks_of(self.job):
            advise(
                f"enable_zero() splits nothing, since {self.job.name} has only local tensors: each "
                "rank trains a copy of its own. Call flow.parallel.lay_out(model, mesh), and pass "
                "mesh.batch(data)"
            )


def _aliased(tensors: Mapping[str, torch.Tensor | None]) -> frozenset[str]:
    bases = {name: id(t._writes) for name, t in tensors.items() if isinstance(t, GlobalTensor)}
    counts = Counter(bases.values())
    return frozenset(name for name, base in bases.items() if counts[base] > 1)


def _draws_only_seeds(job: Job) -> bool:
    """Tell whether a job has random ops, and takes only their seeds from the host's generator."""
    draws = [(op, call) for op in job.ops if (call := op.call) and call.is_random]
    if not draws or any(isinstance(op.action, HostCall) for op in job.ops):
        return False
    return all(
        call.get("generator") is None and (value.layout or value.spec.device.type != "cpu")
        for op, call in draws
        for value in op.outputs
    )


# An executable is right only while its tensors keep these traits, which its front end checks.
# They are plain tuples, since every call of a graph reads them for every tensor.

Traits = tuple[Sequence[int], torch.dtype, torch.device | Layout, bool]
"""The shape, the dtype, the device or layout, and `requires_grad`."""
VariableTraits = tuple[Traits, tuple[int, ...], tuple[int, ...]]
"""The same, with the strides and the ids of the gradient hooks."""

_local_traits = attrgetter("shape", "dtype", "device", "requires_grad")
_global_traits = attrgetter("_spec.shape", "_spec.dtype", "_layout", "requires_grad")


def traits(tensor: torch.Tensor) -> Traits:
    """Return what an executable assumes about an input. Call with torch functions disabled."""
    return _global_traits(tensor) if type(tensor) is GlobalTensor else _local_traits(tensor)


def variable_traits(tensors: Iterable[torch.Tensor | None]) -> tuple[VariableTraits | None, ...]:
    """The same for tensors that it uses as they lie in memory, and does not copy."""
    hooks = torch_internals.hook_ids
    return tuple([None if t is None else (traits(t), t.stride(), hooks(t)) for t in tensors])
