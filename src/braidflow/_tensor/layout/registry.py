"""The table of SBP rules, by op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.kinds import Sbp
from braidflow._tensor.layout.signatures import Kernel, Shard, Signature


class Description(Protocol):
    def signatures(self, call: Call, present: Sequence[Sbp]) -> Iterable[Signature]:
        """List the legal signatures, including those that keep the inputs' present factors."""


Describe = TypeVar("Describe", bound=Callable[[Call], Description | None])
Localize = Callable[[Call, Shard], Kernel]

POINTWISE = "pointwise"
"""The name under which the rule for every op tagged as pointwise is registered."""


class Rule(NamedTuple):
    describe: Callable[[Call], Description | None]
    """May return None, to leave a call to the broadcast fallback."""
    localize: Localize | None
    """Adapts the call to a shard, for ops that take sizes or positions."""


_RULES: dict[str, Rule] = {}

ON_NEW_RULE: list[Callable[[], None]] = []
"""Called when a rule is added, so that choices made without it are forgotten."""


def rule(names: str, localize: Localize | None = None) -> Callable[[Describe], Describe]:
    """Register a rule for ops, given as `mm`, `max.dim` or `library::op`, between spaces."""

    def register(describe: Describe) -> Describe:
        for name in names.split():
            _RULES[name] = Rule(describe, localize)
        for forget in ON_NEW_RULE:
            forget()
        return describe

    return register


def sized(argument: str) -> Localize:
    """Localize an op whose named argument is the shape of its result."""

    def localize(call: Call, shard: Shard) -> Kernel:
        return Kernel(call.op, *call.replacing(**{argument: list(shard.output_shapes[0])}))

    return localize


@functools.cache
def base_name(op: torch_internals.OpOverload) -> str:
    """Return the name that an op shares with its overloads and its in-place form."""
    name = torch_internals.schema(op).name.removeprefix("aten::")
    return name.removesuffix("_") if not name.endswith("__") else name


def full_name(op: torch_internals.OpOverload) -> str:
    return f"{base_name(op)}.{torch_internals.schema(op).overload_name or 'default'}"


def rule_name(op: torch_internals.OpOverload) -> str | None:
    """Return the name under which an op's rule is registered, if it has one."""
    if any(argument.is_out for argument in torch_internals.schema(op).arguments):
        return None
    for name in (full_name(op), base_name(op)):
        if name in _RULES:
            return name
    return POINTWISE if _is_pointwise(op) else None


@functools.cache
def _is_pointwise(op: torch_internals.OpOverload) -> bool:
    """PyTorch leaves the tag off the in-place forms of some ops."""
    packet = getattr(torch.ops.aten, base_name(op), None) if op.namespace == "aten" else None
    pure = getattr(packet, torch_internals.schema(op).overload_name or "default", op)
    return torch.Tag.pointwise in (*op.tags, *pure.tags)


def rule_names() -> frozenset[str]:
    return frozenset(_RULES)


def rule_for(op: torch_internals.OpOverload) -> Rule | None:
    name = rule_name(op)
    return None if name is None else _RULES[name]
