"""State the choice of SBPs along one mesh axis as a problem for the solver.

Every op and feed has a key, and each key is one node. Ops that do the same in repeated layers share
a key (they are *folded*), so that the solver decides once for all of them. A node's options are its
legal signatures, each with a time and a memory cost. An edge costs the conversion between one
node's result and its readers.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.analysis import only_rearranges, shares_memory, trace_back
from braidflow._compiler.ir.job import Feed, Job, Op, Value, op_type
from braidflow._compiler.search import costs
from braidflow._compiler.search.costs import Cluster
from braidflow._compiler.search.solver import Edge, Node, Problem
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.choice import same_shards, signatures
from braidflow._tensor.layout.layout import B, Layout, P, Partial, Placement, Sbp, Split, moved
from braidflow._tensor.layout.signatures import Signature, base_name
from braidflow._tensor.routed_ops import IDS, ROUTED, travels

_GATHER_PENALTY = 20
"""Discourages gathering a weight: it stays whole until backward, and sharding it is ZeRO's job."""
_WORTH_FOLDING = 400
"""A job with fewer ops is solved as it stands, so that its layers may differ."""
_NUMBERED_MODULE = re.compile(r".*?\.\d+(?=\.|$)")
Chosen = dict[int, dict[str, Signature]]
"""For each mesh axis that has been decided, every key's signature."""


@dataclass(frozen=True)
class Savings:
    """The settings, beside the SBPs, that reduce a rank's memory."""

    zero: bool = False
    recompute: bool = False
    stages: int = 1


class ProblemBuilder:
    """Builds the problem of each mesh axis of a normalized job.

    `home` is the placement of one stage, `slots` counts each variable's optimizer tensors, and
    `repeats` is the number of micro-batches.
    """

    def __init__(
        self, job: Job, home: Placement, slots: Mapping[str, int], repeats: int, cluster: Cluster
    ) -> None:
        self.job, self.home, self.keys = job, home, node_keys(job)
        self._slots, self._repeats, self._cluster = slots, repeats, cluster
        self._candidates = functools.cache(functools.partial(_candidates, job, self.keys, home))
        self._members: dict[str, list[Op | Feed]] = {}
        for member, key in self.keys.items():
            self._members.setdefault(key, []).append(member)
        self._layers = max(1, len(layer_names(job)))
        self._variables, self._kept = _variables_and_views(job), _kept_for_backward(job)
        self._weights = self._variables | _gradients_and_terms(job)
        self._trips = _trips(job)

    def problem(self, axis: int, chosen: Chosen, savings: Savings) -> tuple[list[str], Problem]:
        """Return the nodes' keys and the problem. Undecided axes count as data parallel."""
        nodes = self.nodes(axis, chosen, savings)
        numbers = {key: number for number, key in enumerate(nodes)}
        edges = self._edges(numbers, axis, _without(chosen, axis))
        return list(nodes), Problem(list(nodes.values()), edges)

    def nodes(self, axis: int, chosen: Chosen, savings: Savings) -> dict[str, Node]:
        others, options = _without(chosen, axis), self._candidates(axis)
        return {key: self._node(key, options[key], axis, others, savings) for key in options}

    def _node(
        self, key: str, options: list[Signature], axis: int, others: Chosen, savings: Savings
    ) -> Node:
        """Cost the signatures that suit the other axes. Of those with equal shards, keep one."""
        members, ranks = self._members[key], self.home._mesh[axis]
        values, node = _values(members[0]), Node([], [], [])
        parts = [self._fraction_off_axis(key, index, axis, others) for index in range(len(values))]
        seen = set()
        for signature in options:
            sbps = _sbps(signature)
            plain = tuple(
                _simplest(v.spec, sbp, ranks) for v, sbp in zip(values, sbps, strict=True)
            )
            fits = all(
                _axes_agree(value.spec, sbp, other)
                for found in others.values()
                for value, sbp, other in zip(values, sbps, _sbps(found[key]), strict=True)
            )
            if plain in seen or not (fits or len(options) == 1):
                continue
            seen.add(plain)
            own = [
                costs.shard_fraction(v.spec, sbp, ranks)
                for v, sbp in zip(values, sbps, strict=True)
            ]
            fractions = [a * b for a, b in zip(own, parts, strict=True)]
            node.signatures.append(signature)
            node.seconds.append(
                len(members) * self._seconds(key, signature, fractions, min(own), axis, others)
            )
            node.memory.append(sum(self._memory(member, fractions, savings) for member in members))
        return node

    def _seconds(
        self,
        key: str,
        found: Signature,
        fractions: list[float],
        work: float,
        axis: int,
        others: Chosen,
    ) -> float:
        """Estimate an op's time under a signature, or for a variable that of its update."""
        member, cluster = self._members[key][0], self._cluster
        if isinstance(member, Feed):
            size = member.value.spec.nbytes * fractions[0] * (member.value in self.job.gradients)
            seconds = costs.update_seconds(size, self._slots.get(member.name, 0), cluster)
            # A smaller shard is also less to reduce along the axes that replicate it.
            for other in self._other_axes(axis):
                if size and self._fraction_along(key, 0, other, others) == 1:
                    seconds += self._conversion(
                        member.value.spec, fractions[0], other, 1, True, P, B
                    )
            return seconds
        if member.call is None:
            return 0.0
        for other in self._other_axes(axis):
            work *= min(
                self._fraction_along(key, index, other, others) for index in range(len(fractions))
            )
        seconds = costs.op_seconds(member.call, fractions, work, cluster)
        if found in class_parallel_signatures(member.call):
            # Decomposed, it makes twice the passes over memory, and two small reductions.
            seconds = 2 * seconds + 2 * cluster.link_along(self.home, axis).latency
        if member in self._trips and travels(member.call, found):
            (size, share), line = self._trips[member], cluster.line_along(self.home, axis)
            seconds += share * costs.travel(size * fractions[IDS], [line], cluster).seconds
        for value, sbp in zip(member.outputs, found.outputs, strict=True):
            if isinstance(sbp, Partial) and sbp != P:  # A partial maximum is reduced at once.
                seconds += self._conversion(value.spec, fractions[-1], axis, 1, False, P, B)
        return seconds * (self._repeats if member.origin.is_repeated else 1)

    def _memory(self, member: Op | Feed, fractions: list[float], savings: Savings) -> float:
        """Estimate the bytes kept through the step: a variable's state, or saved activations."""
        if isinstance(member, Feed):
            copies = 1 + (member.value in self.job.gradients) + self._slots.get(member.name, 0)
            part = 1 / len(self.home._members) if savings.zero else fractions[0]
            size = member.value.spec.nbytes * copies * part / savings.stages
            return size if member.kind == "variable" else 0
        results = zip(
            member.outputs, fractions[len(fractions) - len(member.outputs) :], strict=True
        )
        size = sum(value.spec.nbytes * part for value, part in results if value in self._kept)
        in_layer = savings.recompute and layer_of(member.origin.scope.name)
        return size / self._layers if in_layer else size

    def _edges(self, numbers: Mapping[str, int], axis: int, others: Chosen) -> list[Edge]:
        job, keys = self.job, self.keys
        sources = {feed.value: (keys[feed], 0) for feed in job.feeds}
        # By value, and by whether it is read once a step or in every micro-batch.
        readers: dict[tuple[Value, bool], set[tuple[int, int]]] = {}
        variables = {feed.name: keys[feed] for feed in job.feeds}
        for op in job.ops:
            if isinstance(op.action, ir.Gradient):
                key = variables[op.action.variable]
                sources[op.outputs[0]] = key, 0
                for term in (value for value in op.inputs if value.layout):
                    readers.setdefault((term, True), set()).add((numbers[key], 0))
                continue
            sources.update({value: (keys[op], index) for index, value in enumerate(op.outputs)})
            for index, value in enumerate(op.inputs):
                if value.layout and not isinstance(op.action, (ir.Cut, ir.Join, ir.Accumulate)):
                    readers.setdefault((value, False), set()).add((numbers[keys[op]], index))
        for ends, once in ((job.gradients, True), (job.writes, False)):
            for target, value in ends.items():
                if target.layout and value.layout:
                    readers.setdefault((value, once), set()).add((numbers[sources[target][0]], 0))
        alike = Counter(
            (*sources[value], once, tuple(sorted(found)))
            for (value, once), found in readers.items()
        )
        edges = []
        for (key, result, once, found), count in alike.items():
            values = _values(member := self._members[key][0])
            index = result + (len(member.inputs) if isinstance(member, Op) and member.call else 1)
            part = self._fraction_off_axis(key, index, axis, others)
            times = count if once else count * self._repeats
            if values[index] in self._variables and not once:
                times *= _GATHER_PENALTY
            bucketed = once or values[index] in self._variables
            seconds = functools.partial(
                self._conversion, values[index].spec, part, axis, times, bucketed
            )
            edges.append(Edge(numbers[key], result, found, functools.cache(seconds)))
        return edges

    def _conversion(
        self,
        spec: TensorSpec,
        part: float,
        axis: int,
        times: int,
        bucketed: bool,
        old: Sbp,
        new: Sbp,
    ) -> float:
        """Estimate `times` conversions. Those of variables and of gradients are `bucketed`."""
        old = B if isinstance(old, Partial) and old != P else old
        line = self._lines[axis]
        return times * costs.conversion_seconds(spec, part, old, new, line, self._cluster, bucketed)

    @functools.cached_property
    def _lines(self) -> list[costs.Line]:
        return [self._cluster.line_along(self.home, axis) for axis in range(len(self.home._mesh))]

    def _fraction_off_axis(self, key: str, index: int, axis: int, others: Chosen) -> float:
        """Return the fraction of a node's tensor that all axes but `axis` leave to a rank."""
        return math.prod(
            self._fraction_along(key, index, other, others) for other in self._other_axes(axis)
        )

    def _other_axes(self, axis: int) -> list[int]:
        return [other for other in range(len(self.home._mesh)) if other != axis]

    def _fraction_along(self, key: str, index: int, axis: int, others: Chosen) -> float:
        value, ranks = _values(self._members[key][0])[index], self.home._mesh[axis]
        if axis in others:
            return costs.shard_fraction(value.spec, _sbps(others[axis][key])[index], ranks)
        return 1.0 if value in self._weights else 1 / ranks


def node_keys(job: Job, fold: bool | None = None) -> dict[Op | Feed, str]:
    """Give every feed and op a key. With `fold`, repeated layers share theirs."""
    fold = len(job.ops) >= _WORTH_FOLDING if fold is None else fold
    scopes = {op.origin.scope.name for op in job.ops}
    # A bare Linear in a Sequential is not folded: its neighbour may want the opposite split.
    composite = {layer for name in scopes if (layer := layer_of(name)) not in (None, name)}

    def folded(name: str) -> str:
        layer = layer_of(name)
        if layer is None or layer not in composite or not fold:
            return name
        return f"{layer.rpartition('.')[0]}.*{name[len(layer) :]}"

    found: dict[Op | Feed, str] = {f: f"{folded(f.name)} {f.value.spec}" for f in job.feeds}
    seen: Counter[tuple[str, str]] = Counter()
    for op in job.ops:
        kind = op_type(op) if op.call is not None else f"to {[v.layout for v in op.outputs]}"
        shapes = " ".join(
            "x".join(map(str, v.spec.shape)) or "1" for v in (*op.inputs, *op.outputs)
        )
        text, scope = f"{op.origin.phase} {kind} {shapes}", op.origin.scope.name
        seen[scope, text] += 1
        found[op] = f"{folded(scope)} {text} #{seen[scope, text]}"
    return found


def is_folded(names: Iterable[str]) -> bool:
    """Tell whether these keys were made with `fold`."""
    return any(".*" in name for name in names)


def layer_of(name: str) -> str | None:
    """Return the outermost numbered module that a name lies in, such as `model.layers.3`."""
    return match[0] if (match := _NUMBERED_MODULE.match(name)) else None


def layer_names(job: Job) -> list[str]:
    """Return the members of the job's numbered containers, in the order in which they run."""
    names = (layer_of(op.origin.scope.name) for op in job.ops if op.origin.phase == "forward")
    return [name for name in dict.fromkeys(names) if name is not None]


def _candidates(
    job: Job, keys: Mapping[Op | Feed, str], home: Placement, axis: int
) -> dict[str, list[Signature]]:
    """List each node's possible signatures along one mesh axis.

    A factored split (see `Split`) is only offered where it can arise: forward from the op that
    produces it, and backward from the op that needs it.
    """
    ranks = home._mesh[axis]
    found: dict[str, dict[Signature, None]] = defaultdict(dict)
    made_by: dict[Value, tuple[str, int]] = {}
    wanted: dict[tuple[str, int], dict[Sbp, None]] = defaultdict(dict)
    tried: set[tuple[str, int, Sbp]] = set()

    def along(layout: Layout | None) -> Sbp:
        return B if layout is None else moved(layout, home).sbp[axis]

    def offer(key: str, call: Call, operand: int, sbp: Sbp) -> None:
        if (key, operand, sbp) not in tried:
            tried.add((key, operand, sbp))
            present = [sbp if index == operand else B for index in range(len(call.inputs))]
            specs = (*call.inputs, *call.outputs)
            for each in (*signatures(call, present), *class_parallel_signatures(call)):
                if _has_no_empty_shard(specs, _sbps(each), ranks):
                    found[key][each] = None

    free: dict[str, TensorSpec] = {}
    for feed in (feed for feed in job.feeds if feed.value.layout):
        sbp, spec = along(feed.value.layout), feed.value.spec
        found[keys[feed]][Signature((sbp,), (sbp,))] = None
        made_by[feed.value] = keys[feed], 0
        if feed.kind == "variable" and sbp == B and feed.stored is None:
            free[keys[feed]] = spec
    ops = [op for op in job.ops if any(value.layout for value in (*op.inputs, *op.outputs))]
    variables = {feed.name: keys[feed] for feed in job.feeds}
    for op in ops:
        if isinstance(op.action, ir.Gradient):  # It has the layout of its variable.
            made_by[op.outputs[0]] = variables[op.action.variable], 0
            continue
        made_by.update({v: (keys[op], index) for index, v in enumerate(op.outputs) if v.layout})
        if op.call is None:
            ends = op.action.layout if isinstance(op.action, ir.ToLocal) else op.outputs[0].layout
            sbp = B if isinstance(op.action, ir.Accumulate) else along(ends)
            found[keys[op]][Signature((sbp,), (sbp,))] = None
    calls = [(keys[op], op, op.call) for op in ops if op.call is not None]

    def spread_forward() -> None:
        for key, op, call in calls:
            for operand, value in enumerate(op.inputs):
                source, result = made_by.get(value, ("", 0))
                for sbp in [each.outputs[result] for each in found.get(source, ())] or [B]:
                    offer(key, call, operand, sbp if isinstance(sbp, Split) else B)

    spread_forward()
    # If a reader wants a factored split of a result, try that split on the op's operands.
    for key, op, call in reversed(calls):
        for result, spec in enumerate(call.outputs):
            for split in _factored_splits(wanted[key, result], spec, ranks):
                for operand, given in enumerate(call.inputs):
                    for dim, length in enumerate(given.shape):
                        if length == spec.shape[split.dim]:
                            offer(key, call, operand, Split(dim, split.outer, split.inner))
        for operand, value in enumerate(op.inputs):
            if value in made_by:
                wanted[made_by[value]].update({each.inputs[operand]: None for each in found[key]})
    # A variable that the user has left broadcast may be split along any axis.
    for key, spec in free.items():
        factored = _factored_splits(wanted[key, 0], spec, ranks)
        for split in (*map(Split, range(spec.ndim)), *factored):
            if _has_no_empty_shard([spec], [split], ranks):
                found[key][Signature((split,), (split,))] = None
    spread_forward()
    return {key: list(options) for key, options in found.items()}


def class_parallel_signatures(call: Call) -> list[Signature]:
    """Return the signature that splits a log-softmax along its own axis, if the call is one.

    No rule offers it, but the compiler can decompose the op for it.
    """
    if not base_name(call.op).startswith("_log_softmax") or not call.outputs[0].ndim:
        return []
    split = Split(call["dim"] % call.outputs[0].ndim)
    return [Signature((split,) * len(call.inputs), (split,))]


def _without(chosen: Chosen, axis: int) -> Chosen:
    return {other: found for other, found in chosen.items() if other != axis}


def _values(member: Op | Feed) -> tuple[Value, ...]:
    """Return a node's operands and results, in the order of its signatures.

    A feed's operand is its gradient or its new value. A conversion is represented by its global
    side.
    """
    if isinstance(member, Feed):
        return member.value, member.value
    if member.call is None:
        value = member.inputs[0] if isinstance(member.action, ir.ToLocal) else member.outputs[0]
        return value, value
    return *member.inputs, *member.outputs


def _sbps(signature: Signature) -> tuple[Sbp, ...]:
    return *signature.inputs, *signature.outputs


def _variables_and_views(job: Job) -> set[Value]:
    found = {feed.value for feed in job.feeds if feed.kind == "variable"}
    for op in job.ops:
        if only_rearranges(op) and op.inputs[0] in found:
            found.update(op.outputs)
    return found


def _gradients_and_terms(job: Job) -> set[Value]:
    """Return the gradients, and the values of the same size from which they are computed."""

    def same_size(op: Op) -> list[Value]:
        return [v for v in op.inputs if only_rearranges(op) or v.spec == op.outputs[0].spec]

    return trace_back(job.ops, job.gradients.values(), same_size)


def _trips(job: Job) -> dict[Op, tuple[int, float]]:
    """Return the bytes of each routed op's layer's input, and the op's share of the layer's trips.

    That input goes to the experts, and as much comes back: in forward, and again in backward.
    """
    layers: dict[Value, list[Op]] = defaultdict(list)
    for op in job.ops:
        if op.call is not None and op.call.op in ROUTED:
            layers[op.inputs[IDS]].append(op)
    found: dict[Op, tuple[int, float]] = {}
    for ops in layers.values():
        first = next((op for op in ops if op.inputs[0].spec.shape[1] > 1), ops[0])  # No bias.
        trips = 2 * len({op.origin.phase for op in ops})
        found |= dict.fromkeys(ops, (first.inputs[0].spec.nbytes, trips / len(ops)))
    return found


def _kept_for_backward(job: Job) -> set[Value]:
    """Return the forward values that own the memory which backward reads."""
    kept = {value for op in job.ops if op.origin.phase == "backward" for value in op.inputs}
    for op in reversed(job.ops):
        is_view = op.call is not None and shares_memory(op.call)
        if is_view and not kept.isdisjoint(op.outputs):
            kept.add(op.inputs[0])
        if is_view or op.origin.phase == "backward":
            kept.difference_update(op.outputs)
    return kept


def _simplest(spec: TensorSpec, sbp: Sbp, ranks: int) -> Sbp:
    """Return the plain split in place of a factored one that gives the same shards."""
    plain = Split(sbp.dim) if isinstance(sbp, Split) else sbp
    return plain if same_shards(spec.shape, sbp, plain, ranks) else sbp


def _axes_agree(spec: TensorSpec, sbp: Sbp, other: Sbp) -> bool:
    """Tell whether a tensor can have these SBPs on two mesh axes, with no empty shard."""
    if isinstance(sbp, Partial) and isinstance(other, Partial):
        return sbp == other
    if not (isinstance(sbp, Split) and isinstance(other, Split)) or sbp.dim != other.dim:
        return True
    first, second = sorted((sbp, other), key=lambda split: split.outer)
    return sbp == other or second.outer % (spec.shape[sbp.dim] // first.inner) == 0


def _factored_splits(sbps: Iterable[Sbp], spec: TensorSpec, ranks: int) -> list[Split]:
    splits = [sbp for sbp in sbps if isinstance(sbp, Split)]
    return [split for split in splits if _simplest(spec, split, ranks) != Split(split.dim)]


def _has_no_empty_shard(specs: Iterable[TensorSpec], sbps: Iterable[Sbp], ranks: int) -> bool:
    return all(
        spec.shape[sbp.dim] >= sbp.outer * sbp.inner * ranks
        for spec, sbp in zip(specs, sbps, strict=True)
        if isinstance(sbp, Split)
    )
