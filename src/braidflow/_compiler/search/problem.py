"""State the choice of SBPs along one mesh axis as a problem for the solver."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from braidflow._compiler.ir import job as ir
from braidflow._compiler.ir.aliasing import shares_memory
from braidflow._compiler.ir.job import Feed, Job, Op, Value
from braidflow._compiler.passes.weights import only_rearranges
from braidflow._compiler.search import costs, folding
from braidflow._compiler.search.candidates import across_classes, candidates, combine, plainest
from braidflow._compiler.search.cluster import Cluster
from braidflow._compiler.search.solver import Edge, Node, Problem
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.kinds import B, P, Partial, Sbp
from braidflow._tensor.layout.placement import Placement
from braidflow._tensor.layout.signatures import Signature

_GATHER_PENALTY = 20
"""A weight that is gathered stays whole until backward. Storing it split is for ZeRO to do."""
Chosen = dict[int, dict[str, Signature]]
"""For each mesh axis that has been decided, every key's signature."""


@dataclass(frozen=True)
class Savings:
    """What the settings beside the layout leave of the memory that a layout would take."""

    zero: bool = False
    recompute: bool = False
    stages: int = 1


class Model:
    """A pure job, folded, with what the problems of all its mesh axes share."""

    def __init__(
        self, job: Job, home: Placement, slots: Mapping[str, int], repeats: int, cluster: Cluster
    ) -> None:
        self.job, self.home, self.keys = job, home, folding.keys(job)
        self._slots, self._repeats, self._cluster = slots, repeats, cluster
        self._candidates = functools.cache(functools.partial(candidates, job, self.keys, home))
        self._members: dict[str, list[Op | Feed]] = {}
        for member, key in self.keys.items():
            self._members.setdefault(key, []).append(member)
        self._layers = max(1, len(folding.layers(job)))
        self._variables, self._kept = _variables_and_views(job), _kept_for_backward(job)
        self._weights = self._variables | _gradient_terms(job)

    def problem(self, axis: int, chosen: Chosen, savings: Savings) -> tuple[list[str], Problem]:
        """Axes that are not decided yet are taken to be data parallel."""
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
        members, ranks = self._members[key], self.home._mesh[axis]
        values, node = _values(members[0]), Node([], [], [])
        parts = [self._part(key, index, axis, others) for index in range(len(values))]
        seen = set()
        for signature in options:
            sbps = (*signature.inputs, *signature.outputs)
            plain = tuple(plainest(v.spec, sbp, ranks) for v, sbp in zip(values, sbps, strict=True))
            fits = all(
                combine(value.spec, sbp, other)
                for found in others.values()
                for value, sbp, other in zip(values, sbps, _sbps(found[key]), strict=True)
            )
            if plain in seen or not (fits or len(options) == 1):
                continue
            seen.add(plain)
            own = [costs.share(v.spec, sbp, ranks) for v, sbp in zip(values, sbps, strict=True)]
            shares = [a * b for a, b in zip(own, parts, strict=True)]
            node.signatures.append(signature)
            node.seconds.append(
                len(members) * self._seconds(key, signature, shares, min(own), axis, others)
            )
            node.memory.append(sum(self._memory(member, shares, savings) for member in members))
        return node

    def _seconds(
        self,
        key: str,
        found: Signature,
        shares: list[float],
        work: float,
        axis: int,
        others: Chosen,
    ) -> float:
        member, cluster = self._members[key][0], self._cluster
        if isinstance(member, Feed):
            size = member.value.spec.nbytes * shares[0] * (member.value in self.job.gradients)
            seconds = costs.update_seconds(size, self._slots.get(member.name, 0), cluster)
            # A smaller shard is also less to reduce along the axes that replicate it.
            for other in set(range(len(self.home._mesh))) - {axis}:
                if size and self._share(key, 0, other, others) == 1:
                    seconds += self._conversion(member.value.spec, shares[0], other, 1, True, P, B)
            return seconds
        if member.call is None:
            return 0.0
        for other in set(range(len(self.home._mesh))) - {axis}:
            count = len(shares)
            work *= min(self._share(key, index, other, others) for index in range(count))
        seconds = costs.op_seconds(member.call, shares, work, cluster)
        if found in across_classes(member.call):  # Twice the passes, and two small reductions.
            seconds = 2 * seconds + 2 * cluster.link_along(self.home, axis).latency
        for value, sbp in zip(member.outputs, found.outputs, strict=True):
            if isinstance(sbp, Partial) and sbp != P:  # A partial maximum is reduced at once.
                seconds += self._conversion(value.spec, shares[-1], axis, 1, False, P, B)
        return seconds * (self._repeats if member.origin.is_repeated else 1)

    def _memory(self, member: Op | Feed, shares: list[float], savings: Savings) -> float:
        if isinstance(member, Feed):
            copies = 1 + (member.value in self.job.gradients) + self._slots.get(member.name, 0)
            part = 1 / len(self.home._members) if savings.zero else shares[0]
            size = member.value.spec.nbytes * copies * part / savings.stages
            return size if member.kind == "variable" else 0
        results = zip(member.outputs, shares[len(shares) - len(member.outputs) :], strict=True)
        size = sum(value.spec.nbytes * part for value, part in results if value in self._kept)
        in_layer = savings.recompute and folding.layer_of(member.origin.scope.name)
        return size / self._layers if in_layer else size

    def _edges(self, numbers: Mapping[str, int], axis: int, others: Chosen) -> list[Edge]:
        job, keys = self.job, self.keys
        sources = {feed.value: (keys[feed], 0) for feed in job.feeds}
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
            part, times = (
                self._part(key, index, axis, others),
                count * (1 if once else self._repeats),
            )
            if values[index] in self._variables and not once:
                times *= _GATHER_PENALTY
            seconds = functools.partial(
                self._conversion, values[index].spec, part, axis, times, once
            )
            edges.append(Edge(numbers[key], result, found, functools.cache(seconds)))
        return edges

    def _conversion(
        self, spec: TensorSpec, part: float, axis: int, times: int, once: bool, old: Sbp, new: Sbp
    ) -> float:
        old = B if isinstance(old, Partial) and old != P else old
        ranks, link = self.home._mesh[axis], self._cluster.link_along(self.home, axis)
        return times * costs.conversion_seconds(
            spec, part, old, new, ranks, link, self._cluster, once
        )

    def _part(self, key: str, index: int, axis: int, others: Chosen) -> float:
        axes = set(range(len(self.home._mesh))) - {axis}
        return math.prod(self._share(key, index, other, others) for other in axes)

    def _share(self, key: str, index: int, axis: int, others: Chosen) -> float:
        value, ranks = _values(self._members[key][0])[index], self.home._mesh[axis]
        if axis in others:
            return costs.share(value.spec, _sbps(others[axis][key])[index], ranks)
        return 1.0 if value in self._weights else 1 / ranks


def _without(chosen: Chosen, axis: int) -> Chosen:
    return {other: found for other, found in chosen.items() if other != axis}


def _values(member: Op | Feed) -> tuple[Value, ...]:
    """A feed reads its gradient or its new value, and a conversion is taken as its result."""
    if isinstance(member, Feed):
        return member.value, member.value
    if member.call is None:
        return (
            member.inputs[0] if isinstance(member.action, ir.ToLocal) else member.outputs[0],
        ) * 2
    return *member.inputs, *member.outputs


def _sbps(signature: Signature) -> tuple[Sbp, ...]:
    return *signature.inputs, *signature.outputs


def _variables_and_views(job: Job) -> set[Value]:
    found = {feed.value for feed in job.feeds if feed.kind == "variable"}
    for op in job.ops:
        if only_rearranges(op) and op.inputs[0] in found:
            found.update(op.outputs)
    return found


def _gradient_terms(job: Job) -> set[Value]:
    terms = set(job.gradients.values())
    for op in reversed(job.ops):
        if not terms.isdisjoint(op.outputs):
            terms.update(
                v for v in op.inputs if only_rearranges(op) or v.spec == op.outputs[0].spec
            )
    return terms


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
