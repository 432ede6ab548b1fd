"""One step of a graph: record `build` for one signature of inputs, compile it, and run it."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, count, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.collector import live_instances
from braidflow._base.context import this_thread
from braidflow._base.errors import GraphSetupError
from braidflow._base.sizes import Symbols
from braidflow._base.watch import Read
from braidflow._compiler.graph import nest
from braidflow._compiler.graph.blocks import ModuleBlock, blocks_in
from braidflow._compiler.graph.building import Modes, building
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.context_axes import context_of
from braidflow._compiler.graph.debugging import Debug
from braidflow._compiler.graph.default_stages import take_default_stages
from braidflow._compiler.graph.free_sizes import FreeSizes, Shapes
from braidflow._compiler.graph.guards.code import Use
from braidflow._compiler.graph.guards.footprint import AfterStep, Effect, Footprint
from braidflow._compiler.graph.lockstep import Calls, Lockstep
from braidflow._compiler.graph.traced.overriding import calling_blocks
from braidflow._compiler.graph.traced.parts import Parts
from braidflow._compiler.graph.traced.roster import Roster, RosterChanged
from braidflow._compiler.graph.traced.script import Script
from braidflow._compiler.graph.traced.stand_ins import StandIns
from braidflow._compiler.graph.variables import first_positions
from braidflow._compiler.ir.analysis import ranks_of
from braidflow._compiler.ir.job import Feed, Job, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.ir.scope import entered
from braidflow._compiler.passes import ordering
from braidflow._compiler.passes.accumulation import cut_batch
from braidflow._compiler.passes.normalize import copy_before_writing
from braidflow._compiler.runtime.agreement import DifferentJobs
from braidflow._compiler.runtime.executable import Executable, Preparation, variable_traits
from braidflow._compiler.runtime.optimizers import (
    LossScale,
    Trainer,
    require_own_parameters,
    steps_refused,
)
from braidflow._compiler.trace import causal_masks
from braidflow._compiler.trace.capture import Capture
from braidflow._compiler.trace.lazy_floats import Floats, Formula
from braidflow._compiler.trace.lazy_tensor import summary
from braidflow._compiler.trace.micro_batches import MicroBatches
from braidflow._compiler.trace.recorder import Recorder
from braidflow._compiler.trace.supplies import Sources, Supplier, Supplies, owners_in
from braidflow._compiler.trace.value_reads import Answers, Freer, ValueGuards, ValueReads
from braidflow._tensor.comm import groups
from braidflow._tensor.creation import checksum
from braidflow._tensor.layout.layout import Layout, Placement
from braidflow._tensor.wrapper import layout_of, spec_of

if TYPE_CHECKING:
    from braidflow._compiler.search.report import Report


@dataclass
class GraphSpec:
    """The parts of a graph from which its steps are made."""

    name: str
    build: Callable[..., object]
    blocks: Sequence[ModuleBlock]
    trainers: list[Trainer]
    scale: LossScale | None
    config: GraphConfig
    debug: Debug
    sources: Sources = field(default_factory=Sources)
    roster: Roster | None = None
    """What a traced function reaches."""
    orders: Orders = field(default_factory=lambda: Orders())

    @property
    def takes_own_steps(self) -> bool:
        """Whether `build` steps its optimizers itself, as a traced function may."""
        return self.roster is not None and self.roster.takes_steps

    @property
    def micro_batches(self) -> int:
        trains = self.config.training if self.takes_own_steps else self.trainers
        return self.config._options.micro_batches if trains else 1

    @property
    def context(self) -> Layout | None:
        """The context axis of its models' mesh, if that has one."""
        return context_of(block._block_origin for root in self.blocks for block in blocks_in(root))

    @property
    def compiler_cuts_batch(self) -> bool:
        """Whether `build` is recorded on the whole batch, although the step accumulates."""
        return self.micro_batches > 1 and self.config._is_exact


class Recording(NamedTuple):
    """What one run of `build` has made."""

    job: Job
    bound: list[torch.Tensor | None]
    """The real tensor of each feed, or None for an input."""
    result: Any
    """The structure of what `build` returns. Its tensors are the job's first outputs."""
    returned: int
    """How many those are."""
    rebound: list[tuple[Any, str, Any]]
    """The attributes that each call assigns, with the structures of the other outputs."""
    losses: list[Value]
    loss_scale_feed: str | None
    output_summaries: list[str]
    footprint: Footprint
    supplier: Supplier | None
    """Gives the inputs that follow the caller's, if `build` has called a reader."""
    value_guards: ValueGuards | None
    script: Script | None
    """A traced function's events, if it has any. The job has their markers."""
    floats: Floats | None
    """What `item()` has given, if it has given any floats that the step computes."""
    formulas: list[Formula]


class Orders:
    """The first rank's order of ops, for each job that the ranks have recorded in other orders."""

    def __init__(self) -> None:
        self._known: dict[frozenset[str], list[str]] = {}

    def learn(self, recording: Recording, ranks: Sequence[int]) -> bool:
        """Ask for the first rank's order, and tell whether all can take it. All must call."""
        job, captured = recording.job, _captured(recording)
        wanted = groups.gather_values(ordering.marks(job, captured), ranks)[ranks[0]]
        fits = ordering.in_order(job, captured, wanted) is not None
        if all_fit := all(groups.gather_values(fits, ranks).values()):
            self._known[frozenset(wanted)] = wanted
        return all_fit

    def applied(self, recording: Recording) -> Recording:
        if not self._known:
            return recording
        job, captured = recording.job, _captured(recording)
        wanted = self._known.get(frozenset(ordering.marks(job, captured)))
        if wanted is None or (new := ordering.in_order(job, captured, wanted)) is None:
            return recording
        bound = dict(zip((feed.value for feed in job.feeds), recording.bound, strict=True))
        return recording._replace(job=new, bound=[bound[feed.value] for feed in new.feeds])


def _captured(recording: Recording) -> dict[Value, object]:
    """Tell apart the tensors that are named only by when `build` reached them."""
    return {
        feed.value: checksum(tensor) if feed.value.uniform else None
        for feed, tensor in zip(recording.job.feeds, recording.bound, strict=True)
        if tensor is not None and feed.kind != "variable"
    }


def record(
    spec: GraphSpec,
    arguments: nest.Container,
    inputs: Mapping[str, torch.Tensor],
    variable_names: Mapping[int, str],
    roots: Mapping[str, object] | None = None,
    shapes: Shapes | None = None,
    reads_values: bool = False,
    freer: Freer | None = None,
) -> Recording:
    """Call `build` on lazy tensors. `inputs` are the tensors that were taken out of `arguments`.

    `shapes`, with symbolic sizes, take the place of the inputs' own. With `reads_values`, `build`
    may look at tensors, and the caller must check the recording's `value_guards` at each call.
    `freer` may put symbolic sizes in the place of the integers that it reads.
    """
    config, roster, stand_ins = spec.config, spec.roster, None
    if roster is not None and roster.scan() | roster.add_arguments(roots or {}):
        raise RosterChanged
    has_global_inputs = any(map(layout_of, inputs.values()))
    if config._automatic is None:
        take_default_stages([block for root in spec.blocks for block in blocks_in(root)])
    stages = find_stages(spec.blocks, has_global_inputs)
    if config._automatic is not None:
        stages = stages or config._automatic.stages
    recorder = Recorder(
        spec.name,
        variables=variable_names,
        stages=stages,
        source=spec.debug.source,
        keeps_batch_norm=spec.compiler_cuts_batch,
    )
    if roster is not None and roster.takes_steps:
        is_cut = spec.micro_batches > 1 and not spec.compiler_cuts_batch
        stand_ins = StandIns(roster, spec.blocks, recorder, is_cut)
    recorder.takes_first_seed = config._conventions.takes_first_seed
    recorder.takes_constants = True
    recorder.outside_advice = "" if stand_ins else config._conventions.outside_advice
    causal_masks.follow_recorder()
    if reads_values and (spec.micro_batches == 1 or spec.compiler_cuts_batch):
        is_long = causal_masks.has_long_sequences(inputs.values())
        may_train = bool(spec.trainers) or spec.takes_own_steps
        recorder.reads_masks = (is_long and may_train) or spec.context is not None
    is_global = has_global_inputs or any(_placements(b) - {None} for b in spec.blocks)
    batches: MicroBatches | None = None
    owners = owners_in({block._block_settings.name: block._block_origin for block in spec.blocks})
    supplies = Supplies(recorder, spec.sources, owners, spec.micro_batches, lambda: batches)
    with (
        calling_blocks(spec.blocks if roster else []),
        stand_ins.in_place() if stand_ins else steps_refused(spec.trainers),
        building(spec.blocks, roots or {}) as build,
        entered(config._job_scope()),
        this_thread.using(lazy_mode=True),
        Capture(recorder, spec.scale.on if spec.scale else None) as capture,
        torch.enable_grad(),
    ):
        fed = list(map(capture.feed_input, inputs, inputs.values(), shapes or repeat(None)))
        if spec.micro_batches > 1 and not spec.compiler_cuts_batch:
            named, by_shard = dict(zip(inputs, fed, strict=True)), config._conventions.cuts_by_shard
            batches = MicroBatches(recorder, spec.micro_batches, named, by_shard)
        reads = None
        if reads_values:
            reads = ValueReads(recorder, [*inputs.values()], is_global, batches is not None, freer)
            capture.is_symbolic |= freer is not None
        args, kwargs = nest.rebuild(arguments, map(batches.cut, fed) if batches else iter(fed))
        with (
            stand_ins.recording(capture, build.watcher) if stand_ins else nullcontext(),
            capture.autocast(config._amp_dtype),
        ):
            value = spec.build(*args, **kwargs)
        keeps_writes = config._conventions.writes_callers_tensors
        build.find_carried_tensors(recorder, reads_values and batches is None)
        trains = stand_ins is not None and stand_ins.trains
        if keeps_writes and reads_values and batches is None:
            build.find_logs(Use.WRITE if trains else Use.COUNT)
        assigned = build.write_rebound_buffers(recorder) if batches else build.rebound_buffers()
        outputs: list[torch.Tensor] = []
        result = nest.flatten(value, outputs)
        returned = len(outputs)
        rebound = [(owner, name, nest.flatten(new, outputs)) for owner, name, new in assigned]
        outputs = list(map(batches.join, outputs)) if batches else outputs
        summaries = list(map(summary, outputs))
        floats = reads.floats if reads and reads.floats.tensors else None
        if floats:
            build.refuse_float_check()
            outputs += floats.tensors
        if build.logs or (reads and reads.has_given_numbers()):  # It takes statistics.
            build.repeated_writes = Use.WRITE | Use.CLEAR | Use.FILL
        elif trains:
            build.repeated_writes = Use.STORE | Use.COUNT
        script = stand_ins.end(outputs) if stand_ins and trains else None
        value_guards = reads.finish(outputs) if reads else None
        job = capture.finish(outputs)
    if stand_ins:
        stand_ins.complete(build.footprint)
    bound = [recorder.bound.get(feed.value) for feed in job.feeds]
    if not keeps_writes:
        state = functools.cache(lambda: _state_of_all_modules(build.footprint.modules))

        def is_callers(feed: Feed) -> bool:
            if feed.kind == "free":
                return id(recorder.bound.get(feed.value)) not in state()
            return feed.kind == "input"

        job = copy_before_writing(job, is_callers)
    return Recording(
        job,
        bound,
        result,
        returned,
        rebound,
        capture.losses,
        capture.loss_scale_feed,
        summaries,
        build.footprint,
        supplies.supplier,
        value_guards,
        script,
        floats,
        floats.formulas if floats else [],
    )


def _state_of_all_modules(seen: list[torch.nn.Module]) -> set[int]:
    """Return the ids of every module's parameters and buffers, also of those that are not `seen`.

    A buffer does not know its module, and `build` may reach it through a list.
    """
    return {
        id(tensor)
        for module in chain(seen, live_instances(torch.nn.Module))
        if not isinstance(module, ModuleBlock)
        for table in ("_parameters", "_buffers")
        for tensor in vars(module).get(table, {}).values()
        if tensor is not None
    }


class Step:
    """An executable, with the Python state for which it is right and the changes to that state.

    Making one only records and compiles. `load` readies it to `run`.
    """

    free: FreeSizes
    """The shapes that it takes. Only a `SymbolicStep` has any free size."""
    is_reordered = False
    """Whether `load` has compiled it again, with its ops in the first rank's order."""

    def __init__(
        self,
        spec: GraphSpec,
        arguments: nest.Container,
        inputs: list[torch.Tensor],
        variables: list[torch.Tensor | None],
        variable_names: list[str],
        modes: Modes,
        shapes: Shapes | None = None,
        freer: Freer | None = None,
    ) -> None:
        self._spec, self._modes = spec, modes
        self._values: tuple[int, ...] = ()
        """The free sizes at the latest call."""
        if shapes is None:
            self.free = FreeSizes(tuple(spec_of(x).shape for x in inputs), ())
        positions = first_positions(variables)
        names = {key: variable_names[position] for key, position in positions.items()}
        if not spec.takes_own_steps:
            require_own_parameters(spec.trainers, names, spec.name)
        leaves = list(nest.argument_leaves(arguments))
        paths = [path for path, leaf in leaves if leaf is nest.TENSOR]
        roots = {path: leaf.value for path, leaf in leaves if leaf is not nest.TENSOR}
        roots |= {spec.name: getattr(spec.build, "__self__", None), "build": spec.build}
        roots |= spec.roster.bound if spec.roster else {}
        with modes.applied(), spec.debug.phase("record"):
            named = dict(zip(paths, inputs, strict=True))
            recording = record(spec, arguments, named, names, roots, shapes, True, freer)
        self.value_guards = recording.value_guards
        self._footprint = recording.footprint
        effects = self._footprint.effects
        self._effects = [effect for effect in effects if type(effect) is not AfterStep]
        self._late_effects = [effect for effect in effects if type(effect) is AfterStep]
        self._read_modes = [*self._footprint.modes.values()]
        spec.debug.show_blocks(spec.blocks)
        self._check(recording)
        self.input_summaries = list(map(summary, inputs))
        self.output_summaries = recording.output_summaries

        # A call lists its inputs, the variables, these free tensors, any earlier gradients, and
        # then the supplied inputs.
        self._free = [t for t in recording.bound if t is not None and id(t) not in positions]
        with torch_internals.no_torch_functions():
            self._free_traits = variable_traits(self._free)
        positions |= {id(t): len(variables) + n for n, t in enumerate(self._free)}
        self._gradients = recording.script.gradients if recording.script else None
        later = count(len(inputs) + len(variables) + len(self._free))
        self._sources = dict(
            zip(self._gradients.fed if self._gradients else (), later, strict=False)
        )
        unbound = chain(range(len(inputs)), later)
        self._sources |= {
            feed.value: next(unbound) if tensor is None else len(inputs) + positions[id(tensor)]
            for feed, tensor in zip(recording.job.feeds, recording.bound, strict=True)
            if feed.value not in self._sources
        }
        self._compile(spec.orders.applied(recording))

    def _compile(self, recording: Recording, symbols: Symbols | None = None) -> None:
        self._recording, self.recorded = recording, recording.job
        self._feed_order = [self._sources[feed.value] for feed in recording.job.feeds]
        self.executable = _compile(self._spec, recording, symbols)
        self.job = self.executable.job

    def _check(self, recording: Recording) -> None:
        if not self._spec.takes_own_steps:
            _require_backward_with_optimizer(self._spec, recording)

    def takes(self, shapes: Shapes) -> bool:
        """Tell whether the step is right for shapes that `free` admits."""
        return True

    def _takes_counts(self, shapes: Shapes, counts: Sequence[int]) -> bool:
        """Tell whether the step may be right for the first of the free sizes that it reads."""
        return True

    def use_shapes(self, shapes: Shapes) -> None:
        """Have the next runs take inputs of these shapes, and the counts that were read last."""
        guards = self.value_guards
        self._values = self.free.values(shapes) + (guards.counts if guards else ())

    def concrete(self) -> Step:
        """Return the step with the sizes of the latest call for any symbolic ones."""
        return self

    def load(self, calls: Calls, twin: Step | None) -> None:
        """Ready the step to run. A `twin` has an equal job, and lends its program."""
        spec = self._spec
        if twin is None:
            with spec.debug.phase("plan"):
                try:
                    self.executable.load()
                except DifferentJobs:
                    if not spec.orders.learn(self._recording, ranks_of(self.job)):
                        raise
                    self._compile(spec.orders.applied(self._recording))
                    self.executable.load()
                    self.is_reordered = True
            for part in self.executable.parts:
                spec.debug.show_program(part.program)
        else:
            for part, other in zip(self.executable.parts, twin.executable.parts, strict=True):
                part.load(shared=other)
        executable = self.executable
        self._lockstep = Lockstep(executable.example, executable.bound, spec.trainers, calls)

    def run(self, inputs: list[torch.Tensor], variables: list[Any]) -> Any:
        """Repeat what `build` did to Python state, take the step, and return its result."""
        parts = self.executable, self._recording.result, self._recording.formulas, self._effects
        return self._run(inputs, variables, *parts)

    def _run(
        self,
        inputs: list[torch.Tensor],
        variables: list[Any],
        executable: Executable | Parts,
        result: nest.Structure,
        formulas: list[Formula],
        effects: list[Effect],
    ) -> Any:
        for effect in effects:
            effect()
        tensors = inputs + variables + self._free
        if self._gradients is not None:
            tensors += map(self._gradients.incoming, self._gradients.fed)
        if self._recording.supplier is not None:
            tensors += self._recording.supplier()
        feeds = [*map(tensors.__getitem__, self._feed_order)]
        rebind = self._rebind if self._recording.rebound else None
        try:
            for trainer in self._spec.trainers:
                trainer.begin_call()
            step = functools.partial(executable.run, feeds, rebind)
            outputs = self._lockstep.run(step, inputs, feeds, self._values)
        finally:
            for trainer in self._spec.trainers:
                trainer.end_call()
        if (floats := self._recording.floats) is None:
            return nest.rebuild(result, iter(outputs))
        try:
            floats.settle(formulas, outputs)
            for effect in self._late_effects:
                effect()
            return nest.rebuild(result, iter(outputs))
        finally:
            floats.values = []

    def _rebind(self, outputs: list[torch.Tensor]) -> None:
        """Assign the buffers and attributes that `build` assigned."""
        assigned = iter(outputs[self._recording.returned :])
        for owner, name, structure in self._recording.rebound:
            buffer = nest.rebuild(structure, assigned)
            setattr(owner, name, None if buffer is None else buffer.clone())

    @property
    def reached_modules(self) -> list[torch.nn.Module]:
        """The modules that `build` has used, those outside the graph too."""
        return self._footprint.modules

    def fits(self) -> bool:
        """Tell whether the Python state that `build` read is still as it was."""
        return self._fits_apart_from_guards() and self._footprint.guards.hold()

    def reads_that_fit(self) -> list[Read]:
        """Return what a `Watch` takes to hold only while the step `fits`."""
        return [(self._fits_apart_from_guards, True), self._footprint.guards.as_read()]

    def _fits_apart_from_guards(self) -> bool:
        footprint = self._footprint
        return (
            footprint.unrepeatable is None
            and (not self._read_modes or self._modes.of(footprint.modes) == self._read_modes)
            and (not self._free or variable_traits(self._free) == self._free_traits)
            and (self._gradients is None or self._gradients.fits())
        )

    def serves(
        self, shapes: Shapes, inputs: list[torch.Tensor], variables: list[Any], answers: Answers
    ) -> bool:
        """Tell whether the sizes, the Python state and the values of a call suit the step."""
        fits = self.takes(shapes) and self.fits()
        if (guards := self.value_guards) is None:
            return fits
        guards.failure, tensors = "", inputs + variables + self._free
        return guards.on_all_ranks(fits) and guards.hold(
            {value: tensors[self._sources[value]] for value in guards.feeds},
            answers,
            functools.partial(self._takes_counts, shapes),
        )

    def changes(self) -> list[str]:
        """Say how the Python state differs from what was recorded."""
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

    def note_first_modes(self) -> None:
        """Tell the graph's `Modes` which modules its first step has reached."""
        spec = self._spec
        blocks = (block for root in spec.blocks for block in blocks_in(root))
        self._modes.always_follows = self._recording.script is not None
        self._modes.note_first_call(
            self._footprint.modules, blocks, spec.config._conventions.freezes_modes
        )

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Equal only for steps that one program can run."""
        facts = [_all_about(part.job) for part in self.executable.parts]
        return hashlib.sha256(repr(facts).encode()).digest()

    def explain(self) -> Report:
        from braidflow._compiler.search.explaining import explain

        automatic = self._spec.config._automatic
        return explain(self.executable.parts, automatic.request.cluster if automatic else None)

    def profile(
        self, inputs: list[torch.Tensor], variables: list[Any], path: str | os.PathLike[str]
    ) -> Any:
        """As `run`, and write the time of every instruction to `path`."""
        from braidflow._compiler.search.explaining import profiling

        with profiling(self.executable.parts, path):
            return self.run(inputs, variables)


def _all_about(job: Job) -> object:
    # The job's text leaves out what differs between ranks, and settings that no reader needs.
    unprinted = [(op.call.args, op.call.kwargs) if op.call else op.action for op in job.ops]
    origins = [(op.origin.stage, op.origin.draw, op.origin.line) for op in job.ops]
    return str(job), job.order, unprinted, origins, [tuple(v.spec) for v in job.values]


def _compile(spec: GraphSpec, recording: Recording, symbols: Symbols | None) -> Executable | Parts:
    automatic, debug, script = spec.config._automatic, spec.debug, recording.script
    limit = spec.config._memory_limit

    def cut(job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
        with debug.phase("cut"):  # A traced function returns what it would eagerly.
            return cut_batch(job, options, 0 if script else recording.returned, recording.losses)

    def search(job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
        assert automatic is not None
        with debug.phase("search"):
            return automatic.lay_out(job, options, slots)

    def fit(job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
        from braidflow._compiler.search.budget import within_limit

        assert limit is not None
        with debug.phase("memory limit"):
            return within_limit(job, options, slots, limit)

    def schedule(job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
        if options.micro_batches == 1 or spec.config._names_schedule:
            return job, options
        from braidflow._compiler.search.scheduling import with_schedule

        return with_schedule(job, options, slots)

    def executable(
        job: Job,
        bound: list[torch.Tensor | None],
        trainers: list[Trainer],
        hands_out: Sequence[str] = (),
        finite_output: int | None = None,
    ) -> Executable:
        is_whole = spec.takes_own_steps and spec.compiler_cuts_batch and not _differentiates(job)
        preparations: list[Preparation] = [cut] * (spec.compiler_cuts_batch and not is_whole)
        options = replace(
            spec.config._options,
            micro_batches=1 if is_whole else spec.micro_batches,
            loss_scale=recording.loss_scale_feed,
            finite_output=finite_output,
            context=spec.context,
        )
        return Executable(
            job,
            bound,
            options,
            trainers=trainers,
            loss_scale=spec.scale,
            preparations=[*preparations, search if automatic else fit if limit else schedule],
            observe=debug.after_pass,
            symbols=symbols,
            hands_out=hands_out,
        )

    if script is None:
        return executable(
            recording.job, recording.bound, [] if spec.takes_own_steps else spec.trainers
        )
    if spec.scale is not None:
        raise GraphSetupError(
            "set_grad_scaler needs add_optimizer: use a torch.amp.GradScaler here"
        )
    only_one = None
    if automatic is not None:
        only_one = "the layout search"
    elif spec.micro_batches > 1 and not spec.compiler_cuts_batch:
        only_one = "accumulation with exact=False"
    return Parts(recording.job, recording.bound, script, executable, only_one)


def _differentiates(job: Job) -> bool:
    return any(op.origin.phase == "backward" for op in job.ops)


def find_stages(roots: Sequence[ModuleBlock], has_global_inputs: bool) -> list[Placement]:
    """Return the stages' placements in order, and tell each staged block its own.

    A stage lies where it was told to, or else where its parameters are. If all lie in one
    place there is no pipeline, and the ids mean nothing.
    """
    blocks = [block for root in roots for block in blocks_in(root)]
    for block in blocks:
        block._block_settings._home = None
    staged = {
        block._block_settings: _placement(block)
        for block in blocks
        if block._block_settings.stage_id is not None
    }
    homes = {settings.stage_id or 0: home for settings, home in staged.items() if home is not None}
    is_global = has_global_inputs or any(_placements(root) - {None} for root in roots)
    if len(set(homes.values())) < 2 or not is_global:
        return []
    ids = sorted({settings.stage_id or 0 for settings in staged})
    if missing := sorted(set(range(ids[-1])) - set(ids)):
        raise GraphSetupError(
            f"the stage ids are {ids}, with no stage {missing[0]}: number the stages from 0, "
            "without gaps"
        )
    for settings, home in staged.items():
        settings._home = home or homes.get(settings.stage_id or 0)
    return [homes[stage] for stage in sorted(homes)]


def _placement(block: ModuleBlock) -> Placement | None:
    found = _placements(block)
    return block._block_settings.stage_placement or (found.pop() if len(found) == 1 else None)


def _placements(block: ModuleBlock) -> set[Placement | None]:
    layouts = map(layout_of, block._block_origin.parameters())
    return {layout.placement if layout else None for layout in layouts}


def _require_backward_with_optimizer(spec: GraphSpec, recording: Recording) -> None:
    job, groups = recording.job, (g for t in spec.trainers for g in t.optimizer.param_groups)
    if job.gradients and not spec.trainers:
        raise GraphSetupError(f"{job.name} calls backward() but has no optimizer: add_optimizer()")
    has_nothing_to_train = recording.losses and not any(group["params"] for group in groups)
    if spec.trainers and not job.gradients and not has_nothing_to_train:
        raise GraphSetupError(
            f"{job.name} has an optimizer, but no parameter gets a gradient in `build`: "
            "call loss.backward() there"
        )
