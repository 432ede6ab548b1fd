"""`register_rule`: the SBP rule of a user's op, from an annotation of its axes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, ArgumentTypeError, LayoutError
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.signatures import Dims, Labels, full_name, rule

_ELLIPSIS, _WHOLE = "...", "_"
_Term = tuple[str, ...]


def register_rule(
    op: object, annotation: str, *, linear: Sequence[str | Sequence[str]] = ()
) -> None:
    """Let a `torch.library` op run on shards, where it would otherwise gather its inputs.

    `annotation` names the axes of each tensor argument and result, as in `"m k, k n -> m n"`.
    object name may be split. One that a result lacks is summed over, so its split gives a partial
    sum. `_` is an axis that must stay whole, and `...` stands for any number of axes.

    `linear` says where partial sums pass: `["a", "b"]` for an op that is linear in each of these
    arguments, as a matmul is, and `[("a", "b")]` for one linear in both together, as a sum is.
    """
    overload = _checked_op(op)
    arguments = _tensor_arguments(overload)
    inputs, outputs = _parsed(overload, annotation, arguments)
    if not isinstance(linear, (list, tuple)):
        raise _invalid(overload, f"linear must be a list of argument names, not {linear!r}")
    groups = tuple((entry,) if isinstance(entry, str) else entry for entry in linear)
    for group in groups:
        known = isinstance(group, (list, tuple)) and all(name in arguments for name in group)
        if not group or not known:
            raise _invalid(
                overload, f"linear has {group!r}, but the tensor arguments are {arguments}"
            )
    terms = dict(zip(arguments, inputs, strict=True))
    rule(full_name(overload))(_Annotated(annotation, terms, outputs, groups))


@dataclass(frozen=True)
class _Annotated:
    """The rule that an annotation gives: it turns each call into `Dims`."""

    text: str
    inputs: dict[str, _Term]
    outputs: list[_Term]
    linear: tuple[Sequence[str], ...]

    def __call__(self, call: Call) -> Dims:
        given = {name: call[name].index for name in self.inputs if call[name] is not None}
        order = sorted(given, key=given.__getitem__)
        terms = [*(self.inputs[name] for name in order), *self.outputs]
        specs = (*call.inputs, *call.outputs)
        labelled = [self._expanded(call, *pair) for pair in zip(terms, specs, strict=True)]
        sizes: dict[Hashable, int] = {}
        for labels, spec in zip(labelled, specs, strict=True):
            for label, size in zip(labels, spec.shape, strict=True):
                if label is not None and size != 1 and sizes.setdefault(label, size) != size:
                    name = label if isinstance(label, str) else _ELLIPSIS
                    raise self._misfit(call, f"{name} is both {sizes[label]} and {size}")
        # An axis of size 1 is broadcast against the others of its name.
        labelled = [
            [n if sizes.get(n) == size else None for n, size in zip(names, s.shape, strict=True)]
            for names, s in zip(labelled, specs, strict=True)
        ]
        inputs, outputs = labelled[: len(order)], labelled[len(order) :]
        # The op cannot make a shard of an axis that none of its operands has.
        known = {label for labels in inputs for label in labels}
        outputs = [[label if label in known else None for label in labels] for labels in outputs]
        groups = [[given[name] for name in group if name in given] for group in self.linear]
        return Dims(inputs, outputs, linear=[group for group in groups if group])

    def _expanded(self, call: Call, term: _Term, spec: TensorSpec) -> Labels:
        """Return a tensor's labels, with `...` expanded to the axes that it stands for."""
        extra = spec.ndim - len(term) + (_ELLIPSIS in term)
        if extra < 0 or (extra and _ELLIPSIS not in term):
            raise self._misfit(call, f"{' '.join(term)!r} does not fit a tensor {spec}")
        labels: list[Hashable | None] = []
        for name in term:
            labels += range(-extra, 0) if name == _ELLIPSIS else [None if name == _WHOLE else name]
        return labels

    def _misfit(self, call: Call, cause: str) -> LayoutError:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (call.inputs, call.outputs))
        return LayoutError(
            f"{call.op} has the rule {self.text!r}, but in the call {inputs} -> {outputs}, {cause}"
        )


def _invalid(op: torch_internals.OpOverload, cause: str) -> ArgumentError:
    return ArgumentError(f"register_rule({op}): {cause}")


def _checked_op(op: object) -> torch_internals.OpOverload:
    if (overload := torch_internals.overload_of(op)) is None:
        raise ArgumentTypeError(
            f"register_rule takes a torch.library.custom_op or an overload in torch.ops, not {op!r}"
        )
    schema = torch_internals.schema(overload)
    if overload.namespace == "aten":
        raise _invalid(overload, "the rules of PyTorch's own ops cannot be replaced")
    if schema.is_mutable or overload.is_view:
        raise _invalid(overload, "an op that changes or aliases its arguments cannot have a rule")
    if torch_internals.is_composite(overload):
        raise _invalid(overload, "the op is defined by other ops, and their rules apply")
    if not schema.returns or any(r.type != torch.TensorType.get() for r in schema.returns):
        raise _invalid(overload, f"every result must be one tensor, but the op is {schema}")
    return overload


def _tensor_arguments(op: torch_internals.OpOverload) -> list[str]:
    arguments = [a for a in torch_internals.schema(op).arguments if "Tensor" in str(a.type)]
    for argument in arguments:
        if "List" in str(argument.type):
            raise _invalid(
                op, f"{argument.name} is a list of tensors, which a rule cannot describe"
            )
    return [argument.name for argument in arguments]


def _parsed(
    op: torch_internals.OpOverload, annotation: str, arguments: list[str]
) -> tuple[list[_Term], list[_Term]]:
    if not isinstance(annotation, str) or annotation.count("->") != 1:
        raise _invalid(
            op, f"the annotation needs one '->', as in 'm k, k n -> m n': {annotation!r}"
        )
    inputs, outputs = (
        [tuple(term.split()) for term in side.split(",")] for side in annotation.split("->")
    )
    if len(inputs) != len(arguments):
        raise _invalid(
            op, f"{annotation!r} has {len(inputs)} input(s), for the tensors {arguments}"
        )
    if len(outputs) != (count := len(torch_internals.schema(op).returns)):
        raise _invalid(
            op, f"{annotation!r} has {len(outputs)} result(s), and the op returns {count}"
        )
    for term in (*inputs, *outputs):
        for name in term:
            if name != _ELLIPSIS and not name.isidentifier():
                raise _invalid(op, f"{name!r} in {annotation!r} is not a name, '_' or '...'")
            if name != _WHOLE and term.count(name) > 1:
                raise _invalid(op, f"{name!r} is repeated in {' '.join(term)!r}")
            if name != _WHOLE and not any(name in other for other in inputs):
                raise _invalid(
                    op, f"{name!r} is in no input of {annotation!r}; write '_' for a new axis"
                )
    return inputs, outputs
