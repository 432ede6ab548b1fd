"""SBP rules: how an op is described, how its signatures follow, and the table of rules.

A rule is a function from a `Call` to a description, usually `Dims`, which names the op's axes as
einsum does. The rules themselves are in `rules/`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.layout import B, Layout, P, Partial, Sbp, Split
from braidflow._tensor.layout.regions import Region, Shape

POINTWISE = "pointwise"
"""The name under which the rule for every op tagged as pointwise is registered."""
ON_NEW_RULE: list[Callable[[], None]] = []
"""Callbacks that clear cached choices when a rule is added."""
_RULES: dict[str, Rule] = {}
Labels = Sequence[Hashable | None]
"""A name for each axis of a tensor, as in einsum. An axis named None cannot be split."""


class Signature(NamedTuple):
    """SBPs along one mesh axis. Given these inputs, the op run on shards gives these outputs."""

    inputs: tuple[Sbp, ...]
    outputs: tuple[Sbp, ...]


@dataclass(frozen=True)
class Grouped:
    """The label of an axis that has `size` consecutive indices for each index of `name`."""

    name: Hashable
    size: int


class Description(Protocol):
    """What a rule says of one call."""

    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterable[Signature]:
        """List the legal signatures, including those that keep the factored splits in `present`."""


@dataclass(frozen=True)
class Dims:
    """An op's dimensions, as in einsum, and where partial sums pass through it.

    Splitting a name splits every axis that bears it. Inputs without it are broadcast, and
    outputs without it come out partial.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels | None]
    """None marks an output that is the same on every rank, whatever is split."""
    linear: Sequence[Sequence[int]] = ()
    """Each group of inputs in which, taken together, the op is linear."""
    added: Sequence[int] = ()
    """Inputs that are added to the result, so must enter a partial result only once."""
    shape_only: bool = False
    """The op reads no values of its first input."""
    reduction: Partial = P

    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterator[Signature]:
        labelled = (*self.inputs, *self.outputs)
        names = dict.fromkeys(
            _name_and_size(label)[0] for labels in labelled for label in labels or ()
        )
        for name in names:
            if name is not None:
                for factor in dict.fromkeys((*self._factors(name, present), Split(0))):
                    yield self._split(name, factor)
        for group in self.linear:
            if _keeps_sums(call, group):
                inputs = tuple(P if i in group else B for i in range(len(self.inputs)))
                yield Signature(inputs, tuple(B if o is None else P for o in self.outputs))
        if self.shape_only:
            yield Signature((P, *[B] * (len(self.inputs) - 1)), (B,) * len(self.outputs))

    def _factors(self, name: Hashable, present: Sequence[Sbp]) -> Iterator[Split]:
        """Yield the ways in which the inputs are already split by `name`, as splits of axis 0."""
        for sbp, labels in zip(present, self.inputs, strict=True):
            if isinstance(sbp, Split):
                split_name, size = _name_and_size(labels[sbp.dim])
                if split_name == name and sbp.inner % size == 0:
                    yield replace(sbp, dim=0, inner=sbp.inner // size)

    def _split(self, name: Hashable, factor: Split) -> Signature:
        """Return the signature that splits every axis called `name`."""

        def sbp(labels: Labels, otherwise: Sbp) -> Sbp:
            for dim, (axis_name, size) in enumerate(map(_name_and_size, labels)):
                if axis_name == name:
                    return replace(factor, dim=dim, inner=factor.inner * size)
            return otherwise

        outputs = tuple(B if o is None else sbp(o, self.reduction) for o in self.outputs)
        inputs = tuple(
            sbp(labels, P if index in self.added and outputs[0] == P else B)
            for index, labels in enumerate(self.inputs)
        )
        return Signature(inputs, outputs)


def _name_and_size(label: Hashable | None) -> tuple[Hashable | None, int]:
    return (label.name, label.size) if isinstance(label, Grouped) else (label, 1)


def _keeps_sums(call: Call, group: Sequence[int]) -> bool:
    """Tell whether the op's dtype conversion is linear. Narrowing and integer casts are not."""
    dtypes = {call.inputs[i].dtype for i in group} | {out.dtype for out in call.outputs}
    if len(dtypes) == 1:
        return True
    narrowest = min(out.dtype.itemsize for out in call.outputs)
    return all(d.is_floating_point and d.itemsize <= narrowest for d in dtypes)


def axes(ndim: int, *whole: int) -> list[Hashable | None]:
    """Name each axis by its number, except the `whole` ones, which may count from the end."""
    kept = {axis % ndim for axis in whole} if ndim else set()
    return [None if axis in kept else axis for axis in range(ndim)]


def aligned(shape: Shape, to: Shape, labels: Labels | None = None) -> list[Hashable | None]:
    """Name the axes of a tensor that broadcasts to the shape `to`, whose names are `labels`."""
    labels = axes(len(to)) if labels is None else labels
    extra = len(to) - len(shape)
    return [
        labels[axis + extra] if axis + extra >= 0 and size == to[axis + extra] else None
        for axis, size in enumerate(shape)
    ]


def named(call: Call, **labels: Labels) -> list[Labels]:
    """Put labels given by argument name in the order of the inputs. Other inputs stay whole."""
    ordered: list[Labels] = [[None] * spec.ndim for spec in call.inputs]
    for name, names in labels.items():
        if (operand := call.get(name)) is not None:
            ordered[operand.index] = names
    return ordered


class Kernel(NamedTuple):
    """What one rank runs. Its arguments hold operands, which stand for that rank's shards."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Shard(NamedTuple):
    """The regions of a call's inputs and outputs that one rank holds."""

    inputs: tuple[Region, ...]
    outputs: tuple[Region, ...]
    output_shapes: tuple[Shape, ...]
    layouts: tuple[Layout, ...] = ()
    """Those of the inputs and outputs. A micro-batch's shard has none."""


Localize = Callable[[Call, Shard], Kernel]
_Describe = TypeVar("_Describe", bound=Callable[[Call], Description | None])


class Rule(NamedTuple):
    describe: Callable[[Call], Description | None]
    """May return None, to leave a call to the broadcast fallback."""
    localize: Localize | None
    """Adapts the call to a shard, for ops that take sizes or positions."""


def rule(names: str, localize: Localize | None = None) -> Callable[[_Describe], _Describe]:
    """Register a rule for the ops in `names`, such as `"mm max.dim library::op"`."""

    def register(describe: _Describe) -> _Describe:
        for name in names.split():
            _RULES[name] = Rule(describe, localize)
        for forget in ON_NEW_RULE:
            forget()
        return describe

    return register


def sized(argument: str) -> Localize:
    """Return the `localize` of an op whose named argument is the shape of its result."""

    def localize(call: Call, shard: Shard) -> Kernel:
        return Kernel(call.op, *call.replacing(**{argument: list(shard.output_shapes[0])}))

    return localize


def rule_for(op: torch_internals.OpOverload) -> Rule | None:
    name = rule_name(op)
    return None if name is None else _RULES[name]


def rule_name(op: torch_internals.OpOverload) -> str | None:
    """Return the name under which an op's rule is registered, if it has one."""
    if any(argument.is_out for argument in torch_internals.schema(op).arguments):
        return None
    for name in (full_name(op), base_name(op)):
        if name in _RULES:
            return name
    return POINTWISE if _is_pointwise(op) else None


def rule_names() -> frozenset[str]:
    return frozenset(_RULES)


@functools.cache
def base_name(op: torch_internals.OpOverload) -> str:
    """Return the name that an op shares with its overloads and its in-place form."""
    name = torch_internals.schema(op).name.removeprefix("aten::")
    return name.removesuffix("_") if not name.endswith("__") else name


def full_name(op: torch_internals.OpOverload) -> str:
    """Return the base name with the overload, as in `max.dim`."""
    return f"{base_name(op)}.{torch_internals.schema(op).overload_name or 'default'}"


@functools.cache
def _is_pointwise(op: torch_internals.OpOverload) -> bool:
    """Look for the tag on the op's out-of-place form too, as some in-place forms lack it."""
    packet = getattr(torch.ops.aten, base_name(op), None) if op.namespace == "aten" else None
    pure = getattr(packet, torch_internals.schema(op).overload_name or "default", op)
    return torch.Tag.pointwise in (*op.tags, *pure.tags)
