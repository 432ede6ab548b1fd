"""A graph's compiled steps, by everything that a step assumes about its call."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Collection, Sequence
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._base.collector import collector_paused
from braidflow._base.context import this_thread
from braidflow._base.errors import GraphArgumentError, RecompileError, SimulatedCall
from braidflow._base.sizes import admits
from braidflow._base.source_lines import advise
from braidflow._base.watch import Read, attributes, current
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.building import Modes
from braidflow._compiler.graph.free_sizes import Axis, FreeCounts, FreeSizes, Shapes, Variation
from braidflow._compiler.graph.lockstep import Calls
from braidflow._compiler.graph.step import GraphSpec, Step
from braidflow._compiler.graph.symbolic_step import FixedSizes, SymbolicStep
from braidflow._compiler.graph.variables import Variables, first_positions
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._compiler.runtime.agreement import AGREEMENT
from braidflow._compiler.runtime.executable import Traits, VariableTraits, traits, variable_traits
from braidflow._compiler.runtime.optimizers import TrainerTraits
from braidflow._compiler.trace.value_reads import Answers, Place, ValueGuards
from braidflow._tensor import random_ops
from braidflow._tensor.comm import groups, health, world
from braidflow._tensor.creation import GlobalMode, current_global_mode

_log = logging.getLogger("braidflow.graph")
_FEW_PLANS = 16
_REPEATS_FOR_A_SHORTCUT = 16
_requires_grad, _traits = attrgetter("requires_grad"), methodcaller("traits")


_StepParts = tuple[
    GraphSpec, nest.Container, list[torch.Tensor], list[torch.Tensor | None], list[str], Modes
]
"""The arguments of a `Step`."""


class Signature(NamedTuple):
    """What a step assumes about its call, apart from the Python state that `build` reads."""

    arguments: nest.Container
    inputs: tuple[Traits, ...]
    variables: tuple[VariableTraits | None, ...]
    ties: tuple[int, ...] | None
    """Which variables are one tensor, if any are."""
    optimizers: tuple[TrainerTraits, ...]
    hooks: tuple[int, ...]
    autocast: object
    positional_draws: bool
    global_mode: GlobalMode
    other_ranks: tuple[int, ...] | None = None
    """A digest of each rank's arguments, where local inputs meet global tensors."""

    @property
    def shapes(self) -> Shapes:
        return tuple([tuple(shape) for shape, *_ in self.inputs])

    def apart_from_sizes(self) -> tuple[object, ...]:
        return self.arguments, [(len(shape), rest) for shape, *rest in self.inputs], *self[2:]


class StepCache:
    """Finds the step that fits a call, and compiles one when none does."""

    def __init__(self, spec: GraphSpec) -> None:
        self.spec, self._config = spec, spec.config
        self.latest: Step | None = None
        self._latest_signature: Signature | None = None
        self._steps: dict[Step, Signature] = {}
        """The one used last is last. Steps of one signature differ in their Python state."""
        self._variables = Variables(self.spec.blocks)
        self.modes, self.calls = Modes(), Calls()
        self._repeats = 0
        """How many searches in a row have found that nothing has changed."""
        self._mixes_local_inputs = self._has_recorded_again = self._has_advised = False
        self._compilations, self._variation = 1, Variation()

    def prepare(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Step, list[torch.Tensor], list[torch.Tensor | None]]:
        """Return the step for a call, compiled if need be, with the tensors to run it on."""
        self.calls.begun += 1
        inputs: list[torch.Tensor] = []
        arguments = nest.flatten_arguments(args, kwargs, inputs)
        with torch_internals.no_torch_functions():
            while (described := self._variables.described()) is None:
                self.start_again("a module or a parameter was replaced")
            variables, assumed, ties, hooks = described
            if self.spec.trainers and any(map(_requires_grad, inputs)):
                self._refuse_parameters([x for x in inputs if x.requires_grad], variables)
            signature = Signature(
                arguments,
                tuple(map(traits, inputs)),
                assumed,
                ties,
                tuple(map(_traits, self.spec.trainers)),
                hooks,
                torch_internals.any_autocast() and _autocast_state(),
                random_ops.is_layout_independent(),
                current_global_mode(),
            )
            if self._mixes_local_inputs:
                signature = _with_other_ranks(signature)
            step, repeats, self._repeats = self.latest, self._repeats, 0
            is_same = signature == self._latest_signature
            if is_same and step is not None and step.value_guards is None and step.fits():
                self._repeats = repeats + 1
                return step, inputs, variables
            shapes, rest = signature.shapes, signature.apart_from_sizes()
            related = [
                s for s, other in reversed(self._steps.items()) if other.apart_from_sizes() == rest
            ]
            alike = _made_for(shapes, related)
            answers: Answers = {}
            step = next((s for s in alike if s.serves(shapes, inputs, variables, answers)), None)
        if step is None:
            change, state = self._cause(signature, alike)
            with self.spec.debug.compiling(self.spec.name, change), collector_paused():
                parts = self.spec, arguments, inputs, variables, self._variables.names, self.modes
                step = self._compile(parts, shapes, alike, related)
                self._load(step, alike, change, state)
                if step.is_reordered and not _still_takes(step, shapes):
                    (step := Step(*parts)).load(self.calls, None)
            signature = self._once_loaded(signature, step, variables)
        step.use_shapes(shapes)
        self._steps.pop(step, None)
        self._steps[step] = signature
        self.latest, self._latest_signature = step, signature
        while len(self._steps) > self._config._plans:
            del self._steps[next(iter(self._steps))]
        return step, inputs, variables

    def reads_of_repeat(self, inputs: list[torch.Tensor]) -> list[Read] | None:
        """Return all that `prepare` has just read beside the arguments, if a shortcut may follow.

        Whatever `prepare` comes to read must be added here.
        """
        step, signature = self.latest, self._latest_signature
        # Some programs spoil every shortcut, and should not pay for one at each call.
        if self._repeats % _REPEATS_FOR_A_SHORTCUT != 1 or step is None or signature is None:
            return None
        if signature.autocast or self._mixes_local_inputs:
            return None
        with torch_internals.no_torch_functions():
            if any(x.requires_grad or x.layout != torch.strided for x in inputs):
                return None
        return [
            *attributes([self], "latest", "_latest_signature"),
            *attributes([this_thread], "global_mode"),
            (torch_internals.any_autocast, False),
            current(random_ops.is_layout_independent),
            self._variables.watch.as_read(),
            *(trainer.watch.as_read() for trainer in self.spec.trainers),
            *step.reads_that_fit(),
        ]

    def start_again(self, change: str) -> None:
        """Drop all steps, since the graph has other variables."""
        self._allow(change)
        self._steps.clear()
        self._variables, self._latest_signature = Variables(self.spec.blocks), None

    def latest_arguments(self) -> nest.Container:
        """Return the latest call's arguments, less their tensors."""
        assert self.latest is not None
        return self._steps[self.latest].arguments

    def unready_step(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Step:
        """Compile a step only to look at it. The graph and its variables stay as they are."""
        inputs: list[torch.Tensor] = []
        arguments, variables = (
            nest.flatten_arguments(args, kwargs, inputs),
            Variables(self.spec.blocks),
        )
        tensors = variables.tensors() or []
        return Step(self.spec, arguments, inputs, tensors, variables.names, self.modes)

    def _cause(self, signature: Signature, alike: list[Step]) -> tuple[str, str]:
        """Say why no step fits a call, and how the Python state has changed if that is why."""
        nearest = alike[0] if alike else next(reversed(self._steps), None)
        change = state = _listed(nearest.changes()) if nearest else ""
        if alike:
            values = [s.value_guards.failure for s in alike if s.value_guards is not None]
            if value := next(filter(None, values), ""):
                state = ""  # Some step suits the Python state.
            change = value or state or "the shape, dtype or layout of a free tensor changed"
        elif self._latest_signature is not None:
            change = _difference(self._latest_signature, signature, self._variables.names)
            self._allow(change)
        return change, state

    def _compile(
        self, parts: _StepParts, shapes: Shapes, alike: list[Step], related: list[Step]
    ) -> Step:
        """`alike` has this call's steps, none of which fits. `related` may have other sizes."""
        earlier, fixed = [each.free for each in related] or self._foreseen(shapes), set[Axis]()
        readers = _value_guards(related)
        if alike and not _value_guards(alike):
            readers = []  # With no values to compute together, this rank may be recording alone.
        readers = [guards for guards in readers if guards.integers]
        step: Step | None = None
        if alike and alike[0].free.groups:
            step, _ = self._symbolic(parts, alike[0].free, readers)
            takes, guards = bool(step and step.takes(shapes)), _value_guards(alike)
            step = step if (guards[0].on_all_ranks(takes) if guards else takes) else None
        elif not alike:
            while not step and (free := self._variation.free_sizes(shapes, earlier, fixed)):
                step, failed = self._agreed(free, *self._symbolic(parts, free, readers), related)
                fixed |= failed
        if not step and readers:
            step, _ = self._symbolic(parts, FreeSizes(shapes, ()), readers)
            step = step if readers[0].on_all_ranks(step is not None) else None
        step = step or Step(*parts)
        self._variation.note_fixed(fixed, earlier)
        return step

    def _foreseen(self, shapes: Shapes) -> list[FreeSizes]:
        """Return the sizes of the calls that are to follow the first, as if they had been made."""
        coming = [] if self.latest else self._config._coming_shapes
        axes = list(map(len, shapes))
        return [FreeSizes(each, ()) for each in coming if list(map(len, each)) == axes]

    def _load(self, step: Step, alike: list[Step], change: str, state: str) -> None:
        if rank_variables.is_pretending():
            error = SimulatedCall(
                f"{self.spec.name} cannot run on simulated ranks: call its explain()"
            )
            error.report = step.explain()
            raise error
        twin = _twin(step, alike)
        if twin is not None:
            _log.info("recording %s again: %s", self.spec.name, change)
        elif alike:
            self._allow(change)
        news = {health.NEWS: f"is compiling {self.spec.name} again, because {change}"}
        with health.SharedFacts(news if change else {}):
            step.load(self.calls, twin)
        if self.latest is None:
            step.executable.warn_of_unused_zero()
            step.note_first_modes()
        elif state:
            self._note_recording_again(state, is_new=twin is None)
        elif any(guards.failure and guards.is_float_failure for guards in _value_guards(alike)):
            self._note_float(change)
        self._config._compiled = True

    def _once_loaded(
        self, signature: Signature, step: Step, variables: list[torch.Tensor | None]
    ) -> Signature:
        with torch_internals.no_torch_functions():
            # Loading may have moved or split the variables.
            signature = signature._replace(variables=variable_traits(variables))
        # A local input may change shape on one rank alone, and then all must compile anew.
        job = step.job
        local_inputs = any(f.kind == "input" and f.value.layout is None for f in job.feeds)
        if (
            local_inputs
            and ranks_of(job)
            and world.get_world_size() > 1
            and not self._mixes_local_inputs
        ):
            self._mixes_local_inputs, signature = True, _with_other_ranks(signature)
        return signature

    def _symbolic(
        self, parts: _StepParts, free: FreeSizes, readers: list[ValueGuards]
    ) -> tuple[SymbolicStep | None, set[Axis]]:
        """Make a step with these free sizes, or else return the axes that cannot be free.

        The counts that differ from those of earlier steps, the `readers`, are free if they can be.
        """
        earlier, fixed = [guards.integers for guards in readers], set[Place]()
        while True:
            counts = FreeCounts(earlier, fixed | self._variation.fixed_counts())
            step, axes, places = self._attempt(parts, free, counts if readers else None)
            numbers = [counts.places.index(place) for place in places]
            told = readers[0].gathered([numbers, len(counts.places)]) if readers else []
            failed = {at for numbers, _ in told for at in numbers}
            if not failed or len({made for _, made in told}) > 1:
                break
            fixed.update(counts.places[at] for at in failed)
        if failed:  # Some rank has stopped early.
            return None, free.axes
        if step is not None:
            self._variation.note_fixed_counts(fixed, earlier)
        return step, axes

    def _attempt(
        self, parts: _StepParts, free: FreeSizes, counts: FreeCounts | None
    ) -> tuple[SymbolicStep | None, set[Axis], Collection[Place]]:
        try:
            return SymbolicStep(*parts, free, counts), set(), ()
        except Exception as error:  # If the fault is the program's, plain sizes will show it.
            cause = "".join(str(error).splitlines()[:1])
            message = f"{self.spec.name} is compiled for fixed sizes: {cause}"
            _log.info("%s", message, exc_info=_log.isEnabledFor(logging.DEBUG))
            self.spec.debug.say(0, message)
            if isinstance(error, FixedSizes):
                return None, error.axes, error.places
            return None, free.axes, counts.places if counts else ()

    def _agreed(
        self, free: FreeSizes, step: SymbolicStep | None, failed: set[Axis], related: list[Step]
    ) -> tuple[Step | None, set[Axis]]:
        """Give a new step the guards of all ranks, or drop it if any rank could not make it."""
        own = step and step.guards, sorted(failed)
        told = _from_ranks_of(related[0], own) if related else _from_all_ranks(own)
        free.guards = tuple({guards for guards, _ in told if guards})
        failed = {(position, axis) for _, axes in told for position, axis in axes}
        return None if failed else step, failed

    def _note_recording_again(self, change: str, is_new: bool) -> None:
        # A cache that the first run has filled costs one more recording, and no more.
        if (is_new or self._has_recorded_again) and not self._has_advised:
            self._has_advised = True
            advise(
                f"{self.spec.name} runs `build` again, because {change}. That is right but slow, "
                "and happens whenever such state has a value that no kept plan was made for. Pass "
                "a value that changes often as a tensor, keep a counter in a buffer, and draw with "
                "torch"
            )
        self._has_recorded_again = True

    def _note_float(self, change: str) -> None:
        if not self._has_advised:
            self._has_advised = True
            advise(
                f"{self.spec.name} runs `build` again, because {change}. That is right but slow, "
                "and happens for each value of a float that `build` formats, or gives to float() "
                "or to `math`. Use item() with operators or tensor ops, or return the float"
            )

    def _refuse_parameters(
        self, inputs: list[torch.Tensor], variables: list[torch.Tensor | None]
    ) -> None:
        positions = first_positions(variables)
        for position in (positions[id(x)] for x in inputs if id(x) in positions):
            raise GraphArgumentError(
                f"{self._variables.names[position]} is passed as an input, and inputs get no "
                "gradient: read it from its module in `build`"
            )

    def _allow(self, change: str) -> None:
        """Report that a change forces another compilation, or refuse it if the config says so."""
        if self.latest is None:
            return
        if not self._config._recompile:
            raise RecompileError(f"{self.spec.name} may not be compiled again, but {change}")
        message = f"compiling {self.spec.name} again: {change}"
        _log.info("%s", message)
        self.spec.debug.say(0, message)
        self._compilations += 1
        if self._compilations == max(self._config._plans, _FEW_PLANS) + 1 and not self._has_advised:
            advise(
                f"{self.spec.name} has been compiled {self._compilations} times, which is slow; "
                f"this time {change}. Pass a number that changes as a tensor, or raise "
                "config.set_plan_cache_size(). debug(0) says why a size is not free"
            )


def _made_for(shapes: Shapes, related: list[Step]) -> list[Step]:
    """Return the steps for some shapes, which differ only in the Python state that they assume.

    One rank may have recorded more often than another, so that state plays no part in the choice.
    """
    exact = [step for step in related if not step.free.groups and step.free.shapes == shapes]
    if exact and not _value_guards(exact):  # Otherwise a symbolic step may suit the values.
        return exact
    free = next((s.free for s in related if s.free.groups and s.free.admits(shapes)), None)
    return exact + [step for step in related if step.free is free]


def _twin(step: Step, alike: list[Step]) -> Step | None:
    """Find a step whose program can run the new one."""
    at = next((at for at, other in enumerate(alike) if other.fingerprint == step.fingerprint), None)
    guards = step.value_guards if isinstance(step, SymbolicStep) else None
    # A program tags its transfers by its hints, which counts change: all ranks must take the same.
    is_common = guards is None or len(set(guards.gathered(at))) == 1
    return alike[at] if at is not None and is_common else None


def _value_guards(steps: list[Step]) -> list[ValueGuards]:
    return [step.value_guards for step in steps if step.value_guards is not None]


def _from_all_ranks(value: object) -> list[Any]:
    with AGREEMENT:
        return list(groups.gather_values(value).values())


def _from_ranks_of(step: Step, own: Any) -> list[Any]:
    ranks = ranks_of(step.job)
    if len(ranks) < 2 or world.get_rank() not in ranks:
        return [own]
    with AGREEMENT:
        return list(groups.gather_values(own, ranks).values())


def _still_takes(step: Step, shapes: Shapes) -> bool:
    """Exchange the guards of a step that all its ranks have compiled again, and check them."""
    if not isinstance(step, SymbolicStep):
        return True
    guards = _from_ranks_of(step, step.guards)
    if takes := admits(guards, step.free.values(shapes)):
        step.free.guards = tuple({*step.free.guards, *guards})
    return takes


def _autocast_state() -> tuple[torch.dtype | bool, ...]:
    return tuple(
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    )


def _with_other_ranks(signature: Signature) -> Signature:
    constants = [leaf for _, leaf in nest.argument_leaves(signature.arguments)]
    digest = zlib.crc32(repr((constants, signature.inputs)).encode())
    return signature._replace(other_ranks=tuple(groups.gather_values(digest).values()))


def _difference(old: Signature, new: Signature, variable_names: list[str]) -> str:
    before, after = _facts(old, variable_names), _facts(new, variable_names)
    changes = [
        f"{name} was {before.get(name, 'absent')} and is now {after.get(name, 'absent')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    return _listed(changes) or "a container or another rank's input changed"


def _listed(changes: list[str]) -> str:
    return "; ".join(changes[:4] + [f"and {len(changes) - 4} more"] * (len(changes) > 4))


def _facts(signature: Signature, variable_names: list[str]) -> dict[str, str]:
    def tensor(shape: Sequence[int], dtype: torch.dtype, place: object, requires_grad: bool) -> str:
        kind = f"{str(dtype).partition('.')[2]}[{','.join(map(str, shape))}]"
        return f"{kind} on {place}" + " requiring grad" * requires_grad

    inputs = iter(signature.inputs)
    facts = {
        path: tensor(*next(inputs)) if leaf is nest.TENSOR else repr(leaf.value)
        for path, leaf in nest.argument_leaves(signature.arguments)
    }
    for name, entry in zip(variable_names, signature.variables, strict=True):
        facts[name] = "None" if entry is None else f"{tensor(*entry[0])} with strides {entry[1]}"
        facts[f"the list of hooks of {name}"] = repr(list(entry[2] if entry else ()))
    for number, (hooked, groups_of) in enumerate(signature.optimizers):
        facts[f"optimizer {number}"] = "with step hooks" if hooked else "without step hooks"
        for index, (params, clipping) in enumerate(groups_of):
            facts[f"group {index} of optimizer {number}"] = (
                f"{len(params)} parameters (id {hash(params) % 16**6:06x}) with clipping {clipping}"
            )
    facts["the list of module hooks"] = repr(list(signature.hooks))
    facts["autocast"] = repr(signature.autocast)
    facts["layout-independent random"] = repr(signature.positional_draws)
    facts["global_mode"] = repr(tuple(signature.global_mode))
    return facts
