"""Divide a traced function's job into parts, each of which ends with updates, as any job does.

Most steps are one part. Another begins where the function uses a weight that it has updated, as a
GAN's generator does with the discriminator, or a weight average after the step. What a later part
needs of an earlier one is an output there, and an input here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from braidflow._base.errors import GraphSetupError
from braidflow._base.sizes import Substitution
from braidflow._compiler.graph.traced.script import EVENT, RENEWAL, Event, Script
from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.ir.job import Feed, Gradient, Job, Op, Origin, Update, Value
from braidflow._compiler.ir.scope import ROOT
from braidflow._compiler.passes.gradients import without_plain_gradient_ops
from braidflow._compiler.runtime.executable import Executable
from braidflow._compiler.runtime.optimizers import Trainer
from braidflow._compiler.trace.lookahead import ops_behind
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.inference import returned_arguments
from braidflow._tensor.layout.calls import TensorSpec

Compiler = Callable[
    [Job, list[torch.Tensor | None], list[Trainer], list[str], int | None], Executable
]
"""Takes a job, its feeds' tensors, its optimizers, the variables whose gradients it hands out, and
the position of the output without which it skips its updates."""


@dataclass
class _Part:
    """Some consecutive events, with the ops before and between them."""

    events: list[Event]
    ops: list[Op]
    early: list[Event] = field(default_factory=list)
    """The calls that come before its ops. The others come after its updates."""
    renamed: dict[Value, Value] = field(default_factory=dict)
    """For each result of an earlier part's op in place, the value that stands for it here."""
    takes: list[Value] = field(default_factory=list)
    gives: list[Value] = field(default_factory=list)

    @property
    def reads(self) -> list[Value]:
        return [self.renamed.get(value, value) for each in self.events for value in each.reads]

    @property
    def gradients(self) -> dict[Value, Value]:
        found = (entry for each in self.events for entry in each.gradients.items())
        return {variable: self.renamed.get(value, value) for variable, value in found}


class _Division:
    """Finds the fewest parts for a job with markers."""

    def __init__(self, job: Job, events: Sequence[Event]) -> None:
        self._feeds = {feed.value for feed in job.feeds}
        self._views: dict[Value, Op] = {}
        self._same: dict[Value, Value] = {}
        """The operand that each op in place, and each renewal, returns."""
        self._pieces = [_Part([], [])]
        renewed: dict[Value, Value] = {}
        for recorded in job.ops:
            op, piece = recorded.reading(renewed), self._pieces[-1]
            if not isinstance(op.action, Update):
                piece.ops.append(op)
                self._note_aliases(op)
            elif op.action.algorithm == RENEWAL:
                renewed.update(zip(op.outputs, op.inputs, strict=True))
            else:
                assert op.action.algorithm == EVENT
                piece.events.append(events[op.action.number])
                self._pieces.append(_Part([], []))
        # Checks that `Capture.finish` has recorded after the last event go before it.
        self._pieces[-2].ops += self._pieces[-1].ops
        self._pieces.pop()
        self._same |= renewed

    def _note_aliases(self, op: Op) -> None:
        if (call := op.call) is not None and shares_memory(call):
            self._views.update(dict.fromkeys(op.outputs, op))
        elif call is not None and op.outputs:
            for position, name in returned_arguments(call.op).items():
                self._same[op.outputs[position]] = op.inputs[call[name].index]

    def _root(self, value: Value) -> Value:
        while value in self._same or value in self._views:
            value = self._same.get(value) or self._views[value].inputs[0]
        return value

    def parts(self) -> list[_Part]:
        merged = [_Part([], [])]
        for piece, live in zip(self._pieces, self._closed(self._pieces), strict=True):
            (event,) = piece.events
            if not self._may_follow(live, merged[-1].events):
                merged.append(_Part([], []))
            part = merged[-1]
            part.ops += piece.ops
            is_first = all(event.subject is not other.subject for other in part.events)
            is_early = event.action and is_first and not (event.reads or event.changes)
            (part.early if is_early else part.events).append(event)
        return self._closed(merged)

    def _may_follow(self, live: _Part, events: list[Event]) -> bool:
        """Tell whether one event, with the ops that it needs, can run before earlier ones act."""
        (event,), root = live.events, self._root
        used = {root(value) for op in live.ops for value in op.inputs} | event.changes
        used |= set(map(root, [*live.reads, *live.gradients.values()]))
        calls = [(op, op.call) for op in live.ops if op.call is not None]
        written = {root(op.inputs[at]) for op, call in calls for at in call.written}
        for other in events:
            read = set(map(root, [*other.reads, *other.gradients.values()]))
            later = event.gradients.keys() - other.gradients.keys()
            if (used | later) & other.changes or written & read:
                return False
            if any(other.gradients.get(v, grad) is not grad for v, grad in event.gradients.items()):
                return False
            is_guarded = other.trainer and (event.reads or other.reads)
            if event.trainer and (is_guarded or other.subject is event.subject):
                return False
        return True

    def _closed(self, parts: list[_Part]) -> list[_Part]:
        """Return the parts with only the ops that they need, and with what passes between them."""
        closed: list[_Part] = []
        needed: dict[Value, None] = {}
        for part in reversed(parts):
            own = {value for op in part.ops for value in op.outputs}
            new = _Part(part.events, [], part.early)
            results = [v for each in part.events for v in (*each.reads, *each.gradients.values())]
            for op in part.ops:
                inputs = (v if v in own else self._remade(v, new) for v in op.inputs)
                new.ops.append(replace(op, inputs=tuple(inputs)))
            for value in results:
                new.renamed[value] = self._remade(value, new, own)
            results = [new.renamed[value] for value in results]
            effects = {op for op in new.ops if _has_effect_beside_writes(op)}
            touched = [value for op in effects for value in (*op.inputs, *op.outputs)]
            live = effects.union(ops_behind(new.ops, [*results, *needed, *self._feeds, *touched]))
            new.ops = [op for op in new.ops if op in live]
            made = {value for op in new.ops for value in op.outputs} | self._feeds
            read = dict.fromkeys([*(value for op in new.ops for value in op.inputs), *results])
            new.takes = [value for value in read if value not in made]
            new.gives = [value for value in needed if value in own]
            needed = dict.fromkeys([*(value for value in needed if value not in own), *new.takes])
            closed.append(new)
        return closed[::-1]

    def _remade(self, value: Value, part: _Part, own: Iterable[Value] = ()) -> Value:
        """Take an earlier part's views again, so that they share memory and see later writes."""
        if value in own:
            return value
        if value not in part.renamed:
            part.renamed[value] = value
            if value in self._same:
                part.renamed[value] = self._remade(self._same[value], part, own)
            elif (view := self._views.get(value)) is not None:
                inputs = tuple(self._remade(each, part) for each in view.inputs)
                part.ops.append(replace(view, inputs=inputs))
                part.renamed.update({each: each for each in view.outputs})
        return part.renamed[value]


def _has_effect_beside_writes(op: Op) -> bool:
    return op.has_effect and not (op.call and op.call.written and not op.call.is_random)


class Parts:
    """The executables of a traced function's parts. It has the members of an `Executable`."""

    def __init__(
        self,
        job: Job,
        bound: Sequence[torch.Tensor | None],
        script: Script,
        compiler: Compiler,
        only_one: str | None,
    ) -> None:
        """`only_one` names a setting that cannot deal with several parts."""
        self.recorded, self._script, self._compiler = job, script, compiler
        self._tensors = dict(zip((feed.value for feed in job.feeds), bound, strict=True))
        *events, end = script.events
        # `Capture.finish` may have replaced outputs by copies.
        self._parts = _Division(job, [*events, replace(end, reads=job.outputs)]).parts()
        if only_one and len(self._parts) > 1:
            raise GraphSetupError(
                f"{job.name} goes on to use what an optimizer's step has changed, which {only_one} "
                "cannot follow: do the rest in a function of its own"
            )
        self._compile({})
        if homes := self._disputed_variables():
            self._compile(homes)
        for name in self._disputed_variables():
            raise GraphSetupError(
                f"{job.name} needs {name} in one layout before an optimizer's step, and in another "
                "after it: trace each part of the step as a function of its own"
            )
        self.job = self._joined([each.job for each in self.parts])
        self.example = self._joined([each.example for each in self.parts])
        self.bound = list(bound)

    def _compile(self, homes: Mapping[str, Feed]) -> None:
        """Compile the parts in order, since each takes the earlier ones' outputs as they lie."""
        self.parts: list[Executable] = []
        self._sources: list[list[Value]] = []
        """For each part's feeds, the recorded values whose tensors they take."""
        given: dict[Value, Value] = {}
        names = {feed.value: feed.name for feed in self.recorded.feeds}
        for part in self._parts:
            job = self._job_of(part, given)
            sources = [feed.value for feed in job.feeds[: len(job.feeds) - len(part.takes)]]
            steps = [event for event in part.events if event.trainer]
            flags = [part.renamed[value] for event in steps for value in event.reads]
            is_last = part is self._parts[-1]
            executable = self._compiler(
                _with_homes(job, homes),
                [self._tensors.get(value) for value in (*sources, *part.takes)],
                [event.trainer for event in steps if event.trainer],
                [names[variable] for variable in part.events[-1].gradients] if is_last else [],
                part.reads.index(flags[0]) if flags else None,
            )
            given |= zip(part.gives, executable.job.outputs[len(part.reads) :], strict=False)
            self.parts.append(executable)
            self._sources.append([*sources, *part.takes])

    def _job_of(self, part: _Part, given: Mapping[Value, Value]) -> Job:
        """What passes between parts is contiguous, with its axes in the order of its memory."""
        recorder, taken = Recorder(self.recorded.name, moves_operands=True), dict[Value, Value]()
        with recorder, recorder.at(Origin(ROOT)), torch.no_grad():
            for value in part.takes:
                spec, layout, uniform = given[value].spec, given[value].layout, given[value].uniform
                dense = Value(
                    TensorSpec.dense(spec.shape, spec.dtype, spec.device), layout, uniform
                )
                lazy: torch.Tensor = recorder.feed(Feed(f"Earlier-{len(taken)}", "input", dense))
                if order := value.spec.axis_order:
                    lazy = lazy.permute([order.index(axis) for axis in range(len(order))])
                taken[value] = recorder.value(lazy)
            recorder.ops += [op.reading(taken) for op in part.ops]
            makers = {value: op for op in part.ops for value in op.outputs}
            gives = []
            for value in part.gives:
                with recorder.at(replace(makers[value].origin, node=None)):
                    order, lazy = value.spec.axis_order, recorder.tensor(value)
                    gives.append(recorder.value(lazy.permute(order) if order else lazy))
        outputs = [taken.get(value, value) for value in part.reads]
        gradients = {variable: taken.get(v, v) for variable, v in part.gradients.items()}
        used = {
            *outputs,
            *gradients,
            *gradients.values(),
            *(v for op in part.ops for v in op.inputs),
        }
        named = {op.action.variable for op in part.ops if isinstance(op.action, Gradient)}
        feeds = [
            feed
            for feed in self.recorded.feeds
            if feed.value in used or feed.name in named or feed.kind == "input"
        ]
        job = replace(recorder.job([*outputs, *gives]), gradients=gradients)
        return without_plain_gradient_ops(replace(job, feeds=(*feeds, *job.feeds)))

    def _disputed_variables(self) -> dict[str, Feed]:
        """For each variable that the parts lay out differently, return the feed that decides."""
        feeds: dict[str, list[Feed]] = {}
        for part in self.parts:
            trained = {name for group in part.options.groups for name in group.variables}
            for before, feed in zip(part.recorded.feeds, part.job.feeds, strict=True):
                if feed.kind == "variable":
                    found = feeds.setdefault(feed.name, [])
                    has_moved = feed.value.layout is not (before.stored or before.value.layout)
                    found.insert(0 if has_moved and feed.name in trained else len(found), feed)
        recorded = {f.name: f.stored or f.value.layout for f in self.recorded.feeds}
        return {
            name: next(feed for feed in found if feed.value.layout is not recorded[name])
            for name, found in feeds.items()
            if len({feed.value.layout for feed in found}) > 1
        }

    def _joined(self, jobs: Sequence[Job]) -> Job:
        """Return one job with the ops of all, to print and to compare. It cannot be run."""
        feeds: dict[Value, Feed] = {}
        known: dict[Value, Value] = {}
        ops: list[Op] = []
        for job, part, sources in zip(jobs, self._parts, self._sources, strict=True):
            for source, feed in zip(sources, job.feeds, strict=True):
                feeds.setdefault(source, feed)
                known.setdefault(source, feed.value)
            renamed = {f.value: known[s] for s, f in zip(sources, job.feeds, strict=True)}
            ops += [op.reading(renamed) for op in job.ops]
            outputs = [renamed.get(value, value) for value in job.outputs]
            known |= zip(part.gives, outputs[len(part.reads) :], strict=False)
        listed = [feeds.get(feed.value) or _placeholder(feed) for feed in self.recorded.feeds]
        order = tuple(entry for job in jobs for entry in job.order)
        return Job(self.recorded.name, tuple(listed), tuple(ops), tuple(outputs), order=order)

    def load(self) -> None:
        for part in self.parts:
            part.load()

    def with_sizes(self, known: Substitution) -> Parts:
        return self._mapped(lambda part: part.with_sizes(known))

    def concrete(self, known: Substitution) -> Parts:
        return self._mapped(lambda part: part.concrete(known))

    def _mapped(self, function: Callable[[Executable], Executable]) -> Parts:
        other = copy.copy(self)
        other.parts = list(map(function, self.parts))
        return other

    def run(
        self,
        feeds: list[torch.Tensor],
        before_update: Callable[[list[torch.Tensor]], None] | None = None,
    ) -> list[torch.Tensor]:
        tensors = dict(zip(self._tensors, feeds, strict=True))
        (use := self._script.gradients).drop()
        for part, executable, sources in zip(self._parts, self.parts, self._sources, strict=True):
            for event in part.early:
                _call(event, [])
            own = [tensors[value] for value in sources]
            totals = use.totals(executable.program.accumulated, executable.job.outputs, own)
            results = iter(executable.run(own, earlier=[*totals.values()]))
            for event in part.events:
                _call(event, outputs := [next(results) for _ in event.reads])
            tensors |= zip(part.gives, results, strict=False)
        use.leave([*results], totals)
        if before_update is not None:
            before_update(outputs)
        return outputs

    def warn_of_unused_zero(self) -> None:
        self.parts[0].warn_of_unused_zero()


def _call(event: Event, tensors: list[torch.Tensor]) -> None:
    if event.action is not None:
        event.action(*tensors)


def _placeholder(feed: Feed) -> Feed:
    """Stand for a feed that no part reads, with no symbolic size."""
    return replace(feed, value=Value(TensorSpec.dense((), torch.bool, feed.value.spec.device)))


def _with_homes(job: Job, homes: Mapping[str, Feed]) -> Job:
    """Return the job as it would be recorded once some variables have moved to their `homes`."""
    moved = {
        feed.value: replace(feed.value, layout=home.whole or home.value.layout)
        for feed in job.feeds
        if (home := homes.get(feed.name)) is not None and feed.kind == "variable"
    }
    feeds = [
        replace(feed, stored=homes[feed.name].whole and homes[feed.name].value.layout)
        if feed.value in moved
        else feed
        for feed in job.feeds
    ]
    return replace(job, feeds=tuple(feeds)).with_feeds(moved)
